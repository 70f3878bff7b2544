"""Converts Gymnasium spaces to and from JSON, and their values to and from tensors.

A tensor holds the space's own values, `Discrete.start` included. A Box is float32, or uint8 if that
is its dtype; choices and bits are int64. A Dict is a dict, and a Tuple a dict keyed "0", "1", ...
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_engine.envs import masking, space_layout
from rl_engine.envs.space_layout import EnvError, check_supported
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves

__all__ = ["check_supported", "from_json", "masks_to_tensors", "to_json", "to_numpy", "to_tensors"]

Device = torch.device | str | None
Findings = list[tuple[str, torch.Tensor]]


def to_json(space: Space[Any]) -> dict[str, Any]:
    """Describe a space in strict JSON values. `from_json` restores it, with its parts in order."""
    check_supported(space)
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, to_json(x)] for key, x in space.spaces.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(x) for x in space.spaces]}
    dtype = np.dtype(space.dtype).name
    if isinstance(space, Box):
        shape, low, high = list(space.shape), _bound(space.low), _bound(space.high)
        return {"type": "Box", "shape": shape, "dtype": dtype, "low": low, "high": high}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, MultiDiscrete):
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}
    assert isinstance(space, MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}


def _bound(values: np.ndarray) -> Any:
    """Return a bound as JSON: one number if all are equal, and infinities as text."""
    flat = values.reshape(-1)
    same = (flat == flat[0]).all()
    items = [x if np.isfinite(x) else str(x) for x in (flat[:1] if same else flat).tolist()]
    return items[0] if same else items


def from_json(saved: Mapping[str, Any]) -> Space[Any]:
    """Make the space that `to_json` described."""
    try:
        return _from_json(saved)
    except (LookupError, TypeError, ValueError, AssertionError, OverflowError) as error:
        raise UserError(f"{saved!r:.200} does not describe a space: {error!r}") from None


def _from_json(saved: Mapping[str, Any]) -> Space[Any]:
    match saved["type"]:
        case "Dict":
            return Dict([(key, _from_json(part)) for key, part in saved["spaces"]])
        case "Tuple":
            return Tuple([_from_json(part) for part in saved["spaces"]])
        case "Box":
            shape, dtype = tuple(saved["shape"]), np.dtype(saved["dtype"])
            low, high = (_read_bound(saved[side], shape, dtype) for side in ("low", "high"))
            return Box(low, high, shape, dtype.type)
        case "Discrete":
            # Older Gymnasium has no such argument, and only this dtype.
            extra = {} if saved["dtype"] == "int64" else {"dtype": saved["dtype"]}
            return Discrete(saved["n"], start=saved["start"], **extra)
        case "MultiDiscrete":
            return MultiDiscrete(saved["nvec"], saved["dtype"], start=saved["start"])
        case "MultiBinary":
            return MultiBinary(saved["n"])
    raise ValueError(f"unknown type {saved['type']!r}")


def _read_bound(saved: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    if not isinstance(saved, list):
        return np.full(shape, float(saved) if isinstance(saved, str) else saved, dtype)
    return np.array([float(x) if isinstance(x, str) else x for x in saved], dtype).reshape(shape)


def to_tensors(
    space: Space[Any], values: Any, device: Device = None, *, name: str = "observations"
) -> Nested:
    """Convert a batch of arrays, lists or tensors to [B, ...] tensors, which may share memory."""
    try:
        tensors = batch_of(space, values, device, name)
    except EnvError as error:
        raise UserError(f"got {error}") from None
    if len(sizes := {len(x) for x in leaves(tensors)}) > 1:
        raise UserError(f"the parts of {name} have different batch sizes: {sorted(sizes)}")
    return tensors


def batch_of(
    space: Space[Any], values: Any, device: Device, name: str, late: Findings | None = None
) -> Nested:
    """Like `to_tensors`, but raise `EnvError`, for callers that add the env's name.

    With `late`, values on a device are not read. The check that they fit their dtype is appended to
    that list instead.
    """
    if (named := space_layout.parts(space)) is not None:
        given = {key: space_layout.part_of(space, values, key, name) for key in named}
        return {
            key: batch_of(part, given[key], device, f"{name}.{key}", late)
            for key, part in named.items()
        }
    dtype, shape = space_layout.dtype_name(space), space.shape or ()
    if not isinstance(values, torch.Tensor):
        array = space_layout.numbers(values, space, f"a batch of {name}")
        values = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
    elif limits := space_layout.limits_for(
        _numpy_dtype(values.dtype), space_layout.holding_dtype(space)
    ):
        exact = values.detach().double() if values.is_floating_point() else values
        if late is None or values.is_cpu:
            space_layout.numbers(exact, space, f"a batch of {name}")
        else:
            exact = exact.double()
            fits = (exact >= float(limits[0])) & (exact <= float(limits[1]))
            if np.dtype(space.dtype).kind != "f":
                fits &= exact == exact.round()
            late.append((f"{name} that the dtype {space.dtype} cannot hold", fits))
    if values.is_complex():
        raise EnvError(f"{name} that are complex numbers")
    if values.ndim == 0 or values.shape[1:] != shape:
        wanted = ", ".join(map(str, ("batch", *shape)))
        raise EnvError(f"{name} of shape {list(values.shape)}, where {space} needs [{wanted}]")
    return (values.detach() if values.requires_grad else values).to(device, getattr(torch, dtype))


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """Return a NumPy dtype that holds every value of a torch dtype."""
    return np.dtype("float64" if dtype.is_floating_point else str(dtype).removeprefix("torch."))


def to_numpy(space: Space[Any], values: Nested) -> Any:
    """Convert [B, ...] tensors to new arrays in the space's own dtype, nested as the space is."""
    return space_layout.as_given(
        space, values, lambda leaf, x: space_layout.in_own_dtype(leaf, x.numpy(force=True))
    )


def masks_to_tensors(space: Space[Any], masks: Any, device: Device = None) -> Nested | None:
    """Convert a batch of masks for an action space to the form of `Step.action_masks`.

    It also takes Gymnasium's forms. For MultiDiscrete that is a tuple of one [B, n] mask for each
    choice. For MultiBinary it is [B, bits], where 0 or 1 fixes the bit and 2 leaves it free.
    """
    try:
        masks = masking.from_info(space, masks, "masks")
        flat = masking.flatten(space, masks, (_batch_size(space, masks),), "masks")
    except EnvError as error:
        raise UserError(f"got {error}") from None
    return None if flat is None else apply(lambda x: torch.as_tensor(x, device=device), flat)


def _batch_size(space: Space[Any], masks: Any) -> int:
    if (named := space_layout.parts(space)) is not None and isinstance(
        masks, Mapping | tuple | list
    ):
        given = masks.items() if isinstance(masks, Mapping) else zip(named, masks, strict=False)
        return max((_batch_size(named[key], x) for key, x in given if key in named), default=0)
    while isinstance(space, MultiDiscrete) and isinstance(masks, tuple) and masks:
        masks = masks[0]
    if hasattr(masks, "shape"):  # A mask with no batch axis counts as 1, and is refused later.
        return masks.shape[0] if len(masks.shape) > 1 else 1
    return len(masks) if isinstance(masks, tuple | list) else 0
