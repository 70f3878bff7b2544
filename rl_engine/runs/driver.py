"""The run loop that every kind of training shares.

The driver decides when to log, evaluate, keep the best weights, save and stop. A `Run` does the
training, and knows what its state and its weights are: `loops/run.py` for an env, and `llm/run.py`
for a language model.
"""

import abc
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from signal import Signals
from typing import Any, NamedTuple, Protocol

from rl_engine.errors import UserError
from rl_engine.runs.folder import RunFolder, check_restart
from rl_engine.runs.logger import MetricsLogger
from rl_engine.runs.seeds import rng_state, set_rng_state
from rl_engine.runs.stop import StopRequest
from rl_engine.runs.threads import sharing_cores

_log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 60
_SAVING_SHARE = 0.05  # of the time at most, since a large replay buffer takes long to write


class DriverConfig(Protocol):
    """The settings that the driver reads. All periods are in the unit of the run's `counter`."""

    @property
    def steps(self) -> int: ...

    @property
    def eval_every(self) -> int: ...

    @property
    def checkpoint_every(self) -> int | None: ...

    @property
    def keep_checkpoints(self) -> int: ...

    @property
    def report_to(self) -> Sequence[str]: ...


class OneProcess:
    """The processes of a run, if there is only one. `llm/parallel` has the same for several."""

    leads = connected = True

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        return [value]

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()


class Score(NamedTuple):
    """The result of one evaluation."""

    metrics: Mapping[str, Any]
    """Fields to add to the line of metrics."""
    value: float
    """The number by which weights are ranked. Higher is better."""
    summary: str
    """The line to print."""
    keep: Callable[[], None]
    """Makes the weights that were scored the run's best."""


class Run(abc.ABC):
    """One kind of training, as the driver sees it. With several ranks, all make each call."""

    config: DriverConfig
    counter = "step"
    """The metric that the config's `steps` and periods count."""
    world: Any = OneProcess()
    sample: str | None = None
    """A text to show beside the progress."""

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The number of lines of metrics so far. A checkpoint is named after it."""

    @property
    def count(self) -> int:
        """The current value of `counter`."""
        return self.step

    @property
    def finished(self) -> bool:
        return self.count >= self.config.steps

    @property
    @abc.abstractmethod
    def can_pause(self) -> bool:
        """Whether this is a good point for a signal to stop the run, or for a checkpoint."""

    @property
    def must_save(self) -> bool:
        """Whether a checkpoint is needed now, whatever the config says."""
        return False

    def opened(self) -> AbstractContextManager[None]:
        """Return the context in which the run trains."""
        return nullcontext()

    @abc.abstractmethod
    def folder(self) -> RunFolder | None:
        """Return the run's folder, or None while it has none."""

    @abc.abstractmethod
    def advance(self) -> dict[str, Any] | None:
        """Train until the next line of metrics, and return it, or None if the run has ended."""

    @abc.abstractmethod
    def evaluate(self, *, due: bool) -> Sequence[Score]:
        """Start an evaluation if one is `due`, and return those that have finished."""

    @abc.abstractmethod
    def best_score(self) -> float:
        """Return the best score so far, or minus infinity. Only the first rank asks."""

    def check_weights(self) -> None:  # noqa: B027 (optional)
        """Raise if training has diverged."""

    @abc.abstractmethod
    def survives(self, fault: Exception) -> bool:
        """Return whether the state is still fit to be saved after `fault`."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def counts_in(self, state: Mapping[str, Any]) -> tuple[int, int]:
        """Return the count in a checkpoint before its last line, and after it."""

    @abc.abstractmethod
    def restore(self, folder: RunFolder, state: Mapping[str, Any] | None) -> None:
        """Load the folder's checkpoint. `state` is None if it has none."""

    def checkpointed(self) -> None:  # noqa: B027 (optional)
        """Called once a checkpoint is safely written."""

    def save_best(self, folder: RunFolder) -> None:  # noqa: B027 (optional)
        """Write the best weights, if `Score.keep` has not done so."""

    @abc.abstractmethod
    def save_latest(self, folder: RunFolder, *, final: bool) -> None:
        """Write the current weights. Unless the save is `final`, a run may skip that."""


def resume(run: Run, folder: RunFolder) -> None:
    """Take `run` back to the folder's newest checkpoint, and drop what was logged after it."""
    if checkpoint := folder.load_checkpoint():
        previous, reached = run.counts_in(checkpoint[1])
        # A total is rounded up to whole iterations, so the last one may have passed it.
        if previous >= run.config.steps:
            raise UserError(
                f"the run is already at step {reached:,}, past steps={run.config.steps}. "
                "steps is the total, so give a larger one to go on"
            )
        run.restore(folder, checkpoint[1])
    else:
        check_restart(folder.path)
        run.restore(folder, None)
        _log.warning("%s has no checkpoint yet, so the run starts from step 0", folder.path)
    folder.rewind(run.step)


class Driver:
    """Takes a run to its end, or until a signal or the caller stops it.

    Without `saves` the run has no folder, and signals keep their usual effect.
    """

    def __init__(self, run: Run, *, quiet: bool, saves: bool = True) -> None:
        self.stopped_by: Signals | None = None
        self._run, self._quiet, self._saves = run, quiet, saves
        self._caller_left = False
        self._saved_step = self._saved_count = 0
        self._save_at = time.monotonic() + _CHECKPOINT_SECONDS

    def train(self) -> None:
        for _ in self._lines():
            pass

    def steps(self) -> Generator[dict[str, Any], None, None]:
        """Yield each line of metrics. Closing the generator saves the run.

        The run and the caller each have their own state of the global random generators.
        """
        callers = rng_state()
        try:
            for metrics in self._lines():
                own = rng_state()
                set_rng_state(callers)
                try:
                    yield metrics
                except GeneratorExit:
                    self._caller_left = True
                finally:
                    callers = rng_state()
                    set_rng_state(own)
        finally:
            set_rng_state(callers)

    def _lines(self) -> Iterator[dict[str, Any]]:
        run, stop, ended = self._run, StopRequest(), False
        signals = stop if self._saves else nullcontext()
        with signals, sharing_cores(), run.opened(), self._logger() as logger:
            self._saved_step, self._saved_count = run.step, run.count
            while not (run.finished or self._should_stop(stop)):
                if (metrics := self._iterate(logger)) is None:
                    break
                # This comes before the yield, since the caller may never come back.
                if (ended := run.finished) or self._checkpoint_is_due():
                    self._save(logger, final=ended)
                yield metrics
            if not ended:
                self._save(logger, final=True)
        self.stopped_by = stop.signal or self.stopped_by

    def _logger(self) -> MetricsLogger:
        run, leads = self._run, self._run.world.leads
        return MetricsLogger(
            run.folder,
            run.counter,
            run.count,
            run.config.steps,
            trackers=run.config.report_to if leads else (),
            quiet=self._quiet or not leads,
        )

    def _should_stop(self, stop: StopRequest) -> bool:
        """Return whether any rank has had a signal, or has been left by its caller."""
        answers = self._run.world.gather("the next step", (stop.signal, self._caller_left))
        self.stopped_by = next((Signals(number) for number, _ in answers if number), None)
        return any(left for _, left in answers) or bool(self.stopped_by and self._run.can_pause)

    def _iterate(self, logger: MetricsLogger) -> dict[str, Any] | None:
        run, previous = self._run, self._run.count
        try:
            with run.world.together():
                if (metrics := run.advance()) is None:
                    return None
                scores: Sequence[Score] = ()
                try:
                    due = _passed(run.config.eval_every, previous, run.count) or run.finished
                    for score in (scores := run.evaluate(due=due)):
                        metrics |= score.metrics
                finally:
                    written = logger.add(metrics, run.sample, [x.summary for x in scores])
            for score in scores:
                self._keep_if_best(score)
            if written:
                run.check_weights()
        except Exception as fault:
            self._rescue(logger, fault)
            run.check_weights()  # If they are not finite, the fault was only a symptom.
            raise
        return metrics

    def _keep_if_best(self, score: Score) -> None:
        """A tie takes the later weights."""
        world, better = self._run.world, False
        with world.together():
            if world.leads and math.isfinite(score.value):
                better = score.value >= self._run.best_score()
        if world.gather("whether these weights are the best", better)[0]:
            score.keep()

    def _checkpoint_is_due(self) -> bool:
        run, every = self._run, self._run.config.checkpoint_every
        if run.must_save:
            return True
        if every is None:
            return time.monotonic() >= self._save_at
        return run.can_pause and _passed(every, self._saved_count, run.count)

    def _save(self, logger: MetricsLogger, *, final: bool) -> None:
        run = self._run
        logger.flush()
        run.check_weights()
        began = time.monotonic()
        if run.step and (folder := run.folder()):
            if run.step > self._saved_step:
                folder.save_checkpoint(run.step, run.state_dict(), run.config.keep_checkpoints)
                self._saved_step, self._saved_count = run.step, run.count
                run.checkpointed()
            run.save_best(folder)
            run.save_latest(folder, final=final)
        now = time.monotonic()
        self._save_at = now + max(_CHECKPOINT_SECONDS, (now - began) / _SAVING_SHARE)

    def _rescue(self, logger: MetricsLogger, fault: Exception) -> None:
        """Save what can still be trusted after a fault, such as an env or a reward that raised."""
        run, world = self._run, self._run.world
        try:
            logger.flush()
            if not (world.connected and run.step and (folder := run.folder())):
                return
            run.save_best(folder)
            fit = run.step > self._saved_step and logger.complete and run.survives(fault)
            if all(world.gather("saving after a fault", fit)):
                self._save(logger, final=False)
                if world.leads:
                    _log.warning(
                        "the run is saved at step %s, and can be resumed", f"{run.count:,}"
                    )
        except Exception as second:  # The first fault is the one to raise.
            if str(second) != str(fault):
                _log.warning("the steps since the last checkpoint could not be saved: %s", second)


def _passed(period: int, before: int, after: int) -> bool:
    """Return whether a count has reached a multiple of `period` between these two values."""
    return period > 0 and after // period > before // period
