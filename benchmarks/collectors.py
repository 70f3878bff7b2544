"""What Ray's collectors gain on an env that waits, and what one exchange with them costs.

scripts/loopback_only.sh python -m benchmarks.collectors
"""

import argparse
import itertools
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch

from benchmarks.measure import machine
from rl_engine import algorithms, envs, loops
from rl_engine.collect import Collector
from rl_engine.distributed.env_runner import EnvRunner
from rl_engine.distributed.ray import RayCollector, RayConfig, cluster
from rl_engine.replay import Replay, ReplayConfig

COLLECTORS, ENVS, WAIT_SECONDS, TARGET, ROUNDS = 4, 8, 0.005, 3.2, 3


class Waiting(gymnasium.Wrapper):
    """CartPole behind a simulator that takes its time."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(WAIT_SECONDS)
        return super().step(action)


class Frames(gymnasium.Env):
    """Atari's shapes, at no cost."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)
    _frame = np.zeros((4, 84, 84), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._frame, {}

    def step(self, action: Any) -> Any:
        return self._frame, 0.0, False, False, {}


def timed(run: Callable[[], object], calls: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - began) / calls


def made(kind: Any, source: Any, **settings: Any) -> Any:
    env = envs.make(source, envs.EnvConfig(num_envs=1))
    config = getattr(algorithms, f"{kind.__name__}Config")(**settings)
    return kind(env.observation_space, env.action_space, config)


def loop_of(algorithm: Any, collector: Any) -> Iterator[dict[str, Any]]:
    """The library's own loop, with a line for each batch."""
    if not isinstance(algorithm, algorithms.DQN):
        return loops.on_policy(algorithm, collector)
    replay = Replay(ReplayConfig(buffer_size=100_000), gamma=algorithm.gamma)
    config = loops.OffPolicyConfig(batch_size=128, updates_per_step=0.25, log_every=1)
    return loops.off_policy(algorithm, collector, replay, config)


def speed(loop: Iterator[dict[str, Any]], skipped: int, batches: int) -> float:
    """Env steps a second, updates included."""
    first, *_, last = itertools.islice(loop, skipped - 1, skipped + batches)
    return (last["env_steps"] - first["env_steps"]) / (last["elapsed"] - first["elapsed"])


def scaling(kind: Any, steps: int, batches: int, **settings: Any) -> bool:
    config = envs.EnvConfig(num_envs=ENVS)
    alone, shared = (made(kind, Waiting, rollout_steps=steps, **settings) for _ in range(2))
    local = Collector(envs.make(Waiting, config), alone.act, steps=steps, seed=0)
    with RayCollector(shared, Waiting, config, RayConfig(collectors=COLLECTORS)) as remote:
        here, there = loop_of(alone, local), loop_of(shared, remote)
        # Asynchronous collectors get two batches ahead while the other side runs: skip those.
        skipped = 1 if kind is algorithms.PPO else 3
        rounds = [(speed(here, 1, 1), speed(there, skipped, batches)) for _ in range(ROUNDS)]
    one, many = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{kind.__name__}, {ENVS} envs x {steps} steps: {one:.0f} steps/s in one process, "
        f"{many:.0f} with {COLLECTORS} collectors: {many / one:.2f}x (target {TARGET}x)",
        flush=True,
    )
    return many / one >= TARGET


def exchange(label: str, source: Any, collectors: int, width: int, **settings: Any) -> None:
    """A synchronous batch, beside the same trajectory made in this process."""
    algorithm = made(algorithms.PPO, source, **settings)
    config = envs.EnvConfig(num_envs=collectors * width)
    with ExitStack() as stack:
        remote = RayCollector(algorithm, source, config, RayConfig(collectors=collectors))
        stack.enter_context(remote)
        sampler = EnvRunner(remote._plan.share(0, width), name="here", seed=0)
        sent, received = remote.weights().encode(), sampler.collect().encode()
        runs = sampler.collect, partial(next, remote)
        calls = max(int(0.3 / min(timed(runs[1]) for _ in range(5))), 1)
        rounds = [[timed(run, calls) for run in runs] for _ in range(ROUNDS)]
        began = time.process_time()
        timed(runs[1], 3 * calls)
        own = (time.process_time() - began) / (3 * calls)
    steps = config.num_envs * algorithm.config.rollout_steps
    work, whole = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{label}, {collectors} x {width} envs x {algorithm.config.rollout_steps} steps: "
        f"{len(sent) / 1e3:,.0f} kB out and {len(received) / 1e3:,.1f} kB back for each collector; "
        f"{whole * 1e3:.2f} ms a batch, of which collecting is {work * 1e3:.2f}; "
        f"{own * 1e3:.2f} ms of the trainer's CPU, or one core at {steps / own:,.0f} steps/s",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["scaling", "exchange"])
    only = parser.parse_args().only
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("run it under scripts/loopback_only.sh")
    torch.set_num_threads(1)
    print(machine())
    met = True
    with cluster():
        if only != "exchange":
            met &= scaling(algorithms.PPO, 32, 3)
            met &= scaling(algorithms.IMPALA, 20, 6)
            met &= scaling(algorithms.DQN, 16, 6, learning_starts=0, hidden_sizes=(64, 64))
        if only != "scaling":
            exchange("CartPole, 64-64", "CartPole-v1", 1, 8, rollout_steps=16)
            exchange("CartPole, 64-64", "CartPole-v1", 4, 8, rollout_steps=16)
            exchange("CartPole, 64-64", "CartPole-v1", 1, 64, rollout_steps=128)
            exchange("Frames, CNN", Frames, 1, 2, rollout_steps=16)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
