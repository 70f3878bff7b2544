"""REINFORCE (Williams, 1992): the policy gradient from the returns of whole episodes."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from rl_engine.algorithms.actor_critic import (
    STORED,
    ActorCriticConfig,
    check_finite,
    check_rollout,
    loss_options,
    make_network,
)
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.rollouts import count_steps, estimate_values, gae, loss_rows, minibatches
from rl_engine.loops import OnPolicy
from rl_engine.nested import apply
from rl_engine.nn.devices import batch_on
from rl_engine.nn.sampler import ActionSampler
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class REINFORCEConfig(ActorCriticConfig):
    """REINFORCE's settings."""

    rollout_steps: int = 32
    """Steps of each env between checks of whether every env has ended an episode."""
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


class REINFORCE(Algorithm):
    """The plain policy gradient: one gradient step each time that every env has ended an episode.

    The steps after each env's last episode end are dropped, since their returns would come from
    the next policy. A truncated episode is continued with the baseline's value, or else with 0.
    """

    Config = REINFORCEConfig
    loop = OnPolicy
    config: REINFORCEConfig
    _stored: ClassVar = STORED | {"waiting": "_waiting"}

    def build(self) -> None:
        c = self.config
        self.network = make_network(self, with_critic=c.baseline)
        self.actor = self.network.actor
        self.behavior = ActionSampler(self.network, self.make_generator("actions"))
        self._optimizer = self._make_optimizer(self.network, self._make_schedule(c.lr))
        self._gradient_step = GradientStep(self.network, self._optimizer, compiled=c.compile)
        self._shuffling = self.make_generator("minibatches")
        self._env_steps = 0
        self._waiting: list[Batch] = []

    def update(self, batch: Batch) -> dict[str, float]:
        """Add a `Collector`'s batch to those that wait, and learn from them if they are ready.

        There are no metrics until then.
        """
        c = self.config
        check_rollout(batch, c)
        batch = batch_on(self.device, batch)
        lr = self._make_schedule(c.lr)(self._env_steps + 1)
        self._env_steps += count_steps(batch)

        if self._waiting and "starts" in batch:  # An env that was recreated never ends its episode.
            last = self._waiting[-1]
            last["truncated"][-1] |= batch["starts"][0] & ~last["terminated"][-1]
        self._waiting.append(apply(torch.clone, batch))
        ended = torch.cat([part["terminated"] | part["truncated"] for part in self._waiting])
        overdue = len(ended) >= c.max_wait_steps
        if not overdue and not ended.any(0).all():
            return {}
        episodes, self._waiting = apply(lambda *x: torch.cat(x), *self._waiting), []

        values = next_values = torch.zeros_like(episodes["rewards"])
        if c.baseline:
            values, next_values = estimate_values(self.network, episodes)
        finished = ended.flip(0).cumsum(0).flip(0) > 0
        episodes["valid"] = (finished | overdue) & episodes.get("valid", True)
        advantages, returns = gae(episodes, values, next_values, c.gamma, lam=1.0)
        targets = returns if c.baseline else None
        rows = loss_rows(self.actor.head, episodes, advantages=advantages, returns=targets)
        (whole,) = minibatches(rows, values.shape, None, c.sequence_length, self._shuffling)

        self._gradient_step.begin(lr, **loss_options(c))
        self._gradient_step.evaluate(whole)
        self._gradient_step.step()

        metrics = self._gradient_step.report()
        check_finite(metrics, episodes, self.actor.head, self._env_steps)
        return metrics
