"""The settings of a replay buffer."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rl_engine.settings import MayChange, Needs, Settings


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Settings):
    """What is kept, where, and how it is sampled."""

    buffer_size: MayChange[int] = 1_000_000
    """The transitions to keep, over all envs. An episode's final observation counts as one."""
    buffer_on: MayChange[Literal["memory", "device", "disk"]] = "memory"
    """Where they are kept: main memory, the networks' device, or a memory-mapped file."""
    n_step: int = 1
    """The rewards that a sample sums before it bootstraps."""
    prioritized: bool = False
    """Sample transitions by the size of their last error, where otherwise all are alike."""
    priority_alpha: Annotated[float, Needs("prioritized")] = 0.6
    """The power of the error that a priority is. 0 is uniform."""
    priority_beta: Annotated[float, Needs("prioritized")] = 0.4
    """How far the loss's weights undo that preference at first. It rises to 1 over the run."""
    priority_eps: Annotated[float, Needs("prioritized")] = 1e-6
    """Added to each error, so that every transition can be drawn again."""
    hindsight: Literal["none", "future", "final", "episode"] = "none"
    """In a goal env, swap the goal for one that the episode reached: later, last or ever."""
    hindsight_share: Annotated[float, Needs("hindsight")] = 0.8
    """The share of samples that get such a goal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "buffer_size", "n_step")
        self._at_least(0, "priority_alpha", "priority_eps")
        self._fraction("priority_beta", "hindsight_share")
