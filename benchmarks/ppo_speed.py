"""PPO on CartPole beside Stable-Baselines3: throughput, time to solve, and start-up.

Our side is `rl_engine.train` with a run folder, timed from outside, so its set-up, logging and last
checkpoint all count. SB3's is `learn` alone, with no logging.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import rl_engine
from benchmarks.measure import machine, seconds
from benchmarks.results import Result, keep
from rl_engine import ops

ENV, SOLVED, EPOCHS = "CartPole-v1", 475, 4
# Envs, steps of each, minibatch, whether ours is the native env, and the target.
THROUGHPUT = {
    "4 envs x 128 steps, minibatch 128": (4, 128, 128, True, 10),
    "256 envs x 64 steps, minibatch 4096": (256, 64, 4096, True, 6),
    "4 x 128 in Gymnasium's own env": (4, 128, 128, False, 4),
}
# RL Baselines3 Zoo's tuned settings for this env.
ZOO: dict[str, Any] = {
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 20,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": lambda left: 1e-3 * left,
    "clip_range": lambda left: 0.2 * left,
}


def ours(algorithm: str = "ppo", env: str = ENV, **settings: Any) -> tuple[float, dict[str, Any]]:
    """The seconds that a run takes, and its last line of metrics."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        took = seconds(lambda: rl_engine.train(algorithm, env, out=out, quiet=True, **settings))
        return took, json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])


def theirs(envs: int, seed: int, **settings: Any) -> PPO:
    return PPO("MlpPolicy", make_vec_env(ENV, envs, seed), seed=seed, device="cpu", **settings)


def flop_rate() -> float:
    """The best rate of a large matrix product: torch's or our own."""
    x, weight, bias = torch.randn(4096, 256), torch.randn(256, 256), torch.zeros(256)
    products = (lambda: x @ weight, lambda: ops.mlp(x, [weight], [bias]))
    return 2 * x.numel() * 256 / min(seconds(product) for product in products for _ in range(50))


def flop_limit() -> float:
    """Steps a second if the two networks' products ran at that rate."""
    weights = 2 * (4 * 64 + 64 * 64) + 64 * 3
    return flop_rate() / (2 * weights * (1 + 3 * EPOCHS))


def in_turn(
    our_speed: Callable[[], float], their_speed: Callable[[], float], rounds: int
) -> list[float]:
    """The medians: ours at torch's default thread count, and SB3's at the better of that and 1."""
    default = torch.get_num_threads()

    def peer(threads: int) -> float:
        torch.set_num_threads(threads)
        try:
            return their_speed()
        finally:
            torch.set_num_threads(default)

    our_speed(), their_speed()
    threads = max(sorted({1, default}), key=peer)
    pairs = [(our_speed(), peer(threads)) for _ in range(rounds)]
    return [statistics.median(side) for side in zip(*pairs, strict=True)]


def throughput(envs: int, steps: int, minibatch: int, native: bool, rounds: int) -> list[float]:
    def our_speed() -> float:
        shape = {"num_envs": envs, "rollout_steps": steps, "minibatch_size": minibatch}
        total = envs * steps * (200 if envs < 100 else 40)
        took, last = ours(preset=False, native_env=native, steps=total, epochs=EPOCHS, **shape)
        return last["env_steps"] / took

    def their_speed() -> float:
        model = theirs(envs, 0, n_steps=steps, batch_size=minibatch, n_epochs=EPOCHS)
        total = envs * steps * (12 if envs < 100 else 3)
        return total / seconds(lambda: model.learn(total))

    return in_turn(our_speed, their_speed, rounds)


class UntilSolved(BaseCallback):
    solved = False

    def _on_rollout_end(self) -> None:
        returns = [episode["r"] for episode in self.model.ep_info_buffer or ()][-20:]
        self.solved = len(returns) == 20 and statistics.fmean(returns) >= SOLVED
        self.ended = time.perf_counter()

    def _on_step(self) -> bool:
        return not self.solved


def time_to_solve(seed: int) -> tuple[float, float]:
    """Our seconds and SB3's; infinite for a run that never gets there."""
    took, last = ours(seed=seed, stop_at_return=SOLVED)
    default = torch.get_num_threads()
    torch.set_num_threads(1)  # its faster setting on networks this small
    model, watch = theirs(8, seed, **ZOO), UntilSolved()
    began = time.perf_counter()
    model.learn(100_000, callback=watch)
    torch.set_num_threads(default)
    return (
        took if last["episode_return"] >= SOLVED else float("inf"),
        watch.ended - began if watch.solved else float("inf"),
    )


def start_up(rounds: int) -> dict[str, float]:
    """The life of a fresh process that makes one update."""
    sb3 = f"from stable_baselines3 import PPO; PPO('MlpPolicy', '{ENV}', n_steps=64).learn(1)"
    times: dict[str, list[float]] = {}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            train = ["train", "ppo", "--env", ENV, "--steps", "1", "--out", f"{folder}/run"]
            for name, command in {
                "rl-engine train": [str(Path(sys.executable).with_name("rl-engine")), *train],
                "SB3": [sys.executable, "-c", sb3],
                "limit: import torch": [sys.executable, "-c", "import torch"],
            }.items():
                began = time.perf_counter()
                subprocess.run(command, check=True, capture_output=True)
                times.setdefault(name, []).append(time.perf_counter() - began)
    return {name: statistics.median(values) for name, values in times.items()}


def verdict(met: bool, target: str) -> str:
    return f"(target {target}: {'met' if met else 'MISSED'})"


def main() -> None:
    parts = ("throughput", "solve", "start-up")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    wanted = [args.only] if args.only else parts
    print(machine())
    if "throughput" in wanted:
        limit = flop_limit()
        print(f"\nSteps a second; the FLOP limit is {limit:,.0f}")
        for name, (*shape, native, target) in THROUGHPUT.items():
            own, peer = throughput(shape[0], shape[1], shape[2], native, args.rounds)
            met = verdict(own >= target * peer, f">= {target}x")
            print(f"  {name:<38}{own:>9,.0f}  SB3 {peer:>7,.0f}  {own / peer:.1f}x  {met}")
            keep(Result("training", f"PPO, {name}", "SB3", own / peer, target, limit / peer))
    if "solve" in wanted:
        ours(steps=1)
        sides = list(zip(*map(time_to_solve, range(args.seeds)), strict=True))
        own, peer = map(statistics.median, sides)
        print(f"\nSeconds to a 20-episode mean of {SOLVED}, over {args.seeds} seeds")
        for name, side in zip(("rl_engine", "SB3"), sides, strict=True):
            print(
                f"  {name:<12}{statistics.median(side):.2f}  ({min(side):.2f} to {max(side):.2f})"
            )
        print(f"  {peer / own:.1f}x  {verdict(own < 1 and peer >= 10 * own, '< 1 s and >= 10x')}")
        keep(Result("training", "PPO, time to solve CartPole", "SB3", peer / own, 10))
    if "start-up" in wanted:
        print("\nSeconds from start to exit, for one update")
        for name, took in start_up(args.rounds).items():
            print(f"  {name:<22}{took:.2f}")


if __name__ == "__main__":
    main()
