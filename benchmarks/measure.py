"""How a benchmark is timed, checked and printed."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.results import Result, keep

Run = Callable[[], Sequence[Tensor]]


@dataclass
class Row:
    """One workload: our op, its peers, and the least work that any implementation must do."""

    name: str
    ours: Run
    peers: dict[str, Run]
    limit: tuple[str, Callable[[], object]]
    at_least: dict[str, float] = field(default_factory=dict)
    """Targets: the speed-up over a peer, by its name or as "fastest"."""
    within: float | None = None
    """Target: our time as a multiple of the limit's."""
    at_most_ms: float | None = None
    """Target: our time."""
    too_slow: tuple[str, ...] = ()
    """Back ends that would take minutes."""
    others: dict[str, Run] = field(default_factory=dict)
    """Our op on the back ends that were not chosen."""
    tolerance: float = 1e-3
    agree: Callable[[Sequence[Tensor], Sequence[Tensor]], bool] | None = None


def seconds(run: Callable[[], object], calls: int = 1) -> float:
    """The mean time of a call, the device's work included."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def medians(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Times warm `runs` in turn, so that a slow spell of the machine hits them all alike."""
    # A GPU's calls are queued several deep, as in training, so that it is not left waiting.
    span = 0.2 if torch.cuda.is_initialized() else 0.05
    calls = {name: max(1, round(span / seconds(run))) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append(seconds(run, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def close(ours: Sequence[Tensor], theirs: Sequence[Tensor], tolerance: float) -> bool:
    return all(
        (a.float().flatten() - b.float().flatten()).norm() <= tolerance * b.float().norm()
        for a, b in zip(ours, theirs, strict=True)
    )


def report(row: Row, rounds: int, chart: str) -> bool:
    """Checks that every side gives the same answer, times them, and says if the targets are met."""
    ours = row.ours()
    for name, peer in (row.peers | row.others).items():
        if not (row.agree(ours, peer()) if row.agree else close(ours, peer(), row.tolerance)):
            raise AssertionError(f"{row.name}: rl_engine and {name} give different answers")
    del ours
    limit_name, limit = row.limit
    limit()
    times = medians({"rl_engine": row.ours, **row.others, **row.peers, limit_name: limit}, rounds)
    own, verdicts = times["rl_engine"], []

    def line(label: str, time: float, text: str = "", target: str = "", met: bool = True) -> None:
        verdicts.append(met)
        verdict = target and f"  (target {target}: {'met' if met else 'MISSED'})"
        print(f"  {label:<36}{time * 1e3:>10.3f} ms   {text}{verdict}".rstrip(), flush=True)

    print(f"\n{row.name}")
    most = row.at_most_ms
    line("rl_engine", own, "", f"<= {most} ms" if most else "", not most or own * 1e3 <= most)
    for name in row.others:
        line(f"rl_engine on {name}", times[name])
    for name in row.peers:
        fastest = times[name] == min(times[peer] for peer in row.peers)
        least = row.at_least.get(name) or (fastest and row.at_least.get("fastest"))
        ratio = times[name] / own
        target = f">= {least}x" if least else ""
        line(name, times[name], f"we are {ratio:.2f}x as fast", target, ratio >= (least or 0))
    ratio, most = own / times[limit_name], row.within
    target, met = f"<= {most:.3g}x" if most else "", not most or ratio <= most
    line(f"limit: {limit_name}", times[limit_name], f"we take {ratio:.2f}x", target, met)
    best = min(row.peers, key=times.__getitem__)
    least = row.at_least.get(best) or row.at_least.get("fastest")
    keep(Result(chart, row.name, best, times[best] / own, least, times[best] / times[limit_name]))
    return all(verdicts)


def resident_megabytes(key: str) -> float:
    """`VmRSS` (now) or `VmHWM` (the peak) of this process. Linux only."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) * 1024 / 1e6


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def machine() -> str:
    from rl_engine import _C

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads of "
        f"{os.cpu_count()}, {_C.isa()}, torch {torch.__version__}"
    )


def matrix_rate(dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s on a large product, by the faster of the BLAS and our own kernel."""
    from rl_engine.ops.product import product  # A peer's process does not load our package.

    a, b, out = (torch.randn(x, dtype=dtype) for x in ((2048, 1536), (1536, 576), (2048, 576)))
    ways = {"blas": partial(torch.mm, a, b, out=out), "ours": partial(product, a, b, out)}
    return 2 * a.numel() * b.shape[1] / min(medians(ways, 9).values())
