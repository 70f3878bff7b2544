"""The settings of a run that replays sequences. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Literal

from rl_engine.loops import OffPolicyConfig
from rl_engine.settings import MayChange, Settings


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
