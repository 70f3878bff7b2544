"""Temporal-difference learning from replayed steps: settings, target networks and optimisers.

DQN, DDPG, TD3, SAC, IQL, CQL and TD3+BC each hold a `TDLearner`.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import (
    GPU_CHECK_EVERY,
    AlgorithmConfig,
    Batch,
    diverged,
    require_keys,
)
from rl_engine.collect import ExplorationConfig, Explorer
from rl_engine.nested import Nested
from rl_engine.nn.config import LayersConfig
from rl_engine.nn.devices import batch_on
from rl_engine.nn.optimizer import polyak_update
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.values import ReturnDistribution, ValueConfig
from rl_engine.settings import ChangeIsReported

Metrics = dict[str, Any]
Module = TypeVar("Module", bound=torch.nn.Module)

STORED: Mapping[str, str] = {
    "networks": "networks",
    "optimizers": "_learner.optimizers",
    "act": "behavior",
    "generator": "_learner.generator",
    "updates": "_learner.updates",
    "seed": "seed",
}
"""The `_stored` of an algorithm that holds a `TDLearner`."""

_NEEDED = ("observations", "actions", "rewards", "discounts", "next_observations")


@dataclass(frozen=True, kw_only=True)
class TDConfig(ValueConfig, LayersConfig, AlgorithmConfig):
    """The settings of a critic that learns from a target network."""

    activation: Literal["tanh", "relu", "elu"] = "relu"
    """The function between the MLP's layers."""
    gamma: float = 0.99
    """The discount."""
    lr: ChangeIsReported[float] = 3e-4
    """Adam's learning rate for the critic."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How that rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of that rate that is left at the end."""
    adam_eps: float = 1e-8
    """Adam's epsilon."""
    max_grad_norm: float | None = None
    """The critic's gradient is scaled down to this norm."""
    huber: bool = False
    """Use Huber's loss for a scalar critic, in place of the squared error."""
    tau: float = 0.005
    """How far the target networks move towards the trained ones; 1 copies them."""
    target_update_every: int | None = None
    """Updates between those moves: by default 250 if tau is 1, and else 1 or TD3's policy_delay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "target_update_every")
        self._at_least(0, "lr")
        self._above(0, "adam_eps", "max_grad_norm", "tau")
        self._fraction("gamma", "final_lr_fraction", "tau")

    @property
    def _target_period(self) -> int:
        """`target_update_every`, or its default."""
        return self.target_update_every or (250 if self.tau == 1 else self._soft_period)

    @property
    def _soft_period(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class OnlineTDConfig(ExplorationConfig, TDConfig):
    """The settings of an algorithm that also collects its own steps."""

    rollout_steps: int = 1
    """Steps of each env between rounds of updates."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "rollout_steps")


class TDLearner:
    """Holds an algorithm's networks, their targets and their optimisers, and frames each update.

    It reads the algorithm's `config`, `values` (its `nn.ValueHead`) and `behavior`, and sets its
    `errors`: `[N]`, the size of each row's TD error in the last update, for prioritised replay.
    """

    def __init__(self, algorithm: Any) -> None:
        self.algorithm, config = algorithm, algorithm.config
        spaces = algorithm.observation_space, algorithm.action_space
        self.factory = NetworkFactory(*spaces, config, algorithm.module)
        self.networks = torch.nn.ModuleDict()
        self.optimizers: dict[str, nn.Optimizer] = {}
        self.generator: torch.Generator = algorithm.make_generator("updates")
        self.updates = 0
        self._schedules: dict[str, nn.Schedule] = {}
        self._schedule_step = 1
        self._trained: list[torch.nn.Module] = []
        # Each is a list of the targets' tensors, and a list of those that they follow.
        self._weights: tuple[list[Tensor], list[Tensor]] = [], []
        self._buffers: tuple[list[Tensor], list[Tensor]] = [], []
        self._has_user_module = algorithm.module is not None or config.module is not None
        self._collects = isinstance(config, ExplorationConfig)
        self._on_cpu = algorithm.device.type == "cpu"
        algorithm.errors = torch.zeros(0)

    @property
    def gamma(self) -> Any:
        """The discount for `Replay`, or with several discount heads one for each."""
        config = self.algorithm.config
        return self.algorithm.values.gammas if config.discount_heads > 1 else config.gamma

    def add(self, name: str, network: Module) -> Module:
        """Add a network that learns."""
        self.networks[name] = network.to(self.algorithm.device).eval()
        self._trained.append(network)
        return network

    def add_target(self, name: str, network: Module) -> Module:
        """Add a frozen copy of `network`, which follows it as the config's `tau` says."""
        target = self.networks[name] = copy.deepcopy(network).requires_grad_(False)
        for side, module in enumerate((target, network)):
            self._weights[side].extend(module.parameters())
            if self._has_user_module:  # Our own buffers never change.
                self._buffers[side].extend(module.buffers())
        return target

    def add_optimizer(
        self, name: str, network: torch.nn.Module, lr: float, decay: str, max_norm: float | None
    ) -> None:
        algorithm = self.algorithm
        schedule = self._schedules[name] = algorithm._make_schedule(lr, decay)
        self.optimizers[name] = algorithm._make_optimizer(network, schedule, max_grad_norm=max_norm)

    def explorer(self, actor: nn.Actor) -> Explorer:
        """The algorithm's `behavior`. An offline algorithm's draws from its policy."""
        a = self.algorithm
        config = a.config if self._collects else ExplorationConfig(learning_starts=0)
        return Explorer(actor, config, horizon=a.horizon, seed=a.seed, device=a.device)

    def update(self, learn: Callable[[Batch], Metrics], batch: Batch) -> Metrics:
        """Check the batch, call `learn` on it, move the target networks and check the metrics.

        On a GPU the metrics stay tensors, so that nothing waits for the device.
        """
        if not all(map(batch.__contains__, _NEEDED)):
            require_keys(batch, _NEEDED)
        algorithm = self.algorithm
        batch = batch_on(algorithm.device, batch)
        self.updates += 1
        self._schedule_step = algorithm.behavior.steps + 1 if self._collects else self.updates
        if self._has_user_module:
            # Batch norm cannot train on one row.
            with self._training(len(batch["rewards"]) > 1):
                metrics = learn(batch)
        else:
            metrics = learn(batch)
        metrics["lr"] = self._schedules["critic"](self._schedule_step)
        if self.updates % algorithm.config._target_period == 0:
            with torch.no_grad():
                polyak_update(*self._weights, algorithm.config.tau)
                polyak_update(*self._buffers, 1.0)
        if self._on_cpu or self.updates % GPU_CHECK_EVERY == 0:
            metrics = {name: float(value) for name, value in metrics.items()}
            if not math.isfinite(sum(metrics.values())):
                raise diverged(f"in update {self.updates}", {key: batch[key] for key in _NEEDED})
        return metrics

    def fit_critics(
        self,
        outputs: Tensor,
        target: ReturnDistribution,
        sample: Batch,
        penalty: Tensor | None = None,
    ) -> Metrics:
        """Take a step of the critics, whose `outputs` for the actions taken are `[C, N, G, K]`."""
        values = self.algorithm.values
        losses = values.loss(outputs, target)
        if "weights" in sample:
            losses = losses * sample["weights"]
        loss = losses.sum() / losses.shape[1]
        if penalty is not None:
            loss = loss + penalty
        with torch.no_grad():
            means = values.means(outputs)
            self.algorithm.errors = (means - target.means).abs().mean((0, 2))
            value = values.combine(means).mean()
        return {"loss": loss.detach(), "q_value": value, "grad_norm": self.minimize("critic", loss)}

    def minimize(self, name: str, loss: Tensor) -> Tensor:
        """Take a step of the named optimiser on a loss. Returns the gradient's norm."""
        return self.optimizers[name].minimize(loss, lr=self._schedules[name](self._schedule_step))

    def step(self, name: str, gradients: list[Tensor]) -> Tensor:
        """Like `minimize`, given the gradient of every parameter."""
        return self.optimizers[name]._descend(gradients, self._schedules[name](self._schedule_step))

    def fused_step(self, name: str, gradients: list[Tensor]) -> float:
        """Like `step`, for a fused update, which gives the same buffers each time."""
        return self.optimizers[name]._follow(gradients, self._schedules[name](self._schedule_step))

    @contextmanager
    def _training(self, mode: bool) -> Iterator[None]:
        try:
            for network in self._trained:
                network.train(mode)
            yield
        finally:
            for network in self._trained:
                network.eval()


def value_head(config: TDConfig) -> nn.ValueHead:
    return nn.ValueHead(config, config.gamma, huber=config.huber)


def choice_count(head: nn.ActionHead) -> int:
    """The number of categories if the action is a single choice, and otherwise 0."""
    layout = head.layout
    return layout.logits if (len(layout.categories), layout.bits, layout.reals) == (1, 0, 0) else 0


def choice_index(head: nn.ActionHead, actions: Nested) -> Tensor:
    """The index `[N]` of each action, where the action is a single choice."""
    plain = head.gives_views and isinstance(actions, Tensor) and actions.dtype == torch.int64
    index = actions if plain else head.draws(actions).long()
    return index if index.ndim == 1 else index.reshape(-1)
