"""Dreamer's settings. Nothing here loads torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from rl_engine.settings import ChangeIsReported, MayMove, Settings


class Sizes(NamedTuple):
    hidden_size: int
    memory_size: int
    latents: int
    classes: int
    channels: int
    layers: int


# From 12m on, they are the paper's: each follows from the hidden size.
_SIZES = {
    "tiny": Sizes(64, 64, 8, 8, 4, 1),
    "small": Sizes(128, 256, 16, 16, 8, 2),
    **{
        name: Sizes(width, 8 * width, 32, width // 16, width // 16, 3)
        for name, width in {"12m": 256, "25m": 384, "50m": 512, "100m": 768}.items()
    },
    "200m": Sizes(1024, 8192, 32, 64, 64, 3),
    "400m": Sizes(1536, 12288, 32, 96, 96, 3),
}


@dataclass(frozen=True, kw_only=True)
class DreamerConfig(Settings):
    """Dreamer's settings."""

    size: Literal["tiny", "small", "12m", "25m", "50m", "100m", "200m", "400m"] = "small"
    """The networks' sizes. Tiny and small suit a CPU; the others are the paper's."""
    hidden_size: int | None = None
    """The width of every MLP. By default it follows from size, as do the next five."""
    layers: int | None = None
    """The hidden layers of the encoder, the decoder, the actor and the critic."""
    memory_size: int | None = None
    """The width of the GRU's state."""
    latents: int | None = None
    """The categorical variables that are drawn at each step."""
    classes: int | None = None
    """The values that each of them can take."""
    channels: int | None = None
    """The convolutions of an image have 2, 3, 4 and 4 times this many."""
    blocks: int = 8
    """The GRU's state is cut into this many blocks, with recurrent weights only within each."""
    bins: int = 101
    """The bins that a reward or a value is predicted over."""
    bin_limit: float = 20.0
    """They are evenly spaced in symlog between this and minus this. Targets beyond stop the run."""
    unimix: float = 0.01
    """The share of the uniform distribution in every latent and every choice of action."""
    std_range: tuple[float, float] = (0.1, 1.0)
    """The least and the largest std of a real action, whose bounds count as -1 and 1."""
    module: MayMove[str | None] = None
    """file.py:factory, which makes your own encoder."""

    free_nats: float = 1.0
    """A step's KL between the posterior and the prior costs nothing below this."""
    dynamics_coef: float = 1.0
    """The weight of that KL as it trains the prior."""
    representation_coef: float = 0.1
    """Its weight as it trains the posterior."""
    observation_coef: float = 1.0
    """The weight of the loss of predicting observations."""

    imagination_steps: int = 15
    """The length of an imagined rollout."""
    imagination_starts: int = 256
    """The most replayed states that an update imagines from. They are drawn at random."""
    gamma: float = 0.997
    """The discount."""
    td_lambda: float = 0.95
    """The lambda of the returns: 0 trusts the critic after one step, 1 only at the end."""
    entropy_coef: float = 3e-4
    """The weight of the actor's entropy, beside advantages over the returns' spread."""
    tau: float = 0.02
    """How far the slow critic moves towards the trained one at each update."""
    slow_critic_coef: float = 1.0
    """The weight of the pull towards the slow critic's values."""
    replay_critic_coef: float = 0.3
    """The weight of the critic's loss on the replayed steps, which also trains the model."""

    rollout_steps: int = 1
    """Steps of each env between rounds of updates."""
    learning_starts: int = 1000
    """Env steps before the first update. Until then the policy is nearly uniform."""
    lr: ChangeIsReported[float | None] = None
    """Adam's learning rate for the model; by default 1e-3, or 4e-5 at the paper's sizes."""
    actor_lr: ChangeIsReported[float | None] = None
    """That for the actor; by default the model's."""
    critic_lr: ChangeIsReported[float | None] = None
    """That for the critic; by default the model's."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How those rates fall over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of them that is left at the end."""
    adam_eps: float = 1e-8
    """Adam's epsilon."""
    max_grad_norm: float | None = 100.0
    """The gradients of the model, the actor and the critic are each scaled down to this norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is None:
            object.__setattr__(self, "lr", 1e-3 if self.size in ("tiny", "small") else 4e-5)
        self._at_least(1, *Sizes._fields, "blocks", "rollout_steps")
        self._at_least(1, "imagination_steps", "imagination_starts")
        self._at_least(2, "classes", "bins")
        self._at_least(0, "free_nats", "dynamics_coef", "representation_coef", "observation_coef")
        self._at_least(0, "entropy_coef", "slow_critic_coef", "replay_critic_coef")
        self._at_least(0, "learning_starts", "lr", "actor_lr", "critic_lr")
        self._above(0, "adam_eps", "max_grad_norm", "tau")
        self._fraction("gamma", "td_lambda", "tau", "unimix", "final_lr_fraction")
        self._require("bin_limit", 0.001 <= self.bin_limit <= 80, "between 0.001 and 80")
        least, most = self.std_range
        self._require("std_range", 0 < least <= most <= 7, "in order, above 0 and at most 7")
        width = self._sizes.memory_size
        self._require("blocks", width % self.blocks == 0, f"a divisor of memory_size ({width})")

    @property
    def _sizes(self) -> Sizes:
        """Those of `size`, less any that are given."""
        defaults = _SIZES[self.size]._asdict()
        return Sizes(**{name: getattr(self, name) or n for name, n in defaults.items()})
