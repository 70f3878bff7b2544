"""Networks, action distributions and the optimiser step."""

from rl_engine.nn.agent_values import MonotonicMixer
from rl_engine.nn.autoregressive import AutoregressiveHead
from rl_engine.nn.config import NetworkConfig
from rl_engine.nn.encoder import Encoder
from rl_engine.nn.entities import EncodedEntities, EntityEncoder, PointerHead
from rl_engine.nn.head import ActionHead
from rl_engine.nn.layers import CNN, MLP, Memory, orthogonal_init
from rl_engine.nn.networks import Actor, ActorCritic
from rl_engine.nn.optimizer import (
    NonFiniteGradientError,
    Optimizer,
    Schedule,
    clip_gradients,
    hard_update,
    soft_update,
)
from rl_engine.nn.values import (
    ValueConfig,
    ValueHead,
    categorical_loss,
    project_distribution,
    quantile_loss,
    td_loss,
)

__all__ = [
    "CNN",
    "MLP",
    "ActionHead",
    "Actor",
    "ActorCritic",
    "AutoregressiveHead",
    "EncodedEntities",
    "Encoder",
    "EntityEncoder",
    "Memory",
    "MonotonicMixer",
    "NetworkConfig",
    "NonFiniteGradientError",
    "Optimizer",
    "PointerHead",
    "Schedule",
    "ValueConfig",
    "ValueHead",
    "categorical_loss",
    "clip_gradients",
    "hard_update",
    "orthogonal_init",
    "project_distribution",
    "quantile_loss",
    "soft_update",
    "td_loss",
]
