"""Settings of exploration. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rl_engine.settings import ChangeIsReported, Needs, Settings

STRATEGIES = (
    "policy",
    "greedy",
    "epsilon-greedy",
    "boltzmann",
    "gaussian",
    "ornstein-uhlenbeck",
    "parameter-noise",
)


@dataclass(frozen=True, kw_only=True)
class ExplorationConfig(Settings):
    """Each `x` moves in a straight line to `final_x`; with no `final_x` it stays."""

    exploration: tuple[str, ...] = ("policy",)
    """policy, greedy, epsilon-greedy, boltzmann, gaussian, ornstein-uhlenbeck or parameter-noise.
    Several are dealt out across the envs in turn."""
    learning_starts: int = 1000
    """Env steps of uniformly random actions before the first update."""
    random_warmup: bool = True
    """Whether those actions are random. If not, they are chosen as all later ones are."""
    exploration_fraction: float = 0.1
    """The share of the run over which epsilon, temperature and noise reach their final values."""
    epsilon: Annotated[float, Needs("exploration", "epsilon-greedy", "parameter-noise")] = 1.0
    """The chance of a random action at first. Parameter noise changes choices as often."""
    final_epsilon: Annotated[
        float | None, Needs("exploration", "epsilon-greedy", "parameter-noise")
    ] = 0.05
    """That chance in the end."""
    boltzmann_temperature: Annotated[float, Needs("exploration", "boltzmann")] = 1.0
    """Boltzmann exploration draws from the softmax of the Q-values over this."""
    final_boltzmann_temperature: Annotated[float | None, Needs("exploration", "boltzmann")] = None
    """That temperature in the end."""
    noise_std: Annotated[
        float, Needs("exploration", "gaussian", "ornstein-uhlenbeck", "parameter-noise")
    ] = 0.1
    """The std of the noise on real actions, whose bounds count as -1 and 1."""
    final_noise_std: Annotated[
        float | None, Needs("exploration", "gaussian", "ornstein-uhlenbeck", "parameter-noise")
    ] = None
    """That std in the end."""
    noise_reversion: Annotated[float, Needs("exploration", "ornstein-uhlenbeck")] = 0.15
    """The share of Ornstein-Uhlenbeck noise that fades at each step."""
    parameter_noise_std: Annotated[float, Needs("exploration", "parameter-noise")] = 0.05
    """The std of the noise on the weights at first; it adapts to epsilon or noise_std."""

    def __post_init__(self) -> None:
        if isinstance(self.exploration, str):
            object.__setattr__(self, "exploration", (self.exploration,))
        super().__post_init__()
        known = bool(self.exploration) and set(self.exploration) <= set(STRATEGIES)
        self._require("exploration", known, f"one or more of {', '.join(STRATEGIES)}")
        self._at_least(0, "learning_starts", "noise_std", "final_noise_std")
        self._above(0, "boltzmann_temperature", "final_boltzmann_temperature")
        self._above(0, "noise_reversion", "parameter_noise_std")
        self._fraction("exploration_fraction", "epsilon", "final_epsilon", "noise_reversion")


@dataclass(frozen=True, kw_only=True)
class BonusConfig(Settings):
    """A reward for novelty, which is learned from but never counts in `episode_return`."""

    bonus: Literal["none", "count", "rnd"] = "none"
    """Novelty is 1 / sqrt(visits), or the error of random network distillation over its mean."""
    bonus_coef: Annotated[float, Needs("bonus")] = 0.1
    """The bonus is this times the novelty. It is added after any scaling of the rewards."""
    final_bonus_coef: Annotated[float | None, Needs("bonus")] = None
    """That weight at the end of the run; by default it stays."""
    bonus_bins: Annotated[int, Needs("bonus", "count")] = 20
    """For counts, the cells that each real number's range is cut into."""
    bonus_lr: Annotated[ChangeIsReported[float], Needs("bonus", "rnd")] = 1e-3
    """For distillation, the predictor's learning rate."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "bonus_coef", "final_bonus_coef", "bonus_lr")
        self._require("bonus_bins", 1 <= self.bonus_bins <= 10**6, "between 1 and 1,000,000")
