"""Envs around envs. Each saves its state with that of the env inside, and waits for no device."""

from rl_engine.envs.transforms.actions import RescaleActions
from rl_engine.envs.transforms.episodes import EpisodeStatistics, FrameSkip, StepLimit
from rl_engine.envs.transforms.normalization import NormalizeObservations
from rl_engine.envs.transforms.rewards import ClipRewards, NormalizeRewards, ScaleRewards
from rl_engine.envs.transforms.stacking import FrameStack
from rl_engine.envs.transforms.transform import Transform
