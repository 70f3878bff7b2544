"""Wraps a user's own module, which is either an encoder or the whole network."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.spaces import leaf_spaces, nest
from rl_engine.user_code import describe, load_object

ModuleSource: TypeAlias = nn.Module | Callable[..., nn.Module] | str
"""A module, a factory that takes up to the observation and action spaces, or `file.py:factory`."""


class UserModule(nn.Module):
    """A user's module, with checks on what it returns.

    It gives features `[N, features]`. If the module is the `whole` network, the result is its
    policy outputs followed by the value. Weights that the caller already holds are copied, so
    training never changes them.
    """

    def __init__(
        self, source: ModuleSource, observation_space: Space[Any], action_space: Space[Any]
    ) -> None:
        super().__init__()
        self.module, is_new = _make(source, observation_space, action_space)
        self._name = type(self.module).__name__
        if not is_new:
            self.module = self.checked_copy(observation_space)
        # A stray squeeze() shows only with one row, and a fixed batch size only with another.
        results = {rows: _probe(self.module, observation_space, rows) for rows in (2, 1, 3)}
        first = results[2][0]
        self.whole = len(results[2]) == 2
        for rows, parts in results.items():
            shapes = [list(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in parts]
            wanted = [rows, first.shape[1]] if getattr(first, "ndim", 0) == 2 else None
            # The value of a lone row may have been squeezed to a scalar, which does no harm.
            values = [[rows]], [[rows, 1]], *[[[]]] * (rows == 1)
            if shapes[0] != wanted or shapes[1:] not in (values if self.whole else ([],)):
                raise UserError(
                    f"{self._name} must return features [N, F], or policy outputs [N, W] and "
                    f"values [N]; for N = {rows} it returned {' and '.join(map(str, shapes))}"
                )
        self.features = first.shape[1] + self.whole
        if self.whole and not first.requires_grad and not torch.is_inference_mode_enabled():
            raise UserError(
                f"the policy outputs of {self._name} carry no gradient, so it cannot learn. Are "
                "they detached, or its weights frozen?"
            )

    def forward(self, observations: Nested) -> Tensor:
        try:
            result = self.module(observations)
        except Exception as error:
            raise UserError(f"the module {self._name} raised {describe(error)}") from error
        return (torch.column_stack(tuple(result)) if self.whole else result).float()

    def checked_copy(self, observation_space: Space[Any]) -> nn.Module:
        """Return a deep copy of the module. Raises if that would use the original's weights."""
        try:
            copied = copy.deepcopy(self.module)
        except Exception as error:
            raise UserError(
                f"the module {self._name} must be copied, and copy.deepcopy raised "
                f"{describe(error)}. Give a function that builds a new one"
            ) from error
        results = _probe(copied, observation_space, 2)
        sums = [x.sum() for x in results if isinstance(x, Tensor) and x.requires_grad]
        originals = [p for p in self.module.parameters() if p.requires_grad and not is_lazy(p)]
        gradients = sums and originals and torch.autograd.grad(sums, originals, allow_unused=True)
        if any(x is not None for x in gradients or ()):
            raise UserError(
                f"the module {self._name} must be copied, and its copy still uses the original's "
                "weights. Does it call a layer through a lambda or a closure? Use a method instead"
            )
        return copied


def _probe(module: nn.Module, space: Space[Any], rows: int) -> list[Any]:
    """Run the module on `rows` example observations, and return its one or two results."""
    device = next((p.device for p in module.parameters()), "cpu")
    leaves = ((path, _example(leaf, rows).to(device)) for path, leaf in leaf_spaces(space))
    try:
        with torch.enable_grad():
            result = module.eval()(nest(leaves))
    except Exception as error:
        raise UserError(
            f"{type(module).__name__} failed on a batch of {rows} observations of {space}: "
            f"{describe(error)}"
        ) from error
    return list(result) if isinstance(result, tuple | list) and len(result) == 2 else [result]


def _make(source: Any, observed: Space[Any], actions: Space[Any]) -> tuple[nn.Module, bool]:
    """Return the module, and whether it is new. A factory may return or reuse an old one."""
    if isinstance(source, str):
        source = load_object(source, "module")
    if isinstance(source, nn.Module):
        return source, False
    if not callable(source):
        raise UserError(
            f"module must be an nn.Module or a function that makes one; got {type(source).__name__}"
        )
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.signature(source).parameters.values()
    wanted = sum(p.kind in kinds and p.default is p.empty for p in parameters)
    name = getattr(source, "__name__", repr(source))
    if wanted > 2:
        raise UserError(
            f"{name} may need the observation space and the action space, but needs {wanted} "
            "arguments"
        )
    created: list[Tensor] = []
    try:
        with register_module_parameter_registration_hook(lambda _, __, p: created.append(p)):
            made = source(*(observed, actions)[:wanted])
    except Exception as error:
        raise UserError(f"module {name}: making it raised {describe(error)}") from error
    if not isinstance(made, nn.Module):
        raise UserError(f"{name} must return an nn.Module; got {type(made).__name__}")
    held: list[Tensor] = [*made.parameters()] or [*made.buffers()]
    return made, {*map(id, held)} <= {*map(id, created)}


def _example(space: Space[Any], rows: int) -> Tensor:
    """Return example observations, in the dtype that envs give."""
    zeros = np.zeros((rows, *(space.shape or ())), np.int64)
    if not isinstance(space, spaces.Box):
        return torch.tensor(zeros + getattr(space, "start", 0))
    x = torch.tensor(np.clip(zeros, space.low, space.high).astype(space.dtype))
    return x if x.dtype == torch.uint8 else x.float()
