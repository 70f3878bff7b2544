"""VDN and QMIX: the off-policy loop, on sequences of a whole team's steps."""

from contextlib import ExitStack
from typing import Any

from rl_engine import envs
from rl_engine.loops._driver import Job
from rl_engine.recipes._jobs.agents import make_algorithm, make_policy
from rl_engine.recipes._jobs.materials import Materials, make_collector, nearest_folder
from rl_engine.recipes._jobs.off_policy import expected_steps, replay_job
from rl_engine.replay import TeamReplay
from rl_engine.runs.seeds import derive_seed


def make_job(given: Materials, stack: ExitStack) -> Job:
    setup = given.setup
    run, config = setup.run, setup.algorithm
    env: Any = envs.wrap(given.task, setup.env, gamma=config.gamma)
    algorithm = make_algorithm(given, env.spaces)
    collector = make_collector(given, env, algorithm.act, reuse=True)
    replay = TeamReplay(
        setup.further["replay"].whole(),
        lambda: collector.latest,
        gamma=config.gamma,
        seed=derive_seed(run.seed, "replay"),
        device=algorithm.device,
        folder=nearest_folder(given.out),
        expected_steps=expected_steps(given),
    )
    length = config.burn_in + config.sequence_length

    def sample(count: int, progress: float) -> Any:
        return replay.sample_sequences(count, length, progress)

    policy = make_policy(given, algorithm, collector)
    return replay_job(given, algorithm, collector, replay, sample, policy)
