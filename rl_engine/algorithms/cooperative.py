"""What MAT, VDN and QMIX share: their common settings, the team's reward and an env check."""

from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import AlgorithmConfig
from rl_engine.envs import AgentSpaces
from rl_engine.errors import UserError
from rl_engine.nested import named_leaves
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


Config = TypeVar("Config", bound=CooperativeConfig)


def team_rewards(rewards: Tensor, present: Tensor, how: str) -> Tensor:
    """Reduce rewards `[..., A]` to `[...]`, by the "mean" or "sum" over the present agents."""
    total = rewards.where(present, 0.0).sum(-1)
    return total if how == "sum" else total / present.sum(-1).clamp(min=1)


def checked(config: Any, kind: type[Config]) -> Config:
    config = kind() if config is None else config
    if not isinstance(config, kind):
        raise UserError(f"config must be a {kind.__name__}; got {config!r}")
    return config


def check_parallel(spaces: AgentSpaces, algorithm: str) -> None:
    """Raise if the agents take turns."""
    if spaces.turn_based:
        first, *others = (agent for members in spaces.teams.values() for agent in members)
        company = f" with {others[0]!r}" if others else ""
        raise UserError(
            f"{algorithm} needs agents that act at the same time, but {first!r} takes turns"
            f"{company}. Use the env's parallel form if it has one, or mappo, ippo or self-play"
        )


def optimizer_of(
    network: torch.nn.Module, config: CooperativeConfig, horizon: int | None
) -> tuple[nn.Optimizer, nn.Schedule]:
    """The schedule counts env steps."""
    c = config
    if horizon is None and c.schedule != "constant":
        raise UserError(f"the {c.schedule} schedule needs a horizon, in env steps")
    schedule = nn.Schedule(
        peak=c.lr, horizon=horizon or 1, decay=c.schedule, final_fraction=c.final_lr_fraction
    )
    parameters = network.named_parameters()
    optimizer = nn.Optimizer(parameters, schedule, eps=c.adam_eps, max_grad_norm=c.max_grad_norm)
    return optimizer, schedule


def diverged(given: dict[str, Any], when: str) -> nn.NonFiniteGradientError:
    """`given` holds what the env gave, to look for the cause in."""
    bad = [name for name, x in named_leaves(given, "").items() if not x.isfinite().all()]
    cause = "Lower the learning rate, or scale the observations and rewards"
    return nn.NonFiniteGradientError(
        f"the loss or its gradient is not finite {when}, and such a step is not applied. "
        f"{f'The {bad[0]} hold NaN or infinity' if bad else cause}"
    )
