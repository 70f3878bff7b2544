"""Replay buffers: stored experience and the ways to sample it. `Replay` joins the other parts."""

from rl_engine.replay.buffer import Replay, ReplayConfig
from rl_engine.replay.hindsight import Hindsight
from rl_engine.replay.readers import Sequences, Transitions
from rl_engine.replay.ring import Ring
from rl_engine.replay.samplers import PrioritizedSampler, UniformSampler
from rl_engine.replay.storage import Storage
from rl_engine.replay.sum_tree import SumTree
from rl_engine.replay.teams import TeamReplay

__all__ = [
    "Hindsight",
    "PrioritizedSampler",
    "Replay",
    "ReplayConfig",
    "Ring",
    "Sequences",
    "Storage",
    "SumTree",
    "TeamReplay",
    "Transitions",
    "UniformSampler",
]
