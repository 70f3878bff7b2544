"""Assembles an actor and a critic for an observation space and an action space."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.autoregressive import AutoregressiveHead
from rl_engine.nn.config import NetworkConfig
from rl_engine.nn.encoder import Encoder, is_vector
from rl_engine.nn.entities import EntitySet, SetEncoder, VisibleParts, entity_sets, privileged_paths
from rl_engine.nn.fast_paths import fast_paths_skip, is_unmodified
from rl_engine.nn.head import ActionHead
from rl_engine.nn.layers import MLP, Memory, orthogonal_init
from rl_engine.nn.spaces import Path, without
from rl_engine.nn.user_module import ModuleSource, UserModule
from rl_engine.nn.values import ValueHead


@fast_paths_skip("forward", "_after_encoder", "encode")
class Tower(nn.Module):
    """A network of an encoder, a memory and an MLP, in that order. Any of them may be absent."""

    def __init__(self, encoder: nn.Module | None, memory: Memory | None, mlp: MLP | None) -> None:
        super().__init__()
        self.encoder, self.memory, self.mlp = encoder, memory, mlp

    def forward(
        self, x: Nested, state: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the outputs `[N, width]` and the next state. See `Memory` for sequences."""
        return self._after_encoder(self.encode(x), state, starts)

    def _after_encoder(
        self, x: Tensor, state: Tensor | None, starts: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self.memory is not None:
            x, state = self.memory(
                x, self.initial_state(len(x)) if state is None else state, starts
            )
        return x if self.mlp is None else self.mlp(x), state

    def _is_plain(self) -> bool:
        """Whether this is an unmodified MLP, after an encoder that has no weights."""
        return self.mlp is not None and is_unmodified(*self.modules())

    def encode(self, observations: Nested) -> Tensor:
        """Return the features `[N, F]` of the observations."""
        encoder = self.encoder
        return observations.float() if encoder is None else encoder(observations)

    def initial_state(self, rows: int) -> Tensor | None:
        """Return zeros `[rows, S]`, or None if there is no memory."""
        if self.memory is None:
            return None
        return self.memory.cell.weight_hh.new_zeros((rows, self.memory.state_size))


class _PointingTower(Tower):
    """A tower whose outputs begin with the entities, as `AutoregressiveHead` reads them."""

    encoder: SetEncoder

    def forward(
        self, x: Nested, state: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        features, found = self.encoder.parts(x)
        outputs, state = self._after_encoder(features, state, starts)
        table = torch.cat([found.embeddings, found.mask[..., None].to(outputs.dtype)], 2)
        return torch.cat([table.flatten(1), outputs], 1), state


@fast_paths_skip("decide")
class Actor(nn.Module):
    """A policy network: a `tower` that computes outputs, and a `head` that draws actions from them.

    With a shared critic, the tower's last outputs are the value.
    """

    _privileged: tuple[Path, ...] = ()
    """The parts of an observation that only the critic sees."""

    def __init__(self, tower: Tower, head: ActionHead) -> None:
        super().__init__()
        self.tower, self.head = tower, head

    def initial_state(self, rows: int) -> Tensor | None:
        """Return zeros `[rows, S]`, or None if there is no memory."""
        return self.tower.initial_state(rows)

    def _outputs_of(self, example: Nested) -> Callable[[Nested], Tensor]:
        """Return a function that gives the tower's outputs for batches like `example`.

        Call it with gradients off. It follows in-place changes to the weights, and may reuse the
        memory of its result.
        """
        tower = self.tower
        if tower.mlp is None or not tower._is_plain():
            return lambda observations: tower(observations)[0]
        mlp = tower.mlp._prepared(tower.encode(example))
        if tower.encoder is None and example.dtype == torch.float32:
            return mlp
        return lambda observations: mlp(tower.encode(observations))

    def decide(
        self,
        observations: Nested,
        masks: Nested | None = None,
        state: Tensor | None = None,
        *,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[Nested, Tensor | None]:
        """Return actions for an env, and the next state. A set of entities may have any size."""
        tower, head = self.tower, self.head
        if isinstance(tower, _PointingTower) and isinstance(head, AutoregressiveHead):
            head = head._fitted(tower.encoder.slots(observations))
        outputs, state = tower(observations, state)
        sampled = head.sample(
            outputs[:, : head.width], masks, deterministic=deterministic, generator=generator
        )
        return head.actions(sampled), state


@fast_paths_skip("forward", "_value_outputs")
class ActorCritic(nn.Module):
    """The actor and the critic that `config` describes. Their weights depend only on `seed`.

    `module` is the user's own: it turns observations into features `[N, F]`, which the memory and
    the MLP take, or into a pair of policy outputs `[N, width]` and values `[N]`.

    With a `value_head` of more than one number, `forward` gives its outputs `[N, G, K]` in place
    of the values, and `values` their means `[N, G]`.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: NetworkConfig | None = None,
        *,
        seed: int = 0,
        module: ModuleSource | None = None,
        with_critic: bool = True,
        value_head: ValueHead | None = None,
    ) -> None:
        super().__init__()
        config = config or NetworkConfig()
        source = config.module if module is None else module

        if source is not None and config.entities:
            raise UserError("entities must be unset with a module, which is the encoder itself")
        sets = entity_sets(observation_space, config)
        privileged = privileged_paths(observation_space, config, sets)
        visible: Any = without(observation_space, privileged)
        seen = [x for x in sets if x.path not in privileged]

        def encode(
            space: Space[Any], sets: Sequence[EntitySet]
        ) -> UserModule | Encoder | SetEncoder:
            if source is not None:
                return UserModule(source, space, action_space)
            return SetEncoder(space, sets, config) if sets else Encoder(space)

        bare = source is None and is_vector(observation_space)
        self.value_head = value_head if value_head and value_head.width > 1 else None
        value = self.value_head.width if self.value_head else 1, 1.0
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            head = _head(action_space, config, seen)
            encoder = encode(visible, seen)
            self.custom = isinstance(encoder, UserModule)
            self.heavy = isinstance(encoder, UserModule) or encoder.has_images
            self.shared = config.critic == "shared" or (config.critic == "auto" and self.heavy)
            self.shared &= with_critic and not privileged
            self.critic: Tower | None = None
            if isinstance(encoder, UserModule) and encoder.whole:
                _check_whole(encoder, head, config)
                if self.value_head:
                    raise UserError("a value head needs a module that gives features, not a pair")
                self.actor, self.shared = Actor(Tower(encoder, None, None), head), True
            else:
                staged = isinstance(head, AutoregressiveHead)
                own: Any = (head.features, 1.0) if staged else (head.width, 0.01)
                kind = _PointingTower if config.pointer else Tower
                tower = _tower(encoder, bare, config, [own, *[value] * self.shared], kind)
                if config.state_dependent_std and tower.mlp and not staged:
                    stds = slice(head.layout.width(), head.width)
                    tower.mlp.biases[-1].data[stds] += config.log_std_init
                if privileged and isinstance(encoder, UserModule):
                    tower.encoder = VisibleParts(encoder, visible)
                self.actor = Actor(tower, head)
                if with_critic and not self.shared:
                    second = encode(observation_space, sets)
                    self.heavy = self.heavy or isinstance(second, UserModule) or second.has_images
                    self.critic = _tower(second, bare, config, [value])
        self.heavy |= bool(sets)
        self.actor._privileged = privileged
        self.eval()

    def forward(
        self,
        observations: Nested,
        states: Mapping[str, Tensor] | None = None,
        starts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the policy outputs `[N, width]` and the values `[N]`.

        `states` has the memory of the "actor", and of the "critic" if that is separate.
        """
        outputs, _ = self.actor.tower(observations, states and states["actor"], starts)
        if self.shared:
            return outputs[:, : self.actor.head.width], self._value_outputs(outputs)
        if self.critic is None:
            return outputs, None
        values, _ = self.critic(observations, states and states["critic"], starts)
        return outputs, self._value_outputs(values)

    def values(
        self, observations: Nested, states: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor, dict[str, Tensor] | None]:
        """Return the values `[N]` of single steps, and the states for the steps after them."""
        name, tower = (
            ("actor", self.actor.tower) if self.critic is None else ("critic", self.critic)
        )
        outputs, state = tower(observations, states and states[name])
        values = self._value_outputs(outputs)
        values = self.value_head.means(values) if self.value_head else values
        return values, None if state is None else {name: state}

    def _value_outputs(self, outputs: Tensor) -> Tensor:
        if (head := self.value_head) is None:
            return outputs[:, -1]
        return outputs[:, -head.width :].unflatten(1, head.shape)


def _tower(
    encoder: UserModule | Encoder | SetEncoder,
    bare: bool,
    config: NetworkConfig,
    gains: list[tuple[int, float]],
    kind: type[Tower] = Tower,
) -> Tower:
    """Make a tower whose outputs are in groups. `gains` has each group's width and orthogonal gain.

    A `bare` tower takes the observations as they are, without the encoder.
    """
    features, memory = encoder.features, None
    if config.recurrent != "none":
        memory = Memory(config.recurrent, features, config.memory_size)
        features = memory.features
    widths = [width for width, _ in gains]
    mlp = MLP([features, *config.hidden_sizes, sum(widths)], activation=config.activation)
    built_in = [
        x for x in (encoder, memory, mlp) if x is not None and not isinstance(x, UserModule)
    ]
    if config.orthogonal_init:
        for part in built_in:
            orthogonal_init(part)
        for rows, (_, gain) in zip(mlp.weights[-1].data.split(widths), gains, strict=True):
            nn.init.orthogonal_(rows, gain)
    for part in built_in:
        part.float()  # whatever torch's default dtype is, since envs give float32
    return kind(None if bare else encoder, memory, mlp)


def _head(space: Space[Any], config: NetworkConfig, sets: Sequence[EntitySet]) -> ActionHead:
    gaussian: dict[str, Any] = {
        name: getattr(config, name) for name in ("state_dependent_std", "log_std_init", "squash")
    }
    if not (config.autoregressive or config.pointer):
        return ActionHead(space, **gaussian)
    names, pointers = [x.name for x in sets], {}
    for entry in config.pointer:
        part, _, among = entry.partition("=")
        if among not in names and (among or len(names) != 1):
            raise UserError(
                f"pointer: write {part}=SET, with one of the sets that the actor sees "
                f"({', '.join(names) or 'none'}); got {entry!r}"
            )
        pointers[part] = names.index(among) if among else 0
    return AutoregressiveHead(
        space,
        config.hidden_sizes[-1] if config.hidden_sizes else config.entity_size,
        order=config.action_order,
        chained=config.autoregressive,
        pointers=pointers,
        slots=[x.slots for x in sets],
        entity_size=config.entity_size,
        activation=config.activation,
        **gaussian,
    ).float()


def _check_whole(network: UserModule, head: ActionHead, config: NetworkConfig) -> None:
    """Raise if the settings do not fit a user's module that is the whole network."""
    name = type(network.module).__name__
    for setting in ("autoregressive", "privileged"):
        if getattr(config, setting):
            raise UserError(f"{setting} needs a module that gives features, not {name}'s pair")
    if network.features - 1 != head.width:
        raise UserError(
            f"{name} gives {network.features - 1} policy outputs, but the action space needs "
            f"{head.width}"
        )
    if config.recurrent != "none":
        raise UserError(f"recurrent needs a module that gives features, but {name} gives a pair")
    if config.critic == "separate":
        raise UserError(f"a separate critic needs a module that gives features, not {name}'s pair")
