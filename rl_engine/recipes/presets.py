"""Tuned settings, as `PRESETS[algorithm][env id]`. They apply under whatever the user sets."""

from typing import Any

_DECAY = {"schedule": "linear"}
# The critic starts at 0 and moves about one learning rate a step, so returns near 1 suit it.
_SMALL_REWARDS = {**_DECAY, "reward_scale": 0.1}
_NORMALIZED = {**_DECAY, "normalize_observations": True, "normalize_rewards": True}


def _batches(envs: int, steps: int, minibatch: int, epochs: int) -> dict[str, int]:
    return {"num_envs": envs, "rollout_steps": steps, "minibatch_size": minibatch, "epochs": epochs}


_HOPPER = {
    **_NORMALIZED,
    **_batches(8, 256, 128, 10),
    # With a longer horizon and a narrower std, most seeds learn to stand still, for 1,000.
    "steps": 1_000_000,
    "lr": 4e-4,
    "gamma": 0.993,
}

_DQN = {
    **_SMALL_REWARDS,
    "num_envs": 4,
    "rollout_steps": 4,
    "updates_per_step": 0.25,
    "batch_size": 128,
    "double": True,
    "lr": 2e-3,
    "target_update_every": 100,
    "exploration_fraction": 0.15,
    "final_epsilon": 0.02,
}
_PENDULUM = {
    **_SMALL_REWARDS,
    "steps": 20_000,
    "num_envs": 4,
    "rollout_steps": 2,
    "updates_per_step": 0.5,
    "batch_size": 128,
    "hidden_sizes": (64, 64),
    "n_step": 3,
    "gamma": 0.98,
    "lr": 3e-3,
    "tau": 0.02,
}
_NOISY_PENDULUM = {**_PENDULUM, "noise_std": 0.2, "actor_lr": 1e-3}
# The whole state is in view, so the sequences can be short.
_DREAMER = {
    "schedule": "linear",
    "final_lr_fraction": 0.1,
    "steps": 30_000,
    "log_every": 1000,
    "size": "tiny",
    "blocks": 2,
    "batch_size": 32,
    "sequence_length": 8,
    "imagination_starts": 128,
    "imagination_steps": 10,
    "normalize_observations": True,
    "lr": 3e-3,
    "tau": 0.05,
    "observation_coef": 30.0,  # With less, the latents are too coarse to show a cart's slow drift.
}

_CLONING = {
    **_DECAY,
    "steps": 5000,
    "eval_every": 1000,
    "num_envs": 20,
    "hidden_sizes": (64, 64),
    "lr": 3e-3,
}
_OFFLINE = {
    **_SMALL_REWARDS,
    "steps": 6000,
    "eval_every": 2000,
    "num_envs": 20,
    "normalize_observations": True,
    "batch_size": 128,
    "hidden_sizes": (64, 64),
    "gamma": 0.98,
    "lr": 3e-3,
    "tau": 0.05,
}
_SPREAD = {
    **_DECAY,
    **_batches(128, 25, 1024, 3),
    "steps": 400_000,
    "lr": 3e-3,
    "gamma": 0.9,
    "gae_lambda": 0.8,
    "normalize_observations": True,
}
# Each agent sees all that matters, so the sequences can be short.
_REPLAYED_SPREAD = {
    **_DECAY,
    "steps": 200_000,
    "num_envs": 32,
    "rollout_steps": 4,
    "log_every": 4000,
    "batch_size": 64,
    "sequence_length": 4,
    "last_action": False,
    "lr": 3e-3,
    "gamma": 0.9,
    "tau": 0.05,
    "normalize_observations": True,
}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "gail": {
        "CartPole-v1": {
            **_SMALL_REWARDS,
            **_batches(32, 64, 128, 3),
            "steps": 150_000,
            "lr": 2e-3,
            "gae_lambda": 0.9,
        },
        "Pendulum-v1": {
            **_SMALL_REWARDS,
            **_batches(16, 64, 128, 5),
            "steps": 200_000,
            "lr": 1e-3,
            "gamma": 0.95,
            "gae_lambda": 0.9,
            "normalize_observations": True,
            # With a faster discriminator or no entropy bonus, many seeds end far below the expert.
            "discriminator_lr": 2e-4,
            "entropy_coef": 0.06,
        },
    },
    "ippo": {"mpe2.simple_spread_v4": _SPREAD},
    "mappo": {"mpe2.simple_spread_v4": {**_SPREAD, "global_state": "observations"}},
    "mat": {"mpe2.simple_spread_v4": {**_SPREAD, "minibatch_size": 256, "embedding_size": 32}},
    "vdn": {"mpe2.simple_spread_v4": _REPLAYED_SPREAD},
    # With VDN's one-step targets and rate, the mixer magnifies the agents' overestimates.
    "qmix": {
        "mpe2.simple_spread_v4": {
            **_REPLAYED_SPREAD,
            "steps": 500_000,
            "num_envs": 64,
            "sequence_length": 8,
            "td_lambda": 0.6,
            "lr": 1e-3,
            "final_epsilon": 0.2,
            "hidden_sizes": (64, 64),
            "memory_size": 32,
            "global_state": "observations",
        }
    },
    "ppo": {
        "CartPole-v1": {
            **_SMALL_REWARDS,
            **_batches(32, 64, 128, 3),
            "lr": 2e-3,
            "gae_lambda": 0.9,
        },
        "Acrobot-v1": {
            **_SMALL_REWARDS,
            **_batches(32, 128, 256, 4),
            "steps": 1_000_000,
            "lr": 2e-3,
            "gae_lambda": 0.94,
            "normalize_observations": True,
        },
        "MountainCar-v0": {
            **_NORMALIZED,
            **_batches(32, 16, 128, 4),
            "steps": 1_000_000,
            "lr": 1e-3,
            "gae_lambda": 0.98,
        },
        "Pendulum-v1": {
            **_SMALL_REWARDS,
            **_batches(16, 32, 128, 10),
            "lr": 1e-3,
            "gamma": 0.95,
            "gae_lambda": 0.9,
            "entropy_coef": 0.01,
            "normalize_observations": True,
        },
        "GridWorld-v0": {**_DECAY, **_batches(32, 32, 128, 4), "lr": 2e-3, "entropy_coef": 0.01},
        "LunarLander-v3": {
            **_NORMALIZED,
            **_batches(16, 256, 128, 6),
            "steps": 1_000_000,
            "lr": 1e-3,
            "gamma": 0.999,
            "gae_lambda": 0.98,
            "entropy_coef": 0.01,
        },
        "Hopper-v4": _HOPPER,
        "Hopper-v5": _HOPPER,
    },
    "dqn": {
        "CartPole-v1": {
            **_DQN,
            "steps": 50_000,
            "n_step": 10,
            "target_update_every": 50,
            "normalize_observations": True,
        },
        "Acrobot-v1": {
            **_DQN,
            "n_step": 5,
            "hidden_sizes": (128, 128),
            "normalize_observations": True,
        },
        "MountainCar-v0": {
            **_DQN,
            "steps": 120_000,
            "n_step": 3,
            "exploration_fraction": 0.2,
            "normalize_observations": True,
        },
        "BitFlip-v0": {
            **_DQN,
            "steps": 60_000,
            "hindsight": "future",
            "gamma": 0.9,
            "reward_scale": 1.0,
            "hidden_sizes": (256,),
            "target_update_every": 50,
            "final_epsilon": 0.1,
        },
    },
    "dreamer": {
        "CartPole-v1": {
            **_DREAMER,
            "actor_lr": 1e-3,
            "gamma": 0.99,
            "entropy_coef": 0.01,
            "bins": 31,
            "bin_limit": 6.0,
        },
        "Pendulum-v1": {
            **_DREAMER,
            "actor_lr": 2e-3,
            "gamma": 0.97,
            "num_envs": 4,
            "bins": 41,
            "bin_limit": 6.5,
        },
    },
    "bc": {"CartPole-v1": _CLONING, "Pendulum-v1": _CLONING},
    # Few rows of a batch get much weight, and fewer the larger the advantages are.
    "iql": {
        "Pendulum-v1": {
            **_OFFLINE,
            "batch_size": 512,
            "gamma": 0.95,
            "expectile": 0.9,
            "beta": 10.0,
        }
    },
    "cql": {
        "Pendulum-v1": {**_OFFLINE, "conservative_coef": 0.05, "action_samples": 2, "alpha": 0.05}
    },
    "td3-bc": {"Pendulum-v1": {**_OFFLINE, "q_coef": 100.0}},
    "self-play": {
        "pettingzoo.classic.tictactoe_v3": {
            **_DECAY,
            **_batches(512, 8, 256, 4),
            "steps": 800_000,
            "scheme": "league",
            "snapshot_every": 20_000,
            "lr": 3e-3,
            "gamma": 0.9,
            "gae_lambda": 0.8,
            "entropy_coef": 0.1,
            "activation": "relu",
            "eval_episodes": 500,
        },
    },
    "ddpg": {"Pendulum-v1": _NOISY_PENDULUM},
    "td3": {"Pendulum-v1": _NOISY_PENDULUM},
    "sac": {"Pendulum-v1": {**_PENDULUM, "alpha": 0.05}},
    "a2c": {
        "CartPole-v1": {
            **_SMALL_REWARDS,
            "steps": 500_000,
            "num_envs": 16,
            "rollout_steps": 16,
            "lr": 2e-3,
        },
    },
    "impala": {
        "CartPole-v1": {
            **_SMALL_REWARDS,
            "steps": 300_000,
            "num_envs": 16,
            "lr": 2e-3,
            "entropy_coef": 0.001,
        },
    },
    "reinforce": {"CartPole-v1": {**_SMALL_REWARDS, "steps": 300_000, "lr": 1e-2}},
}
