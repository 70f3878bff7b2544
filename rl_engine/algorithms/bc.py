"""Behaviour cloning (Pomerleau, 1989), and policy distillation (Rusu et al., 2016)."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import (
    Algorithm,
    AlgorithmConfig,
    Batch,
    all_finite,
    diverged,
    require_keys,
)
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.offline_losses import cloning_loss, distillation_loss
from rl_engine.loops.imitation import Cloning
from rl_engine.nested import apply
from rl_engine.nn.cloning import floor_std, recorded_draws
from rl_engine.nn.config import NetworkConfig
from rl_engine.nn.devices import batch_on
from rl_engine.nn.sampler import ActionSampler
from rl_engine.ops.actions.layout import is_bounded
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import ChangeIsReported

_READ = ("observations", "actions", "action_masks", "teacher", "starts", "valid")


@dataclass(frozen=True, kw_only=True)
class BCConfig(NetworkConfig, AlgorithmConfig):
    """The settings of behaviour cloning and of distillation."""

    critic: ClassVar[str] = "auto"  # type: ignore[misc]  # BC has no critic, so no flag.
    hidden_sizes: tuple[int, ...] = (256, 256)
    """The widths of the MLP's hidden layers."""
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """The function between those layers."""
    squash: bool = True
    """Bring real actions within their bounds by tanh, as SAC does, if all of those are finite."""
    lr: ChangeIsReported[float] = 1e-3
    """Adam's learning rate."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How the learning rate falls over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of that rate that is left at the end."""
    adam_eps: float = 1e-8
    """Adam's epsilon."""
    weight_decay: float = 0.0
    """AdamW's weight decay, which applies to matrices only."""
    max_grad_norm: float | None = 10.0
    """The gradient is scaled down to this norm."""
    entropy_coef: float = 0.0
    """The weight of a bonus for entropy, in cloning."""
    sequence_length: int = 32
    """With a memory, how many steps gradients flow back through."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "sequence_length")
        self._at_least(0, "lr", "weight_decay", "entropy_coef")
        self._above(0, "adam_eps", "max_grad_norm")
        self._fraction("final_lr_fraction")


class BC(Algorithm):
    """Maximises the likelihood of a batch's "actions". If the batch has "teacher" outputs, as
    `distillation_loss` takes them, it minimises the divergence from those instead.

    A batch is `[N, ...]` steps, or `[T, B, ...]` with "starts". A recurrent network needs the
    second kind. Its memory is carried from each batch to the next, whose columns must continue
    those of the last. The learning rate's schedule runs over `horizon` updates.
    """

    Config = BCConfig
    loop = Cloning
    _stored: ClassVar[Mapping[str, str]] = {
        "network": "network",
        "optimizer": "_optimizer",
        "act": "behavior",
        "updates": "_updates",
        "memory": "_memory",
    }
    _horizon_unit = "updates"

    config: BCConfig

    def build(self) -> None:
        c = self.config
        self._schedule = self._make_schedule(c.lr)
        self.network = nn.ActorCritic(
            self.observation_space,
            self.action_space,
            dataclasses.replace(c, squash=c.squash and can_squash(self.action_space)),
            seed=derive_seed(self.seed, "weights"),
            module=self.module,
            with_critic=False,
        ).to(self.device)
        self.actor = self.network.actor
        self.behavior = ActionSampler(self.network, self.make_generator("actions"))
        self._optimizer = self._make_optimizer(
            self.network, self._schedule, weight_decay=c.weight_decay
        )
        options = {"normalize_advantages": False, "value_coef": 0.0, "entropy_coef": c.entropy_coef}
        self._gradient_step = GradientStep(self.network, self._optimizer, options, compiled=False)
        self._updates = 0
        self._memory: Tensor | None = None

    def update(self, batch: Batch) -> dict[str, float]:
        """Take one gradient step."""
        recurrent = self.actor.tower.memory is not None
        needed = ["observations"] if "teacher" in batch else ["observations", "actions"]
        require_keys(batch, [*needed, "starts"] if recurrent else needed)
        batch = batch_on(self.device, batch)
        rows = {key: batch[key] for key in _READ if key in batch}
        if "starts" in rows:
            rows = apply(lambda x: x.flatten(0, 1), rows)
        self._updates += 1
        lr = self._schedule(self._updates)
        if recurrent or "teacher" in rows:
            metrics = self._through_autograd(rows, lr, batch["starts"].shape[1] if recurrent else 0)
        else:
            metrics = self._fused(rows, lr)
        floor_std(self.actor.head)
        if not all_finite(metrics):
            raise diverged(
                f"in update {self._updates}",
                advice="Lower the learning rate, or normalise the observations; and each action "
                "must be one that its mask allows",
            )
        return metrics | {"lr": lr}

    def _fused(self, rows: Batch, lr: float) -> dict[str, float]:
        """Take a step on the policy gradient's kernels: cloning is that with every advantage 1."""
        head = self.actor.head
        draws = recorded_draws(head, rows["actions"]).contiguous()
        given = {"observations": apply(Tensor.contiguous, rows["observations"]), "draws": draws}
        given["advantages"] = draws.new_ones(len(draws))
        for name, x in (
            ("allowed", head.allowed(rows.get("action_masks"))),
            ("mask", rows.get("valid")),
        ):
            if x is not None:
                given[name] = x.bool().contiguous()
        self._gradient_step.begin(lr)
        self._gradient_step.evaluate(given)
        self._gradient_step.step()
        report = self._gradient_step.report()
        return {name: report[name] for name in ("loss", "entropy", "grad_norm")}

    def _through_autograd(self, rows: Batch, lr: float, columns: int) -> dict[str, float]:
        tower, head, state = self.actor.tower, self.actor.head, self._memory
        if state is None or len(state) != columns:
            state = tower.initial_state(columns)
        allowed = head.allowed(rows.get("action_masks"))
        options = {"log_std": head.log_std, "allowed": allowed, "mask": rows.get("valid")}
        if self.network.custom:
            self.network.train()
        try:
            with torch.enable_grad():
                outputs, state = tower(rows["observations"], state, rows.get("starts"))
                outputs = outputs[:, : head.width]
                if "teacher" in rows:
                    loss = distillation_loss(outputs, rows["teacher"], head.layout, **options)
                else:
                    draws, bonus = recorded_draws(head, rows["actions"]), self.config.entropy_coef
                    outputs = head.condition(outputs, draws)
                    loss = cloning_loss(outputs, draws, head.layout, entropy_coef=bonus, **options)
        finally:
            if self.network.custom:
                self.network.eval()
        self._memory = None if state is None else state.detach()
        norm = self._optimizer.minimize(loss, lr=lr)
        return {"loss": float(loss.detach()), "grad_norm": float(norm)}


def can_squash(space: Space[Any]) -> bool:
    """Whether some of the actions are real, and all of those have finite bounds."""
    layout = nn.ActionHead(space).layout
    return bool(layout.reals) and all(map(is_bounded, layout.low or (), layout.high or ()))
