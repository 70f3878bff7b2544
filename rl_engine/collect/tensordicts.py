"""Converts batches to and from `TensorDict`. Every tensor is shared, not copied."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves

if TYPE_CHECKING:
    from tensordict import TensorDict

_TORCHRL_NAMES: dict[str, Any] = {
    "observations": "observation",
    "actions": "action",
    "logprobs": "action_log_prob",
    "action_masks": "action_mask",
    "next_observations": ("next", "observation"),
    "next_action_masks": ("next", "action_mask"),
}
_TORCHRL_COLUMNS: dict[str, Any] = {
    "starts": "is_init",
    "rewards": ("next", "reward"),
    "terminated": ("next", "terminated"),
    "truncated": ("next", "truncated"),
}


def to_tensordict(batch: Mapping[str, Nested]) -> "TensorDict":
    """Return a `TensorDict` with the same keys, and a batch size of `[T, B]`."""
    try:
        from tensordict import TensorDict
    except ModuleNotFoundError as error:
        raise UserError("this needs the tensordict package: pip install tensordict") from error
    return TensorDict(apply(lambda x: x, batch), batch_size=leaves(batch)[0].shape[:2])


def from_tensordict(batch: Any) -> dict[str, Nested]:
    """Return plain dicts with the same keys. A TorchRL batch gets our names and `[T, B]` back."""
    if "next" not in batch.keys():  # noqa: SIM118 (a TensorDict iterates over rows)
        return apply(lambda x: x, batch)
    if batch.ndim not in (1, 2):
        raise UserError(f"a TorchRL batch must be [T] or [B, T]; got {list(batch.shape)}")
    batch = (batch if batch.ndim == 2 else batch.unsqueeze(0)).transpose(0, 1)
    ours = {}
    for name, key in (_TORCHRL_NAMES | _TORCHRL_COLUMNS).items():
        if (x := batch.get(key, None)) is not None:
            ours[name] = x.squeeze(-1) if name in _TORCHRL_COLUMNS else x
    others = batch.exclude("next", *_TORCHRL_NAMES.values(), *_TORCHRL_COLUMNS.values())
    return apply(lambda x: x, {**others, **ours})


def to_torchrl(batch: Mapping[str, Nested]) -> "TensorDict":
    """Return a batch as TorchRL's collectors give it: `[B, T]`, with its names.

    Only `("next", "done")` is a new tensor.
    """
    theirs = to_tensordict(batch)
    for name, key in _TORCHRL_NAMES.items():
        if name in batch:
            theirs[key] = theirs.pop(name)
    for name, key in _TORCHRL_COLUMNS.items():
        if name in batch:
            theirs[key] = theirs.pop(name).unsqueeze(-1)
    theirs["next", "done"] = theirs["next", "terminated"] | theirs["next", "truncated"]
    return theirs.transpose(0, 1).refine_names(None, "time")
