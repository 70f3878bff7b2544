"""Algorithms for envs. Each is a subclass of `Algorithm`, in one file with its config."""

from rl_engine.algorithms.a2c import A2C, A2CConfig
from rl_engine.algorithms.algorithm import Algorithm, AlgorithmConfig
from rl_engine.algorithms.bc import BC, BCConfig
from rl_engine.algorithms.cql import CQL, CQLConfig
from rl_engine.algorithms.ddpg import DDPG, DDPGConfig
from rl_engine.algorithms.dqn import DQN, DQNConfig
from rl_engine.algorithms.dreamer import Dreamer, DreamerConfig
from rl_engine.algorithms.gail import (
    GAIL,
    GAILConfig,
    discriminator_loss,
    gradient_penalty,
    imitation_rewards,
)
from rl_engine.algorithms.impala import IMPALA, IMPALAConfig
from rl_engine.algorithms.iql import IQL, IQLConfig
from rl_engine.algorithms.mappo import IPPO, MAPPO, IPPOConfig, MAPPOConfig
from rl_engine.algorithms.mat import MAT, MATConfig
from rl_engine.algorithms.offline_losses import (
    advantage_weights,
    cloning_loss,
    conservative_loss,
    distillation_loss,
    expectile_loss,
    td3_bc_loss,
)
from rl_engine.algorithms.ppo import PPO, PPOConfig
from rl_engine.algorithms.qmix import QMIX, QMIXConfig
from rl_engine.algorithms.reinforce import REINFORCE, REINFORCEConfig
from rl_engine.algorithms.sac import SAC, SACConfig
from rl_engine.algorithms.self_play import SelfPlay, SelfPlayConfig
from rl_engine.algorithms.td3 import TD3, TD3Config
from rl_engine.algorithms.td3_bc import TD3BC, TD3BCConfig
from rl_engine.algorithms.team_losses import greedy_values, lambda_targets, sequence_loss
from rl_engine.algorithms.vdn import VDN, VDNConfig

__all__ = [
    "A2C",
    "BC",
    "CQL",
    "DDPG",
    "DQN",
    "GAIL",
    "IMPALA",
    "IPPO",
    "IQL",
    "MAPPO",
    "MAT",
    "PPO",
    "QMIX",
    "REINFORCE",
    "SAC",
    "TD3",
    "TD3BC",
    "VDN",
    "A2CConfig",
    "Algorithm",
    "AlgorithmConfig",
    "BCConfig",
    "CQLConfig",
    "DDPGConfig",
    "DQNConfig",
    "Dreamer",
    "DreamerConfig",
    "GAILConfig",
    "IMPALAConfig",
    "IPPOConfig",
    "IQLConfig",
    "MAPPOConfig",
    "MATConfig",
    "PPOConfig",
    "QMIXConfig",
    "REINFORCEConfig",
    "SACConfig",
    "SelfPlay",
    "SelfPlayConfig",
    "TD3BCConfig",
    "TD3Config",
    "VDNConfig",
    "advantage_weights",
    "cloning_loss",
    "conservative_loss",
    "discriminator_loss",
    "distillation_loss",
    "expectile_loss",
    "gradient_penalty",
    "greedy_values",
    "imitation_rewards",
    "lambda_targets",
    "sequence_loss",
    "td3_bc_loss",
]
