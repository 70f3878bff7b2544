"""`rl-engine verify`: check each back end against the fp64 oracles, on this machine."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator

import torch

from rl_engine import verify
from rl_engine.backends import support
from rl_engine.backends.selection import NAMES
from rl_engine.errors import UserError
from rl_engine.runs import printable
from rl_engine.verify import timing
from rl_engine.verify.survey import Score, Survey, backends_of

Scores = dict[tuple[str, str], Score]

_ROW = "{:<24}{:<11}{:>5}{:>9}{:>8}{:>9}{:>9}{:>10}{:>10}"


def main(argv: list[str]) -> int:
    flags = _parse(argv)
    device = _device(flags.device)
    print(f"On {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}")
    survey = Survey(_pairs(flags.op, flags.backend, device), device, flags.quick)
    for failure in survey.run(flags.jobs, flags.time_limit):
        print(printable(f"FAILED {failure}"), flush=True)
    scores = survey.scores
    print("", *_table(scores), "", *_notes(scores, device), sep="\n")
    ran, failed = sum(s.ran for s in scores.values()), sum(s.failed for s in scores.values())
    if not ran and not failed:
        raise UserError("no case was run")
    print(f"{ran} cases run, {failed} failed")
    return 1 if failed else 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="rl-engine verify", description=__doc__)
    add = parser.add_argument
    for flag, names in (("--op", list(verify.TABLES)), ("--backend", NAMES)):
        listing = f"any of {', '.join(names)}; all by default"
        add(flag, nargs="+", action="extend", choices=names, metavar="NAME", help=listing)
    add("--device", help="a torch device; the GPU if there is one")
    add("--quick", action="store_true", help="only a few cases of each op")
    add("--jobs", type=int, default=1, metavar="N", help="how many processes run cases")
    add("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="stop after this")
    flags = parser.parse_args(argv)
    for flag, value in (("--jobs", flags.jobs), ("--time-limit", flags.time_limit)):
        if not value > 0:
            raise UserError(f"{flag} must be positive, got {value}")
    return flags


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from None


def _pairs(
    ops: list[str] | None, backends: list[str] | None, device: torch.device
) -> list[tuple[str, str]]:
    """Return each op with each back end that has it and that this machine can run."""
    usable = set()
    for backend in backends or NAMES:
        if (reason := support.refusal(backend, device, torch.float16, forced=True)) is None:
            usable.add(backend)
        elif backends:
            raise UserError(f"back end {backend!r} cannot run on {device}: {reason}")
        else:
            print(f"Without {backend}: {reason}")
    chosen = dict.fromkeys(ops or verify.TABLES)
    pairs = [(op, name) for op in chosen for name in backends_of(op, device.type) if name in usable]
    if not pairs:
        raise UserError(
            f"{', '.join(sorted(usable))} has no kernel for {', '.join(chosen)} on {device}"
        )
    return pairs


def _table(scores: Scores) -> Iterator[str]:
    header = "op", "back end", "run", "refused", "failed", "not run", "error", "ms", "torch ms"
    yield _ROW.format(*header)
    for (op, backend), score in scores.items():
        if score.planned:
            counts = score.ran, len(score.refusals), score.failed, score.left
            error = f"{score.worst:.3g}" if score.ran else "-"
            times = (s.seconds for s in (score, scores[op, "torch"]))
            shown = ["-" if seconds is None else f"{1e3 * seconds:.3f}" for seconds in times]
            yield _ROW.format(op, backend, *counts, error, *shown)


def _notes(scores: Scores, device: torch.device) -> Iterator[str]:
    dtype = str(timing.dtype_on(device)).removeprefix("torch.")
    yield "error: the worst, as a multiple of its tolerance; over 1 fails"
    yield f"ms: one mid-sized call in {dtype}, with backward"
    for (op, backend), score in scores.items():
        for reason, count in Counter(score.refusals).most_common():
            yield f"{backend} refused {count} of {op}: {reason}"
    if left := sum(score.left for score in scores.values()):
        yield f"{left} cases were not run: time ran out, or their back end kept crashing"
