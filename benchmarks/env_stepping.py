"""Stepping envs: native twins and the Gymnasium adapter, each beside its peers and its limit.

python -m benchmarks.env_stepping [native adapter workers overhead]
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.measure import Row
from rl_engine import envs
from rl_engine.envs import EnvConfig

STEPS = 100
"""Steps in each timed call. Random CartPole episodes last 22, so resets are timed too."""


def coin_flips(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2, (STEPS, rows))


def our_steps(env: envs.Env, actions: np.ndarray) -> Callable[[], list[Tensor]]:
    plan = torch.from_numpy(actions).unbind()
    env.reset(0)

    def run() -> list[Tensor]:
        for each in plan:
            env.step(each)
        return []

    return run


def their_steps(env: Any, actions: np.ndarray) -> Callable[[], list[Tensor]]:
    plan = list(actions)
    env.reset(seed=0)

    def run() -> list[Tensor]:
        for each in plan:
            env.step(each)
        return []

    return run


def check_same_dynamics(env: envs.Env, peer: Any, actions: np.ndarray) -> None:
    """Compares both sides up to each row's first end, after which they draw differently."""
    env.reset(0)
    peer.reset(seed=0)
    if env.native:  # type: ignore[attr-defined]
        peer.unwrapped.state = env.state_dict()["states"].T.copy()
    going = np.ones(env.num_envs, bool)
    for each in actions:
        step = env.step(torch.from_numpy(each))
        observations, _, terminated, *_ = peer.step(each)
        same = np.allclose(step.next_observations.numpy()[going], observations[going], atol=1e-6)
        if not same or (step.terminated.numpy() != terminated)[going].any():
            raise AssertionError("rl_engine and Gymnasium give different answers")
        going &= ~terminated


def native() -> Iterator[Row]:
    rows = 1024
    actions, env = coin_flips(rows), envs.make("CartPole-v1", EnvConfig(num_envs=rows))
    peer = gymnasium.make_vec("CartPole-v1", rows, "vector_entry_point")
    check_same_dynamics(env, peer, actions)
    angles = np.random.default_rng(0).normal(0, 0.1, (STEPS, rows))
    out = np.empty_like(angles)
    yield Row(
        f"CartPole, {rows} envs x {STEPS} steps",
        our_steps(env, actions),
        {"Gymnasium's NumPy vector env": their_steps(peer, actions)},
        ("libm's sine and cosine", lambda: (np.sin(angles, out=out), np.cos(angles, out=out))),
        {"fastest": 3},
    )


def adapter() -> Iterator[Row]:
    rows = 4
    actions = coin_flips(rows)
    env = envs.make("CartPole-v1", EnvConfig(num_envs=rows, native_env=False))
    peer = gymnasium.make_vec("CartPole-v1", rows, "sync")
    check_same_dynamics(env, peer, actions)
    bare, plan = gymnasium.make("CartPole-v1").unwrapped, actions.T.reshape(-1).tolist()
    bare.reset(seed=0)

    def alone() -> None:
        for action in plan:
            if bare.step(action)[2]:
                bare.reset()

    yield Row(
        f"Gymnasium's Python CartPole, {rows} envs x {STEPS} steps",
        our_steps(env, actions),
        {"SyncVectorEnv": their_steps(peer, actions)},
        ("the env's own step", alone),
    )


def workers() -> Iterator[Row]:
    """Acrobot's step is slow enough in Python for processes to pay."""
    rows, actions = 16, coin_flips(16)[:20]
    config = EnvConfig(num_envs=rows, native_env=False)
    alone = envs.make("Acrobot-v1", config)
    halved = envs.make("Acrobot-v1", dataclasses.replace(config, num_envs=rows // 2))
    with (
        closing(envs.make("Acrobot-v1", dataclasses.replace(config, workers=2))) as env,
        closing(gymnasium.make_vec("Acrobot-v1", rows, "async")) as peer,
    ):
        check_same_dynamics(env, peer, actions)
        yield Row(
            f"Gymnasium's Python Acrobot in 2 workers, {rows} envs x {len(actions)} steps",
            our_steps(env, actions),
            {"AsyncVectorEnv": their_steps(peer, actions), "no workers": our_steps(alone, actions)},
            ("one worker's share", our_steps(halved, actions[:, : rows // 2].copy())),
        )


def overhead(rounds: int) -> None:
    """What one call of `step` costs on a small batch."""
    rows = 4
    cases: dict[str, dict[str, Any]] = {
        "native": {},
        "native, normalize_observations": {"normalize_observations": True},
        "native, normalize_rewards": {"normalize_rewards": True},
        "native, reward_scale": {"reward_scale": 0.1},
        "native, frame_stack 4": {"frame_stack": 4},
        "Python": {"native_env": False},
    }
    print(f"\nOne step of {rows} CartPoles")
    for name, settings in cases.items():
        config = EnvConfig(num_envs=rows, **settings)
        with closing(envs.wrap(envs.make("CartPole-v1", config), config, gamma=0.99)) as env:
            time = measure.medians({name: our_steps(env, coin_flips(rows))}, rounds)[name]
        print(f"  {name:<36}{time / STEPS * 1e6:>10.1f} us")


ROWS = {rows.__name__: rows for rows in (native, adapter, workers)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*ROWS, "overhead"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.names) - {*ROWS, "overhead"}:
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    print(f"{measure.machine()}, Gymnasium {gymnasium.__version__}")
    for name in options.names:
        if name == "overhead":
            overhead(options.rounds)
        else:
            for row in ROWS[name]():
                measure.report(row, options.rounds, "stepping")
    return 0


if __name__ == "__main__":
    sys.exit(main())
