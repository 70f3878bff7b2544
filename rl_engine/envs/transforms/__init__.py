"""Envs that wrap other envs. Each saves its state with the inner env's, and waits for no device."""

from rl_engine.envs.transforms.actions import RescaleActions
from rl_engine.envs.transforms.episodes import EpisodeStatistics, FrameSkip, StepLimit
from rl_engine.envs.transforms.normalization import NormalizeObservations
from rl_engine.envs.transforms.rewards import ClipRewards, NormalizeRewards, ScaleRewards
from rl_engine.envs.transforms.stacking import FrameStack
from rl_engine.envs.transforms.transform import Transform
