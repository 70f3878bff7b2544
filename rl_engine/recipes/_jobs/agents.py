"""An on-policy algorithm for several agents, and the parts that any multi-agent job needs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from rl_engine import envs
from rl_engine.collect import Collector
from rl_engine.loops import AgentPolicy, on_policy
from rl_engine.loops._driver import Job
from rl_engine.nested import named_leaves
from rl_engine.recipes import _launch
from rl_engine.recipes._jobs.materials import Materials, make_collector


def make_job(given: Materials, stack: ExitStack) -> Job:
    env: Any = envs.wrap(given.task, given.setup.env, gamma=given.setup.algorithm.gamma)
    algorithm = make_algorithm(given, env.spaces)
    collector = make_collector(given, env, algorithm.act, reuse=False)
    loop = partial(on_policy, collector=collector)
    policy = make_policy(given, algorithm, collector)
    return Job(algorithm=algorithm, loop=loop, parts={"collector": collector}, policy=policy)


def make_algorithm(given: Materials, spaces: envs.AgentSpaces) -> Any:
    """`spaces` are those of the env under its learning transforms."""
    setup = given.setup
    return setup.algorithm_class(
        spaces,
        setup.algorithm,
        horizon=given.horizon,
        seed=setup.run.seed,
        device=_launch.pick_device(setup.run.device, given.task.device),
        **({} if given.module is None else {"module": given.module}),
    )


def make_policy(
    given: Materials, algorithm: Any, collector: Collector
) -> Callable[[], AgentPolicy]:
    masks, task = collector.latest.action_masks, given.task
    masked = () if masks is None else tuple(named_leaves(masks, "masks"))

    def policy() -> AgentPolicy:
        spaces, state = task.spaces, envs.pipeline_state(collector.env)  # type: ignore[attr-defined]
        return AgentPolicy(algorithm.actor, spaces, given.setup.env, state, masked=masked)

    return policy
