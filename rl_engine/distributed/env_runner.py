"""Steps envs with a copy of the policy in a sampler's process: weights in, trajectories out."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_engine import envs
from rl_engine.collect import Collector, ExplorationConfig
from rl_engine.distributed import acting_state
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
    """Everything that an `EnvRunner` is built from."""

    env: Any
    """An id or a factory, as `envs.make` takes it."""
    env_config: envs.EnvConfig
    algorithm: Any
    """The algorithm's class, which is built as the trainer's was."""
    config: Any
    horizon: int | None
    steps: int
    """The steps of each env in a trajectory."""
    replayed: bool
    """Whether the steps go to replay, which takes observations before they are normalised."""
    module: Any = None
    gamma: float | None = None
    """The discount, for an algorithm whose config has none."""

    def share(self, first: int, count: int) -> "WorkerSpec":
        """Return the spec for `count` envs from number `first`, which keep their exploration."""
        workers, config = min(self.env_config.workers, count), self.config
        if isinstance(config, ExplorationConfig) and (strategies := config.exploration):
            turns = range(first, first + min(count, len(strategies)))
            own = tuple(strategies[i % len(strategies)] for i in turns)
            config = dataclasses.replace(config, exploration=own)
        env_config = dataclasses.replace(self.env_config, num_envs=count, workers=workers)
        return self._replace(env_config=env_config, config=config)

    def wrap(self, task: envs.Env) -> tuple[envs.Env, DeferredNormalizer | None]:
        """Wrap `task` in the run's transforms. Also return any normaliser that is deferred."""
        config, normalizer = self.env_config, None
        if self.replayed and config.normalize_observations:
            normalizer = DeferredNormalizer(task, config.observation_clip, config.frame_stack)
            config = dataclasses.replace(config, normalize_observations=False)
        gamma = self.config.gamma if self.gamma is None else self.gamma
        return envs.wrap(normalizer or task, config, gamma=gamma), normalizer


class EnvRunner:
    """The envs and the copy of the algorithm that a Ray worker or a store's sampler runs.

    Given a run's own `seed` and all of its envs, it draws what that run would by itself. It seeds
    the global generators, so it belongs in a process of its own.
    """

    def __init__(self, spec: WorkerSpec, *, name: str, seed: int) -> None:
        self.name, self.sequence, self.version = name, 0, -1
        self._spec, self._seed = spec, seed
        seed_everything(seed)
        self.task = task = envs.make(spec.env, spec.env_config)
        """The env with no learning transform."""
        try:
            self._env, self._normalizer = spec.wrap(task)
            pipeline = envs.ObservationPipeline(task.observation_space, spec.env_config)
            options = {} if spec.module is None else {"module": spec.module}
            self._algorithm = spec.algorithm(
                pipeline.observation_space,
                task.action_space,
                spec.config,
                horizon=spec.horizon,
                seed=seed,
                device=task.device,
                **options,
            )
        except BaseException:
            task.close()
            raise
        self._is_user_class = acting_state.is_user_class(self._algorithm)
        self._behavior = acting_state.behavior_of(self._algorithm)
        self._moments = SharedMoments(self._env)
        self._collector: Collector | None = None

    def load(self, weights: PolicyWeights) -> None:
        """Act by these weights from now on."""
        try:
            acting_state.import_state(self._algorithm, weights.algorithm)
            acting_state.acting_network(self._algorithm).load_state_dict(weights.network)
            self._moments.load_state_dict(weights.statistics)
        except (RuntimeError, KeyError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"the trainer's weights do not fit this env: {cause:.400}") from None
        acting_state.set_env_steps(self._algorithm, weights.env_steps)
        self.version = weights.version

    def collect(self) -> Trajectory:
        """Collect a trajectory. The next call overwrites its tensors, so encode it first."""
        before = self._moments.state_dict()
        collector = self._start()
        stats, ended = collector.episodes, collector.episodes.episodes
        if self._is_user_class and self.sequence.bit_count() <= 1:
            # The trainer has tried `act` once, but it may change its state only now and then.
            with acting_state.refusing_changes(self._algorithm):
                batch = next(collector)
        else:
            batch = next(collector)
        ended = stats.episodes - ended
        latest = slice(len(stats.recent_returns) - min(ended, WINDOW), None)
        episodes = ended, stats.recent_returns[latest], stats.recent_lengths[latest]
        self.sequence += 1
        added, sums = self._moments.since(before), stats.take_totals()[1:]
        return Trajectory(self.name, self.sequence - 1, self.version, *episodes, batch, added, sums)

    def policy(self) -> Policy:
        """Return the policy of the loaded weights, to be evaluated in `task`."""
        spaces = self.task.observation_space, self.task.action_space
        state = envs.pipeline_state(self._env)
        return Policy(self._algorithm.actor, *spaces, self._spec.env_config, state)

    def state_dict(self) -> dict[str, Any]:
        if self._collector is None:
            return {}
        state = {"name": self.name, "sequence": self.sequence, "rng": rng_state()}
        state["collector"] = self._collector.state_dict()
        if self._behavior is not None:
            state["act"] = self._behavior.state_dict()
        if self._is_user_class:
            state["generators"] = acting_state.generator_states(self._algorithm)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue as the runner that was saved, under its name."""
        if state:
            self._start().load_state_dict(state["collector"])
            if self._behavior is not None:
                self._behavior.load_state_dict(state["act"])
            if "generators" in state:
                acting_state.set_generator_states(self._algorithm, state["generators"])
            set_rng_state(state["rng"])
            self.name, self.sequence = state["name"], state["sequence"]

    def close(self) -> None:
        self.task.close()

    def _start(self) -> Collector:
        """Make the collector on first use, so that its first reset has the run's statistics."""
        if self._collector is None:
            act = self._standardized_act if self._normalizer else self._algorithm.act
            first, steps = derive_seed(self._seed, "envs") % 2**30, self._spec.steps
            self._collector = Collector(self._env, act, steps=steps, seed=first, reuse=True)
        return self._collector

    def _standardized_act(self, step: envs.Step) -> Nested:
        assert self._normalizer
        observations = self._normalizer.standardize(step.observations)
        return self._algorithm.act(step._replace(observations=observations))
