"""What the off-policy algorithms share: optimisers, target networks, checks and their state."""

import abc
import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.off_policy_config import BackupConfig
from rl_engine.collect import ExplorationConfig, Explorer
from rl_engine.errors import UserError
from rl_engine.nested import Nested, named_leaves
from rl_engine.nn.devices import batch_on
from rl_engine.nn.optimizer import polyak_update
from rl_engine.nn.q_networks import NetworkFactory
from rl_engine.nn.user_module import ModuleSource
from rl_engine.nn.values import ReturnDistribution
from rl_engine.runs.seeds import derive_seed, restore_generator

Config = TypeVar("Config", bound=BackupConfig)
Module = TypeVar("Module", bound=torch.nn.Module)
Sample = Mapping[str, Nested]
"""`[N, ...]` transitions, as `Replay.sample` gives them."""

_NEEDED = ("observations", "actions", "rewards", "discounts", "next_observations")
_NO_EXPLORATION = ExplorationConfig(learning_starts=0)
_GPU_CHECK_EVERY = 500  # Looking at a metric there waits for the device.


class OffPolicy(abc.ABC, Generic[Config]):
    """The schedules run over `horizon` env steps, or updates for an algorithm that is offline."""

    _config_type: type[Config]

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.config = config = self._config_type() if config is None else config
        if not isinstance(config, self._config_type):
            raise UserError(f"config must be a {self._config_type.__name__}; got {config!r}")
        self.device, self._horizon = torch.device(device), horizon
        self.values = nn.ValueHead(config, config.gamma, huber=config.huber).to(self.device)
        self.gamma = self.values.gammas if config.discount_heads > 1 else config.gamma
        """For `Replay`: the discount, or one for each head."""
        self.errors = torch.zeros(0)
        """`[N]`: the size of each row's TD error in the last update, for its priority."""
        self.networks = torch.nn.ModuleDict()
        self._optimizers: dict[str, tuple[nn.Optimizer, nn.Schedule]] = {}
        self._moved: tuple[list[Tensor], list[Tensor]] = [], []
        self._copied: tuple[list[Tensor], list[Tensor]] = [], []
        self._trained: list[torch.nn.Module] = []
        self._generator = torch.Generator(self.device).manual_seed(derive_seed(seed, "updates"))
        self._updates, self._seed = 0, seed
        self._custom = module is not None or config.module is not None

        parts = NetworkFactory(observation_space, action_space, config, module)
        with _seeded(derive_seed(seed, "weights")):
            self.actor = self._add("actor", self._make_actor(parts, action_space, config))
            self._build(parts)
        acting = config if isinstance(config, ExplorationConfig) else _NO_EXPLORATION
        self._collects = acting is not _NO_EXPLORATION
        self.act = Explorer(self.actor, acting, horizon=horizon, seed=seed, device=self.device)
        """For a `Collector`: an env's `Step` to its actions."""

    @classmethod
    def _blank_actor(
        cls,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        module: ModuleSource | None = None,
    ) -> nn.Actor:
        """A network that `actor.state_dict()` can be loaded into."""
        parts = NetworkFactory(observation_space, action_space, config, module)
        with _seeded(0):
            return cls._make_actor(parts, action_space, config).eval()

    def update(self, batch: Sample) -> dict[str, Any]:
        """One gradient step. On a GPU the metrics are tensors, so that nothing waits for it."""
        if not all(map(batch.__contains__, _NEEDED)):
            raise UserError(f"the batch lacks {', '.join(k for k in _NEEDED if k not in batch)}")
        batch = batch_on(self.device, batch)
        self._updates += 1
        if self._custom:
            with self._training(len(batch["rewards"]) > 1):
                metrics = self._learn(batch)
        else:
            metrics = self._learn(batch)
        metrics["lr"] = self._optimizer("critic")[1]
        if self._updates % self.config._target_period == 0:
            with torch.no_grad():
                polyak_update(*self._moved, self.config.tau)
                polyak_update(*self._copied, 1.0)
        if self.device.type == "cpu" or self._updates % _GPU_CHECK_EVERY == 0:
            metrics = {name: float(value) for name, value in metrics.items()}
            if not math.isfinite(sum(metrics.values())):
                raise nn.NonFiniteGradientError(self._diagnose(batch))
        return metrics

    @abc.abstractmethod
    def targets(self, sample: Sample) -> ReturnDistribution:
        """What the critics are trained towards, for each row and discount head."""

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": self.networks.state_dict(),
            "optimizers": {name: x.state_dict() for name, (x, _) in self._optimizers.items()},
            "act": self.act.state_dict(),
            "generator": self._generator.get_state(),
            "updates": self._updates,
            "seed": self._seed,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        for name, (optimizer, _) in self._optimizers.items():
            # An optimiser takes tensors over, and these may be another algorithm's own.
            optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))
        self.act.load_state_dict(state["act"])
        restore_generator(self._generator, state["generator"])
        self._updates, self._seed = state["updates"], state["seed"]

    @staticmethod
    @abc.abstractmethod
    def _make_actor(
        parts: NetworkFactory, action_space: Space[Any], config: Config
    ) -> nn.Actor: ...

    @abc.abstractmethod
    def _build(self, parts: NetworkFactory) -> None:
        """Adds the other networks, the targets and the optimisers."""

    @abc.abstractmethod
    def _learn(self, sample: Sample) -> dict[str, Any]: ...

    def _add(self, name: str, network: Module) -> Module:
        self.networks[name] = network.to(self.device).eval()
        self._trained.append(network)
        return network

    def _add_target(self, name: str, network: Module) -> Module:
        target = self.networks[name] = copy.deepcopy(network).requires_grad_(False)
        for side, module in enumerate((target, network)):
            self._moved[side].extend(module.parameters())
            if self._custom:  # Our own buffers never change.
                self._copied[side].extend(module.buffers())
        return target

    def _add_optimizer(
        self, name: str, network: torch.nn.Module, lr: float, decay: Any, max_norm: float | None
    ) -> None:
        c = self.config
        if self._horizon is None and decay != "constant":
            unit = "env steps" if isinstance(c, ExplorationConfig) else "updates"
            raise UserError(f"the {decay} schedule needs a horizon, in {unit}")
        schedule = nn.Schedule(
            peak=lr, horizon=self._horizon or 1, decay=decay, final_fraction=c.final_lr_fraction
        )
        parameters = network.named_parameters()
        optimizer = nn.Optimizer(parameters, schedule, eps=c.adam_eps, max_grad_norm=max_norm)
        self._optimizers[name] = optimizer, schedule

    def _descend(self, name: str, loss: Tensor | list[Tensor]) -> Tensor:
        """A step on a loss, or on the gradient of every parameter. ReturnDistribution the gradient's norm."""
        optimizer, lr = self._optimizer(name)
        if isinstance(loss, list):
            return optimizer._descend(loss, lr)
        return optimizer.minimize(loss, lr=lr)

    def _follow(self, name: str, gradients: list[Tensor]) -> float:
        """The same for the gradients of a chain."""
        optimizer, lr = self._optimizer(name)
        return optimizer._follow(gradients, lr)

    def _optimizer(self, name: str) -> tuple[nn.Optimizer, float]:
        optimizer, schedule = self._optimizers[name]
        return optimizer, schedule(self.act.steps + 1 if self._collects else self._updates)

    def _fit(
        self,
        outputs: Tensor,
        target: ReturnDistribution,
        sample: Sample,
        penalty: Tensor | None = None,
    ) -> dict[str, Any]:
        """A step of the critics, whose `outputs` for the actions taken are `[C, N, G, K]`."""
        losses = self.values.loss(outputs, target)
        if "weights" in sample:
            losses = losses * sample["weights"]
        loss = losses.sum() / losses.shape[1]
        if penalty is not None:
            loss = loss + penalty
        with torch.no_grad():
            means = self.values.means(outputs)
            self.errors = (means - target.means).abs().mean((0, 2))
            value = self.values.combine(means).mean()
        return {"loss": loss.detach(), "q_value": value, "grad_norm": self._descend("critic", loss)}

    @contextmanager
    def _training(self, mode: bool) -> Iterator[None]:
        try:
            for network in self._trained:
                network.train(mode)
            yield
        finally:
            for network in self._trained:
                network.eval()

    def _diagnose(self, sample: Sample) -> str:
        given = named_leaves({key: sample[key] for key in _NEEDED}, "")
        bad = [name for name, x in given.items() if not x.isfinite().all()]
        cause = "Lower the learning rate, or scale the observations and rewards"
        return (
            f"the loss or its gradient is not finite in update {self._updates}, and such a step is "
            f"not applied. {f'The {bad[0]} of the sample hold NaN or infinity' if bad else cause}"
        )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def one_choice(head: nn.ActionHead) -> int:
    """The number of categories if the action is a single choice, and else 0."""
    layout = head.layout
    return layout.logits if (len(layout.categories), layout.bits, layout.reals) == (1, 0, 0) else 0


def chosen(head: nn.ActionHead, actions: Nested) -> Tensor:
    """`[N]`: the index of a single choice."""
    plain = head.gives_views and isinstance(actions, Tensor) and actions.dtype == torch.int64
    index = actions if plain else head.draws(actions).long()
    return index if index.ndim == 1 else index.reshape(-1)
