"""Settings of a run in an env, whatever its algorithm."""

from dataclasses import dataclass
from typing import Annotated

from rl_engine.datasets.dataset import anchored
from rl_engine.runs.trackers import TRACKERS
from rl_engine.settings import ChangeIsReported, MayChange, MayMove, Needs, Settings


@dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    """How long a run is, where it trains, and how it is watched and saved."""

    steps: MayChange[int] = 100_000
    """Env steps in the whole run, over all envs; rounded up to whole rollouts."""
    schedule_steps: MayChange[int | None] = None
    """Env steps that the schedules run over; by default the steps that a run starts with."""
    seed: int = 0
    """Seeds the networks, the actions, the envs and the global generators."""
    device: ChangeIsReported[str] = "auto"
    """A torch device such as cpu or cuda:1; auto is the device of the env's tensors."""
    stop_at_return: MayChange[float | None] = None
    """End early once episode_return, a mean of at least 20 episodes, reaches this."""

    eval_every: MayChange[int] = 0
    """Env steps between evaluations, which keep the best policy; with 0 there are none."""
    eval_episodes: MayChange[int] = 10
    """Episodes in each of those evaluations."""
    eval_max_steps: MayChange[int] = 10_000
    """An evaluation cuts an episode short after this many steps."""

    checkpoint_every: MayChange[int | None] = None
    """Env steps between checkpoints; by default a minute. With 0, only at the end or a stop."""
    keep_checkpoints: MayChange[int] = 2
    """How many of the newest checkpoints stay."""
    report_to: MayChange[tuple[str, ...]] = ()
    """Also send the metrics to wandb or mlflow, as their own environment variables direct."""

    def __post_init__(self) -> None:
        if isinstance(self.report_to, str):
            object.__setattr__(self, "report_to", (self.report_to,))
        super().__post_init__()
        self._require("report_to", {*self.report_to} <= {*TRACKERS}, " or ".join(TRACKERS))
        self._at_least(1, "steps", "schedule_steps", "keep_checkpoints")
        self._at_least(1, "eval_episodes", "eval_max_steps")
        self._at_least(0, "seed", "eval_every", "checkpoint_every")


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(Settings):
    """How much is learned from replay for each env step, and how often it is reported."""

    batch_size: int = 256
    """Transitions in each update."""
    updates_per_step: float = 1.0
    """Updates for each env step after learning_starts, over all envs; 0.25 is one in four."""
    log_every: MayChange[int] = 250
    """Env steps between lines of metrics, which hold the means of the updates between them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "batch_size", "log_every")
        self._above(0, "updates_per_step")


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
