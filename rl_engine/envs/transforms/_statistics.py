"""The returns and lengths of episodes, kept step by step on the env's device."""

from collections.abc import Mapping
from typing import Any

import torch

from rl_engine._nested import Nested
from rl_engine.envs._tally import advance
from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms._transform import Transform


class EpisodeStatistics(Transform):
    """Counts raw rewards, wherever it stands among the transforms.

    `returns` and `lengths` are [B] tensors for each row's latest whole episode, so after a step
    they belong to the rows that it ended. `episodes` is each row's count.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        # The return, the length and a 1: under way, of the latest episode, and summed over all.
        self._table = torch.zeros(3, 3, self.num_envs, dtype=torch.float64, device=self.device)
        self._running, self._latest, self._totals = self._table
        self._return, self._length, ones = self._running
        self._so_far = self._running[:2]
        ones.fill_(1)

    @property
    def returns(self) -> torch.Tensor:
        return self._latest[0].clone()

    @property
    def lengths(self) -> torch.Tensor:
        return self._latest[1].long()

    @property
    def episodes(self) -> torch.Tensor:
        return self._totals[2].long()

    def summary(self) -> dict[str, Any]:
        """The count, mean return and mean length of all episodes so far. Waits for the device."""
        returns, lengths, count = self._totals.sum(1).tolist()
        return {
            "episodes": int(count),
            "mean_return": returns / count if count else None,
            "mean_length": lengths / count if count else None,
        }

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        returns, ended = advance(self._return, step)
        self._return.copy_(returns)
        self._length += 1 if step.valid is None else step.valid
        torch.where(ended, self._running, self._latest, out=self._latest)
        self._totals.addcmul_(self._running, ended)
        self._so_far.masked_fill_(ended, 0)
        return step

    def begin(self, step: Step) -> Step:
        self._so_far.masked_fill_(step.starts, 0)
        return step

    def save(self) -> dict[str, Any]:
        return {"table": self._table.clone()}

    def load(self, state: Mapping[str, Any]) -> None:
        self._table.copy_(state["table"])
