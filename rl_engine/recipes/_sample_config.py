"""Settings of `rl-engine sample`. Nothing here loads torch."""

from dataclasses import dataclass, fields
from typing import Any

from rl_engine.collect.exploration import ExplorationConfig
from rl_engine.distributed.store.connection import DEFAULT_NAME
from rl_engine.envs import EnvConfig
from rl_engine.errors import UserError
from rl_engine.settings import Settings

REPLAYED_STEPS = 32


@dataclass(frozen=True, kw_only=True)
class Whereabouts(Settings):
    store: str | None = None
    """The trainer's redis:// or mongodb:// URL; by default RL_ENGINE_STORE."""
    run_name: str = DEFAULT_NAME
    """The name that the trainer was given."""
    connect_seconds: float = 10.0
    """How long to try to reach the database at first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "connect_seconds")


@dataclass(frozen=True, kw_only=True)
class SampleConfig(Whereabouts):
    """Step envs for a trainer that was given --store, until its run ends or is told to stop.

    What is not set here is as in the run.
    """

    env: str
    """A Gymnasium id, module:Id, or file.py:factory, with the spaces of the run's env."""
    env_kwargs: str | None = None
    """Keyword arguments of the env or its factory, as a JSON object. Never taken from the run."""
    module: str | None = None
    """file.py:factory, if the run has a network of your own. Never taken from the run."""
    num_envs: int | None = None
    """Copies of the env that step together."""
    workers: int = 0
    """Processes that share the Gymnasium envs between them; 0 steps them in this one."""
    native_env: bool = True
    """Step a native twin of the Gymnasium env, where there is one and the run does."""
    seed: int | None = None
    """Seeds the envs and the actions; by default a random one, which is printed."""
    trajectory_steps: int | None = None
    """Steps of each env in a trajectory; by default 32, or IMPALA's rollout_steps."""
    steps: int | None = None
    """Leave after sending this many env steps."""

    exploration: tuple[str, ...] = ()
    """policy, greedy, epsilon-greedy, boltzmann, gaussian, ornstein-uhlenbeck or parameter-noise.
    Several are dealt out across the envs in turn."""
    epsilon: float | None = None
    """The chance of a random action. It stays so, unless final_epsilon is given too."""
    final_epsilon: float | None = None
    """That chance in the end."""
    boltzmann_temperature: float | None = None
    """The temperature of Boltzmann exploration, which stays in the same way."""
    final_boltzmann_temperature: float | None = None
    """That temperature in the end."""
    noise_std: float | None = None
    """The std of the noise on real actions, which stays in the same way."""
    final_noise_std: float | None = None
    """That std in the end."""
    noise_reversion: float | None = None
    """The share of Ornstein-Uhlenbeck noise that fades at each step."""
    parameter_noise_std: float | None = None
    """The std of the noise on the weights at first."""
    exploration_fraction: float | None = None
    """The share of the run over which those reach their final values."""

    validate: bool = False
    """Send no steps. Score the newest weights instead, and keep the best in the store."""
    episodes: int | None = None
    """With validate: episodes for each score, on fixed seeds; by default eval_episodes."""
    keep_best: int = 3
    """With validate: how many weights are kept, for `rl-engine store best`."""
    validate_every: int = 0
    """With validate: the trainer's env steps between scores, at least."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "num_envs", "trajectory_steps", "steps", "episodes", "keep_best")
        self._at_least(0, "workers", "seed", "validate_every")
        self._require("seed", (self.seed or 0) < 2**62, "below 2**62")
        self._require("env", bool(self.env), "an id or file.py:factory")
        ExplorationConfig(**self.explored)
        EnvConfig(env_kwargs=self.env_kwargs or "{}")
        sending = {"steps", "trajectory_steps", *self.explored}
        idle = sending if self.validate else {"episodes", "keep_best", "validate_every"}
        for field in fields(self):
            if field.name in idle and getattr(self, field.name) != field.default:
                when = "without" if self.validate else "with"
                raise UserError(f"{field.name} applies only {when} --validate")

    @property
    def explored(self) -> dict[str, Any]:
        """The settings of exploration that replace the run's."""
        own = {field.name: getattr(self, field.name, None) for field in fields(ExplorationConfig)}
        given = {name: value for name, value in own.items() if value not in (None, ())}
        return {f"final_{name}": None for name in given if f"final_{name}" in own} | given
