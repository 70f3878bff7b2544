"""Envs and an acting policy in another process: weights in, trajectories out."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from rl_engine import envs
from rl_engine.collect import Collector, Explorer
from rl_engine.distributed.messages import PolicyWeights, Trajectory
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.envs.episode_stats import WINDOW
from rl_engine.envs.transforms.normalization import DeferredNormalizer
from rl_engine.errors import UserError
from rl_engine.loops import Policy
from rl_engine.nested import Nested
from rl_engine.runs import rng_state, seed_everything, set_rng_state
from rl_engine.runs.seeds import derive_seed


class WorkerSpec(NamedTuple):
    """What a sampler is built from."""

    env: Any
    """An id or a factory, as `envs.make` takes it."""
    env_config: envs.EnvConfig
    algorithm: Any
    """The class, which is built as the trainer's was."""
    config: Any
    horizon: int | None
    steps: int
    """Of each env in a trajectory."""
    replayed: bool
    """Whether the steps go to replay, which takes observations as they were before normalising."""
    module: Any = None

    def share(self, first: int, count: int) -> "WorkerSpec":
        """For `count` of the run's envs from number `first`, each with its own exploration."""
        workers, config = min(self.env_config.workers, count), self.config
        if ways := getattr(config, "exploration", ()):
            own = tuple(ways[(first + i) % len(ways)] for i in range(min(count, len(ways))))
            config = dataclasses.replace(config, exploration=own)
        env_config = dataclasses.replace(self.env_config, num_envs=count, workers=workers)
        return self._replace(env_config=env_config, config=config)

    def wrap(self, task: envs.Env) -> tuple[envs.Env, DeferredNormalizer | None]:
        """`task` under the run's transforms, and any normaliser that they leave to be applied."""
        config, normalizer = self.env_config, None
        if self.replayed and config.normalize_observations:
            normalizer = DeferredNormalizer(task, config.observation_clip, config.frame_stack)
            config = dataclasses.replace(config, normalize_observations=False)
        return envs.wrap(normalizer or task, config, gamma=self.config.gamma), normalizer


def acting_network(algorithm: Any) -> torch.nn.Module:
    """The actor; with a memory also the critic, since a batch holds the states of both."""
    remembers = algorithm.actor.initial_state(1) is not None
    return getattr(algorithm, "network", algorithm.actor) if remembers else algorithm.actor


class EnvRunner:
    """Given a run's own `seed` and all of its envs, it draws what that run would by itself.

    It seeds the global generators, so it belongs in a process of its own.
    """

    def __init__(self, blueprint: WorkerSpec, *, name: str, seed: int) -> None:
        self.name, self.sequence, self.version = name, 0, -1
        self._blueprint, self._seed = blueprint, seed
        seed_everything(seed)
        self.task = task = envs.make(blueprint.env, blueprint.env_config)
        """The env with no learning transform."""
        try:
            self._env, self._normalizer = blueprint.wrap(task)
            pipeline = envs.ObservationPipeline(task.observation_space, blueprint.env_config)
            self._algorithm = blueprint.algorithm(
                pipeline.observation_space,
                task.action_space,
                blueprint.config,
                horizon=blueprint.horizon,
                seed=seed,
                device=task.device,
                module=blueprint.module,
            )
        except BaseException:
            task.close()
            raise
        self._moments = SharedMoments(self._env)
        self._collector: Collector | None = None

    def load(self, weights: PolicyWeights) -> None:
        try:
            acting_network(self._algorithm).load_state_dict(weights.network)
            self._moments.load_state_dict(weights.statistics)
        except (RuntimeError, KeyError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"the trainer's weights do not fit this env: {cause:.400}") from None
        if isinstance(self._algorithm.act, Explorer):
            self._algorithm.act.steps = weights.env_steps
        self.version = weights.version

    def collect(self) -> Trajectory:
        """Its tensors are overwritten by the next call, so encode it first."""
        before = self._moments.state_dict()
        collector = self._begun()
        tally, ended = collector.episodes, collector.episodes.episodes
        batch = next(collector)
        ended = tally.episodes - ended
        latest = slice(len(tally.recent_returns) - min(ended, WINDOW), None)
        episodes = ended, tally.recent_returns[latest], tally.recent_lengths[latest]
        self.sequence += 1
        added, sums = self._moments.since(before), tally.take_totals()[1:]
        return Trajectory(self.name, self.sequence - 1, self.version, *episodes, batch, added, sums)

    def policy(self) -> Policy:
        """By the loaded weights, to be evaluated in `task`."""
        spaces = self.task.observation_space, self.task.action_space
        state = envs.pipeline_state(self._env)
        return Policy(self._algorithm.actor, *spaces, self._blueprint.env_config, state)

    def state_dict(self) -> dict[str, Any]:
        if self._collector is None:
            return {}
        parts = {"collector": self._collector.state_dict(), "act": self._algorithm.act.state_dict()}
        return {"name": self.name, "sequence": self.sequence, "rng": rng_state(), **parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on as the sampler that was saved, under its name."""
        if state:
            self._begun().load_state_dict(state["collector"])
            self._algorithm.act.load_state_dict(state["act"])
            set_rng_state(state["rng"])
            self.name, self.sequence = state["name"], state["sequence"]

    def close(self) -> None:
        self.task.close()

    def _begun(self) -> Collector:
        """The envs are reset late, so that their first observations meet the run's statistics."""
        if self._collector is None:
            act = self._standardizing if self._normalizer else self._algorithm.act
            first, steps = derive_seed(self._seed, "envs") % 2**30, self._blueprint.steps
            self._collector = Collector(self._env, act, steps=steps, seed=first, reuse=True)
        return self._collector

    def _standardizing(self, step: envs.Step) -> Nested:
        assert self._normalizer
        observations = self._normalizer.standardize(step.observations)
        return self._algorithm.act(step._replace(observations=observations))
