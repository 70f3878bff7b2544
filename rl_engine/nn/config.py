"""The settings of a policy's networks."""

from dataclasses import dataclass
from typing import Annotated, Literal

from rl_engine.settings import MayMove, Needs, Settings


@dataclass(frozen=True, kw_only=True)
class LayersConfig(Settings):
    """The settings of a network that is an encoder followed by an MLP."""

    hidden_sizes: tuple[int, ...] = (64, 64)
    """The widths of the MLP's hidden layers."""
    activation: Literal["tanh", "relu", "elu"] = "tanh"
    """The activation function between the hidden layers."""
    module: MayMove[str | None] = None
    """file.py:factory, which makes your own encoder or whole network."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("hidden_sizes", all(n >= 1 for n in self.hidden_sizes), "positive")


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(LayersConfig):
    """The settings of an actor and a critic, which may have a memory before their MLPs."""

    recurrent: Literal["none", "lstm", "gru"] = "none"
    """A memory that is carried from step to step, and cleared when an episode begins."""
    memory_size: int = 64
    """The width of the recurrent memory."""
    critic: Literal["auto", "separate", "shared"] = "auto"
    """Whether the critic has a network of its own. Auto shares one for images or your module."""
    state_dependent_std: bool = False
    """Let the network give each Gaussian's std. Otherwise the std is one learned number."""
    log_std_init: float = 0.0
    """The initial log std of Gaussian actions. Bounded actions are on a scale of -1 to 1."""
    squash: bool = False
    """Bring Gaussian actions within their bounds by tanh. Otherwise they are clipped."""
    orthogonal_init: bool = True
    """Start with orthogonal weights and a nearly uniform policy. Otherwise use torch's default."""
    entities: tuple[str, ...] = ()
    """Parts of the observation that are sets, each a Box [slots, features], for attention."""
    entity_masks: tuple[str, ...] = ()
    """For each set, the part that marks its filled slots, or none. By default NAME_mask."""
    entity_size: Annotated[int, Needs("entities")] = 64
    """The width of an entity's embedding."""
    entity_heads: Annotated[int, Needs("entities")] = 4
    """The number of attention heads, which share the embedding's width."""
    entity_layers: Annotated[int, Needs("entities")] = 1
    """The number of attention layers. With 0 the entities are only pooled."""
    pointer: tuple[str, ...] = ()
    """Choices whose last options are entities, as PART or PART=SET. 'actions' names the whole."""
    autoregressive: bool = False
    """Draw the parts of an action one after another, each given those before it."""
    action_order: tuple[str, ...] = ()
    """The parts of an action that are drawn first. The rest follow in the space's order."""
    privileged: tuple[str, ...] = ()
    """Keys of a Dict observation that only the critic sees. The trained policy needs none."""

    def __post_init__(self) -> None:
        for name in ("entities", "entity_masks", "pointer", "action_order", "privileged"):
            if isinstance(one := getattr(self, name), str):
                object.__setattr__(self, name, (one,))
        super().__post_init__()
        self._at_least(1, "memory_size", "entity_size", "entity_heads")
        self._at_least(0, "entity_layers")
        even = self.entity_size % self.entity_heads == 0
        self._require("entity_size", even, f"a multiple of entity_heads ({self.entity_heads})")
        paired = len(self.entity_masks) in (0, len(self.entities))
        self._require("entity_masks", paired, "one name for each of entities")
        self._require("entities", not (self.entities and self.module), "unset with a module")
        self._require("pointer", bool(self.entities) or not self.pointer, "unset without entities")
        ordered = self.autoregressive or not self.action_order
        self._require("action_order", ordered, "unset without autoregressive")
        apart = self.critic != "shared" or not self.privileged
        self._require("critic", apart, "separate with privileged")
        self._require("log_std_init", -20 <= self.log_std_init <= 2, "between -20 and 2")
