"""Settings of the off-policy algorithms. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rl_engine.collect.exploration import ExplorationConfig
from rl_engine.nn.config import LayersConfig
from rl_engine.nn.values import ValueConfig
from rl_engine.settings import ChangeIsReported, Needs


@dataclass(frozen=True, kw_only=True)
class BackupConfig(ValueConfig, LayersConfig):
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """The function between the MLP's layers."""
    gamma: float = 0.99
    """The discount."""
    lr: ChangeIsReported[float] = 3e-4
    """Adam's learning rate for the critic."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How that rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of it that is left at the end."""
    adam_eps: float = 1e-8
    """Adam's epsilon."""
    max_grad_norm: float | None = None
    """The critic's gradient is scaled down to this norm."""
    huber: bool = False
    """Huber's loss for a scalar critic, where otherwise it is the squared error."""
    tau: float = 0.005
    """How far the target networks move towards the trained ones; 1 copies them."""
    target_update_every: int | None = None
    """Updates between those moves: by default 250 if tau is 1, and else 1 or TD3's policy_delay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "target_update_every")
        self._at_least(0, "lr")
        self._above(0, "adam_eps", "max_grad_norm", "tau")
        self._fraction("gamma", "final_lr_fraction", "tau")

    @property
    def _target_period(self) -> int:
        """`target_update_every`, or its default."""
        return self.target_update_every or (250 if self.tau == 1 else self._soft_period)

    @property
    def _soft_period(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class CriticConfig(ExplorationConfig, BackupConfig):
    """Of an algorithm that collects its own steps."""

    rollout_steps: int = 1
    """Steps of each env between rounds of updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "rollout_steps")


@dataclass(frozen=True, kw_only=True)
class DQNConfig(CriticConfig):
    """DQN's settings."""

    exploration: tuple[str, ...] = ("epsilon-greedy",)
    """How actions are chosen while training. Several names are dealt out across the envs."""
    max_grad_norm: float | None = 10.0
    """The gradient is scaled down to this norm."""
    huber: bool = True
    """Huber's loss for a scalar value, where otherwise it is the squared error."""
    tau: float = 1.0
    """How far the target network moves towards the trained one; 1 copies it."""
    double: bool = False
    """The trained network picks the next action, and the target values it (van Hasselt, 2016)."""
    dueling: bool = False
    """Split each value into the state's and the action's advantage (Wang et al., 2016)."""


@dataclass(frozen=True, kw_only=True)
class ActorAndCriticsConfig(BackupConfig):
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The widths of the hidden layers of the actor and of each critic."""
    critics: int = 2
    """How many critics learn. The target is the lowest of their values."""
    target_critics: int | None = None
    """Take that lowest over this many of them, drawn anew for each update (REDQ)."""
    actor_lr: ChangeIsReported[float | None] = None
    """Adam's learning rate for the actor; by default the critic's."""
    actor_schedule: ChangeIsReported[Literal["same", "constant", "linear", "cosine"]] = "same"
    """How that rate falls over the run; by default as the critic's does."""
    actor_max_grad_norm: float | None = None
    """The actor's gradient is scaled down to this norm."""
    policy_delay: int = 1
    """Updates of the critics for each one of the actor."""
    critic_warmup: int = 0
    """Updates of the critics before the actor's first, which spare a trained actor their errors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "critics", "target_critics", "policy_delay")
        self._at_least(0, "actor_lr", "critic_warmup")
        self._above(0, "actor_max_grad_norm")
        among = self.target_critics or 1
        self._require("target_critics", among <= self.critics, f"at most critics ({self.critics})")


@dataclass(frozen=True, kw_only=True)
class DeterministicConfig(ActorAndCriticsConfig):
    lr: ChangeIsReported[float] = 1e-3
    """Adam's learning rate for the critics."""
    target_noise: float = 0.0
    """The std of noise on the next action, on a scale of -1 to 1, which smooths the target."""
    target_noise_clip: float = 0.5
    """The largest such noise."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "target_noise", "target_noise_clip")

    @property
    def _soft_period(self) -> int:
        return self.policy_delay


@dataclass(frozen=True, kw_only=True)
class DDPGConfig(DeterministicConfig, CriticConfig):
    """DDPG's settings."""

    exploration: tuple[str, ...] = ("gaussian",)
    """How actions are chosen while training. Several names are dealt out across the envs."""
    critics: int = 1
    """How many critics learn. The target is the lowest of their values."""


@dataclass(frozen=True, kw_only=True)
class TD3Config(DeterministicConfig, CriticConfig):
    """TD3's settings."""

    exploration: tuple[str, ...] = ("gaussian",)
    """How actions are chosen while training. Several names are dealt out across the envs."""
    policy_delay: int = 2
    """Updates of the critics for each one of the actor."""
    target_noise: float = 0.2
    """The std of noise on the next action, on a scale of -1 to 1, which smooths the target."""


@dataclass(frozen=True, kw_only=True)
class SoftConfig(ActorAndCriticsConfig):
    alpha: float = 1.0
    """The temperature, which weighs the entropy; with tuning, its first value."""
    tune_alpha: bool = True
    """Tune it, at the actor's learning rate, to keep the entropy near its target."""
    target_entropy: Annotated[float | None, Needs("tune_alpha", True)] = None
    """By default minus the number of real actions, or half the log of the choices allowed."""
    flow_layers: int = 0
    """RealNVP couplings between the Gaussian and the tanh."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._above(0, "alpha")
        self._at_least(0, "flow_layers")


@dataclass(frozen=True, kw_only=True)
class SACConfig(SoftConfig, CriticConfig):
    """SAC's settings."""

    exploration: tuple[str, ...] = ("policy",)
    """How actions are chosen while training. Several names are dealt out across the envs."""
