"""What the policy-gradient algorithms share: their networks, the gradient step and their state."""

import abc
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.rollouts import Batch, Rows, flat, minibatches
from rl_engine.errors import UserError
from rl_engine.nested import named_leaves
from rl_engine.nn.config import NetworkConfig
from rl_engine.nn.devices import batch_on
from rl_engine.nn.sampler import ActionSampler
from rl_engine.nn.user_module import ModuleSource
from rl_engine.runs.seeds import derive_seed, restore_generator
from rl_engine.settings import ChangeIsReported


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(NetworkConfig):
    rollout_steps: int = 128
    """Steps of each env between updates."""
    gamma: float = 0.99
    """The discount."""
    lr: ChangeIsReported[float] = 3e-4
    """Adam's learning rate."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of it that is left at the end."""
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
    """With a memory, how many steps gradients flow back through."""
    compile: ChangeIsReported[bool] = False
    """Run the networks and the loss under torch.compile, on a GPU with CUDA graphs."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "rollout_steps", "sequence_length")
        self._at_least(0, "lr", "value_coef", "entropy_coef")
        self._above(0, "adam_eps", "max_grad_norm")
        self._fraction("gamma", "final_lr_fraction")


Config = TypeVar("Config", bound=ActorCriticConfig)


class PolicyGradient(abc.ABC, Generic[Config]):
    """`horizon` is the number of env steps over which the learning rate's schedule runs."""

    _config_type: type[Config]
    _also_needs: tuple[str, ...] = ()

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
        if horizon is None and config.schedule != "constant":
            raise UserError(f"the {config.schedule} schedule needs a horizon, in env steps")
        self.device = torch.device(device)
        self.network = self._make_network(observation_space, action_space, config, seed, module)
        self.actor = self.network.to(self.device).actor
        acting, self._shuffling = (
            torch.Generator(self.device).manual_seed(derive_seed(seed, use))
            for use in ("actions", "minibatches")
        )
        self.act = ActionSampler(self.network, acting)
        """For a `Collector`: an env's `Step` to its actions, and what `update` needs with them."""
        self._horizon, self._env_steps = horizon or 1, 0
        self._optimizer = nn.Optimizer(
            self.network.named_parameters(),
            self._schedule(),
            eps=config.adam_eps,
            max_grad_norm=config.max_grad_norm,
        )
        fixed = ("normalize_advantages", "value_coef", "entropy_coef")
        options = {name: getattr(config, name) for name in fixed}
        self._descent = GradientStep(
            self.network, self._optimizer, options, compiled=config.compile
        )

    @classmethod
    def blank_actor(
        cls,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Config,
        module: ModuleSource | None = None,
    ) -> nn.Actor:
        """A network that `actor.state_dict()` can be loaded into."""
        return cls._make_network(observation_space, action_space, config, 0, module).actor

    def update(self, batch: Batch) -> dict[str, float]:
        """Learns from a `Collector`'s batch. The metrics are means over the gradient steps."""
        self._check(batch)
        batch = batch_on(self.device, batch)
        self._descent.begin(self._schedule()(self._env_steps + 1))
        own = self._learn(batch)
        valid = batch.get("valid", None)
        self._env_steps += batch["rewards"].numel() if valid is None else int(valid.sum())
        metrics = self._descent.report()
        if not all(map(math.isfinite, metrics.values())):
            raise nn.NonFiniteGradientError(self._diagnose(batch))
        return metrics | own

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "act": self.act.state_dict(),
            "shuffling": self._shuffling.get_state(),
            "env_steps": self._env_steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        # The optimiser takes tensors over, and these may be another algorithm's own.
        moments = state["optimizer"]["moments"]
        moments = {name: {k: x.clone() for k, x in m.items()} for name, m in moments.items()}
        self._optimizer.load_state_dict({**state["optimizer"], "moments": moments})
        self.act.load_state_dict(state["act"])
        restore_generator(self._shuffling, state["shuffling"])
        self._env_steps = state["env_steps"]

    @abc.abstractmethod
    def _learn(self, batch: Batch) -> dict[str, float]:
        """Takes the algorithm's gradient steps, and returns any metrics of its own."""

    @classmethod
    def _make_network(
        cls, observed: Space[Any], actions: Space[Any], config: Config, seed: int, module: Any
    ) -> nn.ActorCritic:
        seed, critic = derive_seed(seed, "weights"), cls._has_critic(config)
        head = nn.ValueHead(config, config.gamma) if isinstance(config, nn.ValueConfig) else None
        return nn.ActorCritic(
            observed, actions, config, seed=seed, module=module, with_critic=critic, value_head=head
        )

    @staticmethod
    def _has_critic(config: Config) -> bool:
        return True

    def _schedule(self) -> nn.Schedule:
        c = self.config
        return nn.Schedule(
            peak=c.lr, horizon=self._horizon, decay=c.schedule, final_fraction=c.final_lr_fraction
        )

    def _rows(self, batch: Batch, mask: Tensor | None = None, **targets: Tensor | None) -> Rows:
        """The batch's steps as rows, with `[T, B]` targets under the loss's names for them."""
        head = self.actor.head
        rows = {
            k: x.detach().float().contiguous().flatten(0, 1)
            for k, x in targets.items()
            if x is not None
        }
        inputs = ("observations", "states", "starts") if "states" in batch else ("observations",)
        rows |= {name: flat(batch[name]) for name in inputs}
        if (mask := batch.get("valid", None) if mask is None else mask) is not None:
            rows["mask"] = mask.bool().contiguous().view(-1)
        rows["draws"] = flat(batch["draws"]) if "draws" in batch else head.draws(batch["actions"])
        masks = flat(batch["action_masks"]) if "action_masks" in batch else None
        if (allowed := head.allowed(masks)) is not None:
            rows["allowed"] = allowed
        return rows

    def _minibatches(self, rows: Rows, batch: Batch, size: int | None = None) -> Iterator[Rows]:
        shape = batch["rewards"].shape
        return minibatches(rows, shape, size, self.config.sequence_length, self._shuffling)

    def _step_on_all(self, rows: Rows, batch: Batch) -> None:
        self._descent.evaluate(next(self._minibatches(rows, batch)))
        self._descent.step()

    def _check(self, batch: Batch) -> None:
        needed = ["observations", "actions", "rewards", "terminated", "truncated"]
        needed += ["next_observations", *self._also_needs]
        needed += ["states", "starts"] if self.config.recurrent != "none" else []
        if missing := [key for key in needed if key not in batch]:
            raise UserError(f"the batch lacks {', '.join(missing)}")
        if batch["rewards"].ndim != 2 or not batch["rewards"].numel():
            raise UserError(f"rewards must be [T, B]; got {list(batch['rewards'].shape)}")

    def _diagnose(self, batch: Batch) -> str:
        cause = "Lower the learning rate, or normalise the observations and rewards"
        valid = flat(batch["valid"]) if "valid" in batch else slice(None)
        given = {key: batch[key] for key in ("observations", "next_observations", "rewards")}
        bad = [k for k, x in named_leaves(given, "").items() if not flat(x)[valid].isfinite().all()]
        if bad:
            cause = f"The batch's {bad[0]} hold NaN or infinity"
        elif "action_masks" in batch:
            head, masks = self.actor.head, flat(batch["action_masks"])
            level = torch.zeros((batch["rewards"].numel(), head.width), device=self.device)
            if head.sample(level, masks, deterministic=True).logprobs[valid].isnan().any():
                cause = "The env gave an action mask that allows nothing"
        return (
            f"the loss or its gradient is not finite after {self._env_steps} env steps, and such "
            f"a step is not applied. {cause}"
        )
