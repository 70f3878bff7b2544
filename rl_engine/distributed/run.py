"""Runs whose envs are stepped in other processes: Ray's workers, or samplers through a store."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any

from rl_engine import secrets
from rl_engine.collect import Collector
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.env_runner import WorkerSpec
from rl_engine.distributed.ray.collector import count_envs, start_workers, worker_spec
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.distributed.store import connect
from rl_engine.distributed.store.checker import TrajectoryChecker
from rl_engine.distributed.store.transport import Interrupted, StoreTransport
from rl_engine.envs import spaces
from rl_engine.loops.loop import Loop, RunSettings, episode_metrics, is_solved, metrics_of
from rl_engine.loops.run import EnvRun, Snapshot
from rl_engine.runs import RunFolder, stop
from rl_engine.runs.driver import Score
from rl_engine.runs.seeds import derive_seed
from rl_engine.version import __version__

_log = logging.getLogger(__name__)

_MOST_UNSCORED = 8  # policies that wait for the evaluator; one more takes the newest's place

Lines = Iterator[dict[str, Any]]


class RayRun(EnvRun):
    """A run whose envs are stepped, and whose policies are scored, in Ray's workers.

    With no `collectors` it trains as any other run, but can resume one that had them.
    """

    _evaluator: Any = None

    def _start(self) -> None:
        loop, settings = self.loop, self.loop.settings
        config, self._scoring = settings.configs["ray"], False
        self._unscored: list[Snapshot] = []  # The evaluator is at work on the first.
        if not config.collectors:
            return super()._start()
        spec = worker_spec(
            loop.algorithm,
            loop.source,
            settings.env,
            config,
            loop.module,
            rollout_steps=settings["rollout_steps"],
            gamma=settings["gamma"],
        )
        evaluated = settings.run if settings.run.eval_every else None
        pool, self._evaluator = start_workers(
            spec, config, loop.stack, seed=settings.run.seed, evaluated=evaluated
        )
        columns = count_envs(loop.task, settings.env, config) if spec.replayed else None
        loop.start(
            RemoteCollector(
                pool, loop.algorithm, loop.env, replay_envs=columns, bonus=loop.make_bonus()
            )
        )

    def evaluate(self, *, due: bool) -> list[Score]:
        """A score joins the first line after it has arrived. The last line waits for them all."""
        if self._evaluator is None:
            return super().evaluate(due=due)
        if due:
            self.check_weights()
            self._unscored[_MOST_UNSCORED - 1 :] = [self._snapshot(self.loop.policy())]
        scores: list[Score] = []
        while self._unscored:
            if not self._scoring:
                self._evaluator.begin(self._unscored[0]["tensors"])
                self._scoring = True
            if scores and not self.finished:
                break
            if (result := self._evaluator.result(wait=self.finished)) is None:
                break
            snapshot, self._scoring = self._unscored.pop(0), False
            score = self._score(result, snapshot.copy)
            when = {f"eval/{self.counter}": snapshot["when"][self.counter]}
            scores.append(score._replace(metrics={**score.metrics, **when}))
        return scores

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"unscored": list(self._unscored)}

    def restore(self, folder: RunFolder, state: Mapping[str, Any] | None) -> None:
        super().restore(folder, state)
        if state and self._evaluator:
            self._unscored = list(state.get("unscored", ()))

    def _load_part(self, name: str, part: Any, state: Any) -> None:
        """Load a part that may have been saved with collectors and now has none, or the reverse."""
        remote = isinstance(self.loop.collector, RemoteCollector)
        if name == "collector":
            (_load_remote if remote else _load_local)(part, state)
        elif name == "replay" and remote:
            _load_replay(part, state)
        else:
            part.load_state_dict(state)


class StoreRun(EnvRun):
    """A run whose trajectories come from samplers, through a database."""

    def _start(self) -> None:
        loop, settings = self.loop, self.loop.settings
        config, description = settings.configs["store"], dict[str, Any]()
        store = loop.stack.enter_context(closing(connect(config.store, config.run_name)))
        spec = sampler_spec(settings, loop.source, loop.horizon)
        history = settings.env.frame_stack if spec.replayed else 1
        checker = TrajectoryChecker(spec.wrap(loop.task)[0], loop.algorithm, history=history)
        copies = 0 if loop.out is None else min(settings.run.keep_checkpoints, 2)
        self._transport = StoreTransport(store, config, description, checker, copies)
        columns = loop.env.num_envs if spec.replayed else None
        loop.start(
            RemoteCollector(
                self._transport,
                loop.algorithm,
                loop.env,
                replay_envs=columns,
                bonus=loop.make_bonus(),
            )
        )
        description |= _describe_for_samplers(loop)
        loop.stack.callback(self._leave)
        self._start_evaluation()

    @property
    def must_save(self) -> bool:
        return self._transport.must_save

    def checkpointed(self) -> None:
        self._transport.saved()

    def _iterate(self, algorithm: Any) -> Lines:
        return _lines(lambda: self.loop.iterate(algorithm), self._transport, self.loop.collector)

    def _leave(self) -> None:
        collector, config = self.loop.collector, self.config
        over = collector.env_steps >= config.steps or is_solved(self.last, config.stop_at_return)
        self._transport.close(collector.weights(), finished=over)


def sampler_spec(
    settings: RunSettings, source: Any, horizon: int, steps: int | None = None
) -> WorkerSpec:
    """Describe a store's samplers, with `steps` of each env in a trajectory if not a rollout's."""
    return WorkerSpec(
        source,
        settings.env,
        settings.algorithm_class,
        settings.algorithm,
        horizon,
        steps or settings["rollout_steps"],
        replayed="replay" in settings.configs,
        gamma=settings["gamma"],
    )


def _load_remote(collector: RemoteCollector, state: Mapping[str, Any]) -> None:
    if "feed" not in state:
        fresh = collector.state_dict()
        fresh["feed"]["numbered"] = state["env_steps"]  # for seeds that the run has not had
        fresh["statistics"] = SharedMoments.saved_in(state["env"])
        state = _with_counts(fresh, state)
    collector.load_state_dict(state)


def _load_local(collector: Collector, state: Mapping[str, Any]) -> None:
    if "feed" not in state:
        return collector.load_state_dict(state)
    collector.load_state_dict(_with_counts(collector.state_dict(), state))
    SharedMoments(collector.env).load_state_dict(state["statistics"])
    seed = derive_seed(state["feed"].get("seed", 0), "envs", state["env_steps"])
    collector.latest = collector.env.reset(seed % 2**30)


def _with_counts(fresh: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fresh`, with all of `saved` that does not belong to an episode under way."""
    episodes = {**saved["episodes"], "running": fresh["episodes"]["running"]}
    kept = {name: saved[name] for name in ("env_steps", "bonus") if name in saved}
    return {**fresh, **kept, "episodes": episodes}


def _load_replay(replay: Any, state: Mapping[str, Any]) -> None:
    """Load a replay that will be given the collectors' batches, which always have "valid"."""
    inputs = state["ring"]["layout"]["inputs"] if state else None
    if inputs and not any(key == ["valid"] for key, *_ in inputs):
        inputs.append([["valid"], [], "bool", 0])
    replay.load_state_dict(state)


def _lines(
    loop: Callable[[], Lines], transport: StoreTransport, collector: RemoteCollector
) -> Lines:
    """Yield the lines of `loop`, and one more wherever the transport interrupts it.

    A run can be saved or stopped only between lines. A loop has no state, so it starts again.
    """
    transport.open(collector.weights())
    step, elapsed, shown = 0, 0.0, collector.env_steps or None
    while True:
        first, start, began = step, elapsed, time.perf_counter()
        try:
            for line in loop():
                step, elapsed = first + line["step"], start + line["elapsed"]
                shown = line["env_steps"]
                yield line | {"step": step, "elapsed": elapsed}
                began = time.perf_counter()
            return
        except Interrupted:
            pass
        if shown != collector.env_steps or transport.must_save:
            step, elapsed = step + 1, elapsed + time.perf_counter() - began
            shown = collector.env_steps
            yield {
                "step": step,
                "elapsed": elapsed,
                **episode_metrics(collector),
                **metrics_of(collector),
            }
        if transport.signal == "pause":
            _log.warning("paused at %s steps, until `rl-engine store resume`", f"{shown:,}")
            transport.wait_while_paused(collector.weights())
        if transport.signal == "stop":
            _log.warning("told to stop at %s steps; `rl-engine resume` goes on", f"{shown:,}")
        if transport.signal == "stop" or stop.requested():
            return


def _describe_for_samplers(loop: Loop) -> dict[str, Any]:
    """Return part of `config.json`, with no path of this machine."""
    settings, task = loop.settings, loop.task
    configs = settings.run, settings.env, settings.algorithm
    flat = {k: x for config in configs for k, x in dataclasses.asdict(config).items()}
    del flat["report_to"]
    is_id = isinstance(loop.source, str) and ":" not in loop.source
    has_module = loop.module is not None or flat["module"] is not None
    return {
        "algorithm": settings.name,
        "env": loop.source if is_id else None,
        "env_name": task.name,
        "num_envs": task.num_envs,
        "config": flat | {"module": None, "env_kwargs": secrets.conceal(settings.env.env_kwargs)},
        "custom": {"module": "the trainer's module" if has_module else None},
        "observation_space": spaces.to_json(task.observation_space),
        "action_space": spaces.to_json(task.action_space),
        "masked": list(loop.masked),
        "schedule_horizon": loop.horizon,
        "versions": {"rl_engine": __version__},
    }
