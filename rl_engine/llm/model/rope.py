"""Rotary embeddings that depend on the longest sequence of a call: `dynamic` and `longrope`.

Up to a threshold they have one fixed rotation, and past it `longrope` has a second. Sequences that
get the same fixed rotation can be packed together. A packed pass is told which one it has, since
its own positions could not tell, and reading them would wait for the device.
"""

import copy
import inspect
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.model.patching import Forwards


def threshold_of(model: Any) -> int | None:
    """Return the length past which the rotary embedding depends on the longest sequence, if any."""
    config = model.config.get_text_config()
    thresholds = [
        config.max_position_embeddings
        if "dynamic" in part["rope_type"]
        else part["original_max_position_embeddings"]
        for part in _parameters(config)
        if "dynamic" in part["rope_type"] or {"long_factor", "long_mscale"} & part.keys()
    ]
    return min(thresholds, default=None)


def is_longrope(model: Any) -> bool:
    """Return whether the config names one fixed rotation for sequences past the threshold."""
    parts = _parameters(model.config.get_text_config())
    return len(parts) == 1 and parts[0]["rope_type"] == "longrope"


class FixedRotations:
    """Replacements for a model's rotary modules that give one of its fixed rotations."""

    def __init__(self, model: Any) -> None:
        threshold = threshold_of(model)
        modules = [m for m in model.get_decoder().modules() if hasattr(m, "rope_type")]
        self._short = {m: _fixed(m, 0) for m in modules if threshold or _rebuilds(m)}
        self._long: Forwards = {}
        if threshold and is_longrope(model):
            long = {m: _fixed(m, threshold) for m in modules}
            self._long = long if all(own.is_exact() for own in long.values()) else {}

    @property
    def has_long(self) -> bool:
        """Whether sequences past the threshold have a fixed rotation too."""
        return bool(self._long)

    def forwards(self, *, long: bool) -> Forwards:
        """Return the replacements for a packed pass."""
        return self._long if long else self._short


class _Fixed:
    """The `forward` of a rotary module that has seen the position `farthest`, and then no other."""

    def __init__(self, module: nn.Module, farthest: int) -> None:
        self._module, self._farthest = module, farthest
        self._forward = inspect.unwrap(type(module).forward)  # The wrappers choose the rotation.
        self._copies: dict[Any, nn.Module] = {}

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        key = x.device, args, *kwargs.items()
        if key not in self._copies:
            own = self._copy().to(x.device)
            farthest = torch.full_like(position_ids[..., :1], self._farthest)
            type(own).forward(own, x, farthest, *args, **kwargs)
            self._copies[key] = own
        return self._forward(self._copies[key], x, position_ids, *args, **kwargs)

    def is_exact(self) -> bool:
        """Return whether near positions get the rotation that they get beside the farthest."""
        x, positions = torch.zeros(1, 3, 2), torch.tensor([[1, 2, self._farthest]])
        try:
            own = self._copy().cpu()
            expected = tree_leaves(type(own).forward(own, x, positions))
            actual = tree_leaves(self(x[:, :2], positions[:, :2]))
            return all(torch.equal(a, b[:, :2]) for a, b in zip(actual, expected, strict=True))
        except PROBE_FAILURES:
            return False

    def _copy(self) -> nn.Module:
        with torch.inference_mode(False):
            return copy.deepcopy(self._module)


class _Kept(_Fixed):
    """Keeps the frequencies and the scale of a module that makes them on the host in each call.

    Phi-MoE's does, and uploading them would wait for the device.
    """

    def __init__(self, module: Any, farthest: int) -> None:
        super().__init__(module, farthest)
        own: Any = self._copy().cpu()
        cos, _ = type(own).forward(own, torch.zeros(1), torch.tensor([[0, farthest]]))
        self._scale = float(cos[0, 0, 0])
        self._frequencies = {cos.device: own.rope_init_fn(own.config)[0].float().repeat(2)}

    def __call__(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if x.device not in self._frequencies:
            self._frequencies[x.device] = next(iter(self._frequencies.values())).to(x.device)
        angles = position_ids[..., None].float() * self._frequencies[x.device]
        return tuple((table * self._scale).to(x.dtype) for table in (angles.cos(), angles.sin()))


def _rebuilds(module: nn.Module) -> bool:
    return "rope_init_fn" in inspect.unwrap(type(module).forward).__code__.co_names


def _fixed(module: nn.Module, farthest: int) -> _Fixed:
    with suppress(*PROBE_FAILURES):
        if _rebuilds(module) and (kept := _Kept(module, farthest)).is_exact():
            return kept
    return _Fixed(module, farthest)


def _parameters(config: Any) -> list[dict[str, Any]]:
    """Return the one set of rotary parameters, or that of each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [x for x in (rope, *rope.values()) if isinstance(x, dict) and "rope_type" in x]
