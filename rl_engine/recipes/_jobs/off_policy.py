"""An off-policy algorithm on a replay buffer that its own process fills."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from rl_engine import envs
from rl_engine.envs.goals import goal_rewards
from rl_engine.envs.transforms.normalization import DeferredNormalizer
from rl_engine.loops import UpdateCount, off_policy
from rl_engine.loops._driver import Job, Stateful
from rl_engine.nested import Nested
from rl_engine.recipes import _init_from
from rl_engine.recipes._jobs.materials import (
    Materials,
    make_algorithm,
    make_collector,
    make_policy,
    nearest_folder,
)
from rl_engine.replay import Replay
from rl_engine.runs.seeds import derive_seed


def _transitions(replay: Replay) -> Callable[[int, float], Any]:
    return partial(replay.sample, copy=False)


def make_job(
    given: Materials,
    stack: ExitStack,
    sampler: Callable[[Replay], Callable[[int, float], Any]] = _transitions,
) -> Job:
    """`sampler` says how batches are drawn from the replay."""
    setup, task = given.setup, given.task
    run, config = setup.run, setup.env
    relabels = setup.further["replay"].hindsight != "none"
    compute_reward = goal_rewards(task, given.source, config, stack) if relabels else None
    # Replay holds raw observations, since the statistics that they were met under move on.
    normalizer = None
    if config.normalize_observations:
        normalizer = DeferredNormalizer(task, config.observation_clip, config.frame_stack)
    others = dataclasses.replace(config, normalize_observations=False)
    env = envs.wrap(normalizer or task, others, gamma=setup.algorithm.gamma)
    seen = envs.ObservationPipeline(task.observation_space, config).observation_space
    algorithm = make_algorithm(given, seen)
    notes = _init_from.apply(given, env, algorithm)
    replay = Replay(
        setup.further["replay"],
        gamma=algorithm.gamma,
        seed=derive_seed(run.seed, "replay"),
        device=algorithm.device,
        folder=nearest_folder(given.out),
        history=config.frame_stack,
        compute_reward=compute_reward,
        expected_steps=expected_steps(given),
    )
    act, sample = algorithm.act, sampler(replay)
    if normalizer:
        act, sample = _standardizing(act, sample, normalizer.standardize)
    collector = make_collector(given, env, act, reuse=True, algorithm=algorithm)
    policy = make_policy(given, algorithm, collector)
    job = replay_job(given, algorithm, collector, replay, sample, policy)
    return dataclasses.replace(job, notes=notes)


def expected_steps(given: Materials) -> int:
    """The env steps that the run will add to its replay. The last rollout may pass the total."""
    return given.setup.run.steps + given.setup.algorithm.rollout_steps * given.task.num_envs


def replay_job(
    given: Materials,
    algorithm: Any,
    collector: Any,
    replay: Any,
    sample: Callable[[int, float], Any],
    policy: Any,
) -> Job:
    """The off-policy loop over these parts, with what a checkpoint must hold of them."""
    setup, run, updates = given.setup, given.setup.run, UpdateCount()
    loop = partial(
        off_policy,
        collector=collector,
        replay=replay,
        config=setup.further["updates"],
        steps=run.steps,
        stop_at_return=run.stop_at_return,
        horizon=given.horizon,
        sample=sample,
        updates=updates,
        also_every=(run.eval_every, run.checkpoint_every),
    )
    parts: dict[str, Stateful] = {"collector": collector, "replay": replay, "updates": updates}
    return Job(algorithm=algorithm, loop=loop, parts=parts, policy=policy)


def _standardizing(
    act: Callable[..., Any], sample: Callable[..., Any], standardize: Callable[[Nested], Nested]
) -> tuple[Any, Any]:
    """Both, with their observations standardised before the networks see them."""

    def its_act(step: envs.Step) -> Nested:
        return act(step._replace(observations=standardize(step.observations)))

    def its_sample(count: int, progress: float) -> dict[str, Nested]:
        rows = sample(count, progress)
        return rows | {k: standardize(rows[k]) for k in ("observations", "next_observations")}

    return its_act, its_sample
