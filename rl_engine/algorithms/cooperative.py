"""What MAT, VDN and QMIX share: their common settings, the team's reward and an env check."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from rl_engine.algorithms.algorithm import AlgorithmConfig
from rl_engine.envs import AgentSpaces
from rl_engine.errors import UserError
from rl_engine.settings import ChangeIsReported, MayMove


@dataclass(frozen=True, kw_only=True)
class CooperativeConfig(AlgorithmConfig):
    """The settings of every algorithm whose agents learn as one team."""

    team_reward: Literal["mean", "sum"] = "mean"
    """How the rewards of the present agents are combined into the team's reward."""
    agent_ids: bool = True
    """Tell agents that share a network which of them each one is."""
    module: MayMove[str | None] = None
    """file.py:factory, which makes your own encoder of an agent's observations."""
    gamma: float = 0.99
    """The discount."""
    lr: ChangeIsReported[float] = 5e-4
    """Adam's learning rate."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of the learning rate that is left at the end."""
    adam_eps: float = 1e-5
    """Adam's epsilon."""
    max_grad_norm: float | None = 10.0
    """The gradient is scaled down to this norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "lr")
        self._above(0, "adam_eps", "max_grad_norm")
        self._fraction("gamma", "final_lr_fraction")


def team_rewards(rewards: Tensor, present: Tensor, how: str) -> Tensor:
    """Reduce rewards `[..., A]` to `[...]`, by the "mean" or "sum" over the present agents."""
    total = rewards.where(present, 0.0).sum(-1)
    return total if how == "sum" else total / present.sum(-1).clamp(min=1)


def check_parallel(spaces: AgentSpaces, algorithm: str) -> None:
    """Raise if the agents take turns."""
    if spaces.turn_based:
        first, *others = (agent for members in spaces.teams.values() for agent in members)
        company = f" with {others[0]!r}" if others else ""
        raise UserError(
            f"{algorithm} needs agents that act at the same time, but {first!r} takes turns"
            f"{company}. Use the env's parallel form if it has one, or mappo, ippo or self-play"
        )
