"""Settings of PPO for several agents. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Literal

from rl_engine.algorithms.config import ActorCriticConfig
from rl_engine.settings import ChangeIsReported, MayMove


@dataclass(frozen=True, kw_only=True)
class _TeamPPOConfig(ActorCriticConfig):
    critic: Literal["auto", "separate"] = "auto"
    """The critic always has a network and an optimiser of its own."""
    module: MayMove[str | None] = None
    """file.py:factory, which makes your own encoder for each actor."""
    lr: ChangeIsReported[float] = 7e-4
    """Adam's learning rate."""
    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""
    share_parameters: bool = True
    """The agents of a team have one actor and one critic, where otherwise each has its own."""
    agent_ids: bool = True
    """A shared network is told which agent it serves, so that they can take different roles."""
    normalize_values: bool = True
    """The critic learns returns that are standardised by their running mean and variance."""
    critic_lr: ChangeIsReported[float | None] = None
    """The critic's learning rate, if it is not lr."""
    minibatch_size: int = 256
    """Steps of single agents in each gradient step."""
    epochs: int = 5
    """Passes over each rollout."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    clip: float | None = 0.2
    """A policy gains nothing by moving a probability ratio further than this from 1."""
    dual_clip: float | None = None
    """The largest ratio that a negative advantage is multiplied by."""
    value_clip: float | None = None
    """The critic gains nothing by moving further than this, after any value normalisation."""
    target_kl: float | None = None
    """End a policy's update when a minibatch's divergence exceeds 1.5 times this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "minibatch_size", "epochs")
        self._at_least(0, "critic_lr")
        self._above(0, "clip", "value_clip", "target_kl")
        self._above(1, "dual_clip")
        self._fraction("gae_lambda")


@dataclass(frozen=True, kw_only=True)
class IPPOConfig(_TeamPPOConfig):
    """IPPO's settings."""


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig(_TeamPPOConfig):
    """MAPPO's settings."""
