"""The offline loop: update on a replay buffer that holds a dataset, and evaluate in the env."""

import logging
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from rl_engine.datasets import DataConfig, Dataset, load_replay
from rl_engine.datasets.loading import Episode, FingerprintCheck
from rl_engine.datasets.transforms import EpisodeTransforms
from rl_engine.envs.episode_stats import WINDOW
from rl_engine.loops.config import OffPolicyConfig, RunConfig
from rl_engine.loops.evaluation import Evaluation
from rl_engine.loops.loop import Loop, mask_names
from rl_engine.loops.off_policy_loop import UpdateCount, off_policy
from rl_engine.nested import Nested
from rl_engine.replay import ReplayConfig
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import MayChange, Settings

_log = logging.getLogger(__name__)

NO_ENV = "no env"
"""The name of the env of a run that has only its data's spaces, and is never evaluated."""


@dataclass(frozen=True, kw_only=True)
class OfflineRunConfig(RunConfig):
    """How long a run is, where it trains, and how it is watched and saved."""

    steps: MayChange[int] = 100_000
    """Updates in the whole run."""
    schedule_steps: MayChange[int | None] = None
    """Updates that the schedules run over; by default the steps that a run starts with."""
    eval_every: MayChange[int] = 5000
    """Updates between evaluations, which keep the best policy; with 0 there are none."""
    eval_episodes: MayChange[int] = 20
    """Episodes in each of those evaluations."""
    checkpoint_every: MayChange[int | None] = None
    """Updates between checkpoints; by default a minute. With 0, only at the end or a stop."""


@dataclass(frozen=True, kw_only=True)
class BatchesConfig(Settings):
    """What an update learns from, and how often it is reported."""

    batch_size: int = 256
    """Steps in each update."""
    log_every: MayChange[int] = 250
    """Updates between lines of metrics, which hold their means."""
    buffer_on: MayChange[Literal["memory", "device", "disk"]] = "memory"
    """Where the data is kept: main memory, the networks' device, or a memory-mapped file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "batch_size", "log_every")


@dataclass(frozen=True, kw_only=True)
class TransitionsConfig(BatchesConfig):
    """What an update learns from, and how often it is reported."""

    n_step: int = 1
    """The rewards that a sample sums before it bootstraps. Later ones are the data's policy's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "n_step")


@dataclass(frozen=True, kw_only=True)
class DiscountConfig(Settings):
    """How rewards are summed."""

    gamma: float = 0.99
    """The discount."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fraction("gamma")


class Offline(Loop):
    """Gives `update` samples of `[N, ...]` transitions from datasets, and counts in updates.

    No checkpoint holds the data, only its hash.
    """

    sections: ClassVar[Mapping[str, type]] = {
        "run": OfflineRunConfig,
        "data": DataConfig,
        "updates": TransitionsConfig,
    }
    collection: ClassVar[type | None] = DiscountConfig
    counter = "updates"

    def build(self) -> None:
        self.algorithm, self.updates = self.make_algorithm(), UpdateCount()

    def start(self, remote: Any = None) -> None:
        self.load_data()
        self.parts["sampler"] = self.replay.sampler

    def count(self) -> int:
        return self.updates.count

    def load_data(self) -> None:
        """Fill `replay` with the run's data, as its networks see it."""
        settings, task, unscored = self.settings, self.task, self.task.name == NO_ENV
        masks = None if unscored else task.reset(0).action_masks
        data = Dataset(
            settings["data"],
            task.observation_space,
            task.action_space,
            # Where the env gives none, the policy has to learn by itself what not to choose.
            action_masks=settings.env.action_masks if unscored else masks is not None,
            clip_actions=settings["clip_actions"],
        )
        gamma, recorded = settings.get("gamma", 1.0), None
        self._transforms = EpisodeTransforms(data, task.observation_space, settings.env, gamma)

        def prepare(episode: Episode) -> Episode:
            nonlocal recorded
            recorded = episode.get("action_masks")
            return self._transforms(self.label(episode))

        self.replay = load_replay(
            data,
            ReplayConfig(buffer_on=settings["buffer_on"], n_step=settings.get("n_step", 1)),
            gamma=getattr(self.algorithm, "gamma", gamma),
            seed=derive_seed(settings.run.seed, "replay"),
            device=self.algorithm.device,
            folder=self.storage_folder(),
            history=settings.env.frame_stack,
            prepare=prepare,
        )
        if unscored:
            masks = recorded
            _log.warning("with no --env, the policy is not evaluated while it trains")
        elif masks is not None and recorded is None:
            _log.warning(
                "the env gives action masks and the data has none, so training takes every action "
                "to be allowed. Minari's DataCollector keeps them with record_infos=True"
            )
        self.masked, self._episodes = mask_names(masks), _EvaluatedEpisodes()
        self.parts["data"] = FingerprintCheck("the data", data.fingerprint)
        self.parts |= {"updates": self.updates, "scores": self._episodes}
        mean = statistics.fmean(data.returns)
        self.notes.append(f"data: {len(data):,} episodes, {data.steps:,} steps, return {mean:,.2f}")

    def label(self, episode: Episode) -> Episode:
        """Return a raw episode of the data with any further keys that `update` needs."""
        return episode

    def sample(self, count: int, progress: float) -> Nested:
        return self.replay.sample(count, progress, copy=False)

    def iterate(self, algorithm: Any) -> Iterator[dict[str, Any]]:
        settings, run = self.settings, self.settings.run
        lines = off_policy(
            algorithm,
            None,
            None,
            OffPolicyConfig(batch_size=settings["batch_size"], log_every=settings["log_every"]),
            steps=run.steps,
            horizon=self.horizon,
            sample=self.sample,
            updates=self.updates,
            also_every=(run.eval_every, run.checkpoint_every),
        )
        for line in lines:
            yield {"step": line["step"], "elapsed": line["elapsed"], **self.episodes(), **line}

    def episodes(self) -> dict[str, Any]:
        """Return the counts and means of episodes for a new line of metrics."""
        return self._episodes.metrics()

    def note_evaluation(self, result: Evaluation) -> Mapping[str, Any]:
        self._episodes.add(result)
        return self._episodes.metrics()

    def pipeline_state(self) -> Any:
        return self._transforms.pipeline.state_dict()


class _EvaluatedEpisodes:
    """The episodes that a line reports offline: all of the latest evaluation's, and at least 20."""

    def __init__(self) -> None:
        self._count = 0
        self._latest: list[tuple[float, int]] = []

    def add(self, result: Evaluation) -> None:
        self._count += len(result.returns)
        self._latest.extend(zip(result.returns, result.lengths, strict=True))
        del self._latest[: -max(len(result.returns), WINDOW)]

    def metrics(self) -> dict[str, Any]:
        means: Any = [statistics.fmean(x) for x in zip(*self._latest, strict=True)] or [None, None]
        recent = dict(zip(("episode_return", "episode_length"), means, strict=True))
        return {"env_steps": 0, "episodes": self._count, **recent}

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "latest": [list(pair) for pair in self._latest]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._count = state["count"]
        self._latest = [(gain, length) for gain, length in state["latest"]]
