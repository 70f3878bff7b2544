"""Self-play on the on-policy loop, in the env that its curriculum asks for."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from rl_engine import envs
from rl_engine.algorithms.league.curriculum import parse_stages
from rl_engine.envs.agents.teams import describe_mismatch
from rl_engine.envs.transforms import Transform
from rl_engine.errors import UserError
from rl_engine.loops import duel, on_policy
from rl_engine.loops._driver import Job
from rl_engine.loops.evaluation import play_env_config
from rl_engine.nested import Nested, named_leaves
from rl_engine.recipes import _agents, _standings
from rl_engine.recipes._jobs.agents import make_algorithm, make_policy
from rl_engine.recipes._jobs.materials import Materials, make_collector
from rl_engine.runs.seeds import derive_seed


def make_job(given: Materials, stack: ExitStack) -> Job:
    run, config = given.setup.run, given.setup.algorithm
    staged = stack.enter_context(closing(_Staged(given)))
    env: Any = envs.wrap(staged, given.setup.env, gamma=config.gamma)
    algorithm = make_algorithm(given, env.spaces)
    algorithm.act.opponents.show_scripts(staged.spaces, lambda: staged.latest.observations)
    staged.enter(algorithm.env_kwargs)
    collector = make_collector(given, env, algorithm.act, reuse=False)

    def keep_up() -> None:
        if staged.enter(algorithm.env_kwargs):
            collector.latest = env.reset(derive_seed(run.seed, "envs", collector.env_steps) % 2**30)
            collector.episodes.restart()

    def loop(watched: Any) -> Iterator[dict[str, Any]]:
        keep_up()
        for metrics in on_policy(watched, collector):
            keep_up()
            yield metrics

    score: Any = None
    if run.eval_every:
        own = envs.make(given.source, play_env_config(given.setup.env, run.eval_episodes))
        limits: Any = {"episodes": run.eval_episodes, "max_steps": run.eval_max_steps}
        rules = {"side": config.side, "draw_margin": config.draw_margin}
        score = partial(duel, env=stack.enter_context(closing(own)), **limits, **rules)
    return Job(
        algorithm=algorithm,
        loop=loop,
        parts={"collector": collector},
        policy=make_policy(given, algorithm, collector),
        evaluate=score,
        files=partial(_standings.files, algorithm),
    )


class _Staged(Transform):
    """The run's task, or in its place one that is made with a stage's keywords."""

    latest: envs.Step

    def __init__(self, given: Materials) -> None:
        super().__init__(given.task)
        self._task, self._source = given.task, given.source
        self._config = _agents.env_config(given.setup)
        self._kwargs: dict[str, Any] = {}
        # A fault in a late stage should not wait for hours to be found.
        for number, stage in enumerate(parse_stages(given.setup.algorithm.stages), 1):
            try:
                self._check(stage.kwargs)
            except UserError as error:
                raise UserError(f"stage {number}, with {stage.env_kwargs}: {error}") from error

    def enter(self, kwargs: dict[str, Any]) -> bool:
        """Whether this is another env, which then needs a reset."""
        if kwargs == self._kwargs:
            return False
        self.close()
        if kwargs:
            self.env, self._kwargs = self._make(kwargs), kwargs
        return True

    def begin(self, step: envs.Step) -> envs.Step:
        self.latest = step
        return step

    def step(self, actions: Nested) -> envs.Step:
        self.latest = self.env.step(actions)
        return self.latest

    def save(self) -> dict[str, Any]:
        return {"kwargs": dict(self._kwargs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> envs.Step:
        self.enter(state[type(self).__name__]["kwargs"])
        return super().load_state_dict(state)

    def close(self) -> None:
        """The task itself is the run's to close."""
        own, self.env, self._kwargs = self.env, self._task, {}
        if own is not self._task:
            own.close()

    def _make(self, kwargs: dict[str, Any], **changes: Any) -> Any:
        merged = json.dumps(self._config._kwargs | kwargs)
        return envs.make(
            self._source, dataclasses.replace(self._config, env_kwargs=merged, **changes)
        )

    def _check(self, kwargs: dict[str, Any]) -> None:
        if not kwargs:
            return
        with closing(self._make(kwargs, num_envs=1, workers=0)) as env:
            if differs := describe_mismatch(self.spaces, env.spaces):
                raise UserError(f"env {self.name} {differs}")
            ours, its = (named_leaves(x.reset(0).action_masks or {}, "") for x in (self._task, env))
            if ours.keys() != its.keys():
                raise UserError(f"env {self.name} masks other actions than with its own keywords")
