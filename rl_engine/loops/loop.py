"""The base class of the training loops, and the settings that a loop is made from."""

import abc
import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch

from rl_engine import envs
from rl_engine.collect import Bonus, Collector
from rl_engine.errors import UserError
from rl_engine.loops.config import RunConfig
from rl_engine.loops.evaluation import Duel, Evaluation, evaluate, play_env_config
from rl_engine.loops.policy import AgentPolicy, Policy
from rl_engine.nested import Nested, named_leaves
from rl_engine.runs.seeds import derive_seed

_FEWEST_EPISODES = 20  # that `episode_return` must be the mean of, for a run to stop on it
_RESERVED = {"step", "elapsed", "env_steps"}


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """Every setting of a run in an env. `settings["gamma"]` reads one by its name."""

    method: Any
    """The registry's entry, with the algorithm's `name` and its class `cls`."""
    configs: Mapping[str, Any]
    """The configs by their titles: "run", "env", "algorithm", and the loop's, such as "replay"."""
    preset: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that came from a preset."""

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def algorithm_class(self) -> Any:
        return self.method.cls

    @property
    def run(self) -> RunConfig:
        return self.configs["run"]

    @property
    def env(self) -> envs.EnvConfig:
        return self.configs["env"]

    @property
    def algorithm(self) -> Any:
        return self.configs["algorithm"]

    @cached_property
    def flat(self) -> dict[str, Any]:
        """Every setting by its name, as JSON would give it back."""
        tables = map(dataclasses.asdict, self.configs.values())
        return json.loads(json.dumps({name: x for table in tables for name, x in table.items()}))

    def __getitem__(self, name: str) -> Any:
        return self.flat[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.flat.get(name, default)

    @property
    def task_config(self) -> envs.EnvConfig:
        """The env's config, without a global state if the algorithm would never read it."""
        reads_state = getattr(self.algorithm_class, "uses_global_state", True)
        if isinstance(self.env, envs.AgentEnvConfig) and not reads_state:
            return dataclasses.replace(self.env, global_state="none")
        return self.env


class Loop(abc.ABC):
    """Builds an algorithm with its env, collector and replay, and steps them.

    An algorithm names its loop in its `loop` attribute. A run calls `build`, then `start`, and then
    takes lines of metrics from `iterate`.

    Attributes:
        settings: every setting of the run.
        task: the env as `source` makes it, with no learning transforms.
        env: the task under its learning transforms, once `build` has run.
        algorithm: the algorithm, once `build` has run.
        parts: whatever else a checkpoint must hold, by its key there. Each has a state dict.
        notes: lines to print before the run.
    """

    sections: ClassVar[Mapping[str, type]] = {}
    """Further configs, by their titles. Their fields become flags."""
    collection: ClassVar[type | None] = None
    """A config of the settings that the loop supplies if the algorithm's `Config` lacks them."""
    counter: ClassVar[str] = "env_steps"
    """The metric that `steps`, `eval_every` and `checkpoint_every` count."""
    collects_remotely: ClassVar[bool] = False
    """Whether `start` can take a collector whose envs are stepped in other processes."""

    def __init__(
        self,
        settings: RunSettings,
        source: Any,
        task: Any,
        stack: ExitStack,
        *,
        module: Any,
        horizon: int,
        out: Path | None,
    ) -> None:
        """Whatever the loop opens is closed with `stack`. The folder `out` may not exist yet."""
        self.settings, self.source, self.task, self.stack = settings, source, task, stack
        self.module, self.horizon, self.out = module, horizon, out
        self.device = pick_device(settings.run.device, task.device)
        self.env: Any = task
        self.algorithm: Any = None
        self.collector: Any = None
        self.parts: dict[str, Any] = {}
        self.notes: list[str] = []
        self.masked: tuple[str, ...] = ()

    def build(self) -> None:
        """Make `env` and `algorithm`."""
        self.env = envs.wrap(self.task, self.settings.env, gamma=self.settings["gamma"])
        self.algorithm = self.make_algorithm()

    def start(self, remote: Any = None) -> None:
        """Make the collector, unless a `remote` one is given, and whatever else the loop needs."""
        self.collector = self.make_collector() if remote is None else remote
        self.parts["collector"] = self.collector
        first = self.collector.latest if remote is None else self.task.reset(0)
        self.masked = mask_names(first.action_masks)

    @abc.abstractmethod
    def iterate(self, algorithm: Any) -> Iterator[dict[str, Any]]:
        """Train `algorithm`, and yield lines of metrics. The run can be saved between any two.

        Their `step` and `elapsed` count from this call.
        """

    def make_algorithm(self, **options: Any) -> Any:
        settings = self.settings
        if settings.algorithm_class.multi_agent:
            spaces = [self.env.spaces]
        else:
            pipeline = envs.ObservationPipeline(self.task.observation_space, settings.env)
            spaces = [pipeline.observation_space, self.task.action_space]
        if self.module is not None:
            options["module"] = self.module
        options |= {"horizon": self.horizon, "seed": settings.run.seed, "device": self.device}
        cls = settings.algorithm_class
        try:
            return cls(*spaces, settings.algorithm, **options)
        except TypeError as error:
            if not str(error).startswith(tuple(f"{x.__qualname__}.__init__(" for x in cls.__mro__)):
                raise
            raise UserError(
                f"cannot make {cls.__name__}: {error}. Leave out __init__, and make networks and "
                "counters in build(self)"
            ) from None

    def count(self) -> int:
        """Return the value of `counter` now, which may be ahead of the last line of metrics."""
        return self.collector.env_steps

    def make_collector(self, act: Any = None, *, reuse: bool = False) -> Collector:
        return Collector(
            self.env,
            self.algorithm.act if act is None else act,
            steps=self.settings["rollout_steps"],
            seed=self.env_seed(),
            bonus=self.make_bonus(),
            reuse=reuse,
        )

    def make_bonus(self) -> Bonus | None:
        if self.settings.get("bonus", "none") == "none":
            return None
        config, seed = self.settings.configs["bonus"], self.settings.run.seed
        space = self.env.observation_space
        return Bonus(space, config, horizon=self.horizon, seed=seed, device=self.device)

    def env_seed(self, *uses: int) -> int:
        """Return a seed for the envs. Env i adds i, so the run's seed would overlap the next."""
        return derive_seed(self.settings.run.seed, "envs", *uses) % 2**30

    def policy(self) -> Policy:
        """Return the current policy."""
        actor, config, state = self.algorithm.actor, self.settings.env, self.pipeline_state()
        if self.settings.algorithm_class.multi_agent:
            return AgentPolicy(actor, self.task.spaces, config, state, masked=self.masked)
        spaces = self.task.observation_space, self.task.action_space
        return Policy(actor, *spaces, config, state, masked=self.masked)

    def pipeline_state(self) -> Any:
        """Return the statistics that the policy's observations are normalised with."""
        return envs.pipeline_state(self.collector.env)

    def make_evaluation_env(self) -> Any:
        """Make separate envs for evaluation, so that training's episodes go on undisturbed."""
        config = play_env_config(self.settings.env, self.settings.run.eval_episodes)
        return self.stack.enter_context(closing(envs.make(self.source, config)))

    def evaluate(self, policy: Policy, env: Any) -> Evaluation | Duel:
        run = self.settings.run
        return evaluate(policy, env, episodes=run.eval_episodes, max_steps=run.eval_max_steps)

    def note_evaluation(self, result: Any) -> Mapping[str, Any]:
        """Take note of an evaluation, and return any further metrics for its line."""
        return {}

    def files(self) -> Mapping[str, bytes]:
        """Return further files of the run folder by name, to be written with the policy."""
        return {}

    def storage_folder(self) -> Path | None:
        """Return a folder that exists, on the disk where the run will be."""
        if self.out is None:
            return None
        out = self.out.expanduser().absolute()
        return next(folder for folder in (out, *out.parents) if folder.is_dir())


def pick_device(name: str, auto: Any) -> torch.device:
    """Return the torch device that `name` stands for, which for "auto" is the one given."""
    try:
        device = torch.empty(0, device=auto if name == "auto" else name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot use device {name!r}: {cause:.300}. Choose another with --device"
        ) from error
    if device.type == "meta":
        raise UserError("cannot use device 'meta': it holds no values")
    return device


def mask_names(masks: Nested | None) -> tuple[str, ...]:
    return () if masks is None else tuple(named_leaves(masks, "masks"))


def episode_metrics(collector: Any) -> dict[str, Any]:
    """Return the collector's counts and means for a new line of metrics.

    Call it once for each line. The means cover every episode since the last call, and at least 20.
    """
    mean_return, mean_length = collector.episodes.report()
    return {
        "env_steps": collector.env_steps,
        "episodes": collector.episodes.episodes,
        "episode_return": mean_return,
        "episode_length": mean_length,
    }


def metrics_of(part: Any) -> dict[str, float]:
    """Return the metrics of a collector or an `act`, if it has any."""
    return part.metrics() if hasattr(part, "metrics") else {}


def check_metric_names(metrics: Mapping[str, Any]) -> None:
    """Raise if an update's metrics would replace those that the run counts with."""
    if not _RESERVED.isdisjoint(metrics):
        name = min(_RESERVED.intersection(metrics))
        raise UserError(
            f"update returned the metric {name!r}, which the loop logs itself. Rename it"
        )


def check_metrics(metrics: Any) -> None:
    """Raise unless an update returned numbers by name."""
    if not isinstance(metrics, Mapping):
        raise UserError(
            'update must return a dict of numbers to log, such as {"loss": loss}, or None; it '
            f"returned a {type(metrics).__name__}"
        ) from None
    for name, value in metrics.items():
        shape = getattr(value, "shape", None)
        if not (isinstance(value, int | float) if shape is None else math.prod(shape) == 1):
            got = f"is a {type(value).__name__}" if shape is None else f"has shape {list(shape)}"
            raise UserError(
                f"update returned the metric {name!r}, which {got}. A metric is one number, such "
                "as a mean"
            ) from None


def is_solved(metrics: Mapping[str, Any], target: float | None) -> bool:
    """Return whether a line of metrics meets `stop_at_return`. A lucky first episode does not.

    In self-play the return is that of one player, whose `games` are fewer than the episodes.
    """
    return (
        target is not None
        and metrics.get("games", metrics.get("episodes", 0)) >= _FEWEST_EPISODES
        and metrics["episode_return"] >= target
    )
