"""Takes any loop through a run: logs, evaluation, checkpoints, signals and resuming."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from signal import Signals
from typing import Any, Protocol

from rl_engine.errors import UserError
from rl_engine.loops import policy_file
from rl_engine.loops._journal import Journal
from rl_engine.loops._standing import solved
from rl_engine.loops.config import RunConfig
from rl_engine.loops.evaluation import Evaluation
from rl_engine.loops.policy import Policy
from rl_engine.runs import RunFolder, StopRequest, read_metrics, rng_state, set_rng_state
from rl_engine.runs.folder import check_restart
from rl_engine.runs.seeds import own_generators
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 60
_SAVING_SHARE = 0.05  # of the time at most, since a large replay buffer takes long to write
_MOST_UNSCORED = 8  # policies that wait for an evaluator; one more takes the newest's place


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Any) -> Any: ...


class Evaluator(Protocol):
    """Scores one policy at a time in another process, while training goes on."""

    def begin(self, tensors: Mapping[str, Any]) -> None: ...

    def result(self, *, wait: bool) -> Evaluation | None: ...


@dataclass(frozen=True, kw_only=True)
class Job:
    """What differs between kinds of training."""

    algorithm: Any
    loop: Callable[[Any], Iterator[dict[str, Any]]]
    """Takes the algorithm, and yields metrics until the run is over, with `step` and `elapsed`
    counted from the call. Between two of them the run can be saved."""
    parts: Mapping[str, Stateful]
    """All else that a checkpoint must hold, such as the collector."""
    policy: Callable[[], Policy]
    """The policy as it now stands."""
    evaluate: Callable[[Policy], Evaluation] | None = None
    evaluator: Evaluator | None = None
    """In place of `evaluate`. A score joins the first line after it has arrived."""
    counter: str = "env_steps"
    """The metric that `steps`, `eval_every` and `checkpoint_every` count in."""
    scored: Callable[[Evaluation], Mapping[str, Any]] | None = None
    """Told of each evaluation, and gives further metrics for its line."""
    notes: tuple[str, ...] = ()
    """Lines to print before the run."""
    files: Callable[[], Mapping[str, bytes]] | None = None
    """Further files of the run folder, by name, which are written with the policy."""
    must_save: Callable[[], bool] | None = None
    """Asked after each line: whether a checkpoint is needed now, whatever the config says."""
    saved: Callable[[], None] | None = None
    """Called once a checkpoint is safely written."""


class Driver:
    """Runs a job to the end that its config sets.

    `folder` gives the run folder with an up-to-date `config.json`; without it nothing is saved.
    It is first called after an iteration, so a run that cannot start leaves nothing behind.
    """

    def __init__(self, job: Job, config: RunConfig, folder: Callable[[], RunFolder] | None) -> None:
        self.last: dict[str, Any] = {"step": 0, "elapsed": 0.0, "env_steps": 0, job.counter: 0}
        """The newest line of metrics."""
        self._job, self._config, self._folder = job, config, folder
        self._parts = {"algorithm": job.algorithm, **job.parts}
        self._best: dict[str, Any] | None = None
        self._unscored: list[dict[str, Any]] = []  # snapshots, of which the evaluator has the first
        self._scoring = False
        self._previous = 0  # the count before the newest iteration
        self._published = 0  # the count of the policy that the folder held on resuming
        self._saved, self._save_at = 0, time.monotonic() + _CHECKPOINT_SECONDS

    @property
    def finished(self) -> bool:
        config = self._config
        return self._count >= config.steps or solved(self.last, config.stop_at_return)

    def resume(self, folder: RunFolder, *, comparable: bool = True) -> None:
        """Go back to the folder's newest checkpoint, and take its logs back there too.

        Unless new evaluations are `comparable` with the old, the best policy so far is set aside.
        """
        if checkpoint := folder.load_checkpoint():
            self._restore(checkpoint[1])
        else:
            check_restart(folder.path)
            _log.warning("%s has no checkpoint yet, so the run starts from step 0", folder.path)
        self._keep_newer_weights(folder)
        if self._best and not comparable and not self.finished:
            name = f"best-step-{self._best['when']['step']}.safetensors"
            self._publish(folder, name, self._best)
            self._best = None
            _log.warning(
                "new evaluations do not compare with the old, whose best is kept as %s", name
            )
        folder.rewind(self.last["step"])

    def run(self, *, quiet: bool) -> Signals | None:
        """Returns the signal that stopped it, if one did."""
        job, stop = self._job, StopRequest()
        algorithm = _Watched(job.algorithm)
        journal = Journal(self._folder, job.counter, self._count, self._config.steps, quiet=quiet)
        with stop if self._folder else nullcontext(), journal:
            start, lines = self.last, job.loop(algorithm)
            try:
                while not (self.finished or (stop.requested and self.last["step"])):
                    # A rescued state can be ahead of its last line, and so already at the end.
                    if (metrics := next(lines, None)) is None:
                        break
                    metrics["step"] += start["step"]
                    metrics["elapsed"] += start["elapsed"]
                    self._take(metrics, journal)
            except Exception as fault:
                self._rescue(journal, fault, whole=algorithm.whole)
                self._check_weights()  # then the env's or the sampler's complaint is a symptom
                raise
            self._save(journal)
        return stop.signal

    @property
    def _count(self) -> int:
        return self.last[self._job.counter]

    def _restore(self, state: Mapping[str, Any]) -> None:
        metrics, steps = state["metrics"], self._config.steps
        # A total is rounded up to whole iterations, so the last one may have passed it.
        if state["previous_count"] >= steps:
            raise UserError(
                f"the run is already at {metrics[self._job.counter]:,} steps, past steps={steps}. "
                "steps is the total, so give a larger one to go on"
            )
        for name, part in self._parts.items():
            try:
                part.load_state_dict(state[name])
            except (RuntimeError, LookupError) as error:
                raise UserError(
                    f"the checkpoint does not fit this run's {name}; has the env or the network "
                    f"changed? {describe(error)}"
                ) from error
        set_rng_state(state["rng"])
        self.last, self._best, self._previous = metrics, state["best"], state["previous_count"]
        self._saved = metrics["step"]
        self._unscored = list(state.get("unscored", ())) if self._job.evaluator else []

    def _keep_newer_weights(self, folder: RunFolder) -> None:
        """If checkpoints were lost, the policy files may be ahead of the run."""
        counter = self._job.counter
        with suppress(UserError):  # A file that is missing or damaged is written again.
            self._published = policy_file.read(folder.path / policy_file.LATEST)[1].get(counter, 0)
        with suppress(UserError):
            tensors, when = policy_file.read(folder.path / policy_file.BEST)
            if when["step"] > self.last["step"]:
                later = [x for x in read_metrics(folder.path) if x["step"] >= when["step"]]
                scores = [x for line in later if (x := line.get("eval/episode_return")) is not None]
                known = self._best["score"] if self._best else -math.inf
                self._best = {"score": max([known, *scores]), "when": when, "tensors": tensors}

    def _take(self, metrics: dict[str, Any], journal: Journal) -> None:
        config, self._previous, self.last = self._config, self._count, metrics

        def passed(every: int) -> bool:
            return every > 0 and self._count // every > self._previous // every

        try:
            due = passed(config.eval_every) or self.finished
            if self._job.evaluator:
                metrics |= self._evaluate_aside(self._job.evaluator, due=due)
            elif self._job.evaluate and due:
                metrics |= self._evaluate(self._job.evaluate)
        finally:
            journal.add(metrics)
        if journal.due:
            journal.flush()
            self._check_weights()
        if self._job.must_save and self._job.must_save():
            self._save(journal)
        elif config.checkpoint_every is None:
            if time.monotonic() >= self._save_at:
                self._save(journal)
        elif passed(config.checkpoint_every):
            self._save(journal)

    def _evaluate(self, evaluate: Callable[[Policy], Evaluation]) -> dict[str, float]:
        self._check_weights()
        policy = self._job.policy()
        with own_generators():  # An env may draw from the global generators.
            result = evaluate(policy)
        return self._scored(result, lambda: self._snapshot(policy))

    def _evaluate_aside(self, evaluator: Evaluator, *, due: bool) -> dict[str, float]:
        """The score that has arrived, if one has. The last line waits for its own."""
        metrics: dict[str, float] = {}
        if due:
            self._check_weights()
            self._unscored[_MOST_UNSCORED - 1 :] = [self._snapshot(self._job.policy())]
        while self._unscored:
            if not self._scoring:
                evaluator.begin(self._unscored[0]["tensors"])
                self._scoring = True
            if metrics and not self.finished:
                break
            if (result := evaluator.result(wait=self.finished)) is None:
                break
            snapshot, self._scoring = self._unscored.pop(0), False
            counter = self._job.counter
            metrics = self._scored(result, snapshot.copy)
            metrics[f"eval/{counter}"] = snapshot["when"][counter]
        return metrics

    def _scored(
        self, result: Evaluation, snapshot: Callable[[], dict[str, Any]]
    ) -> dict[str, float]:
        if result.mean >= (self._best["score"] if self._best else -math.inf):
            self._best = {"score": result.mean, **snapshot()}
        further = self._job.scored(result) if self._job.scored else {}
        return {**further, **{f"eval/{name}": value for name, value in result.metrics.items()}}

    def _save(self, journal: Journal) -> None:
        journal.flush()
        self._check_weights()
        step, began = self.last["step"], time.monotonic()
        if self._folder and step:
            folder = self._folder()
            if step > self._saved:
                folder.save_checkpoint(step, self._state(), keep=self._config.keep_checkpoints)
                self._saved = step
                if self._job.saved:
                    self._job.saved()
            self._publish(folder, policy_file.BEST, self._best)
            if self._count >= self._published:
                self._publish(folder, policy_file.LATEST, self._snapshot(self._job.policy()))
                for name, content in (self._job.files() if self._job.files else {}).items():
                    folder.publish_file(name, content)
            elif self.finished:
                _log.warning(
                    "%s stays as it was, since it was trained for longer (%s steps)",
                    policy_file.LATEST,
                    f"{self._published:,}",
                )
        now = time.monotonic()
        self._save_at = now + max(_CHECKPOINT_SECONDS, (now - began) / _SAVING_SHARE)

    def _state(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._parts.items()}
        own = {"metrics": self.last, "previous_count": self._previous, "best": self._best}
        return state | own | {"rng": rng_state(), "unscored": list(self._unscored)}

    def _rescue(self, journal: Journal, fault: Exception, *, whole: bool) -> None:
        """Save what can be trusted after a fault, such as an env that raised."""
        try:
            journal.flush()
            if self._folder and self._best:
                self._publish(self._folder(), policy_file.BEST, self._best)
            unsaved = self.last["step"] > self._saved
            if (
                self._folder
                and unsaved
                and whole
                and self._finite()
                and not _has_nan(self._state())
            ):
                self._save(journal)
                _log.warning("the run is saved at %s, and can be resumed", f"{self._count:,} steps")
        except Exception as second:  # the first fault is the one to raise
            if str(second) != str(fault):
                _log.warning("the steps since the last checkpoint could not be saved: %s", second)

    def _snapshot(self, policy: Policy) -> dict[str, Any]:
        when = {name: self.last[name] for name in ("step", "env_steps", self._job.counter)}
        return {"when": when, "tensors": policy_file.policy_tensors(policy)}

    def _publish(self, folder: RunFolder, name: str, snapshot: dict[str, Any] | None) -> None:
        if snapshot:
            folder.publish_file(name, policy_file.encode(snapshot["tensors"], snapshot["when"]))

    def _finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self._job.algorithm.actor.parameters())

    def _check_weights(self) -> None:
        if not self._finite():
            raise UserError(
                f"training has diverged: the policy's weights are not finite at {self._count:,} "
                "steps. Lower the learning rate, or normalise the rewards and observations"
            )


def _has_nan(state: Any) -> bool:
    """A NaN from an env may already have reached its own state or a normaliser's."""
    if isinstance(state, Mapping):
        return any(map(_has_nan, state.values()))
    if isinstance(state, list | tuple):
        return any(map(_has_nan, state))
    unequal = state != state
    return bool(unequal.any() if hasattr(unequal, "any") else unequal)


class _Watched:
    """An algorithm that knows whether a fault has cut one of its updates short."""

    def __init__(self, algorithm: Any) -> None:
        self.whole = True
        self._algorithm = algorithm

    def update(self, batch: Any) -> dict[str, float]:
        self.whole = False
        metrics = self._algorithm.update(batch)
        self.whole = True
        return metrics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._algorithm, name)
