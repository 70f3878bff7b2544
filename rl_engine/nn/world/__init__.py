"""The parts of a world model and of learning in its imagination, after Hafner et al. (2025)."""

from rl_engine.nn.world.layers import BlockGRU, NormedMLP, TwoHot, symexp, symlog
from rl_engine.nn.world.model import Stream, WorldModel, as_stream
from rl_engine.nn.world.observations import ObservationDecoder, ObservationEncoder
from rl_engine.nn.world.policy import LatentPolicy
from rl_engine.nn.world.returns import ReturnNormalizer, actor_loss, critic_loss, lambda_returns
from rl_engine.nn.world.rssm import RSSM, Observed, kl_loss, sample_one_hot, unimix

__all__ = [
    "RSSM",
    "BlockGRU",
    "LatentPolicy",
    "NormedMLP",
    "ObservationDecoder",
    "ObservationEncoder",
    "Observed",
    "ReturnNormalizer",
    "Stream",
    "TwoHot",
    "WorldModel",
    "actor_loss",
    "as_stream",
    "critic_loss",
    "kl_loss",
    "lambda_returns",
    "sample_one_hot",
    "symexp",
    "symlog",
    "unimix",
]
