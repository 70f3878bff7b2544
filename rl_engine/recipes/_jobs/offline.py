"""An offline algorithm on a replay buffer that holds a dataset, and is scored in the env."""

import logging
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from rl_engine import envs
from rl_engine.datasets import Dataset, load_replay
from rl_engine.datasets.loading import Episode, FingerprintCheck
from rl_engine.datasets.transforms import EpisodeTransforms
from rl_engine.envs.episode_stats import WINDOW
from rl_engine.loops import Evaluation, OffPolicyConfig, Policy, UpdateCount, off_policy
from rl_engine.loops._driver import Job, Stateful
from rl_engine.nested import Nested, named_leaves
from rl_engine.recipes._data import NO_ENV
from rl_engine.recipes._jobs.materials import Materials, make_algorithm, nearest_folder
from rl_engine.replay import ReplayConfig
from rl_engine.runs.seeds import derive_seed

_log = logging.getLogger(__name__)


def make_job(given: Materials, stack: ExitStack) -> Job:
    setup = given.setup
    algorithm = make_algorithm(given, seen_space(given))
    stored = Stored(given, algorithm, algorithm.gamma, setup.further["updates"].n_step)
    return stored.job(stored.sample, {"sampler": stored.replay.sampler})


def seen_space(given: Materials) -> Any:
    return envs.ObservationPipeline(given.task.observation_space, given.setup.env).observation_space


class Stored:
    """The run's data in a replay buffer, as its networks see it. No checkpoint holds it."""

    def __init__(
        self,
        given: Materials,
        algorithm: Any,
        gamma: Any,
        n_step: int,
        label: Callable[[Episode], Episode] = lambda episode: episode,
    ) -> None:
        """`label` may add to each raw episode."""
        setup, task = given.setup, given.task
        self._given, self._algorithm = given, algorithm
        config, unscored = setup.further["data"], task.name == NO_ENV
        masks = None if unscored else task.reset(0).action_masks
        self._data = data = Dataset(
            config.data,
            task.observation_space,
            task.action_space,
            # Where the env gives none, the policy has to learn by itself what not to choose.
            action_masks=setup.env.action_masks if unscored else masks is not None,
            clip_actions=config.clip_actions,
        )
        discount = getattr(setup.algorithm, "gamma", 1.0)
        self._transforms = transforms = EpisodeTransforms(
            data, task.observation_space, setup.env, discount
        )

        recorded = None

        def prepare(episode: Episode) -> Episode:
            nonlocal recorded
            recorded = episode.get("action_masks")
            return transforms(label(episode))

        self.replay = load_replay(
            data,
            ReplayConfig(buffer_on=setup.further["updates"].buffer_on, n_step=n_step),
            gamma=gamma,
            seed=derive_seed(setup.run.seed, "replay"),
            device=algorithm.device,
            folder=nearest_folder(given.out),
            history=setup.env.frame_stack,
            prepare=prepare,
        )
        self.sample = partial(self.replay.sample, copy=False)
        if unscored:
            masks = recorded
            _log.warning("with no --env, the policy is not evaluated while it trains")
        elif masks is not None and recorded is None:
            _log.warning(
                "the env gives action masks and the data has none, so training takes every action "
                "to be allowed. Minari's DataCollector keeps them with record_infos=True"
            )
        self._masked = () if masks is None else tuple(named_leaves(masks, "masks"))

    def job(self, sample: Callable[[int, float], Nested], parts: Mapping[str, Stateful]) -> Job:
        given, data, actor, scores = self._given, self._data, self._algorithm.actor, _Scores()
        spaces = given.task.observation_space, given.task.action_space

        def policy() -> Policy:
            state = self._transforms.pipeline.state_dict()
            return Policy(actor, *spaces, given.setup.env, state, masked=self._masked)

        loop, updates = counting_updates(given, sample, scores.standing)
        own: dict[str, Stateful] = {
            "data": FingerprintCheck("the data", data.fingerprint),
            "updates": updates,
            "scores": scores,
        }
        mean = statistics.fmean(data.returns)
        return Job(
            algorithm=self._algorithm,
            loop=loop,
            parts={**own, **parts},
            policy=policy,
            counter="updates",
            scored=scores.add,
            notes=(f"data: {len(data):,} episodes, {data.steps:,} steps, return {mean:,.2f}",),
        )


def counting_updates(
    given: Materials, sample: Callable[[int, float], Nested], standing: Callable[[], dict[str, Any]]
) -> tuple[Callable[[Any], Iterator[dict[str, Any]]], UpdateCount]:
    """The offline loop, whose lines also have the fields of `standing`, and its count."""
    run, config, updates = given.setup.run, given.setup.further["updates"], UpdateCount()

    def loop(algorithm: Any) -> Iterator[dict[str, Any]]:
        lines = off_policy(
            algorithm,
            None,
            None,
            OffPolicyConfig(batch_size=config.batch_size, log_every=config.log_every),
            steps=run.steps,
            horizon=given.horizon,
            sample=sample,
            updates=updates,
            also_every=(run.eval_every, run.checkpoint_every),
        )
        for line in lines:
            yield {"step": line["step"], "elapsed": line["elapsed"], **standing(), **line}

    return loop, updates


class _Scores:
    """No env step is learned from, so the episodes that a line reports are the evaluations': all
    of the latest one's, and at least 20."""

    def __init__(self) -> None:
        self._count = 0
        self._latest: list[tuple[float, int]] = []

    def add(self, result: Evaluation) -> dict[str, Any]:
        self._count += len(result.returns)
        self._latest.extend(zip(result.returns, result.lengths, strict=True))
        del self._latest[: -max(len(result.returns), WINDOW)]
        return self.standing()

    def standing(self) -> dict[str, Any]:
        means: Any = [statistics.fmean(x) for x in zip(*self._latest, strict=True)] or [None, None]
        recent = dict(zip(("episode_return", "episode_length"), means, strict=True))
        return {"env_steps": 0, "episodes": self._count, **recent}

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "latest": [list(pair) for pair in self._latest]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._count = state["count"]
        self._latest = [(gain, length) for gain, length in state["latest"]]
