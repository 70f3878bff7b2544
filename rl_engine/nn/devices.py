"""Moves steps and batches between an env's device and the networks'.

An `act` returns its tensors on the env's device, so a collector's batch is there too. An `update`
takes a batch from any device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.nested import Nested, apply


class ActInputs(NamedTuple):
    """The fields of an env's `Step` that acting reads."""

    observations: Nested
    starts: Tensor
    action_masks: Nested | None
    acting: Tensor | None = None


def to_device(tree: Nested, device: torch.device) -> Nested:
    """Move the tensors of `tree` to `device`. Those that are already there are not copied."""
    return apply(lambda x: x.to(device) if isinstance(x, Tensor) else x, tree)


def inputs_on(device: torch.device, step: Any) -> ActInputs:
    """Return the fields of `step` that acting reads, on `device`."""
    fields = (getattr(step, name, None) for name in ActInputs._fields)
    return ActInputs._make(to_device(x, device) for x in fields)


def act_on(device: torch.device, act: Callable[[Any], Nested], step: Any) -> Nested:
    """Call `act`, whose networks are on `device`, and return its result on the env's device."""
    home = step.starts.device
    if home == device:
        return act(step)
    return to_device(act(inputs_on(device, step)), home)


def batch_on(device: torch.device, batch: Nested) -> Nested:
    """Move `batch` to `device`.

    To save time, a batch whose rewards are on the CPU is taken to be entirely on the CPU.
    """
    if device.type == "cpu" and getattr(batch.get("rewards", None), "is_cpu", False):
        return batch
    return to_device(batch, device)
