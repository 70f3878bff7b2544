"""The settings of a run of VDN or QMIX beyond the algorithm's own. Nothing here loads torch."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal

from rl_engine.loops import OffPolicyConfig
from rl_engine.replay.buffer import ReplayConfig
from rl_engine.settings import MayChange, Needs, Settings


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
        self.whole()

    def whole(self) -> ReplayConfig:
        return ReplayConfig(**dataclasses.asdict(self))
