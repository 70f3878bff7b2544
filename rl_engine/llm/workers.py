"""What a trainer asks of the other processes that may sample and score for it."""

from typing import Any, Protocol

from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rewards.scoring import RewardCaller, Rewards
from rl_engine.llm.rollout.protocol import Rollout


class Workers(Protocol):
    """Other processes that sample or score. Where a method returns None, the trainer does it."""

    @property
    def description(self) -> dict[str, Any]:
        """Their settings, for `config.json`."""
        ...

    def rewards(self, rewards: Rewards, config: RolloutConfig) -> RewardCaller | None:
        """Return what calls the rewards. This comes first, before the model loads."""
        ...

    def rollout(
        self, policy: LanguagePolicy, tokenizer: Any, config: RolloutConfig
    ) -> Rollout | None: ...
