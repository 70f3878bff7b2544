"""Choose how samples are divided into micro-batches: packed, padded, or each by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from rl_engine.errors import UserError
from rl_engine.llm.model.batching import (
    MicroBatch,
    Places,
    Row,
    padded_batches,
    padded_row_batches,
    rows_within,
    unique_tokens,
)
from rl_engine.llm.model.packing import Run, packed_batch, packed_batches, packed_runs
from rl_engine.llm.samples import Sample

_Layout = Literal["packed", "packed long", "padded"]
"""The second has the rotation that the model gives to sequences past its `rope_threshold`."""


@dataclass(frozen=True)
class Batcher:
    """Makes the micro-batches of one rank, of at most `budget` tokens where it can."""

    budget: int
    device: torch.device
    packs: bool
    sharded: bool
    rope_threshold: int | None
    """A sequence longer than this changes the rotation of those batched with it."""
    packs_long: bool
    """Whether all such sequences have the same rotation."""
    follows_rotation: bool
    """Whether a token is trained with the rotation that suits the text before it alone."""

    def batches(
        self, places: Places, rows: Sequence[Row] | None, apart: bool = False
    ) -> Iterator[MicroBatch]:
        """Yield micro-batches that keep each of `rows` whole. `apart` is from `must_run_apart`."""
        for layout, own, own_rows in self._by_layout(places, rows, apart):
            if layout == "padded":
                yield from self._padded(own, own_rows, apart)
            else:
                yield from _rotated(self._packed(own, own_rows), layout)

    def runs(self, places: Places) -> Iterator[Run]:
        """Yield the micro-batches of `places`, in a run of their own where they share a prompt."""
        for layout, own, _ in self._by_layout(places, None, apart=False):
            if layout == "padded":
                yield Run(self._padded(own, None, apart=False))
            else:
                for batches, shared in packed_runs(own, self.budget, self.device):
                    yield Run(_rotated(batches, layout), shared)

    def must_run_apart(self, rows: Sequence[Row] | None) -> bool:
        """Under FSDP, if one row needs a pass for each sample, all do, so ranks stay in step."""
        if not (rows and self.sharded and any(map(self._changes_rope, rows))):
            return False
        if len({len(row) for row in rows}) > 1:
            raise UserError(
                f"this model's rotary embedding changes past {self.rope_threshold} tokens, so with "
                "--parallel fsdp keep rows that give several samples within that"
            )
        return True

    def _by_layout(
        self, places: Places, rows: Sequence[Row] | None, apart: bool
    ) -> Iterator[tuple[_Layout, Places, Sequence[Row] | None]]:
        """Divide samples, or rows that must stay whole, into those that can share passes."""
        if apart or not self.packs or self.rope_threshold is None:
            yield "packed" if self.packs and not apart else "padded", places, rows
            return
        alike: dict[_Layout, list[Row]] = {}
        for row in ([sample] for sample in places) if rows is None else rows:
            first, *others = {self._layout_of(sample, self.rope_threshold) for sample in row}
            alike.setdefault("padded" if others else first, []).append(row)
        for layout, own in alike.items():
            yield layout, {s: places[s] for row in own for s in row}, rows and own

    def _layout_of(self, sample: Sample, threshold: int) -> _Layout:
        if len(sample.ids) <= threshold:
            return "packed"
        crosses = self.follows_rotation and any(sample.loss_mask[: threshold + 1])
        return "packed long" if self.packs_long and not crosses else "padded"

    def _packed(self, places: Places, rows: Sequence[Row] | None) -> Iterator[MicroBatch]:
        budget, device = self.budget, self.device
        if rows is None:
            return packed_batches(places, budget, device)
        parts = (sorted(x, key=unique_tokens, reverse=True) for x in rows_within(rows, budget))
        return (packed_batch({s: places[s] for row in x for s in row}, device) for x in parts)

    def _padded(
        self, places: Places, rows: Sequence[Row] | None, apart: bool
    ) -> Iterator[MicroBatch]:
        budget, device = self.budget, self.device
        if rows is None:
            return padded_batches(places, budget, device, self.rope_threshold)

        def is_split(row: Row) -> bool:
            if self.sharded:
                return apart
            widest = max(len(sample.ids) for sample in row) - 1
            return widest * len(row) > budget or self._changes_rope(row)

        return padded_row_batches(places, rows, budget, device, is_split, self.rope_threshold)

    def _changes_rope(self, row: Row) -> bool:
        threshold = self.rope_threshold
        return threshold is not None and any(len(sample.ids) > threshold for sample in row)


def _rotated(batches: Iterator[MicroBatch], layout: _Layout) -> Iterator[MicroBatch]:
    for batch in batches:
        if batch.tree is not None and layout == "packed long":
            batch.tree = batch.tree._replace(long_rope=True)
        yield batch
