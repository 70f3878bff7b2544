"""Cuts a tree's runs into pieces, and orders those into batches of bounded size.

A wave is a batch of pieces at one depth, which therefore do not depend on each other. A stage is
a few consecutive waves. States pass from one stage to a later one through numbered slots, and a
slot is used again once its state is no longer needed.
"""

from collections.abc import Hashable
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops.delta_rule.call import Run, Runs
from rl_engine.ops.tree_attention.tree import lasting_place
from rl_engine.ops.upload import upload


class Cut(NamedTuple):
    tokens: int  # the most in a piece
    pieces: int  # the most in a stage
    one_wave: bool  # whether each stage is a single wave


class Wave(NamedTuple):
    pieces: slice
    forks: bool  # whether two of them start from one state


class Stage(NamedTuple):
    """The states of a stage are those that it imports, and then the final one of each piece."""

    lengths: list[int]  # of the pieces
    waves: list[Wave]
    host_bounds: Tensor  # the pieces' offsets in `rows`; the tables below are on the device
    rows: Tensor  # of the call's tokens, piece after piece
    places: Tensor  # of those tokens, once each piece is padded to the longest
    bounds: Tensor
    sources: Tensor  # the state that each piece starts from
    imports: Tensor  # slots
    exports: Tensor  # slots
    exported: Tensor  # the pieces whose final states go there
    finals: Tensor  # places in the call's `states`
    finished: Tensor  # the pieces whose final states go there


class Schedule(NamedTuple):
    """The first slots hold the initial states for good: one for each root, or one of zeros."""

    stages: list[Stage]
    slots: int
    root_finals: Tensor  # the places in the call's `states` that get an initial state
    root_slots: Tensor  # and the slots of those


def schedule(runs: Runs, cut: Cut, has_initial: bool, device: torch.device) -> Schedule:
    """The stages of `runs`, with their tables on `device`. The layers of a model share them."""
    key: Hashable = "stages", runs, cut, has_initial
    on_host = runs.tree.planned(key, lambda: _on_host(runs, cut, has_initial))
    place = lasting_place(device)
    if place is None:
        return _uploaded(on_host, device)
    return runs.tree.planned((key, place), lambda: _uploaded(on_host, device))


def _pieces(runs: Runs, tokens: int) -> tuple[list[Run], list[int], list[int]]:
    """The pieces, their depths, and the last piece of each run. A root is a piece of depth 0."""
    pieces: list[Run] = []
    depths: list[int] = []
    last: list[int] = []
    for run in runs.runs:
        if run.parent < 0:
            pieces.append(run)
            depths.append(0)
        for start in range(run.start, run.end, tokens):
            parent = last[run.parent] if start == run.start else len(pieces) - 1
            pieces.append(Run(start, min(start + tokens, run.end), parent))
            depths.append(depths[parent] + 1)
        last.append(len(pieces) - 1)
    return pieces, depths, last


@torch.inference_mode(False)
def _on_host(runs: Runs, cut: Cut, has_initial: bool) -> Schedule:
    pieces, depths, last = _pieces(runs, cut.tokens)
    order = sorted(range(len(pieces)), key=depths.__getitem__)
    roots, order = order[: runs.roots], order[runs.roots :]
    spans = [list(x) for _, x in groupby(order, depths.__getitem__)] if cut.one_wave else [order]
    batches = [x[i : i + cut.pieces] for x in spans for i in range(0, len(x), cut.pieces)]
    last_read = {pieces[i].parent: at for at, batch in enumerate(batches) for i in batch}
    finals: dict[int, list[int]] = {}
    for place, run in enumerate(runs.finals):
        finals.setdefault(last[run], []).append(place)

    slot = {root: i if has_initial else 0 for i, root in enumerate(roots)}
    slots = reserved = len(roots) if has_initial else 1
    free: list[int] = []
    stages = []
    for at, batch in enumerate(batches):
        parents = [pieces[i].parent for i in batch]
        outside = set(parents) - set(batch)
        imports = {s: n for n, s in enumerate(sorted({slot[i] for i in outside}))}
        state = {i: imports[slot[i]] for i in outside}
        state |= {i: len(imports) + n for n, i in enumerate(batch)}
        sources = [state[i] for i in parents]
        free += sorted(slot[i] for i in outside if last_read[i] == at and slot[i] >= reserved)
        exported = [n for n, i in enumerate(batch) if last_read.get(i, at) > at]
        for n in exported:
            if not free:
                free.append(slots)
                slots += 1
            slot[batch[n]] = free.pop()
        finished = [(place, n) for n, i in enumerate(batch) for place in finals.get(i, ())]
        lengths = [pieces[i].end - pieces[i].start for i in batch]
        width, bounds = max(lengths), _table([0, *accumulate(lengths)])
        stages.append(
            Stage(
                lengths,
                _waves([depths[i] for i in batch], sources),
                host_bounds=bounds,
                rows=_ranges([pieces[i].start for i in batch], lengths),
                places=_ranges([n * width for n in range(len(batch))], lengths),
                bounds=bounds,
                sources=_table(sources),
                imports=_table(list(imports)),
                exports=_table([slot[batch[n]] for n in exported]),
                exported=_table(exported),
                finals=_table([place for place, _ in finished]),
                finished=_table([n for _, n in finished]),
            )
        )
    unchanged = [(place, slot[root]) for root in roots for place in finals.get(root, ())]
    return Schedule(
        stages, slots, _table([x for x, _ in unchanged]), _table([x for _, x in unchanged])
    )


def _waves(depths: list[int], sources: list[int]) -> list[Wave]:
    waves, start = [], 0
    for _, same in groupby(depths):
        end = start + len(list(same))
        waves.append(Wave(slice(start, end), len(set(sources[start:end])) < end - start))
        start = end
    return waves


def _table(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def _ranges(starts: list[int], lengths: list[int]) -> Tensor:
    """`range(start, start + length)` for each pair, end to end."""
    sizes = _table(lengths)
    shifts = _table(starts) - (sizes.cumsum(0) - sizes)
    return torch.arange(sum(lengths), device="cpu") + shifts.repeat_interleave(sizes)


def _uploaded(plan: Schedule, device: torch.device) -> Schedule:
    """`plan` with its tables on `device`, in one transfer."""
    tables = [plan.root_finals, plan.root_slots, *(x for stage in plan.stages for x in stage[3:])]
    with torch.inference_mode(False):
        moved = iter(upload(torch.cat(tables), device).split([len(x) for x in tables]))
    root_finals, root_slots = next(moved), next(moved)
    stages = [Stage(*s[:3], *(next(moved) for _ in s[3:])) for s in plan.stages]
    return Schedule(stages, plan.slots, root_finals, root_slots)
