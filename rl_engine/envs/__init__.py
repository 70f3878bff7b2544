"""Batched environments and their transforms.

The names load on first use, because env worker processes import this package and not torch.
"""

from typing import TYPE_CHECKING

from rl_engine.lazy import loader

if TYPE_CHECKING:
    from rl_engine.envs import spaces
    from rl_engine.envs.agents.teams import AgentSpaces
    from rl_engine.envs.config import AgentEnvConfig, EnvConfig
    from rl_engine.envs.conformance import check
    from rl_engine.envs.episode_stats import EpisodeTally
    from rl_engine.envs.factory import make
    from rl_engine.envs.pipeline import ObservationPipeline, pipeline_state, wrap
    from rl_engine.envs.protocol import Env, Step
    from rl_engine.envs.transforms import (
        ClipRewards,
        EpisodeStatistics,
        FrameSkip,
        FrameStack,
        NormalizeObservations,
        NormalizeRewards,
        RescaleActions,
        ScaleRewards,
        StepLimit,
        Transform,
    )

__all__ = [
    "AgentEnvConfig",
    "AgentSpaces",
    "ClipRewards",
    "Env",
    "EnvConfig",
    "EpisodeStatistics",
    "EpisodeTally",
    "FrameSkip",
    "FrameStack",
    "NormalizeObservations",
    "NormalizeRewards",
    "ObservationPipeline",
    "RescaleActions",
    "ScaleRewards",
    "Step",
    "StepLimit",
    "Transform",
    "check",
    "make",
    "pipeline_state",
    "spaces",
    "wrap",
]

__getattr__ = loader(
    __name__,
    {
        "conformance": ["check"],
        "factory": ["make"],
        "pipeline": ["ObservationPipeline", "pipeline_state", "wrap"],
        "episode_stats": ["EpisodeTally"],
        "agents.teams": ["AgentSpaces"],
        "config": ["AgentEnvConfig", "EnvConfig"],
        "protocol": ["Env", "Step"],
        "spaces": ["spaces"],
        "transforms": [
            "ClipRewards",
            "EpisodeStatistics",
            "FrameSkip",
            "FrameStack",
            "NormalizeObservations",
            "NormalizeRewards",
            "RescaleActions",
            "ScaleRewards",
            "StepLimit",
            "Transform",
        ],
    },
)
