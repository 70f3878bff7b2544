"""Replay beside TorchRL's and Stable-Baselines3's: python -m benchmarks.replay

Transitions are CartPole's: four floats observed, one integer action, and an end every 200 steps.
"""

import argparse
import importlib.util
import itertools
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

import gymnasium
import torch
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer
from tensordict import TensorDict
from torch import Tensor
from torch.utils import cpp_extension

from benchmarks.measure import machine, medians
from benchmarks.results import Result, keep
from rl_engine import backends
from rl_engine.replay import Replay, ReplayConfig

BATCH, ALPHA, BETA, EPS = 256, 0.6, 0.4, 1e-6
CHUNK = 100_000
ERRORS = torch.randn(61, BATCH, generator=torch.Generator().manual_seed(0)).abs().unbind()

Run = Callable[[], object]


def experience(steps: int) -> dict[str, Tensor]:
    """[steps, 1, ...]."""
    frames = torch.randn(steps + 1, 1, 4)
    ends = (torch.arange(1, steps + 1) % 200 == 0)[:, None]
    return {
        "observations": frames[:-1],
        "next_observations": frames[1:],
        "actions": torch.randint(2, (steps, 1)),
        "rewards": torch.rand(steps, 1),
        "terminated": ends,
        "truncated": torch.zeros_like(ends),
    }


def filled(size: int, prioritized: bool, backend: str = "native") -> Replay:
    config = ReplayConfig(
        buffer_size=size,
        prioritized=prioritized,
        priority_alpha=ALPHA,
        priority_beta=BETA,
        priority_eps=EPS,
    )
    source, chunk = Replay(config, gamma=0.99), experience(CHUNK)
    for _ in range(size // CHUNK):
        source.add(chunk)
    if prioritized:
        assert source.ring is not None
        written = source.ring.index.cursors.item()
        source.update_priorities(torch.arange(written - size, written), torch.randn(size))
    if backend == "native":
        return source
    replay = Replay(config, gamma=0.99)
    with backends.use(backend):
        replay.load_state_dict(source.state_dict())
    return replay


def our_round(size: int, backend: str = "native") -> Run:
    replay, errors = filled(size, True, backend), itertools.cycle(ERRORS)
    return lambda: replay.update_priorities(
        replay.sample(BATCH, copy=False)["indices"], next(errors)
    )


def load_torchrl_trees() -> None:
    """TorchRL's C++ loads only on the torch it was built for. On another, build the sources that
    come in its wheel, which takes a minute the first time."""
    package = Path(importlib.util.find_spec("torchrl").origin).parent
    try:
        spec = importlib.util.spec_from_file_location("_torchrl", next(package.glob("_torchrl*")))
        importlib.util.module_from_spec(spec)
    except ImportError:
        folder = Path(__file__).parents[1] / "build" / "torchrl"
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
        sources = [str(x) for x in sorted(package.glob("csrc/*.cpp"))]
        module = cpp_extension.load("_torchrl", sources, ["-O3"], build_directory=str(folder))
        sys.modules["torchrl._torchrl"] = module


def torchrl_round(size: int, packed: bool) -> Run:
    """With its C++ segment trees. `packed` stores one tensor, which spares it a gather a key."""
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, RoundRobinWriter

    sampler = PrioritizedSampler(size, alpha=ALPHA, beta=BETA, eps=EPS)
    storage, writer = LazyTensorStorage(size), RoundRobinWriter()
    buffer = ReplayBuffer(storage=storage, sampler=sampler, writer=writer, batch_size=BATCH)
    chunk = {key: x[:, 0] for key, x in experience(CHUNK).items()}
    data = TensorDict(chunk, [CHUNK])
    if packed:
        data = torch.cat([x.view(CHUNK, -1).float() for x in chunk.values()], 1)
    for _ in range(size // CHUNK):
        buffer.extend(data)
    buffer.update_priority(torch.arange(size), torch.randn(size).abs())
    errors = itertools.cycle(ERRORS)
    return lambda: buffer.update_priority(buffer.sample(return_info=True)[1]["index"], next(errors))


def our_step(prioritized: bool, backend: str = "native") -> Run:
    replay, errors = filled(CHUNK, prioritized, backend), ERRORS[0][:64]
    columns = {key: x.split(1) for key, x in experience(200).items()}
    batches = itertools.cycle([{key: x[t] for key, x in columns.items()} for t in range(200)])

    def run() -> None:
        replay.add(next(batches))
        sample = replay.sample(64, copy=False)
        if prioritized:
            replay.update_priorities(sample["indices"], errors)

    return run


def sb3_step() -> Run:
    env = gymnasium.make("CartPole-v1")
    buffer = SB3Buffer(CHUNK, env.observation_space, env.action_space, "cpu")
    keys = "observations", "next_observations", "actions", "rewards", "terminated"
    step = [experience(1)[key][0].numpy() for key in keys]
    for _ in range(CHUNK):
        buffer.add(*step, [{}])
    return lambda: (buffer.add(*step, [{}]), buffer.sample(64))


def show(title: str, runs: dict[str, Run], rounds: int) -> dict[str, float]:
    for run in runs.values():
        run()
    times = medians(runs, rounds)
    print(f"\n{title}")
    for name, time in times.items():
        print(f"  {name:<44}{time * 1e6:>10.1f} us", flush=True)
    return times


def verdict(text: str, met: bool) -> bool:
    print(f"  {text}: {'met' if met else 'MISSED'}")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    load_torchrl_trees()
    torch.manual_seed(0)
    print(machine())

    runs = {
        "rl_engine": our_step(False),
        "rl_engine, prioritised and updated": our_step(True),
        "rl_engine without the extension": our_step(False, "torch"),
        "Stable-Baselines3": sb3_step(),
    }
    show("Add one step and sample 64, of 100k slots", runs, rounds)

    runs = {
        "rl_engine, 1M": our_round(1_000_000),
        "rl_engine, 10M": our_round(10_000_000),
        "rl_engine without the extension, 1M": our_round(1_000_000, "torch"),
        "TorchRL, a TensorDict, 1M": torchrl_round(1_000_000, packed=False),
        "TorchRL, one packed tensor, 1M": torchrl_round(1_000_000, packed=True),
    }
    times = show(f"Prioritised: sample {BATCH} and update their priorities", runs, rounds)
    own = times["rl_engine, 1M"]
    lead = min(time for name, time in times.items() if name.startswith("TorchRL")) / own
    keep(Result("training", "Prioritised replay, 1M slots", "TorchRL", lead, 2))
    growth = times["rl_engine, 10M"] / own
    met = [
        verdict(f"{lead:.1f}x TorchRL at its best (target >= 2x)", lead >= 2),
        verdict(f"10M slots take {growth:.2f}x the time of 1M (target <= 1.5x)", growth <= 1.5),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
