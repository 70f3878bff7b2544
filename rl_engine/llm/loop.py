"""The one training loop: steps, their logs, evaluation, checkpoints and the final model."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from signal import Signals
from typing import Any

from rl_engine import backends
from rl_engine.errors import UserError
from rl_engine.llm import tracking
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.evaluation import Evaluation
from rl_engine.llm.idle_steps import IdleSteps
from rl_engine.llm.learner import Learner
from rl_engine.llm.model.policy import DivergedError, LanguagePolicy
from rl_engine.llm.parallel.folder import open_folder
from rl_engine.llm.saved_models import SavedModels
from rl_engine.runs import (
    RunFolder,
    StopRequest,
    changes,
    read_metrics,
    rng_state,
    seed_everything,
    set_rng_state,
)
from rl_engine.runs.folder import check_restart, stamped
from rl_engine.runs.memory import naming_lack_of_memory, reusing_memory

_log = logging.getLogger(__name__)

LESS_MEMORY = (
    "Lower --micro-batch-tokens or --rollout-batch-size, or give --gradient-checkpointing; "
    "`rl-engine resume` takes those too. A new run can also use --lora-rank or a smaller model"
)


class Loop:
    """Drives a learner and writes its run folder. The folder is locked only while `steps` runs.

    Every rank runs this loop, and they take each decision together.
    """

    def __init__(
        self,
        learner: Learner,
        config: TrainerConfig,
        out: Path,
        description: dict[str, Any],
        *,
        resume: bool,
        evaluate: Callable[[], Evaluation] | None,
        models: SavedModels,
        policy: LanguagePolicy,
    ) -> None:
        self._policy, self._world = policy, policy.world
        self._folder = partial(open_folder, policy.world, out, sharded=policy.sharded)
        self.stopped_by: Signals | None = None
        self.idle_steps = IdleSteps(description)
        self.last_completion: str | None = None
        self._learner, self._config, self._out = learner, config, out
        self._description, self._started = description, resume
        self._evaluate, self._models = evaluate, models
        self._report: Callable[[dict[str, Any]], None]
        self._logged = self._saved = 0  # the last step at which each was done
        self._callers_rng: dict[str, Any] = {}
        self._paused_rng: dict[str, Any] | None = None  # set while the folder and the learner agree
        if resume:
            with self._folder() as folder:
                self._restore(folder)
            self._paused_rng = rng_state()
        else:
            self._check_schedule()

    def steps(self) -> Generator[dict[str, Any], None, None]:
        """The run and the caller each have their own state of the global generators."""
        self._callers_rng = rng_state()
        try:
            yield from self._steps()
        finally:
            set_rng_state(self._callers_rng)

    def _steps(self) -> Generator[dict[str, Any], None, None]:
        learner, total = self._learner, self._config.steps
        heap = reusing_memory() if self._description["device"] == "cpu" else nullcontext()
        trackers = self._config.report_to if self._world.leads else ()
        signal: Signals | None = None
        left = False
        with (
            StopRequest() as stop,
            naming_lack_of_memory(LESS_MEMORY),
            self._world.together(),
            self._open() as folder,
            tracking.reporting(trackers, folder, learner.step) as self._report,
            heap,
        ):
            self._models.begin(folder)
            while learner.step < total:
                signal, left = self._wishes(stop, left)
                if left or (signal and learner.between_rollouts):
                    break
                metrics = self._step(folder)
                if learner.step == total:  # before the yield: the caller may never come back
                    self._finish(folder)
                elif self._checkpoint_is_due():
                    self._checkpoint(folder)
                own_rng = rng_state()
                set_rng_state(self._callers_rng)
                try:
                    yield metrics
                except GeneratorExit:
                    left = True
                finally:
                    self._callers_rng = rng_state()
                    set_rng_state(own_rng)
            self._finish(folder)
            if self._world.leads:
                self.idle_steps.conclude(self._out)
        self.stopped_by, self._paused_rng = stop.signal or signal, rng_state()

    def _wishes(self, stop: StopRequest, left: bool) -> tuple[Signals | None, bool]:
        """A signal that any rank has had, and whether the caller has left the loop on any."""
        signals, gone = zip(*self._world.gather("the next step", (stop.signal, left)), strict=True)
        return next(map(Signals, filter(None, signals)), None), any(gone)

    @contextmanager
    def _open(self) -> Iterator[RunFolder]:
        """Lock the folder, and bring the learner to the step that the folder is at."""
        rng, self._paused_rng = self._paused_rng, None
        if not self._started:
            with self._folder(self._stamped()) as folder:
                self._started = True
                seed_everything(self._config.seed)
                yield folder
            return
        with self._folder() as folder:
            agrees = rng is not None and len(read_metrics(self._out)) == self._learner.step
            if self._world.gather("the run's last step", agrees)[0] and rng is not None:
                set_rng_state(rng)
            else:  # after a fault, or after another process has taken the run further
                self._restore(folder)
            folder.update_config({k: v for k, v in self._stamped().items() if k != "backends"})
            yield folder

    def _stamped(self) -> dict[str, Any]:
        return stamped(self._description, self._out) if self._world.leads else self._description

    def _check_schedule(self) -> None:
        config, horizon = self._config, self._description["schedule_horizon"]
        if self._learner.step < config.steps:
            changes.check_decay(config.schedule, config.final_lr_fraction, horizon, config.steps)

    def _step(self, folder: RunFolder) -> dict[str, Any]:
        learner, config = self._learner, self._config
        with backends.record() as used, self._rescuing(folder), self._world.together():
            metrics, records = learner.advance()
            periodic = config.eval_every and learner.step % config.eval_every == 0
            try:
                if self._evaluate and (periodic or learner.step == config.steps):
                    metrics |= {f"eval/{k}": v for k, v in self._evaluate().metrics.items()}
            finally:
                self._log(folder, metrics, records, used)
        self._models.save_if_best(folder, metrics)
        return metrics

    def _log(
        self,
        folder: RunFolder,
        metrics: dict[str, Any],
        records: list[dict[str, Any]],
        used: dict[str, set[str]],
    ) -> None:
        folder._note_backends(used)
        folder.log_samples(records)
        folder.log(metrics)
        self._logged = metrics["step"]
        self._report(metrics)
        if self._world.leads:
            self.idle_steps.add(metrics)
        if records:
            self.last_completion = records[0]["completion"]
            if metrics["unscored"] == len(records):
                _log.warning("step %d: no reward function scored any completion", metrics["step"])
            if (
                getattr(self._config, "mask_truncated", False)
                and metrics["truncated_fraction"] == 1
            ):
                _log.warning(
                    "step %d: every completion reached max_new_tokens, so mask_truncated left "
                    "nothing to train on",
                    metrics["step"],
                )

    def _checkpoint_is_due(self) -> bool:
        every, learner = self._config.checkpoint_every, self._learner
        return (
            every > 0 and learner.between_rollouts and learner.step // every > self._saved // every
        )

    def _checkpoint(self, folder: RunFolder) -> None:
        step = self._learner.step
        if step > self._saved:
            state = self._learner.state_dict()
            folder.save_checkpoint(step, state, keep=self._config.keep_checkpoints)
            self._saved = step

    @contextmanager
    def _rescuing(self, folder: RunFolder) -> Iterator[None]:
        """Save the steps before a fault such as a failing reward, unless the weights may be bad."""
        try:
            yield
        except Exception as error:
            whole = self._learner.intact and self._logged == self._learner.step
            whole = whole and not isinstance(error, DivergedError)
            if self._world.connected and all(self._world.gather("saving after a fault", whole)):
                try:
                    self._checkpoint(folder)
                except UserError as second:  # the first fault is the one to raise
                    _log.warning("%s", second)
            raise

    def _finish(self, folder: RunFolder) -> None:
        self._checkpoint(folder)
        self._models.save_latest(folder, self._learner.step)

    def _restore(self, folder: RunFolder) -> None:
        learner = self._learner
        if checkpoint := folder.load_checkpoint():
            step, state = checkpoint
            if step > self._config.steps:
                raise UserError(
                    f"the run is already at step {step}, past steps={self._config.steps}. "
                    "steps is the total, so give a larger one to go on"
                )
            learner.load_state_dict(state)
        elif learner.step > 0 or not learner.intact:
            raise UserError(
                "this trainer failed before its first checkpoint, and its model may have changed. "
                "Make a new one from the starting model, with resume=True"
            )
        else:
            check_restart(self._out)
            _log.warning("%s has no checkpoint yet, so the run starts from step 0", self._out)
            seed_everything(self._config.seed)
        self._check_schedule()
        self._logged = self._saved = learner.step
        self._models.date_latest(folder, learner.step)
        folder.rewind(learner.step)
