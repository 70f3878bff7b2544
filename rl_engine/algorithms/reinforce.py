"""REINFORCE (Williams, 1992): the policy gradient from the returns of whole episodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rl_engine import ops
from rl_engine.algorithms.actor_critic import ActorCriticConfig, PolicyGradient
from rl_engine.algorithms.rollouts import Batch, estimate_values
from rl_engine.nested import apply
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class REINFORCEConfig(ActorCriticConfig):
    """REINFORCE's settings."""

    rollout_steps: int = 32
    """Steps of each env between looks at whether they have all ended an episode."""
    lr: ChangeIsReported[float] = 3e-3
    """Adam's learning rate."""
    normalize_advantages: bool = True
    """Standardise the advantages of each gradient step."""
    baseline: bool = True
    """Learn a value for each state, and subtract it from the return."""
    max_wait_steps: int = 2000
    """After this many steps of each env, learn from unfinished episodes as if they were cut off."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_wait_steps")
        self._require("privileged", self.baseline or not self.privileged, "unset with no baseline")


class REINFORCE(PolicyGradient[REINFORCEConfig]):
    """Keeps batches until every env has ended an episode, then takes one gradient step.

    The steps after each env's last end are dropped, since their returns would come from the next
    policy. An episode that is cut off goes on with the baseline's value, or with 0 without one.
    """

    _config_type = REINFORCEConfig
    _waiting: tuple[Batch, ...] = ()

    @staticmethod
    def _has_critic(config: REINFORCEConfig) -> bool:
        return config.baseline

    def _learn(self, batch: Batch) -> dict[str, float]:
        c = self.config
        if self._waiting and "starts" in batch:  # An env that was made anew never ends its episode.
            last = self._waiting[-1]
            last["truncated"][-1] |= batch["starts"][0] & ~last["terminated"][-1]
        self._waiting += (apply(torch.clone, batch),)
        ended = torch.cat([part["terminated"] | part["truncated"] for part in self._waiting])
        overdue = len(ended) >= c.max_wait_steps
        if not overdue and not ended.any(0).all():
            return {}
        batch, self._waiting = apply(lambda *x: torch.cat(x), *self._waiting), ()
        finished = ended.flip(0).cumsum(0).flip(0) > 0
        mask = (finished | overdue) & batch.get("valid", True)
        values = next_values = torch.zeros_like(batch["rewards"])
        if c.baseline:
            values, next_values = estimate_values(self.network, batch)
        advantages, returns = ops.gae(
            batch["rewards"],
            values,
            dim=0,
            gamma=c.gamma,
            lam=1.0,
            next_values=next_values,
            terminated=batch["terminated"],
            truncated=batch["truncated"],
            mask=mask,
        )
        targets = returns if c.baseline else None
        rows = self._rows(batch, advantages=advantages, returns=targets, mask=mask)
        self._step_on_all(rows, batch)
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "waiting": list(self._waiting)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._waiting = tuple(apply(lambda x: x.to(self.device), b) for b in state["waiting"])
