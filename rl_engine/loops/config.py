"""Settings of a run in an env, whatever its algorithm. Nothing here loads torch."""

from dataclasses import dataclass

from rl_engine.settings import ChangeIsReported, MayChange, Settings

FIRST_SEED = 1_000_000  # of an evaluation's episodes: far from the seeds that people train with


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

    def __post_init__(self) -> None:
        super().__post_init__()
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
class RecordConfig(Settings):
    """Which episodes `record` plays."""

    episodes: int = 100
    """How many."""
    seed: int = 0
    """Episode i has this seed plus i."""
    stochastic: bool = False
    """Draw the actions, rather than take the likeliest."""
    random_episodes: float = 0.0
    """The share of the episodes in which every action is uniformly random."""
    random_actions: float = 0.0
    """In the others, the chance that an action is."""
    max_steps: int = 10_000
    """An episode is truncated after this many steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "episodes", "max_steps")
        self._at_least(0, "seed")
        self._require("seed", self.seed < 2**62, "below 2**62")
        self._fraction("random_episodes", "random_actions")


@dataclass(frozen=True, kw_only=True)
class Trial(Settings):
    """The keywords of `evaluate`, checked."""

    episodes: int
    seed: int
    deterministic: bool
    max_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "episodes", "max_steps")
        self._at_least(0, "seed")
        self._require("seed", self.seed < 2**62, "below 2**62")
