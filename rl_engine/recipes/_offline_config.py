"""Settings of a run that learns from data or a teacher, and of one that starts from another."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rl_engine.datasets.dataset import anchored
from rl_engine.loops import RunConfig
from rl_engine.settings import MayChange, MayMove, Needs, Settings


@dataclass(frozen=True, kw_only=True)
class OfflineRunConfig(RunConfig):
    """How long a run is, where it trains, and how it is watched and saved."""

    steps: MayChange[int] = 100_000
    """Updates in the whole run."""
    schedule_steps: MayChange[int | None] = None
    """Updates that the schedules run over; by default the steps that a run starts with."""
    eval_every: MayChange[int] = 5000
    """Updates between evaluations, which keep the best policy; with 0 there are none."""
    eval_episodes: MayChange[int] = 20
    """Episodes in each of those evaluations."""
    checkpoint_every: MayChange[int | None] = None
    """Updates between checkpoints; by default a minute. With 0, only at the end or a stop."""


@dataclass(frozen=True, kw_only=True)
class BatchesConfig(Settings):
    """What an update learns from, and how often it is reported."""

    batch_size: int = 256
    """Steps in each update."""
    log_every: MayChange[int] = 250
    """Updates between lines of metrics, which hold their means."""
    buffer_on: MayChange[Literal["memory", "device", "disk"]] = "memory"
    """Where the data is kept: main memory, the networks' device, or a memory-mapped file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "batch_size", "log_every")


@dataclass(frozen=True, kw_only=True)
class TransitionsConfig(BatchesConfig):
    """What an update learns from, and how often it is reported."""

    n_step: int = 1
    """The rewards that a sample sums before it bootstraps. Later ones are the data's policy's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "n_step")


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(Settings):
    """Distillation: learn a policy's distribution, in place of recorded actions."""

    teacher: MayMove[str | None] = None
    """A run's folder. It is asked about the states in the data, or else in the student's own."""
    teacher_best: Annotated[bool, Needs("teacher")] = False
    """Take the best policy of that run's periodic evaluations."""
    teacher_temperature: Annotated[float | None, Needs("teacher")] = None
    """Below 1 this sharpens its distribution. By default 1, or 0.01 for the values of DQN."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "teacher", anchored(self.teacher))
        super().__post_init__()
        self._require("teacher", self.teacher != "", "a run's folder")
        self._above(0, "teacher_temperature")


@dataclass(frozen=True, kw_only=True)
class StartConfig(Settings):
    """Where the policy starts."""

    init_from: MayMove[str | None] = None
    """A run's folder. Start with its networks; in the same env, its task's settings carry over."""
    init_best: bool = False
    """Take the best policy of that run's periodic evaluations."""
    keep_std: Annotated[bool, Needs("init_from")] = True
    """Take that policy's std too. Giving log_std_init turns this off."""
    keep_critic: bool = True
    """Take that run's critic too, where it has the same shape and values the same returns."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "init_from", anchored(self.init_from))
        super().__post_init__()
        self._require("init_from", self.init_from != "", "a run's folder")
        self._require(
            "init_best", bool(self.init_from) or not self.init_best, "used with init_from"
        )
