"""The base class of transforms, which wrap an env and save their state with its own."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine.envs.protocol import Env, Step
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply


class Transform:
    """An env that wraps another, and passes everything through.

    A subclass overrides `step`, and whichever of `begin`, `save` and `load` it needs. Its state is
    saved under the name of its class.
    """

    state_space: Any
    spaces: Any
    """Set only around an env with several agents, as are `teams`, `agents` and `turn_based`."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.name = getattr(env, "name", type(env).__name__)
        self.native: bool = getattr(env, "native", False)
        self.num_envs, self.device = env.num_envs, torch.device(env.device)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        for name in ("state_space", "spaces", "teams", "agents", "turn_based"):
            if hasattr(env, name):
                setattr(self, name, getattr(env, name))
        if hasattr(env, "restart"):
            self.restart = self._restart

    def begin(self, step: Step) -> Step:
        """Transform the result of a reset, restart or load. `step.starts` marks new episodes."""
        return step

    def save(self) -> dict[str, Any]:
        """Return a copy of this transform's own state."""
        return {}

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what `save` gave. Its tensors may be on any device."""

    def step(self, actions: Nested) -> Step:
        return self.env.step(actions)

    def reset(self, seed: int | None = None) -> Step:
        return self.begin(self.env.reset(seed))

    def _restart(self, rows: Tensor) -> Step:
        return self.begin(self.env.restart(rows))  # type: ignore[attr-defined]

    def state_dict(self) -> dict[str, Any]:
        return {"env": self.env.state_dict(), type(self).__name__: self.save()}

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        kind = type(self).__name__
        if kind not in state:
            raise UserError(f"the saved state of {self.name} is not that of an env under {kind}")
        step = self.env.load_state_dict(state["env"])
        self.load(state[kind])
        return self.begin(step)

    def render(self) -> Any:
        if not hasattr(self.env, "render"):
            raise UserError(f"env {self.name} has no render()")
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _zeros(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.num_envs, dtype=dtype, device=self.device)


def where_rows(rows: Tensor, marked: Nested, others: Nested) -> Nested:
    """Return new [B, ...] tensors, from `marked` where the [B] bool `rows` is true."""
    return apply(lambda a, b: torch.where(rows.view(-1, *[1] * (a.ndim - 1)), a, b), marked, others)


def check_positive(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise UserError(f"{name} must be a finite number above 0, got {value!r}")
    return float(value)


def check_count(name: str, value: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise UserError(f"{name} must be an integer of at least 1, got {value!r}")
    return int(value)
