"""Loops for imitation: cloning data or a teacher, and learning from a discriminator's rewards."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from rl_engine import envs
from rl_engine.collect import Collector
from rl_engine.datasets import DataConfig, Dataset, load_replay
from rl_engine.datasets.dataset import anchored
from rl_engine.datasets.loading import Episode, EpisodeStreams, FingerprintCheck
from rl_engine.datasets.transforms import EpisodeTransforms
from rl_engine.envs.transforms import NormalizeObservations
from rl_engine.envs.transforms.normalization import DeferredNormalizer
from rl_engine.loops.config import StartConfig
from rl_engine.loops.evaluation import Evaluation
from rl_engine.loops.loop import Loop, episode_metrics
from rl_engine.loops.offline import BatchesConfig, Offline, OfflineRunConfig
from rl_engine.loops.on_policy_loop import OnPolicy
from rl_engine.nested import Nested
from rl_engine.nn.devices import to_device
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import MayMove, Needs, Settings

_log = logging.getLogger(__name__)

Batch = Mapping[str, Nested]


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(Settings):
    """Distillation: learn a policy's distribution, in place of recorded actions."""

    teacher: MayMove[str | None] = None
    """A run's folder. It is asked about the states in the data, or else in the student's own."""
    teacher_best: Annotated[bool, Needs("teacher")] = False
    """Take the best policy of that run's periodic evaluations."""
    teacher_temperature: Annotated[float | None, Needs("teacher")] = None
    """Below 1 this sharpens its distribution. By default 1, or 0.01 for the values of DQN."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "teacher", anchored(self.teacher))
        super().__post_init__()
        self._require("teacher", self.teacher != "", "a run's folder")
        self._above(0, "teacher_temperature")


class Cloning(Offline):
    """Gives `update` recorded steps, labelled by the `teacher` if there is one.

    With a teacher and no data, each update is on fresh steps of the student's own. It is then
    taught in the states that it gets into.
    """

    sections: ClassVar[Mapping[str, type]] = {
        "run": OfflineRunConfig,
        "data": DataConfig,
        "teacher": TeacherConfig,
        "updates": BatchesConfig,
    }
    collection = None

    teacher: Any = None
    """Set before `start`. It maps raw `[T, B, ...]` observations and starts to distributions."""
    _streams: EpisodeStreams | None = None

    def start(self, remote: Any = None) -> None:
        settings = self.settings
        recurrent = settings["recurrent"] != "none"
        if self.teacher:
            self.parts["teacher"] = self.teacher.identity
            if settings.get("entropy_coef"):
                _log.warning(
                    "setting entropy_coef does nothing with a teacher; see teacher_temperature"
                )
        if not settings["data"]:
            self._raw = _Tap(self.task)
            self.env = envs.wrap(self._raw, settings.env, gamma=1.0)
            Loop.start(self)
            self.teacher.require_masks(self.collector.latest.action_masks, self.env.name)
            self.parts |= {"teacher_memory": self.teacher, "updates": self.updates}
        elif recurrent:
            self.load_data()
            length, seed = settings["sequence_length"], derive_seed(settings.run.seed, "streams")
            self._streams = EpisodeStreams(
                self.replay, length, -(-settings["batch_size"] // length), seed
            )
            self.parts["streams"] = self._streams
        else:
            super().start()

    def make_collector(self, act: Any = None, *, reuse: bool = False) -> Collector:
        def act_and_record(step: envs.Step) -> Nested:
            return {"actions": self.algorithm.act(step)["actions"], "raw": self._raw.observations}

        steps = -(-self.settings["batch_size"] // self.env.num_envs)
        if self.settings["recurrent"] != "none":
            steps = self.settings["sequence_length"]
        return Collector(self.env, act_and_record, steps=steps, seed=self.env_seed())

    def label(self, episode: Episode) -> Episode:
        if self.teacher is None:
            return episode
        return episode | {"teacher": self.teacher(episode["observations"], episode["starts"]).cpu()}

    def sample(self, count: int, progress: float) -> Nested:
        if self.collector is not None:
            batch = next(self.collector)
            return batch | {"teacher": self.teacher(batch["raw"], batch["starts"])}
        return super().sample(count, progress) if self._streams is None else next(self._streams)

    def episodes(self) -> dict[str, Any]:
        return super().episodes() if self.collector is None else episode_metrics(self.collector)

    def note_evaluation(self, result: Evaluation) -> Mapping[str, Any]:
        return super().note_evaluation(result) if self.collector is None else {}

    def pipeline_state(self) -> Any:
        return super().pipeline_state() if self.collector is None else Loop.pipeline_state(self)


class _Tap(envs.Transform):
    """Keeps the latest raw observations for the teacher. The class's name is a stored key."""

    observations: Nested = None

    def step(self, actions: Nested) -> envs.Step:
        return self.begin(self.env.step(actions))

    def begin(self, step: envs.Step) -> envs.Step:
        self.observations = step.observations
        return step


class Adversarial(OnPolicy):
    """The on-policy loop for an algorithm that samples demonstrations and makes its own rewards.

    Attributes:
        reward_transforms: the run's transforms of rewards, which apply to the algorithm's own.
    """

    sections: ClassVar[Mapping[str, type]] = {"data": DataConfig, "start": StartConfig}
    collects_remotely = False

    def build(self) -> None:
        settings, task, config, gamma = (
            self.settings,
            self.task,
            self.settings.env,
            self.settings["gamma"],
        )
        data = Dataset(
            settings["data"],
            task.observation_space,
            task.action_space,
            action_masks=False,
            clip_actions=settings["clip_actions"],
        )
        stacking = envs.EnvConfig(frame_stack=config.frame_stack)
        # The expert's steps are kept raw, since the normaliser's statistics keep changing.
        replay = load_replay(
            data,
            seed=derive_seed(settings.run.seed, "demonstrations"),
            device=self.device,
            folder=self.storage_folder(),
            history=config.frame_stack,
            prepare=EpisodeTransforms(data, task.observation_space, stacking, gamma),
        )
        env, sample = task, partial(replay.sample, copy=False)
        if config.normalize_observations:
            env = NormalizeObservations(task, config.observation_clip)
            sample = _standardizing(sample, env, config)
        self.env = envs.wrap(env, stacking, gamma=gamma)

        of_rewards = dataclasses.replace(config, normalize_observations=False, frame_stack=1)
        echo = _EchoEnv(task)
        self.reward_transforms = scaled = envs.wrap(echo, of_rewards, gamma=gamma)
        transform = None if scaled is echo else partial(_transformed, scaled)
        self.algorithm = self.make_algorithm(demonstrations=sample, transform=transform)
        self.parts["data"] = FingerprintCheck("the data", data.fingerprint)
        self.parts |= {"demonstrations": replay.sampler, "rewards": scaled}


def _standardizing(
    sample: Callable[[int], Batch], normalizer: NormalizeObservations, config: envs.EnvConfig
) -> Any:
    follower = DeferredNormalizer(normalizer.env, config.observation_clip, config.frame_stack)

    def its_sample(count: int) -> Batch:
        follower.load(normalizer.save())
        rows = sample(count)
        return {**rows, "observations": follower.standardize(rows["observations"])}

    return its_sample


class _EchoEnv:
    """An env that returns the step that it is given, so that transforms apply to other rewards."""

    def __init__(self, like: envs.Env) -> None:
        self.name, self.num_envs, self.device = like.name, like.num_envs, like.device
        self.observation_space, self.action_space = like.observation_space, like.action_space

    def reset(self, seed: int | None = None) -> envs.Step:
        none = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        return envs.Step(None, none, none.float(), none, none, None)

    def step(self, actions: envs.Step) -> envs.Step:
        return actions

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> envs.Step:
        return self.reset()

    def close(self) -> None:
        pass


def _transformed(scaled: envs.Env, batch: Batch) -> Tensor:
    read = ("rewards", "terminated", "truncated", "valid")
    batch = to_device({key: batch[key] for key in read if key in batch}, scaled.device)
    ended, rewards = batch["terminated"] | batch["truncated"], torch.empty_like(batch["rewards"])
    valid = batch.get("valid", [None] * len(ended))
    columns = ended, batch["rewards"], batch["terminated"], batch["truncated"]
    for t, row in enumerate(zip(*columns, strict=True)):
        rewards[t] = scaled.step(envs.Step(None, *row, None, None, valid[t])).rewards
    return rewards
