"""The keys, shapes and dtypes of a replay buffer's batches, and how frames join into stacks."""

import math
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.nested import Nested, is_branch
from rl_engine.replay import checks
from rl_engine.replay.storage import bits

Key = tuple[Any, ...]
"""The path to a leaf of a nested batch."""

FLAGS = ("terminated", "truncated", "starts", "valid")
_REQUIRED = ("observations", "next_observations", "rewards", "terminated", "truncated")
_PAIRED = ("observations", "action_masks")
_RESERVED = ("discounts", "weights", "indices")
_CONVERTED = {("rewards",): torch.float32} | {(name,): torch.bool for name in FLAGS}


class Column(NamedTuple):
    """A leaf of the batch that the ring stores."""

    key: Key
    shape: tuple[int, ...]
    """The shape of one step's value as it is added and sampled, with all its frames."""
    dtype: torch.dtype
    frames: int
    axis: int
    """The axis of `shape` that the frames are joined along."""

    @property
    def next_key(self) -> Key | None:
        return (f"next_{self.key[0]}", *self.key[1:]) if self.key[0] in _PAIRED else None

    @property
    def is_observation(self) -> bool:
        return self.key[0] == "observations"

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(n // self.frames if i == self.axis else n for i, n in enumerate(self.shape))

    def split(self, stacks: Tensor) -> Tensor:
        """Reshape [N, *shape] stacks into [N, frames, *stored_shape]."""
        if self.frames == 1:
            return stacks.unsqueeze(1)
        sizes = self.frames, self.stored_shape[self.axis]
        return stacks.unflatten(1 + self.axis, sizes).movedim(1 + self.axis, 1)

    def joined(self, frames: Tensor) -> Tensor:
        """Join frames into stacks: the inverse of `split`."""
        if self.frames == 1:
            return frames.squeeze(1)
        return frames.movedim(1, 1 + self.axis).reshape(len(frames), *self.shape)

    def slides(self, stacks: Tensor, following: Tensor) -> bool:
        """Whether each of `following` is its stack without the oldest frame, plus a new one."""
        return torch.equal(self.split(bits(stacks))[:, 1:], self.split(bits(following))[:, :-1])


class BatchLayout:
    """The leaves of `[T, lanes, ...]` batches. `inputs` has their dtypes and further axes."""

    def __init__(
        self,
        inputs: dict[Key, tuple[tuple[int, ...], torch.dtype]],
        lanes: int,
        history: int,
        axes: Mapping[Key, int],
    ) -> None:
        self.inputs, self.lanes, self.history = inputs, lanes, history
        skipped = (*FLAGS, *(f"next_{name}" for name in _PAIRED))
        self.columns = [
            Column(key, *form, history if key[0] == "observations" else 1, axes.get(key, 0))
            for key, form in inputs.items()
            if key[0] not in skipped
        ]
        self.waits = any(c.next_key and c.next_key not in inputs for c in self.columns)
        """Whether a step's next action mask only comes with the step after it."""
        self.slot_bytes = sum(math.prod(c.stored_shape) * c.dtype.itemsize for c in self.columns)
        flat = all(len(key) == 1 for key in inputs)
        self._pick = itemgetter(*(key[0] for key in inputs)) if flat else None
        self._forms: list[tuple[tuple[int, ...], torch.dtype]] = []
        self._steps = -1

    @classmethod
    def of(cls, batch: Mapping[str, Nested], history: int) -> "BatchLayout":
        """Check a first batch, and return its layout."""
        given = {key: checks.tensor(dotted(key), x) for key, x in _leaves(batch).items()}
        names = {key[0] for key in given}
        if missing := [name for name in _REQUIRED if name not in names]:
            raise UserError(f"a batch for replay needs {', '.join(missing)}; it has {list(batch)}")
        if taken := names.intersection(_RESERVED):
            raise UserError(f"a batch may not have {min(taken)!r}, which the sampler adds")
        for name in ("rewards", *FLAGS):
            if name in names and (name,) not in given:
                raise UserError(f"{name} must be a tensor, got a mapping")
        lead = given["terminated",].shape
        if len(lead) != 2 or lead[1] == 0:
            raise UserError(f"terminated must be [T, B], got {list(lead)}")
        for key, x in given.items():
            if (x.shape if key[0] in FLAGS else x.shape[:2]) != lead:
                wanted = f"[{lead[0]}, {lead[1]}{'' if key[0] in FLAGS else ', ...'}]"
                raise UserError(f"{dotted(key)} must be {wanted}, got {list(x.shape)}")
            if key[0] == "action_masks" and x.dtype is not torch.bool:
                raise UserError(f"{dotted(key)} must be torch.bool, got {x.dtype}")
        inputs = {k: (tuple(x.shape[2:]), _CONVERTED.get(k, x.dtype)) for k, x in given.items()}
        for name in _PAIRED:
            now, then = (
                {key[1:]: form for key, form in inputs.items() if key[0] == side}
                for side in (name, f"next_{name}")
            )
            if then and now != then:
                raise UserError(f"next_{name} must have the keys, shapes and dtypes of {name}")
        stacked = [key for key in given if key[0] == "observations" and history > 1]
        axes = {key: _frame_axis(key, given, history) for key in stacked}
        return cls(inputs, lead[1], history, axes)

    def addresses(self, batch: Mapping[str, Nested]) -> tuple[int, list[int]] | None:
        """Return T and the address of each input, if native code can read them all as is."""
        try:
            if self._pick is not None and len(batch) == len(self.inputs):
                given: Any = self._pick(batch)
            else:
                found = _leaves(batch)
                given = [found.pop(key) for key in self.inputs]
                if found:
                    return None
            if (steps := given[0].shape[0]) != self._steps:
                self._forms = [((steps, self.lanes, *s), t) for s, t in self.inputs.values()]
                self._steps = steps
            addresses = [
                x.data_ptr()
                for x, (shape, dtype) in zip(given, self._forms)  # noqa: B905 (`strict` is slower)
                if x.dtype is dtype and x.shape == shape and x.is_cpu and x.is_contiguous()
            ]
        except (AttributeError, IndexError, KeyError, TypeError):
            return None
        return (steps, addresses) if len(addresses) == len(given) else None

    def conformed(self, batch: Mapping[str, Nested], device: torch.device) -> dict[Key, Tensor]:
        """Check the inputs and make them contiguous: flags on the host, the rest on `device`."""
        given = _leaves(batch)
        if ("valid",) in self.inputs and isinstance(ends := given.get(("terminated",)), Tensor):
            given.setdefault(("valid",), torch.ones_like(ends))
        if changed := given.keys() ^ self.inputs.keys():
            name, key = min((dotted(key), key) for key in changed)
            had, has = ("lacked", "has") if key in given else ("had", "lacks")
            raise UserError(f"this batch {has} {name}, which the first one {had}")
        steps, tensors = checks.tensor("terminated", given["terminated",]).shape[:1], {}
        for key, (shape, dtype) in self.inputs.items():
            x, shape = checks.tensor(dotted(key), given[key]), (*steps, self.lanes, *shape)
            if x.shape != shape or (x.dtype != dtype and key not in _CONVERTED):
                raise UserError(
                    f"{dotted(key)} must be {dtype} {list(shape)}, like the first batch's; "
                    f"got {x.dtype} {list(x.shape)}"
                )
            tensors[key] = x.to("cpu" if key[0] in FLAGS else device, dtype).contiguous()
        return tensors

    def state_dict(self) -> dict[str, Any]:
        axes = {column.key: column.axis for column in self.columns}
        inputs = [
            [list(key), list(shape), str(dtype).removeprefix("torch."), axes.get(key, 0)]
            for key, (shape, dtype) in self.inputs.items()
        ]
        return {"inputs": inputs, "lanes": self.lanes, "history": self.history}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "BatchLayout":
        dtypes = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
        inputs = {tuple(k): (tuple(shape), dtypes[t]) for k, shape, t, _ in state["inputs"]}
        axes = {tuple(key): axis for key, *_, axis in state["inputs"]}
        return cls(inputs, state["lanes"], state["history"], axes)


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def nested(pairs: Iterable[tuple[Key, Any]]) -> dict[str, Nested]:
    tree: dict[str, Nested] = {}
    for (*path, last), leaf in pairs:
        branch = tree
        for name in path:
            branch = branch.setdefault(name, {})
        branch[last] = leaf
    return tree


def _leaves(batch: Nested, path: Key = ()) -> dict[Key, Any]:
    if not path and not is_branch(batch):
        raise UserError(
            f"a batch must be a mapping of names to tensors, got {type(batch).__name__}"
        )
    found: dict[Key, Any] = {}
    for name, x in batch.items():
        if type(x) is not Tensor and is_branch(x):
            found |= _leaves(x, (*path, name))
        elif x is not None:
            found[(*path, name)] = x
    return found


def not_stacks(key: Key, history: int) -> UserError:
    """Return the error for observations that are not sliding stacks of frames."""
    return UserError(
        f"with history={history}, {dotted(key)} must be stacks of {history} frames, oldest first, "
        f"and next_{dotted(key)} the same stacks moved on by one frame"
    )


def _frame_axis(key: Key, given: Mapping[Key, Tensor], history: int) -> int:
    """Find the axis that frames are joined along: the first, or for an image maybe the last.

    The data decides. If it is blank, the picture is taken to be the square pair of axes, or else
    the larger pair.
    """
    valid = given.get(("valid",), torch.ones_like(given["terminated",])).bool()
    stacks, following = (
        bits(x)[valid.to(x.device)] for x in (given[key], given[("next_observations", *key[1:])])
    )
    shape = tuple(stacks.shape[1:])
    fits = [
        axis
        for axis in ((0, 2) if len(shape) == 3 else (0,) if shape else ())
        if shape[axis] % history == 0
        and Column(key, shape, stacks.dtype, history, axis).slides(stacks, following)
    ]
    if not fits:
        raise not_stacks(key, history)
    if len(fits) == 1:
        return fits[0]
    first, last = ((a == b, min(a, b)) for a, b in (shape[1:], shape[:2]))
    return 2 if last > first else 0
