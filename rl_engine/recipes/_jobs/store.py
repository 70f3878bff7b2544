"""An off-policy algorithm or IMPALA, fed by samplers through a database."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from rl_engine import __version__, secrets
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.store import StoreConfig, connect
from rl_engine.distributed.store.checker import TrajectoryChecker
from rl_engine.distributed.store.transport import Interrupted, StoreTransport
from rl_engine.envs import spaces
from rl_engine.loops._driver import Job
from rl_engine.loops._standing import reported, solved, standing
from rl_engine.recipes._jobs._remote import blueprint
from rl_engine.recipes._jobs.materials import Materials
from rl_engine.runs import stop

_log = logging.getLogger(__name__)

Lines = Iterator[dict[str, Any]]


def make_job(given: Materials, stack: ExitStack, own: Callable[[Materials, ExitStack], Job]) -> Job:
    """The job that `own` makes, on trajectories from the store."""
    setup, run = given.setup, given.setup.run
    config: StoreConfig = setup.further["store"]
    assert config.store
    store = stack.enter_context(closing(connect(config.store, config.run_name)))
    plan = blueprint(setup, given.source, given.horizon)
    description: dict[str, Any] = {}
    feed: Any = None
    receiver: Any = None
    last: dict[str, Any] = {}

    def remote(algorithm: Any, env: Any, bonus: Any) -> RemoteCollector:
        nonlocal feed, receiver
        history = setup.env.frame_stack if plan.replayed else 1
        inspector = TrajectoryChecker(plan.wrap(given.task)[0], algorithm, history=history)
        copies = 0 if given.out is None else min(run.keep_checkpoints, 2)
        feed = StoreTransport(store, config, description, inspector, copies)
        lanes = env.num_envs if plan.replayed else None
        receiver = RemoteCollector(feed, algorithm, env, lanes=lanes, bonus=bonus)
        return receiver

    def leave() -> None:
        over = receiver.env_steps >= run.steps or solved(last, run.stop_at_return)
        feed.close(receiver.weights(), finished=over)

    def loop(algorithm: Any) -> Lines:
        nonlocal last
        for last in _lines(lambda: job.loop(algorithm), feed, receiver):  # noqa: UP028
            yield last

    job = own(given._replace(remote=remote), stack)
    description |= _describe(given, job)
    stack.callback(leave)
    return dataclasses.replace(
        job,
        loop=loop,
        must_save=lambda: feed.must_save,
        saved=feed.saved,
    )


def _lines(loop: Callable[[], Lines], feed: StoreTransport, receiver: RemoteCollector) -> Lines:
    """Those of `loop`, and one more wherever the feed cuts it short. Only between lines can a run
    be saved or stopped, and a loop holds no state, so it is then begun again."""
    feed.open(receiver.weights())
    step, elapsed, shown = 0, 0.0, receiver.env_steps or None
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
        if shown != receiver.env_steps or feed.must_save:
            step, elapsed = step + 1, elapsed + time.perf_counter() - began
            shown = receiver.env_steps
            yield {"step": step, "elapsed": elapsed, **standing(receiver), **reported(receiver)}
        if feed.signal == "pause":
            _log.warning("paused at %s steps, until `rl-engine store resume`", f"{shown:,}")
            feed.wait_while_paused(receiver.weights())
        if feed.signal == "stop":
            _log.warning("told to stop at %s steps; `rl-engine resume` goes on", f"{shown:,}")
        if feed.signal == "stop" or stop.requested():
            return


def _describe(given: Materials, job: Job) -> dict[str, Any]:
    """Part of `config.json`, with no path of this machine."""
    setup, task = given.setup, given.task
    configs = setup.run, setup.env, setup.algorithm
    settings = {k: x for config in configs for k, x in dataclasses.asdict(config).items()}
    is_id = isinstance(given.source, str) and ":" not in given.source
    has_module = given.module is not None or settings["module"] is not None
    return {
        "algorithm": setup.name,
        "env": given.source if is_id else None,
        "env_name": task.name,
        "num_envs": task.num_envs,
        "config": settings | {"module": None, "env_kwargs": secrets.conceal(setup.env.env_kwargs)},
        "custom": {"module": "the trainer's module" if has_module else None},
        "observation_space": spaces.to_json(task.observation_space),
        "action_space": spaces.to_json(task.action_space),
        "masked": list(job.policy().masked),
        "schedule_horizon": given.horizon,
        "versions": {"rl_engine": __version__},
    }
