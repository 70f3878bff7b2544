"""What a trainer asks of the other processes that may sample and score for it."""

from typing import Any, Protocol

from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.policy import Policy
from rl_engine.llm.rewards.scoring import RewardCaller, Rewards
from rl_engine.llm.rollout.protocol import Rollout


class Workers(Protocol):
    """Either method may return None, and the trainer then does that work itself."""

    @property
    def description(self) -> dict[str, Any]:
        """Their settings, for `config.json`."""
        ...

    def rewards(self, rewards: Rewards, config: RolloutConfig) -> RewardCaller | None:
        """Called first, before the model loads."""
        ...

    def rollout(self, policy: Policy, tokenizer: Any, config: RolloutConfig) -> Rollout | None: ...
