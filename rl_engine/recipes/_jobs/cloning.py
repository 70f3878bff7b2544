"""Behaviour cloning from data, and distillation on the data's states or on the student's own."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

from rl_engine import envs
from rl_engine.collect import Collector
from rl_engine.datasets.loading import Episode, EpisodeStreams
from rl_engine.loops._driver import Job, Stateful
from rl_engine.loops._standing import standing
from rl_engine.nested import Nested
from rl_engine.recipes._jobs._teacher import Teacher
from rl_engine.recipes._jobs.materials import Materials, make_algorithm, make_policy
from rl_engine.recipes._jobs.offline import Stored, counting_updates, seen_space
from rl_engine.runs.seeds import derive_seed

_log = logging.getLogger(__name__)


def make_job(given: Materials, stack: ExitStack) -> Job:
    setup = given.setup
    student, config = make_algorithm(given, seen_space(given)), setup.further["teacher"]
    teacher = Teacher(config, given.task, student) if config.teacher else None
    if teacher and setup.algorithm.entropy_coef:
        _log.warning("setting entropy_coef does nothing with a teacher; see teacher_temperature")
    if teacher and not setup.further["data"].data:
        return _on_own_rollouts(given, student, teacher)

    def label(episode: Episode) -> Episode:
        if teacher is None:
            return episode
        return episode | {"teacher": teacher(episode["observations"], episode["starts"]).cpu()}

    stored = Stored(given, student, 1.0, 1, label)
    parts: dict[str, Stateful] = {"teacher": teacher.identity} if teacher else {}
    if setup.algorithm.recurrent == "none":
        return stored.job(stored.sample, parts | {"sampler": stored.replay.sampler})
    length = setup.algorithm.sequence_length
    columns = -(-setup.further["updates"].batch_size // length)
    streams = EpisodeStreams(stored.replay, length, columns, derive_seed(setup.run.seed, "streams"))
    return stored.job(lambda *_: next(streams), parts | {"streams": streams})


def _on_own_rollouts(given: Materials, student: Any, teacher: Teacher) -> Job:
    """Each update is on fresh steps, so the student is taught in the states that it gets into."""
    setup, raw = given.setup, _Tap(given.task)
    env = envs.wrap(raw, setup.env, gamma=1.0)
    steps = -(-setup.further["updates"].batch_size // env.num_envs)
    if setup.algorithm.recurrent != "none":
        steps = setup.algorithm.sequence_length

    def act(step: envs.Step) -> Nested:
        return {"actions": student.act(step)["actions"], "raw": raw.observations}

    first = derive_seed(setup.run.seed, "envs") % 2**30
    collector = Collector(env, act, steps=steps, seed=first)
    teacher.require_masks(collector.latest.action_masks, env.name)

    def sample(count: int, progress: float) -> Nested:
        batch = next(collector)
        return batch | {"teacher": teacher(batch["raw"], batch["starts"])}

    loop, updates = counting_updates(given, sample, partial(standing, collector))
    parts: dict[str, Stateful] = {"teacher": teacher.identity, "teacher_memory": teacher}
    return Job(
        algorithm=student,
        loop=loop,
        parts=parts | {"collector": collector, "updates": updates},
        policy=make_policy(given, student, collector),
        counter="updates",
    )


class _Tap(envs.Transform):
    """Keeps the env's own latest observations, since the teacher has its own transforms."""

    observations: Nested = None

    def step(self, actions: Nested) -> envs.Step:
        return self.begin(self.env.step(actions))

    def begin(self, step: envs.Step) -> envs.Step:
        self.observations = step.observations
        return step
