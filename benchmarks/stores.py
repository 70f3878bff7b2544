"""What samplers gain through a database on an env that waits, and what one exchange costs.

python -m benchmarks.stores

It starts its own Redis and MongoDB on loopback, as `make databases` installs them.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks import collectors
from benchmarks.collectors import COLLECTORS, ENVS, TARGET, Frames, made, timed
from benchmarks.measure import machine
from rl_engine import algorithms, envs
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.env_runner import EnvRunner, WorkerSpec
from rl_engine.distributed.store import Store, StoreConfig, connect
from rl_engine.distributed.store.checker import TrajectoryChecker
from rl_engine.distributed.store.schema import key_of
from rl_engine.distributed.store.transport import StoreTransport
from rl_engine.runs import read_metrics
from tests.distributed import databases

WAITING, ROUNDS, QUEUED = f"{collectors.__file__}:Waiting", 5, 8


@contextmanager
def running(*arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "rl_engine", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def speed(out: Path, steps: int, url: str | None = None) -> float:
    """Env steps a second over the second half of a DQN run, by when all samplers have joined."""
    where = ["--store", url] if url else []
    flags = f"--steps {steps} --num-envs {ENVS} --batch-size 128 --updates-per-step 0.25"
    flags += " --hidden-sizes 64 64 --learning-starts 0 --log-every 100"
    with ExitStack() as stack:
        for _ in range(COLLECTORS if url else 0):
            share = "--num-envs", ENVS // COLLECTORS
            stack.enter_context(running("sample", "--env", WAITING, *where, *share))
        with running("train", "dqn", "--env", WAITING, "--out", out, *where, *flags.split()) as run:
            if run.wait():
                raise RuntimeError(f"the run in {out} failed")
    first, *_, last = (line for line in read_metrics(out) if line["env_steps"] >= steps / 2)
    return (last["env_steps"] - first["env_steps"]) / (last["elapsed"] - first["elapsed"])


def exchange(label: str, store: Store, kind: Any, source: Any, width: int, steps: int) -> None:
    """Each side's share of a trajectory and of new weights, with no other process at work."""
    algorithm, config = made(kind, source), envs.EnvConfig(num_envs=width)
    plan = WorkerSpec(source, config, kind, algorithm.config, None, steps, replayed=True)
    env = envs.make(source, config)
    settings = StoreConfig(store="redis://unused", publish_every=10**9, max_waiting=QUEUED)
    feed = StoreTransport(store, settings, {}, TrajectoryChecker(env, algorithm), copies=0)
    receiver = RemoteCollector(feed, algorithm, env, replay_envs=width)
    feed.open(receiver.weights())
    sampler = EnvRunner(plan, name=feed.state_dict()["id"], seed=0)
    weights, rounds = receiver.weights(), []

    def send(trajectory: Any) -> None:
        store.put(key_of(trajectory.sampler, trajectory.sequence), trajectory.encode(), QUEUED)

    def fetch() -> None:
        found = store.fetch("timed")
        assert found
        sampler.load(type(weights).decode(found[1]))

    for _ in range(ROUNDS):
        sending = 0.0
        for _ in range(QUEUED):
            trajectory, began = sampler.collect(), time.perf_counter()
            send(trajectory)
            sending += (time.perf_counter() - began) / QUEUED
        reading = timed(receiver.__next__, QUEUED)
        publishing = timed(lambda: store.publish("timed", 1, weights.encode()), QUEUED)
        rounds.append((sending, reading, publishing, timed(fetch, QUEUED)))
    feed.close(weights, finished=True)
    store.clear()
    sending, reading, publishing, fetching = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{label}, {width} envs x {steps} steps: a trajectory of "
        f"{len(trajectory.encode()) / 1e3:,.1f} kB takes {sending * 1e3:.2f} ms to send and "
        f"{reading * 1e3:.2f} to read, so {width * steps / reading:,.0f} steps/s at most; weights "
        f"of {len(weights.encode()) / 1e3:,.0f} kB take {publishing * 1e3:.2f} ms to publish and "
        f"{fetching * 1e3:.2f} to load",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["scaling", "exchange"])
    only = parser.parse_args().only
    torch.set_num_threads(1)
    print(machine())
    met = True
    with tempfile.TemporaryDirectory() as temporary:
        alone = speed(Path(temporary, "alone"), 2000) if only != "exchange" else None
        for name in databases.KINDS:
            (folder := Path(temporary, name)).mkdir()
            with contextmanager(databases.serving)(name, folder) as server:
                if alone:
                    many = speed(folder / "run", 10_000, server.url)
                    met &= many / alone >= TARGET
                    print(
                        f"{name}, DQN: {alone:.0f} steps/s in one process, {many:.0f} with "
                        f"{COLLECTORS} samplers: {many / alone:.2f}x (target {TARGET}x)",
                        flush=True,
                    )
                if only != "scaling":
                    with closing(connect(server.url, "exchange")) as store:
                        exchange(f"{name}, SAC", store, algorithms.SAC, "Pendulum-v1", 4, 32)
                        exchange(f"{name}, SAC", store, algorithms.SAC, "Pendulum-v1", 64, 128)
                        exchange(f"{name}, DQN on frames", store, algorithms.DQN, Frames, 2, 32)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
