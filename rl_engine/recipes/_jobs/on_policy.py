"""A policy-gradient algorithm on rollouts from its own process."""

from contextlib import ExitStack
from functools import partial

from rl_engine import envs
from rl_engine.loops import on_policy
from rl_engine.loops._driver import Job
from rl_engine.recipes import _init_from
from rl_engine.recipes._jobs.materials import Materials, make_algorithm, make_collector, make_policy


def make_job(given: Materials, stack: ExitStack) -> Job:
    env = envs.wrap(given.task, given.setup.env, gamma=given.setup.algorithm.gamma)
    algorithm = make_algorithm(given, env.observation_space)
    notes = _init_from.apply(given, env, algorithm)
    collector = make_collector(given, env, algorithm.act, reuse=False, algorithm=algorithm)
    loop = partial(on_policy, collector=collector)
    policy = make_policy(given, algorithm, collector)
    parts = {"collector": collector}
    return Job(algorithm=algorithm, loop=loop, parts=parts, policy=policy, notes=notes)
