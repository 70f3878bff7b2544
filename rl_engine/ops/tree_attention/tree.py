"""The tree of segments and the settings that the attention kernels of every back end take."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.upload import capturing, upload

T = TypeVar("T")

_MAX_PLANS = 64  # to a tree; a pass needs a few, but a scale may differ in every call


class Heads(NamedTuple):
    """The inputs that have gradients, or those gradients.

    For the gradient of `sinks` `[Hq]`, a back end gives each query's term of it, `[N, Hq]`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None = None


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
    """A checked tree of segments. All layers of a model share one, and so its tables and plans."""

    def __init__(self, offsets: tuple[int, ...], parents: tuple[int, ...], tokens: int) -> None:
        self._tables: dict[object, list[Tensor]] = {}
        self._plans: dict[Hashable, Any] = {}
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
        self.longest_path = max((s.position + s.end - s.start for s in self.segments), default=0)

    def planned(self, key: Hashable, build: Callable[[], T]) -> T:
        """What `build` derives from this tree and from `key`, which it is asked for only once."""
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = build()
        return plan

    def cached(
        self, name: object, device: torch.device, build: Callable[[], Sequence[Tensor]]
    ) -> list[Tensor]:
        """The host tensors that `build` makes from this tree, on `device`."""
        if name not in self._tables:
            self._tables[name] = list(build())
        place = lasting_place(device)
        if place is None:
            return [upload(x, device) for x in self._tables[name]]
        key = name, place
        if key not in self._tables:
            self._tables[key] = [upload(x, device) for x in self._tables[name]]
        return self._tables[key]

    def path(self, segment: TreeSegment) -> Iterator[TreeSegment]:
        """The segment and then its ancestors, nearest first."""
        yield segment
        while segment.parent >= 0:
            yield (segment := self.segments[segment.parent])


def lasting_place(device: torch.device) -> Hashable | None:
    """A key for the work that may reuse a table that is uploaded now: that of the same stream.

    It is None while a CUDA graph is captured, since a graph must hold its own copy.
    """
    if device.type != "cuda":
        return device
    return None if capturing(device) else (device, torch._C._cuda_getCurrentRawStream(device.index))


_cached_tree = functools.lru_cache(maxsize=16)(SegmentTree)


def tree_of(offsets: Tensor, parents: Tensor | None, tokens: int) -> SegmentTree:
    """The tree that these tensors describe now.

    It is found by their values. A tensor's version counter would miss an edit through NumPy.
    """
    bounds = tuple(offsets.tolist())
    above = (-1,) * (len(bounds) - 1) if parents is None else tuple(parents.tolist())
    return _cached_tree(bounds, above, tokens)
