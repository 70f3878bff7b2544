"""Behaviour cloning (Pomerleau, 1989), and policy distillation (Rusu et al., 2016)."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._targets import floor_std, recorded_draws
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.offline_config import BCConfig
from rl_engine.algorithms.offline_losses import cloning_loss, distillation_loss
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.devices import batch_on
from rl_engine.nn.sampler import ActionSampler
from rl_engine.nn.user_module import ModuleSource
from rl_engine.ops.actions.layout import is_bounded
from rl_engine.runs.seeds import derive_seed

_READ = ("observations", "actions", "action_masks", "teacher", "starts", "valid")


class BC:
    """Raises the likelihood of a batch's "actions", or if it has "teacher" outputs as
    `distillation_loss` takes them, lowers the divergence from those.

    A batch is `[N, ...]` steps, or `[T, B, ...]` with "starts". A memory needs the second kind, and
    is carried from each batch to the next, whose columns must go on where the last one's stopped.
    The learning rate's schedule runs over `horizon` updates.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: BCConfig | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.config = c = BCConfig() if config is None else config
        if not isinstance(c, BCConfig):
            raise UserError(f"config must be a BCConfig; got {c!r}")
        if horizon is None and c.schedule != "constant":
            raise UserError(f"the {c.schedule} schedule needs a horizon, in updates")
        self.device = torch.device(device)
        self.network = _network(observation_space, action_space, c, seed, module).to(self.device)
        self.actor = self.network.actor
        generator = torch.Generator(self.device).manual_seed(derive_seed(seed, "actions"))
        self.act = ActionSampler(self.network, generator)
        """For a `Collector`: an env's `Step` to drawn actions."""
        self._schedule = nn.Schedule(
            peak=c.lr, horizon=horizon or 1, decay=c.schedule, final_fraction=c.final_lr_fraction
        )
        self._optimizer = nn.Optimizer(
            self.network.named_parameters(),
            self._schedule,
            eps=c.adam_eps,
            weight_decay=c.weight_decay,
            max_grad_norm=c.max_grad_norm,
        )
        options = {"normalize_advantages": False, "value_coef": 0.0, "entropy_coef": c.entropy_coef}
        self._descent = GradientStep(self.network, self._optimizer, options, compiled=False)
        self._updates = 0
        self._memory: Tensor | None = None

    @classmethod
    def _blank_actor(
        cls,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: BCConfig,
        module: ModuleSource | None = None,
    ) -> nn.Actor:
        """A network that `actor.state_dict()` can be loaded into."""
        return _network(observation_space, action_space, config, 0, module).actor

    def update(self, batch: Mapping[str, Nested]) -> dict[str, float]:
        """One gradient step."""
        remembers = self.actor.tower.memory is not None
        needed = ["observations", *["actions"] * ("teacher" not in batch), *["starts"] * remembers]
        if missing := [key for key in needed if key not in batch]:
            raise UserError(f"the batch lacks {', '.join(missing)}")
        batch = batch_on(self.device, batch)
        rows = {key: batch[key] for key in _READ if key in batch}
        if "starts" in rows:
            rows = apply(lambda x: x.flatten(0, 1), rows)
        self._updates += 1
        lr = self._schedule(self._updates)
        if remembers or "teacher" in rows:
            metrics = self._through_autograd(rows, lr, batch["starts"].shape[1] if remembers else 0)
        else:
            metrics = self._fused(rows, lr)
        floor_std(self.actor.head)
        if not math.isfinite(sum(metrics.values())):
            raise nn.NonFiniteGradientError(
                f"the loss or its gradient is not finite in update {self._updates}, and such a "
                "step is not applied. Lower the learning rate, or normalise the observations; and "
                "each action must be one that its mask allows"
            )
        return metrics | {"lr": lr}

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "act": self.act.state_dict(),
            "updates": self._updates,
            "memory": self._memory,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        # The optimiser takes tensors over, and these may be another algorithm's own.
        self._optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.act.load_state_dict(state["act"])
        self._updates, memory = state["updates"], state["memory"]
        self._memory = None if memory is None else memory.to(self.device)

    def _fused(self, rows: Mapping[str, Nested], lr: float) -> dict[str, float]:
        """Cloning is the policy gradient with every advantage 1, so it has the same kernels."""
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
        self._descent.begin(lr)
        self._descent.evaluate(given)
        self._descent.step()
        report = self._descent.report()
        return {name: report[name] for name in ("loss", "entropy", "grad_norm")}

    def _through_autograd(
        self, rows: Mapping[str, Nested], lr: float, columns: int
    ) -> dict[str, float]:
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


def _network(
    observed: Space[Any], actions: Space[Any], config: BCConfig, seed: int, module: Any
) -> nn.ActorCritic:
    config = dataclasses.replace(config, squash=config.squash and can_squash(actions))
    seed = derive_seed(seed, "weights")
    return nn.ActorCritic(observed, actions, config, seed=seed, module=module, with_critic=False)
