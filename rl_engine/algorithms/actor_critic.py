"""The settings, networks and checks that PPO, A2C, REINFORCE and IMPALA share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from rl_engine import nn
from rl_engine.algorithms.algorithm import (
    Algorithm,
    AlgorithmConfig,
    Batch,
    all_finite,
    diverged,
    require_keys,
)
from rl_engine.algorithms.rollouts import flat
from rl_engine.errors import UserError
from rl_engine.nested import named_leaves
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import ChangeIsReported

STORED = {
    "network": "network",
    "optimizer": "_optimizer",
    "act": "behavior",
    "shuffling": "_shuffling",
    "env_steps": "_env_steps",
}
"""The checkpoint keys that all four have, and the attribute that each key holds."""

_KEYS = ("observations", "actions", "rewards", "terminated", "truncated", "next_observations")


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(nn.NetworkConfig, AlgorithmConfig):
    """The settings that every on-policy actor-critic has."""

    rollout_steps: int = 128
    """Steps of each env between updates."""
    gamma: float = 0.99
    """The discount."""
    lr: ChangeIsReported[float] = 3e-4
    """Adam's learning rate."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of the learning rate that is left at the end."""
    adam_eps: float = 1e-5
    """Adam's epsilon."""
    max_grad_norm: float | None = 0.5
    """The gradient is scaled down to this norm."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    normalize_advantages: bool = False
    """Standardise the advantages of each gradient step."""
    sequence_length: int = 16
    """With --recurrent, the number of steps that gradients flow back through."""
    compile: ChangeIsReported[bool] = False
    """Run the networks and the loss under torch.compile, on a GPU with CUDA graphs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "rollout_steps", "sequence_length")
        self._at_least(0, "lr", "value_coef", "entropy_coef")
        self._above(0, "adam_eps", "max_grad_norm")
        self._fraction("gamma", "final_lr_fraction")


def make_network(algorithm: Algorithm, *, with_critic: bool = True) -> nn.ActorCritic:
    """Make the actor and critic for an algorithm's spaces, config and seed, on its device."""
    head = None
    if isinstance(config := algorithm.config, nn.ValueConfig):
        head = nn.ValueHead(config, algorithm.config.gamma)
    network = nn.ActorCritic(
        algorithm.observation_space,
        algorithm.action_space,
        algorithm.config,
        seed=derive_seed(algorithm.seed, "weights"),
        module=algorithm.module,
        with_critic=with_critic,
        value_head=head,
    )
    return network.to(algorithm.device)


def loss_options(config: ActorCriticConfig) -> dict[str, Any]:
    """Return the arguments of `ops.actor_critic_loss` that every actor-critic's config has."""
    return {
        "normalize_advantages": config.normalize_advantages,
        "value_coef": config.value_coef,
        "entropy_coef": config.entropy_coef,
    }


def check_rollout(batch: Batch, config: ActorCriticConfig, *extra_keys: str) -> None:
    """Raise unless `batch` is a `[T, B]` rollout with the usual keys and `extra_keys`."""
    memory = ("states", "starts") if config.recurrent != "none" else ()
    require_keys(batch, (*_KEYS, *extra_keys, *memory))
    if batch["rewards"].ndim != 2 or not batch["rewards"].numel():
        raise UserError(f"rewards must be [T, B]; got {list(batch['rewards'].shape)}")


def check_finite(
    metrics: Mapping[str, float], batch: Batch, head: nn.ActionHead, env_steps: int
) -> None:
    """Raise if an update's metrics are not finite, and name the likely cause."""
    if all_finite(metrics):
        return
    cause = "Lower the learning rate, or normalise the observations and rewards"
    valid = flat(batch["valid"]) if "valid" in batch else slice(None)
    inputs = {key: batch[key] for key in ("observations", "next_observations", "rewards")}
    bad = [k for k, x in named_leaves(inputs, "").items() if not flat(x)[valid].isfinite().all()]
    if bad:
        cause = f"The batch's {bad[0]} hold NaN or infinity"
    elif "action_masks" in batch:
        rewards = batch["rewards"]
        uniform = torch.zeros((rewards.numel(), head.width), device=rewards.device)
        sampled = head.sample(uniform, flat(batch["action_masks"]), deterministic=True)
        if sampled.logprobs[valid].isnan().any():
            cause = "The env gave an action mask that allows nothing"
    raise diverged(f"after {env_steps} env steps", advice=cause)
