"""Transforms of rewards. `Step.raw_rewards` keeps the env's own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms.moments import (
    Moments,
    as_contiguous,
    extension_for,
    inverse_deviation,
)
from rl_engine.envs.transforms.transform import Transform, check_positive
from rl_engine.errors import UserError
from rl_engine.nested import Nested


def _with_rewards(step: Step, rewards: Tensor) -> Step:
    raw = step.rewards if step.raw_rewards is None else step.raw_rewards
    return step._replace(rewards=rewards, raw_rewards=raw)


class ScaleRewards(Transform):
    """Multiplies rewards by `scale`."""

    def __init__(self, env: Env, scale: float) -> None:
        super().__init__(env)
        self._scale = torch.tensor(check_positive("scale", scale), dtype=torch.float32)

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        return _with_rewards(step, step.rewards * self._scale)

    def begin(self, step: Step) -> Step:
        return _with_rewards(step, step.rewards)


class ClipRewards(Transform):
    """Keeps rewards within +-`limit`."""

    def __init__(self, env: Env, limit: float) -> None:
        super().__init__(env)
        self._limit = check_positive("limit", limit)

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        return _with_rewards(step, step.rewards.clamp(-self._limit, self._limit))

    def begin(self, step: Step) -> Step:
        return _with_rewards(step, step.rewards)


class NormalizeRewards(Transform):
    """Divides rewards by the running standard deviation of the discounted return so far.

    The result stays within +-`clip`, since the first returns have hardly any spread. The statistics
    move while `training` is true.
    """

    def __init__(self, env: Env, gamma: float, clip: float = 10.0) -> None:
        super().__init__(env)
        if not 0 <= gamma <= 1:
            raise UserError(f"gamma must be between 0 and 1, got {gamma!r}")
        self.training = True
        self.moments = Moments((), self.device)
        self._gamma, self._clip = gamma, check_positive("clip", clip)
        self._returns, self._out = self._zeros(torch.float64), self._zeros(torch.float32)
        self._native = None
        if extension := extension_for(self.device):
            arrays = self.moments.arrays(returns=self._returns, out=self._out)
            self._native = extension.RewardScaler(arrays, self.num_envs, gamma, self._clip)

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        if self.training and self.moments.warming_up:
            self._warm_up(step.rewards)
        if self._native is None:
            self._returns.mul_(self._gamma).add_(step.rewards)
            if self.training:
                self._returns.copy_(self.moments.merge(self._returns, step.valid))
            self._returns.masked_fill_(step.starts, 0)
            scaled = step.rewards * inverse_deviation(self.moments.var)
            return _with_rewards(step, scaled.clamp_(-self._clip, self._clip))
        shape = (self.num_envs,)
        rewards = as_contiguous(step.rewards, torch.float32, shape)
        starts = as_contiguous(step.starts, torch.bool, shape)
        valid = None if step.valid is None else as_contiguous(step.valid, torch.bool, shape)
        rows = 0 if valid is None else valid.data_ptr()
        self._native.run(rewards.data_ptr(), starts.data_ptr(), self.training, rows)
        return _with_rewards(step, self._out)

    def _warm_up(self, rewards: Tensor) -> None:
        """Compare the first returns with the next rewards, since an outlier would stay in them."""
        if (distorted := self.moments.warm_up(rewards)) is not None:
            self._returns.masked_fill_(distorted, 0)

    def begin(self, step: Step) -> Step:
        self._returns.masked_fill_(step.starts, 0)
        return _with_rewards(step, step.rewards)

    def save(self) -> dict[str, Any]:
        return self.moments.state_dict() | {"returns": self._returns.clone()}

    def load(self, state: Mapping[str, Any]) -> None:
        self.moments.load_state_dict(state)
        self._returns.copy_(state["returns"])
