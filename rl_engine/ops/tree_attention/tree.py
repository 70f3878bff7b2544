"""The tree of segments and the settings that the attention kernels of every back end take."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.upload import capturing, upload


class Heads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


class Scoring(NamedTuple):
    scale: float
    window: int  # 0 is none
    softcap: float  # 0 is none


class TreeSegment(NamedTuple):
    start: int
    end: int
    parent: int
    position: int  # of its first token, along the path from its root


class SegmentTree:
    """A checked tree of segments. All layers of a model share one, and so its cached tables."""

    def __init__(self, offsets: tuple[int, ...], parents: tuple[int, ...], tokens: int) -> None:
        self._tables: dict[object, list[Tensor]] = {}
        with torch.inference_mode(False):
            check.offsets(torch.tensor(offsets, dtype=torch.int64, device="cpu"), tokens)
            self.segments: list[TreeSegment] = []
            for i, parent in enumerate(parents):
                if not -1 <= parent < i:
                    raise ValueError(
                        f"parents must hold -1 or an earlier segment; got {parent} at index {i}"
                    )
                above = self.segments[parent] if parent >= 0 else TreeSegment(0, 0, -1, 0)
                position = above.position + above.end - above.start
                self.segments.append(TreeSegment(offsets[i], offsets[i + 1], parent, position))
            self.table = torch.tensor(self.segments, dtype=torch.int64, device="cpu").view(-1, 4)

    def cached(
        self, name: object, device: torch.device, build: Callable[[], Sequence[Tensor]]
    ) -> list[Tensor]:
        """The host tensors that `build` makes from this tree, on `device`."""
        if name not in self._tables:
            self._tables[name] = list(build())
        if device.type != "cuda" or capturing(device):  # A graph must hold its own copy.
            return [upload(x, device) for x in self._tables[name]]
        key = name, torch.cuda.current_stream(device)
        if key not in self._tables:
            self._tables[key] = [upload(x, device) for x in self._tables[name]]
        return self._tables[key]

    def path(self, segment: TreeSegment) -> Iterator[TreeSegment]:
        """The segment and then its ancestors, nearest first."""
        yield segment
        while segment.parent >= 0:
            yield (segment := self.segments[segment.parent])


_cached_tree = functools.lru_cache(maxsize=16)(SegmentTree)


def tree_of(offsets: Tensor, parents: Tensor | None, tokens: int) -> SegmentTree:
    above = (-1,) * (len(offsets) - 1) if parents is None else tuple(parents.tolist())
    return _cached_tree(tuple(offsets.tolist()), above, tokens)
