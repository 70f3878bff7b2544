"""A run in an env, as the driver sees it: its lines, its state and its policy files."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from rl_engine.errors import UserError
from rl_engine.loops import policy_file
from rl_engine.loops.config import RunConfig
from rl_engine.loops.evaluation import Duel, Evaluation
from rl_engine.loops.loop import Loop, is_solved
from rl_engine.loops.policy import Policy
from rl_engine.runs import RunFolder, read_metrics, rng_state, set_rng_state
from rl_engine.runs.driver import Run, Score
from rl_engine.runs.seeds import own_generators
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)

Snapshot = dict[str, Any]
"""A policy's `tensors` on the host, and `when` they were taken."""


class EnvRun(Run):
    """Connects a loop that has been built to its run folder.

    `folder` returns that folder, and creates it if need be. It is first called after an iteration,
    so a run that cannot start leaves nothing behind. Without it nothing is saved.
    """

    config: RunConfig

    def __init__(self, loop: Loop, folder: Callable[[], RunFolder] | None) -> None:
        self.loop, self.config, self.counter = loop, loop.settings.run, loop.counter
        self.last: dict[str, Any] = {"step": 0, "elapsed": 0.0, "env_steps": 0, loop.counter: 0}
        """The newest line of metrics."""
        self._folder = folder
        self._algorithm = _WatchedAlgorithm(loop.algorithm)
        self._lines: Iterator[dict[str, Any]] | None = None
        self._resumed_at = self.last
        self._best: Snapshot | None = None
        self._previous = 0  # the count before the newest line
        self._published = 0  # the count of the policy that the folder held on resuming
        self._evaluation_env: Any = None
        self._state_checked = False
        self._start()

    @property
    def step(self) -> int:
        return self.last["step"]

    @property
    def count(self) -> int:
        return self.last[self.counter]

    @property
    def finished(self) -> bool:
        return self.count >= self.config.steps or is_solved(self.last, self.config.stop_at_return)

    @property
    def can_pause(self) -> bool:
        return self.step > 0

    def folder(self) -> RunFolder | None:
        return self._folder() if self._folder and self.step else None

    def advance(self) -> dict[str, Any] | None:
        if self._lines is None:
            self._resumed_at, self._lines = self.last, self._iterate(self._algorithm)
        # A rescued state can be ahead of its last line, and so already at the end.
        if (metrics := next(self._lines, None)) is not None:
            if self._folder and not self._state_checked and metrics.get("updates") != 0:
                self._state_checked = True
                self.loop.algorithm.state_dict()  # It raises now if something cannot be saved.
            metrics["step"] += self._resumed_at["step"]
            metrics["elapsed"] += self._resumed_at["elapsed"]
            self._previous, self.last = self.count, metrics
        return metrics

    def evaluate(self, *, due: bool) -> list[Score]:
        if not (due and self.config.eval_every):
            return []
        self.check_weights()
        policy = self.loop.policy()
        with own_generators():  # An env may draw from the global generators.
            result = self.loop.evaluate(policy, self._evaluation_env)
        return [self._score(result, lambda: self._snapshot(policy))]

    def best_score(self) -> float:
        return self._best["score"] if self._best else -math.inf

    def set_best_aside(self, folder: RunFolder) -> None:
        """Keep the best policy under another name, since new scores will not compare with its."""
        if self._best:
            name = f"best-step-{self._best['when']['step']}.safetensors"
            _publish(folder, name, self._best)
            self._best = None
            _log.warning(
                "new evaluations do not compare with the old, whose best is kept as %s", name
            )

    def check_weights(self) -> None:
        if not self._weights_are_finite():
            raise UserError(
                f"training has diverged: the policy's weights are not finite at "
                f"{self.loop.count():,} steps. Lower the learning rate, or normalise the rewards "
                "and observations"
            )

    def survives(self, fault: Exception) -> bool:
        whole = self._algorithm.between_updates
        return whole and self._weights_are_finite() and not _has_nan(self.state_dict())

    def state_dict(self) -> dict[str, Any]:
        parts = {"algorithm": self.loop.algorithm, **self.loop.parts}
        own = {"metrics": self.last, "previous_count": self._previous, "best": self._best}
        return {name: x.state_dict() for name, x in parts.items()} | own | {"rng": rng_state()}

    def counts_in(self, state: Mapping[str, Any]) -> tuple[int, int]:
        return state["previous_count"], state["metrics"][self.counter]

    def restore(self, folder: RunFolder, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            for name, part in {"algorithm": self.loop.algorithm, **self.loop.parts}.items():
                try:
                    self._load_part(name, part, state[name])
                except (RuntimeError, LookupError) as error:
                    raise UserError(
                        f"the checkpoint does not fit this run's {name}; has the env or the "
                        f"network changed? {describe(error)}"
                    ) from error
            set_rng_state(state["rng"])
            self.last, self._best = state["metrics"], state["best"]
            self._previous = state["previous_count"]
        self._keep_newer_weights(folder)

    def save_best(self, folder: RunFolder) -> None:
        if self._best:
            _publish(folder, policy_file.BEST, self._best)

    def save_latest(self, folder: RunFolder, *, final: bool) -> None:
        if self.count >= self._published:
            _publish(folder, policy_file.LATEST, self._snapshot(self.loop.policy()))
            for name, content in self.loop.files().items():
                folder.publish_file(name, content)
        elif self.finished:
            _log.warning(
                "%s stays as it was, since it was trained for longer (%s steps)",
                policy_file.LATEST,
                f"{self._published:,}",
            )

    def _start(self) -> None:
        """Start the loop. Runs that collect in other processes give it their own collector."""
        self.loop.start()
        self._start_evaluation()

    def _start_evaluation(self) -> None:
        if self.config.eval_every:
            self._evaluation_env = self.loop.make_evaluation_env()

    def _iterate(self, algorithm: Any) -> Iterator[dict[str, Any]]:
        return self.loop.iterate(algorithm)

    def _load_part(self, name: str, part: Any, state: Any) -> None:
        part.load_state_dict(state)

    def _score(self, result: Evaluation | Duel, snapshot: Callable[[], Snapshot]) -> Score:
        def keep() -> None:
            self._best = {"score": result.mean, **snapshot()}

        metrics = {f"eval/{name}": value for name, value in result.metrics.items()}
        summary = "evaluation {episode_return:,.2f} +- {episode_return_std:,.2f}".format_map(
            result.metrics
        )
        return Score({**self.loop.note_evaluation(result), **metrics}, result.mean, summary, keep)

    def _snapshot(self, policy: Policy) -> Snapshot:
        when = {name: self.last[name] for name in ("step", "env_steps", self.counter)}
        return {"when": when, "tensors": policy_file.policy_tensors(policy)}

    def _keep_newer_weights(self, folder: RunFolder) -> None:
        """Take note of policy files that are ahead of the run, as after checkpoints were lost."""
        with suppress(UserError):  # A file that is missing or damaged is written again.
            self._published = policy_file.read(folder.path / policy_file.LATEST)[1].get(
                self.counter, 0
            )
        with suppress(UserError):
            tensors, when = policy_file.read(folder.path / policy_file.BEST)
            if when["step"] > self.step:
                later = [x for x in read_metrics(folder.path) if x["step"] >= when["step"]]
                scores = [x for line in later if (x := line.get("eval/episode_return")) is not None]
                score = max([self.best_score(), *scores])
                self._best = {"score": score, "when": when, "tensors": tensors}

    def _weights_are_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self.loop.algorithm.actor.parameters())


def _publish(folder: RunFolder, name: str, snapshot: Snapshot) -> None:
    folder.publish_file(name, policy_file.encode(snapshot["tensors"], snapshot["when"]))


def _has_nan(state: Any) -> bool:
    """Return whether a state holds NaN, as an env's or a normaliser's may after a bad step."""
    if isinstance(state, Mapping):
        return any(map(_has_nan, state.values()))
    if isinstance(state, list | tuple):
        return any(map(_has_nan, state))
    unequal = state != state
    return bool(unequal.any() if hasattr(unequal, "any") else unequal)


class _WatchedAlgorithm:
    """Wraps an algorithm to know whether a fault has cut one of its updates short."""

    def __init__(self, algorithm: Any) -> None:
        self.between_updates = True
        self._algorithm = algorithm

    def update(self, batch: Any) -> Mapping[str, Any]:
        self.between_updates = False
        metrics = self._algorithm.update(batch)
        self.between_updates = True
        return metrics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._algorithm, name)
