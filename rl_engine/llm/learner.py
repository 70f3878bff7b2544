"""One training step of any objective, and all the state that the next step depends on."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from rl_engine.llm import minibatches, objective_checks, samples
from rl_engine.llm.collector import Collector
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.data.prompts import PromptStream
from rl_engine.llm.gap import BuiltinGapCheck, GapError
from rl_engine.llm.minibatches import Minibatch
from rl_engine.llm.model import loading
from rl_engine.llm.model.batching import unique_tokens
from rl_engine.llm.model.policy import DivergedError, LanguagePolicy
from rl_engine.llm.model.reference import Reference
from rl_engine.llm.objectives.objective import MakeOptimizer, Objective, is_users
from rl_engine.llm.parallel import sharding
from rl_engine.llm.parallel.optimizer import DistributedOptimizer
from rl_engine.llm.parallel.ranks import SINGLE_PROCESS, World
from rl_engine.llm.rewards import TrainerState
from rl_engine.nn import Optimizer, Schedule
from rl_engine.nn.optimizer import NonFiniteGradientError
from rl_engine.runs import attributes, rng_state, set_rng_state

_Start = tuple[int, dict[str, Any]]
"""The position in the data and the state of the generators, before a rollout."""


def attach(objective: Objective, policy: LanguagePolicy, horizon: int) -> None:
    """Give an objective its policy, its reference and a way to make optimisers, and build it."""
    config = objective.config
    reference = Reference(policy, config) if objective.needs_reference else None
    objective._attach(policy, reference, optimizer_factory(config, horizon, policy.world))


def optimizer_factory(
    config: TrainerConfig, horizon: int, world: World = SINGLE_PROCESS
) -> MakeOptimizer:
    """Return a function that makes an optimiser from named parameters and a peak rate."""
    kind = Optimizer if world.size == 1 else partial(DistributedOptimizer, world)

    def make(parameters: Iterable[tuple[str, torch.nn.Parameter]], lr: float) -> Optimizer:
        schedule = Schedule(
            peak=lr,
            horizon=horizon,
            warmup_steps=config.warmup_steps,
            decay=config.schedule,
            final_fraction=config.final_lr_fraction,
        )
        return kind(
            parameters,
            schedule,
            betas=config.betas,
            eps=config.adam_eps,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm,
        )

    return make


@dataclass(frozen=True)
class _Rollout:
    minibatches: list[Minibatch]
    metrics: dict[str, Any]


class Learner:
    """Takes each step: collects samples, prepares targets, runs backward and updates the weights.

    `objective` has been attached to its policy. `horizon` is the length of the schedule.
    """

    def __init__(
        self, objective: Objective, collector: Collector, stream: PromptStream, horizon: int
    ) -> None:
        self.step = 0
        self.intact = True
        """False after an error that left a step half done."""
        self._objective, self._collector, self._stream = objective, collector, stream
        self._policy, self._config = policy, config = objective.policy, objective.config
        samples_own = isinstance(config, RolloutConfig)
        self._updates = config.updates_per_rollout if samples_own else 1
        self._minibatches = config.minibatches if samples_own else 1
        self._stale = samples_own and config.max_staleness > 0
        self._elapsed = 0.0
        self._rollout: _Rollout | None = None
        self._gap = BuiltinGapCheck(policy, config)
        self._split = objective_checks.SplitCheck(objective)
        self._unstepped = objective_checks.UnsteppedCheck(objective)
        make_optimizer = optimizer_factory(config, horizon, policy.world)
        self._optimizer = make_optimizer(policy.model.named_parameters(), config.lr)

    @property
    def between_rollouts(self) -> bool:
        return self._rollout is None

    @property
    def trainer_state(self) -> TrainerState:
        return TrainerState(self.step, self._config.steps, self._stream.epoch)

    def advance(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Take a step. Return its metrics and, if it began a rollout, the new samples."""
        began = time.perf_counter()
        self._policy.model.eval()  # The caller has the model between steps.
        seconds = {"rollout": 0.0, "reward": 0.0}
        records: list[dict[str, Any]] = []
        start = None
        if self._rollout is None:
            start = self._stream.position, rng_state()
            self._rollout, seconds, records = self._collect(start)
        rollout = self._rollout
        batch = rollout.minibatches[self.step % self._updates % len(rollout.minibatches)]

        self.intact = False
        losses = self._backward(batch)
        if start is not None:
            self._check_gap(rollout, start)
        if math.isfinite(losses["loss"]):
            self._split.check(batch)
        seconds["backward"] = time.perf_counter() - began - sum(seconds.values())
        update = self._update(batch, losses["loss"])
        update = self._after_step() | update
        if self._policy.device.type == "cuda":
            torch.cuda.synchronize(self._policy.device)
        seconds["optimizer"] = time.perf_counter() - began - sum(seconds.values())
        step_seconds = sum(seconds.values())
        self._elapsed += step_seconds
        self.step += 1
        if self.step % self._updates == 0:
            self._rollout = None
        self.intact = True

        ours = {
            "step": self.step,
            "elapsed": self._elapsed,
            "epoch": self._stream.epoch,
            **update,
            "tokens_per_second": sum(len(s.logprobs) for s in batch.samples) / step_seconds,
            "step_seconds": step_seconds,
            **{f"{phase}_seconds": value for phase, value in seconds.items()},
        }
        if self._stale:  # The update saw newer weights than sampled.
            losses["stale_gap"] = losses.pop("logprob_gap")
        # Ours win over any of the same name from a reward.
        metrics = {"step": self.step, **rollout.metrics, **losses, **ours}
        return metrics, [{"step": self.step, **record} for record in records]

    def state_dict(self) -> dict[str, Any]:
        trained = [sharding.local(p) for p in self._policy.model.parameters() if p.requires_grad]
        finite = bool(torch.nn.utils.get_total_norm(trained).isfinite())
        if not all(self._policy.world.gather("whether the weights are finite", finite)):
            raise DivergedError(self.step, "weights")
        state = {
            "step": self.step,
            "elapsed": self._elapsed,
            "model": loading.trained_state(self._policy.model),
            "optimizer": self._optimizer.state_dict(),
            "objective": self._objective.state_dict(),
            "data_position": self._stream.position,
            "rng": rng_state(),
        }
        if rollout := self._rollout:  # The run ended with updates on these samples still to come.
            saved = [(samples.to_state(own), targets) for own, targets, _ in rollout.minibatches]
            state["rollout"] = saved, rollout.metrics
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.intact = False
        loading.load_weights(self._policy.model, state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._objective.load_state_dict(state["objective"])
        self.step, self._elapsed = state["step"], state["elapsed"]
        self._stream.position = state["data_position"]
        set_rng_state(state["rng"])
        self._rollout = None
        if "rollout" in state:
            saved, metrics = state["rollout"]
            self._rollout = _Rollout([self._restored(*part) for part in saved], metrics)
        self.intact = True

    def _restored(self, saved: Mapping[str, Any], targets: Mapping[str, Any]) -> Minibatch:
        own, row_sizes = samples.from_state(saved), []
        if self._objective.average_over == "rows":
            row_sizes = [self._config.group_size] * (len(own) // self._config.group_size)
        on_device = {name: x.to(self._policy.device) for name, x in targets.items()}
        return Minibatch(own, on_device, row_sizes)

    def _backward(self, batch: Minibatch) -> dict[str, Any]:
        self._objective._free_gradients()
        several = unique_tokens(batch.samples) > self._policy.budget
        ordered = _ordered_sums() if self._policy.device.type == "cpu" else nullcontext()
        with torch.enable_grad(), ordered, self._optimizer._accumulating(several=several):
            return minibatches.backward(self._objective, batch)

    def _update(self, batch: Minibatch, loss: float) -> dict[str, float]:
        try:
            update = self._optimizer.step()
        except NonFiniteGradientError:
            objective_checks.check_targets(self._objective, batch, self.step + 1)
            raise
        objective_checks.check_loss(self._objective, batch, loss, self.step + 1)
        return update

    def _after_step(self) -> dict[str, Any]:
        objective, step = self._objective, self.step + 1
        if objective._reference:
            objective._reference.after_step(step)
        if self._policy.world.size > 1:
            self._sum_gradients_for_torch_optimizers()
        with self._unstepped.watching():
            return minibatches.numbers(objective, "after_step", objective.after_step(step))

    def _sum_gradients_for_torch_optimizers(self) -> None:
        """Sum over the ranks for an objective's own torch optimisers. Ours do that themselves."""
        world, own = self._policy.world, attributes.contents(self._objective._own_attributes(), "")
        optimizers = [x for _, x in own if isinstance(x, torch.optim.Optimizer)]
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        for p in dict.fromkeys(p for group in groups for p in group["params"]):
            if any(world.gather("whether a weight has a gradient", p.grad is not None)):
                p.grad = world.sum_(torch.zeros_like(p) if p.grad is None else p.grad.to_dense())

    def _check_gap(self, rollout: _Rollout, start: _Start) -> None:
        """Drop a rollout that fails the check, so that the steps before it can be saved."""
        try:
            self._gap.check([part[:2] for part in rollout.minibatches], self.step)
        except GapError:
            self._policy.model.zero_grad()
            self._rewind(start)
            self._rollout, self.intact = None, not self._has_users_state()
            raise

    def _has_users_state(self) -> bool:
        """Return whether a dropped rollout may have left a trace that rewinding cannot undo."""
        objective = self._objective
        keeps = objective._own_attributes() or is_users(objective.state_dict)
        return bool(keeps) and (is_users(objective.prepare) or is_users(objective.loss))

    def _rewind(self, start: _Start) -> None:
        self._stream.position, rng = start
        set_rng_state(rng)

    def _collect(self, start: _Start) -> tuple[_Rollout, dict[str, float], list[dict[str, Any]]]:
        """Collect and prepare a batch. On a fault, rewind, so that earlier steps can be saved."""
        experience = None
        try:
            experience = self._collector.collect(self._stream, self.trainer_state)
            whole, metrics = minibatches.prepare(self._objective, experience)
            parts = minibatches.split(self._objective, whole, self._minibatches)
        except BaseException:
            self._rewind(start)
            if experience is not None and self._has_users_state():
                self.intact = False
            raise
        rollout = _Rollout(parts, experience.metrics | metrics)
        return rollout, dict(experience.seconds), experience.records


@contextmanager
def _ordered_sums() -> Iterator[None]:
    """Make the CPU add the gradients of repeated indices, as in expert routing, in a fixed order.

    By default its threads add them as they arrive, and a resumed run would differ in its last bits.
    """
    if torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    fill, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fill
