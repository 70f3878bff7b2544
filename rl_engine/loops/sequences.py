"""Off-policy loops that replay sequences of steps: those of one agent, or of a whole team."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from rl_engine.collect import BonusConfig
from rl_engine.loops.config import OffPolicyConfig
from rl_engine.loops.loop import Loop
from rl_engine.loops.off_policy_loop import OffPolicy
from rl_engine.replay import ReplayConfig, TeamReplay
from rl_engine.settings import MayChange, Needs, Settings


@dataclass(frozen=True, kw_only=True)
class SequenceUpdatesConfig(OffPolicyConfig):
    """How much is learned from replay for each env step, and how often it is reported."""

    batch_size: int = 16
    """Sequences in each update."""
    updates_per_step: float = 0.0625
    """Updates for each env step after learning_starts, over all envs; 0.25 is one in four."""


@dataclass(frozen=True, kw_only=True)
class SequenceReplayConfig(Settings):
    """What is kept, where, and how much of it is read at a time."""

    sequence_length: int = 32
    """Steps in each sequence, which is as far back as the model learns to remember."""
    buffer_size: MayChange[int] = 1_000_000
    """The transitions to keep, over all envs. An episode's final observation counts as one."""
    buffer_on: MayChange[Literal["memory", "device", "disk"]] = "memory"
    """Where they are kept: main memory, the networks' device, or a memory-mapped file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "sequence_length", "buffer_size")


class Sequences(OffPolicy):
    """Gives `update` sequences of `sequence_length` steps, as a world model needs."""

    sections: ClassVar[Mapping[str, type]] = {
        "updates": SequenceUpdatesConfig,
        "replay": SequenceReplayConfig,
        "bonus": BonusConfig,
    }
    collects_remotely = False

    def sample(self, count: int, progress: float) -> Any:
        return self.replay.sample_sequences(count, self.settings["sequence_length"])


@dataclass(frozen=True, kw_only=True)
class TeamUpdatesConfig(OffPolicyConfig):
    """How much is learned from replay for each env step, and how often it is reported."""

    batch_size: int = 32
    """Sequences in each update."""
    updates_per_step: float = 0.03125
    """Updates for each env step after learning_starts, over all envs; 0.25 is one in four."""
    log_every: MayChange[int] = 1000
    """Env steps between lines of metrics, which hold the means of the updates between them."""


@dataclass(frozen=True, kw_only=True)
class TeamReplayConfig(Settings):
    """What is kept, where, and how it is sampled."""

    buffer_size: MayChange[int] = 100_000
    """The env steps to keep, each with all agents. An episode's final observation counts as one."""
    buffer_on: MayChange[Literal["memory", "device", "disk"]] = "memory"
    """Where they are kept: main memory, the networks' device, or a memory-mapped file."""
    prioritized: bool = False
    """Sample sequences by the size of their last errors, where otherwise all are alike."""
    priority_alpha: Annotated[float, Needs("prioritized")] = 0.6
    """The power of the error that a priority is. 0 is uniform."""
    priority_beta: Annotated[float, Needs("prioritized")] = 0.4
    """How far the loss's weights undo that preference at first. It rises to 1 over the run."""
    priority_eps: Annotated[float, Needs("prioritized")] = 1e-6
    """Added to each error, so that every sequence can be drawn again."""

    def __post_init__(self) -> None:
        super().__post_init__()
        ReplayConfig(**dataclasses.asdict(self))  # for its checks


class TeamSequences(OffPolicy):
    """Gives `update` sequences of a whole team's steps: `burn_in`, then `sequence_length`."""

    sections: ClassVar[Mapping[str, type]] = {
        "updates": TeamUpdatesConfig,
        "replay": TeamReplayConfig,
    }
    collects_remotely = False

    def build(self) -> None:
        Loop.build(self)  # A team's replay holds its observations as the networks see them.

    def make_replay(self) -> TeamReplay:
        options = self.replay_options() | {"gamma": self.settings["gamma"]}
        return TeamReplay(self.replay_config(), lambda: self.collector.latest, **options)

    def sample(self, count: int, progress: float) -> Any:
        length = self.settings["burn_in"] + self.settings["sequence_length"]
        return self.replay.sample_sequences(count, length, progress)
