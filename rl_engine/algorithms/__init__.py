"""Algorithms for envs. Each is a subclass of `Algorithm`, in one file with its config."""

from rl_engine.algorithms.a2c import A2C, A2CConfig
from rl_engine.algorithms.algorithm import Algorithm, AlgorithmConfig
from rl_engine.algorithms.bc import BC
from rl_engine.algorithms.cooperative_config import QMIXConfig, VDNConfig
from rl_engine.algorithms.cql import CQL
from rl_engine.algorithms.deterministic import DDPG, TD3
from rl_engine.algorithms.dqn import DQN
from rl_engine.algorithms.dreamer import Dreamer
from rl_engine.algorithms.dreamer_config import DreamerConfig
from rl_engine.algorithms.gail import (
    GAIL,
    GAILConfig,
    discriminator_loss,
    gradient_penalty,
    imitation_rewards,
)
from rl_engine.algorithms.impala import IMPALA, IMPALAConfig
from rl_engine.algorithms.iql import IQL
from rl_engine.algorithms.mappo import IPPO, MAPPO, IPPOConfig, MAPPOConfig
from rl_engine.algorithms.mat import MAT, MATConfig
from rl_engine.algorithms.mixing import QMIX, VDN
from rl_engine.algorithms.off_policy_config import DDPGConfig, DQNConfig, SACConfig, TD3Config
from rl_engine.algorithms.offline_config import BCConfig, CQLConfig, IQLConfig, TD3BCConfig
from rl_engine.algorithms.offline_losses import (
    advantage_weights,
    cloning_loss,
    conservative_loss,
    distillation_loss,
    expectile_loss,
    td3_bc_loss,
)
from rl_engine.algorithms.ppo import PPO, PPOConfig
from rl_engine.algorithms.reinforce import REINFORCE, REINFORCEConfig
from rl_engine.algorithms.sac import SAC
from rl_engine.algorithms.self_play import SelfPlay, SelfPlayConfig
from rl_engine.algorithms.td3_bc import TD3BC
from rl_engine.algorithms.team_losses import greedy_values, lambda_targets, sequence_loss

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
