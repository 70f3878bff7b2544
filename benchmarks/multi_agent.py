"""Multi-agent algorithms on mpe2's simple_spread_v4: what they learn, and MAPPO's speed.

A score is the mean over agents of their return, in mpe2's own env and on the same seeds for every
policy. An algorithm should close half the gap between random play and a scripted assignment.
"""

import argparse
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mpe2 import simple_spread_v4

import rl_engine
from benchmarks.measure import machine, seconds
from benchmarks.results import Result, keep
from rl_engine import runs

ENV, FIRST_SEED = "mpe2.simple_spread_v4", 5_000_000
ALGORITHMS = ("ippo", "mappo", "mat", "vdn", "qmix")
ENVS, STEPS, MINIBATCH, EPOCHS = 16, 50, 200, 4  # of the race; a minibatch is in steps of an env
COAST = 0.4  # An agent that stops pushing goes on for this many times its velocity.

Play = Callable[[dict[str, np.ndarray], bool], dict[str, np.ndarray]]
"""From each agent's observations [B, 18], and whether they begin episodes, to its actions [B]."""


def score(play: Play, episodes: int) -> float:
    envs = [simple_spread_v4.parallel_env() for _ in range(min(episodes, 20))]
    agents, total = envs[0].possible_agents, 0.0
    for done in range(0, episodes, len(envs)):
        wave = envs[: episodes - done]
        seen = [env.reset(seed=FIRST_SEED + done + i)[0] for i, env in enumerate(wave)]
        first = True
        while wave[0].agents:
            actions = play({x: np.stack([each[x] for each in seen]) for x in agents}, first)
            results = [env.step({x: actions[x][i] for x in agents}) for i, env in enumerate(wave)]
            total += sum(statistics.fmean(result[1].values()) for result in results)
            seen, first = [result[0] for result in results], False
    return total / episodes


def at_random(seed: int = 0) -> Play:
    generator = np.random.default_rng(seed)
    return lambda seen, _: {agent: generator.integers(5, size=len(x)) for agent, x in seen.items()}


def scripted(seen: dict[str, np.ndarray], _: bool) -> dict[str, np.ndarray]:
    """Takes the assignment of least total distance, and steers so as to coast to a stop there."""
    observed = np.stack(list(seen.values()), 1)
    count = observed.shape[1]
    offsets = observed[..., 4 : 4 + 2 * count].reshape(-1, count, count, 2)
    assignments = np.array(list(itertools.permutations(range(count))))
    costs = np.linalg.norm(offsets, axis=-1)[:, range(count), assignments].sum(-1)
    chosen = assignments[costs.argmin(1)]
    misses = np.take_along_axis(offsets, chosen[..., None, None], 2)[:, :, 0]
    misses = misses - COAST * observed[..., :2]
    pushes = 0.2 * np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])  # how far each carries
    actions = np.linalg.norm(misses[:, :, None] - pushes, axis=-1).argmin(-1)
    return dict(zip(seen, actions.T, strict=True))


class Trained(NamedTuple):
    play: Play
    steps: int
    seconds: float
    cpu_seconds: float


def trained(algorithm: str, out: Path, env: Any = ENV, **settings: Any) -> Trained:
    began, cpu_began = time.perf_counter(), time.process_time()
    policy = rl_engine.train(algorithm, env, out=out, quiet=True, **settings)
    took = time.perf_counter() - began, time.process_time() - cpu_began
    steps = runs.read_metrics(out)[-1]["env_steps"]
    return Trained(lambda seen, first: policy.act(seen, episode_starts=first), steps, *took)


def curve(out: Path) -> str:
    """The mean return of training's episodes, exploration included, in each fifth of a run."""
    returns = [x for line in runs.read_metrics(out) if (x := line["episode_return"]) is not None]
    return " ".join(f"{part.mean():.1f}" for part in np.array_split(returns, 5) if len(part))


def learning(args: argparse.Namespace, folder: Path) -> None:
    low, high = score(at_random(), args.episodes), score(scripted, args.episodes)
    print(f"\nMean return of {args.episodes} episodes\n  random    {low:7.2f}")
    print(f"  scripted  {high:7.2f}", flush=True)
    outs, total = [], {"steps": args.steps} if args.steps else {}
    for algorithm, seed in itertools.product(args.algorithms, range(args.seeds)):
        outs.append(folder / f"{algorithm}-{seed}")
        run = trained(algorithm, outs[-1], seed=seed, **total)
        result = score(run.play, args.episodes)
        closed = (result - low) / (high - low)
        print(
            f"  {algorithm:<10}{result:7.2f}  seed {seed}  {closed:4.0%} of the gap  "
            f"{run.steps:>9,} steps  {run.seconds:5.1f} s ({run.cpu_seconds:.1f} of CPU)  "
            f"(target >= 50%: {_verdict(closed >= 0.5)})\n{'':12}curve {curve(outs[-1])}",
            flush=True,
        )
    if args.curves:
        print(f"  curves: {runs.plot(outs, args.curves, ('episode_return',))}")


def our_speed(rollouts: int, env: Any) -> float:
    """Env steps a second of a whole run: its set-up, logs and checkpoint count."""
    shape = {"num_envs": ENVS, "rollout_steps": STEPS, "minibatch_size": 3 * MINIBATCH}
    settings = {"preset": False, "epochs": EPOCHS, **shape}
    settings["global_state"] = "observations"  # which is what TorchRL's critic sees
    with tempfile.TemporaryDirectory() as folder:
        run = trained("mappo", Path(folder, "run"), env, steps=rollouts * ENVS * STEPS, **settings)
    return run.steps / run.seconds


def env_share(rollouts: int) -> float:
    """How much of such a run is spent within mpe2's own constructor, `reset` and `step`."""
    spent = 0.0

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def counting(*args: Any, **keywords: Any) -> Any:
            nonlocal spent
            began = time.perf_counter()
            result = call(*args, **keywords)
            spent += time.perf_counter() - began
            return result

        return counting

    def make() -> Any:
        env = timed(simple_spread_v4.parallel_env)()
        env.step, env.reset = timed(env.step), timed(env.reset)
        return env

    speed = our_speed(rollouts, make)
    return spent * speed / (rollouts * ENVS * STEPS)


def env_speed(rollouts: int) -> float:
    """The speed of mpe2's env with no learner: `step` and `reset`."""
    env = simple_spread_v4.parallel_env()
    moves = np.random.default_rng(0).integers(5, size=(rollouts * ENVS * STEPS, 3)).tolist()
    env.reset(seed=0)

    def play() -> None:
        for move in moves:
            env.step(dict(zip(env.agents, move, strict=True)))
            if not env.agents:
                env.reset()

    return len(moves) / seconds(play)


def torchrl_speed(rollouts: int) -> float:
    """As TorchRL's multi-agent tutorial sets it up, at our sizes. Its set-up is not timed."""
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import PettingZooWrapper, SerialEnv
    from torchrl.modules import MultiAgentMLP, PopArtValueNorm, ProbabilisticActor
    from torchrl.objectives.multiagent import MAPPOLoss

    def network(outputs: int, name: str, *, centralized: bool) -> TensorDictModule:
        sizes = {"n_agents": 3, "depth": 2, "num_cells": 64, "activation_class": torch.nn.Tanh}
        mlp = MultiAgentMLP(18, outputs, centralized=centralized, share_params=True, **sizes)
        return TensorDictModule(mlp, [("agent", "observation")], [("agent", name)])

    warnings.filterwarnings("ignore", "PettingZoo in TorchRL is tested")
    env = SerialEnv(ENVS, lambda: PettingZooWrapper(simple_spread_v4.parallel_env()))
    actor = ProbabilisticActor(
        network(5, "logits", centralized=False),
        in_keys=[("agent", "logits")],
        out_keys=[("agent", "action")],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = network(1, "state_value", centralized=True)
    loss = MAPPOLoss(actor, critic, value_norm=PopArtValueNorm(shape=1), loss_critic_type="l2")
    keys = {name: ("agent", name) for name in ("reward", "action", "done", "terminated")}
    loss.set_keys(value=("agent", "state_value"), **keys)
    loss.make_value_estimator(gamma=0.99, lmbda=0.95)
    optimizer = torch.optim.Adam(loss.parameters(), 7e-4, fused=True)
    frames = ENVS * STEPS
    collector = Collector(
        env,
        actor,
        frames_per_batch=frames,
        total_frames=rollouts * frames,
        auto_register_policy_transforms=False,
    )
    began = time.perf_counter()
    for batch in collector:
        with torch.no_grad():
            loss.value_estimator(batch, params=loss.critic_network_params)
        rows = batch.exclude("next").reshape(-1)
        for _ in range(EPOCHS):
            for index in torch.randperm(frames).split(MINIBATCH):
                terms = loss(rows[index])
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    took = time.perf_counter() - began
    collector.shutdown()
    return rollouts * frames / took


def race(rounds: int) -> None:
    own = simple_spread_v4.parallel_env  # A factory is never replaced by the native env.
    sides: dict[str, Callable[[], float]] = {
        "TorchRL, mpe2's env": lambda: torchrl_speed(5),
        "rl_engine, mpe2's env": lambda: our_speed(16, own),
        "rl_engine, the native env": lambda: our_speed(100, ENV),
        "limit: mpe2's env alone": lambda: env_speed(8),
    }
    torchrl_speed(1), our_speed(1, own)
    samples = [[side() for side in sides.values()] for _ in range(rounds)]
    speeds = [statistics.median(side) for side in zip(*samples, strict=True)]
    print(
        f"\nMAPPO's env steps a second: {ENVS} envs x {STEPS} steps, {EPOCHS} epochs of {MINIBATCH}"
    )
    for name, speed in zip(sides, speeds, strict=True):
        print(f"  {name:<26}{speed:>9,.0f}  {speed / speeds[0]:5.1f}x")
    lead, limit = speeds[1] / speeds[0], speeds[3] / speeds[0]
    keep(Result("training", "MAPPO in mpe2's own env", "TorchRL", lead, 3, limit))
    share = env_share(16)
    met = _verdict(lead >= 3 or share > 0.8)
    print(f"  mpe2's env takes {share:.0%} of our time  (target >= 3x, or > 80%: {met})")


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("learning", "speed"))
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=ALGORITHMS)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, help="in place of each preset's")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--curves", type=Path, help="a PNG to draw the learning curves in")
    args = parser.parse_args()
    print(machine())
    if args.only != "speed":
        with tempfile.TemporaryDirectory() as folder:
            learning(args, Path(folder))
    if args.only != "learning":
        race(args.rounds)


if __name__ == "__main__":
    main()
