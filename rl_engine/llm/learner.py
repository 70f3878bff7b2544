"""One training step of any objective, and all the state that the next step depends on."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from rl_engine.llm import samples
from rl_engine.llm.config import LoopConfig
from rl_engine.llm.gap import GapError, UpdateWatch
from rl_engine.llm.model import loading
from rl_engine.llm.objectives.protocol import Minibatch, Objective
from rl_engine.llm.parallel import sharding
from rl_engine.llm.parallel.optimizer import DistributedOptimizer
from rl_engine.llm.parallel.ranks import SINGLE_PROCESS, World
from rl_engine.llm.policy import DivergedError, Policy
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.sources import Source
from rl_engine.nn import Optimizer, Schedule
from rl_engine.runs import rng_state, set_rng_state

MakeOptimizer = Callable[[Iterable[tuple[str, torch.nn.Parameter]], float], Optimizer]
"""Takes named parameters and their peak learning rate."""

_Start = tuple[int, dict[str, Any]]
"""The position in the data and the state of the generators, before a rollout."""


def optimizer_factory(
    config: LoopConfig, horizon: int, world: World = SINGLE_PROCESS
) -> MakeOptimizer:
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
    """Samples, targets, backward, update. It knows neither the objective nor the run folder."""

    def __init__(
        self,
        policy: Policy,
        source: Source,
        objective: Objective,
        config: LoopConfig,
        make_optimizer: MakeOptimizer,
    ) -> None:
        self.step = 0
        self.intact = True
        """False after an error that left a step half done."""
        self._policy, self._source, self._stream = policy, source, source.stream
        self._objective, self._config = objective, config
        self._elapsed = 0.0
        self._rollout: _Rollout | None = None
        self._watch = UpdateWatch(policy, config)
        self._optimizer = make_optimizer(policy.model.named_parameters(), config.lr)

    @property
    def between_rollouts(self) -> bool:
        return self._rollout is None

    @property
    def trainer_state(self) -> TrainerState:
        return TrainerState(self.step, self._config.steps, self._stream.epoch)

    def advance(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Take a step. Returns its metrics and, if it began a rollout, the new samples."""
        began = time.perf_counter()
        self._policy.model.eval()  # the caller has the model between steps
        seconds = {"rollout": 0.0, "reward": 0.0}
        records: list[dict[str, Any]] = []
        start = None
        if self._rollout is None:
            start = self._stream.position, rng_state()
            self._rollout, seconds, records = self._collect(start)
        rollout = self._rollout
        batch = rollout.minibatches[self.step % self._source.updates % len(rollout.minibatches)]

        self.intact = False
        segments = {segment for sample in batch.samples for segment in sample.segments}
        several = sum(len(segment.ids) for segment in segments) > self._policy.budget
        ordered = _ordered_sums() if self._policy.device.type == "cpu" else nullcontext()
        with torch.enable_grad(), ordered, self._optimizer._accumulating(several=several):
            losses = self._objective.backward(*batch)
        if start is not None:
            self._check_gap(rollout, start)
        seconds["backward"] = time.perf_counter() - began - sum(seconds.values())
        update = self._optimizer.step()
        update |= self._objective.after_step(self.step + 1)
        if self._policy.device.type == "cuda":
            torch.cuda.synchronize(self._policy.device)
        seconds["optimizer"] = time.perf_counter() - began - sum(seconds.values())
        step_seconds = sum(seconds.values())
        self._elapsed += step_seconds
        self.step += 1
        if self.step % self._source.updates == 0:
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
        if getattr(self._config, "max_staleness", 0):  # the update saw newer weights than sampled
            losses["stale_gap"] = losses.pop("logprob_gap")
        # Ours win over any of the same name from a reward or a custom loss.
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
        if rollout := self._rollout:  # the run ended with updates on these samples still to come
            saved = [(samples.to_state(own), targets) for own, targets in rollout.minibatches]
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
            (saved, metrics), device = state["rollout"], self._policy.device
            minibatches = [
                Minibatch(samples.from_state(own), {k: x.to(device) for k, x in targets.items()})
                for own, targets in saved
            ]
            self._rollout = _Rollout(minibatches, metrics)
        self.intact = True

    def _check_gap(self, rollout: _Rollout, start: _Start) -> None:
        """Drop a rollout that fails the check, so that the steps before it can be saved."""
        try:
            self._watch.check(rollout.minibatches, self.step)
        except GapError:
            self._policy.model.zero_grad()
            self._rewind(start)
            self._rollout, self.intact = None, True
            raise

    def _rewind(self, start: _Start) -> None:
        self._stream.position, rng = start
        set_rng_state(rng)

    def _collect(self, start: _Start) -> tuple[_Rollout, dict[str, float], list[dict[str, Any]]]:
        """All or nothing, so that the steps before a bad row or a failing reward can be saved."""
        try:
            experience = self._source.take(self.trainer_state)
            targets, metrics = self._objective.prepare(experience)
            # The division of the work depends on these, so no rank may have its own.
            self._policy.world.broadcast_(list(targets.values()))
            minibatches = self._objective.split(Minibatch(experience.samples, targets))
        except BaseException:
            self._rewind(start)
            raise
        rollout = _Rollout(minibatches, experience.metrics | metrics)
        return rollout, dict(experience.seconds), experience.records


@contextmanager
def _ordered_sums() -> Iterator[None]:
    """By default the CPU's threads add the gradients of repeated indices, as in expert routing,
    in whatever order they arrive, and a resumed run would differ in its last bits."""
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
