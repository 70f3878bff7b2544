"""One training step of any objective, and all the state that the next step depends on."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from rl_engine.errors import UserError
from rl_engine.llm import minibatches, objective_checks, samples
from rl_engine.llm.collector import Collector
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.data.prompts import PromptStream
from rl_engine.llm.gap import BuiltinGapCheck, GapError
from rl_engine.llm.loss_scaling import Fp16OverflowError, LossScaler
from rl_engine.llm.minibatches import Minibatch
from rl_engine.llm.model import loading
from rl_engine.llm.model.batching import unique_tokens
from rl_engine.llm.model.policy import DivergedError, LanguagePolicy
from rl_engine.llm.model.reference import Reference
from rl_engine.llm.objectives.objective import MakeOptimizer, Metrics, Objective, is_users
from rl_engine.llm.out_of_memory import OutOfMemoryError, with_smaller_passes
from rl_engine.llm.parallel import sharding
from rl_engine.llm.parallel.optimizer import DistributedOptimizer
from rl_engine.llm.parallel.ranks import SINGLE_PROCESS, World, shards_weights
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rollback import Rollback
from rl_engine.llm.samples import Experience
from rl_engine.nn import Optimizer, Schedule, adam_8bit
from rl_engine.nn.optimizer import NonFiniteGradientError
from rl_engine.runs import attributes, resume, rng_state, set_rng_state

_Start = tuple[int, Rollback]
"""The position in the data and the objective's state, before a rollout."""


def attach(objective: Objective, policy: LanguagePolicy, horizon: int) -> None:
    """Give an objective its policy, its reference and a way to make optimisers, and build it."""
    config = objective.config
    reference = Reference(policy, config) if objective.needs_reference else None
    objective._attach(policy, reference, optimizer_factory(config, horizon, policy.world))


def check_optimizer(config: TrainerConfig, world: World = SINGLE_PROCESS) -> None:
    """Refuse an optimiser that this run cannot use. It needs no model."""
    if config.optimizer != "adamw-8bit":
        return
    if shards_weights(world, config):
        raise UserError(
            "--optimizer adamw-8bit cannot be combined with --parallel fsdp, which divides a "
            "weight by rows and would cut through the blocks of its moments. Use --parallel data, "
            "or --optimizer adamw, whose moments FSDP divides among the ranks"
        )
    adam_8bit.check_installed()


def optimizer_factory(
    config: TrainerConfig, horizon: int, world: World = SINGLE_PROCESS
) -> MakeOptimizer:
    """Return a function that makes an optimiser from named parameters and a peak rate."""
    check_optimizer(config, world)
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
            moment_bits=8 if config.optimizer == "adamw-8bit" else 32,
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
        self._scaler = LossScaler(objective) if policy.dtype == torch.float16 else None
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
            start = self._stream.position, Rollback(self._objective)
            self._rollout, seconds, records = self._collect(start)
        rollout = self._rollout
        batch = rollout.minibatches[self.step % self._updates % len(rollout.minibatches)]

        self.intact = False
        losses = self._gradients(rollout, batch, start)
        seconds["backward"] = time.perf_counter() - began - sum(seconds.values())
        update = self._update(batch, losses["loss"])
        update = self._after_step() | update
        if self._scaler:
            update["loss_scale"] = self._scaler.scale
            self._scaler.count_step()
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
        if self._scaler:
            state["loss_scale"] = self._scaler.state_dict()
        if rollout := self._rollout:  # The run ended with updates on these samples still to come.
            saved = [(samples.to_state(own), targets) for own, targets, _ in rollout.minibatches]
            state["rollout"] = saved, rollout.metrics
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.intact = False
        loading.load_weights(self._policy.model, state["model"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._objective.load_state_dict(state["objective"])
        self._load_scale(state.get("loss_scale"))
        self.step, self._elapsed = state["step"], state["elapsed"]
        self._stream.position = state["data_position"]
        set_rng_state(state["rng"])
        self._rollout = None
        if "rollout" in state:
            saved, metrics = state["rollout"]
            self._rollout = _Rollout([self._restored(*part) for part in saved], metrics)
        self.intact = True

    def _load_scale(self, saved: Mapping[str, Any] | None) -> None:
        if self._scaler:
            self._scaler.load_state_dict(saved)
        # The settings may be as they were, since what `auto` means depends on the device.
        changed = bool(saved) != bool(self._scaler)
        if changed and self._config.precision == "auto" and self._policy.world.leads:
            was, now = ("fp16", "fp32 or bf16") if saved else ("fp32 or bf16", "fp16")
            resume.note(f"the run was trained in {was}, and precision auto means {now} here")

    def _restored(self, saved: Mapping[str, Any], targets: Mapping[str, Any]) -> Minibatch:
        own, row_sizes = samples.from_state(saved), []
        if self._objective.average_over == "rows":
            row_sizes = [self._config.group_size] * (len(own) // self._config.group_size)
        on_device = {name: x.to(self._policy.device) for name, x in targets.items()}
        return Minibatch(own, on_device, row_sizes)

    def _gradients(self, rollout: _Rollout, batch: Minibatch, start: _Start | None) -> Metrics:
        """Compute and check a step's gradients, and return its losses.

        After a fault that a change of settings can mend, go back to the end of the last step, so
        that the run can be saved. `start` is given if this step made the rollout.
        """
        self._free_gradients()
        before, targets = Rollback(self._objective), dict(batch.targets)
        scale = self._scaler.state_dict() if self._scaler else None

        def undo() -> bool:
            self._free_gradients()
            batch.targets.clear()  # Backward adds the log-probs that it finds.
            batch.targets.update(targets)
            return before.restore()

        pieces = self._objective, self._collector, batch.samples, batch.row_sizes
        what = f"the update of step {self.step + 1}"
        try:
            losses = with_smaller_passes(partial(self._backward, batch), what, *pieces, undo)
            while self._scaler and self._scaler.overflowed():
                self._lower_scale(self._scaler, batch, losses["loss"], undo)
                losses = with_smaller_passes(partial(self._backward, batch), what, *pieces, undo)
            if start is not None:
                self._check_gap(rollout, start)
            if math.isfinite(losses["loss"]) and self._split.pending:
                with_smaller_passes(partial(self._split.check, batch), what, *pieces)
        except (OutOfMemoryError, Fp16OverflowError):
            self.intact = undo()
            if self._scaler:
                self._scaler.load_state_dict(scale)
            if start is not None:
                self._rollout, self.intact = None, self._rewind(start) and self.intact
            raise
        return losses

    def _backward(self, batch: Minibatch) -> Metrics:
        with torch.enable_grad(), ExitStack() as stack:
            if self._policy.device.type == "cpu":
                stack.enter_context(_ordered_sums())
            for optimizer in (self._optimizer, *self._objective._own_optimizers()):
                stack.enter_context(optimizer._reserving())
            several = unique_tokens(batch.samples) > self._policy.budget
            stack.enter_context(self._optimizer._accumulating(several=several))
            if not self._scaler:
                return minibatches.backward(self._objective, batch)
            with self._scaler.unscaling():
                return minibatches.backward(self._objective, batch, self._scaler.scale)

    def _lower_scale(
        self, scaler: LossScaler, batch: Minibatch, loss: float, undo: Callable[[], bool]
    ) -> None:
        """Prepare to run backward again after an overflow, or raise if no scale can help."""
        step = self.step + 1
        if not math.isfinite(loss):
            objective_checks.check_targets(self._objective, batch, step)
            raise Fp16OverflowError(
                f"the loss of step {step} is {loss}: its forward pass overflows"
            )
        if scaler.scale <= 1:
            objective_checks.check_targets(self._objective, batch, step)
            raise Fp16OverflowError(f"the gradient of step {step} is not finite, even unscaled,")
        if not all(self._policy.world.gather("whether the attempt is undone", undo())):
            raise Fp16OverflowError(
                f"step {step} cannot run again, since {type(self._objective).__name__}.loss has "
                "changed large weights, and its gradient overflows"
            )
        scaler.lower()

    def _free_gradients(self) -> None:
        for optimizer in (self._optimizer, *self._objective._own_optimizers()):
            optimizer._free_gradients()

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
            self._free_gradients()
            self._rollout, self.intact = None, self._rewind(start) and not self._has_users_state()
            raise

    def _has_users_state(self) -> bool:
        """Return whether a user's code may have left state that a fault makes unfit to save."""
        objective = self._objective
        keeps = objective._own_attributes() or is_users(objective.state_dict)
        return bool(keeps) and (is_users(objective.prepare) or is_users(objective.loss))

    def _rewind(self, start: _Start) -> bool:
        """Go back to before the rollout, and return whether that left no trace of it."""
        self._stream.position, before = start
        return before.restore()

    def _collect(self, start: _Start) -> tuple[_Rollout, dict[str, float], list[dict[str, Any]]]:
        """Collect and prepare a batch. On a fault, rewind, so that earlier steps can be saved."""
        experience = None
        try:
            experience = self._collector.collect(self._stream, self.trainer_state)
            rollout = self._prepared(experience)
        except BaseException as fault:
            trusted = experience is None or isinstance(fault, OutOfMemoryError)
            self.intact = self._rewind(start) and (trusted or not self._has_users_state())
            raise
        return rollout, dict(experience.seconds), experience.records

    def _prepared(self, experience: Experience) -> _Rollout:
        objective, before = self._objective, Rollback(self._objective, experience)

        def attempt() -> _Rollout:
            whole, metrics = minibatches.prepare(objective, experience)
            parts = minibatches.split(objective, whole, self._minibatches)
            return _Rollout(parts, experience.metrics | metrics)

        pieces = objective, self._collector, experience.samples, experience.row_sizes
        what = f"the targets of step {self.step + 1}"
        return with_smaller_passes(attempt, what, *pieces, before.restore)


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
