"""Attention over sets of entities, and how the settings find those sets in an observation."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.config import NetworkConfig
from rl_engine.nn.encoder import Encoder, byte_scale
from rl_engine.nn.layers import MLP
from rl_engine.nn.spaces import Path, at, find, leaf_spaces, nest, part_at, without

_ABSENT = 1e9  # Its probability is exactly 0, yet a row with no entity still has a softmax.


class EncodedEntities(NamedTuple):
    """The result of an `EntityEncoder`."""

    pooled: Tensor
    """`[N, 2 * size]`: a summary that does not depend on the order of the entities."""
    embeddings: Tensor
    """`[N, E, size]`: the entities of each set in turn, with 0 for an absent one."""
    mask: Tensor
    """`[N, E]` bool: which entities are present."""


class EntityEncoder(nn.Module):
    """A transformer over any number of entities, with no positions.

    `entity_features` is the width of an entity, or one width for each of several sets. A context,
    if it has one, scales and shifts each entity's first hidden layer (FiLM; Perez et al., 2018).
    With no `layers`, entities meet only in the pooling, as in Deep Sets.
    """

    def __init__(
        self,
        entity_features: int | Sequence[int],
        context_features: int = 0,
        *,
        size: int = 64,
        heads: int = 4,
        layers: int = 1,
    ) -> None:
        super().__init__()
        if heads < 1 or size < 1 or size % heads:
            raise UserError(f"size must be a positive multiple of heads; got {size} and {heads}")
        widths = entity_features if isinstance(entity_features, Sequence) else [entity_features]
        self.size, self.features, self._context = size, 2 * size, context_features
        self._widths = list(widths)
        self.first = nn.ModuleList(nn.Linear(n, size) for n in widths)
        self.second = nn.Linear(size, size)
        self.film = None
        if context_features:
            self.film = MLP([context_features, size, (2 * len(widths) + 1) * size])
        # One token is always there, so that an empty set has something to attend to and to pool.
        self.anchor = nn.Parameter(torch.randn(size))
        self.blocks = nn.ModuleList(_AttentionBlock(size, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(size)

    def forward(
        self,
        entities: Tensor | Sequence[Tensor],
        mask: Tensor | Sequence[Tensor | None] | None = None,
        context: Tensor | None = None,
    ) -> EncodedEntities:
        """Encode `entities [N, E, F]` with `mask [N, E]`, or a list of each, and `context [N, C]`.

        What the mask hides is never read, and gets no gradient. With no mask, all are present.
        """
        sets = [entities] if isinstance(entities, Tensor) else list(entities)
        masks = [mask] * len(sets) if mask is None or isinstance(mask, Tensor) else list(mask)
        self._check(sets, masks, context)
        rows = sets[0].shape[0]
        anchor, films = self.anchor.expand(rows, 1, -1), None
        if self.film is not None:
            films = self.film(context)[:, None].split(self.size, 2)
            anchor = anchor + films[-1]
        hidden, flags = [], [sets[0].new_ones((rows, 1), dtype=torch.bool)]
        for i, (x, given) in enumerate(zip(sets, masks, strict=True)):
            flags.append(x.new_ones(x.shape[:2], dtype=torch.bool) if given is None else given != 0)
            h = self.first[i](x.where(flags[-1][..., None], 0))
            hidden.append(h if films is None else h * (1 + films[2 * i]) + films[2 * i + 1])
        present = torch.cat(flags, 1)
        tokens = torch.cat([anchor, self.second(torch.cat(hidden, 1).relu())], 1)
        for block in self.blocks:
            tokens = block(tokens, present)
        shown = present[..., None]
        tokens = self.norm(tokens).where(shown, 0)
        largest = tokens.where(shown, -math.inf).max(1).values
        pooled = torch.cat([tokens.sum(1) / shown.sum(1), largest], 1)
        return EncodedEntities(pooled, tokens[:, 1:], present[:, 1:])

    def _check(
        self, sets: list[Tensor], masks: Sequence[Tensor | None], context: Tensor | None
    ) -> None:
        if not len(sets) == len(masks) == len(self._widths):
            raise UserError(
                f"the encoder takes {len(self._widths)} sets of entities; got {len(sets)}, with "
                f"{len(masks)} masks"
            )
        for x, mask, width in zip(sets, masks, self._widths, strict=True):
            if x.ndim != 3 or x.shape[2] != width:
                raise UserError(f"entities must have shape [N, E, {width}]; got {list(x.shape)}")
            if mask is not None and mask.shape != x.shape[:2]:
                raise UserError(f"mask must have shape {list(x.shape[:2])}; got {list(mask.shape)}")
        wanted = [sets[0].shape[0], self._context] if self._context else None
        if (got := None if context is None else list(context.shape)) != wanted:
            raise UserError(f"context must be {wanted}; got {got}")


class _AttentionBlock(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.qkv, self.out = nn.Linear(size, 3 * size), nn.Linear(size, size)
        self.mlp = MLP([size, 2 * size, size], activation="relu")

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self._heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, present[:, None, None])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class PointerHead(nn.Module):
    """Scores each entity by its embedding's dot product with a query (Vinyals et al., 2015)."""

    def __init__(self, query_features: int, entity_size: int) -> None:
        super().__init__()
        self.query = nn.Linear(query_features, entity_size)

    def forward(self, features: Tensor, embeddings: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return logits `[N, E]` for `features [N, Q]`, `embeddings [N, E, size]` and any `mask`.

        An absent entity is never read, and has probability 0 unless every one is absent.
        """
        query = self.query(features) * embeddings.shape[2] ** -0.5
        if mask is None:
            return (embeddings * query[:, None]).sum(2)
        present = mask != 0
        logits = (embeddings.where(present[..., None], 0) * query[:, None]).sum(2)
        return logits.where(present, -min(_ABSENT, torch.finfo(logits.dtype).max / 2))


_log = logging.getLogger(__name__)

_ACTION_MASKS = ("action_mask", "action_masks")


class EntitySet(NamedTuple):
    """A part of the observation that is a set of entities, with the path of its mask."""

    name: str
    path: Path
    mask: Path | None
    slots: int
    features: int
    scale: float
    """The factor for its features, from `byte_scale`."""


def entity_sets(
    space: Space[Any], config: NetworkConfig, *, strict: bool = False
) -> list[EntitySet]:
    """Return the sets that `config` names.

    Where a set's mask may have been overlooked, `strict` raises instead of warning.
    """
    found: list[EntitySet] = []
    for i, name in enumerate(config.entities):
        path = find(space, name, "entities", "observations")
        leaf = part_at(space, path)
        if not isinstance(leaf, spaces.Box) or len(leaf.shape) != 2:
            raise UserError(
                f"entities: {name} must be a Box of shape [slots, features]; got {leaf}"
            )
        if any(path == other.path for other in found):
            raise UserError(f"entities names {name} twice")
        mask = _usual_mask(space, path, alone=len(config.entities) == 1)
        if config.entity_masks:
            given = config.entity_masks[i]
            mask = None if given == "none" else find(space, given, "entity_masks", "observations")
        slots, features = leaf.shape
        if mask is not None and (flags := part_at(space, mask)).shape != (slots,):
            raise UserError(
                f"{'.'.join(mask)}, the mask of {name}, must have shape [{slots}]; got {flags}"
            )
        if mask is None and not config.entity_masks and (likely := _flags_of(space, slots)):
            if strict:
                raise UserError(
                    f"cannot tell whether {likely} says which slots of {name} are filled. If it "
                    f"does, give --entity-masks {likely}; if all are filled, --entity-masks none"
                )
            _log.warning(
                "%s has no mask, so every slot counts as filled. If %s is its mask, name it in "
                "--entity-masks",
                name,
                likely,
            )
        found.append(EntitySet(name, path, mask, slots, features, byte_scale(leaf)))
    return found


def _usual_mask(space: Space[Any], path: Path, *, alone: bool) -> Path | None:
    """Return the path of a set's mask, if it has one of the conventional names."""
    if not path:
        return None
    names = [f"{path[-1]}_mask", f"{path[-1].removesuffix('s')}_mask"]
    names += ["entity_mask", "mask"] * alone
    known = [other for other, _ in leaf_spaces(space)]
    return next((mask for name in names if (mask := (*path[:-1], name)) in known), None)


def _flags_of(space: Space[Any], slots: int) -> str | None:
    """Return the name of a part that could be the mask of this many slots, if there is one."""
    for path, leaf in leaf_spaces(space):
        unit = isinstance(leaf, spaces.Box) and not leaf.low.any() and (leaf.high == 1).all()
        flags = leaf.shape == (slots,) and (unit or isinstance(leaf, spaces.MultiBinary))
        if flags and path[0] not in _ACTION_MASKS:
            return ".".join(path)
    return None


def privileged_paths(
    space: Space[Any], config: NetworkConfig, sets: Sequence[EntitySet]
) -> tuple[Path, ...]:
    """Return the leaves that only the critic sees. The mask of such a set is among them."""
    named = [find(space, name, "privileged", "observations") for name in config.privileged]
    for name, path in zip(config.privileged, named, strict=True):
        if not all(isinstance(part_at(space, path[:i]), spaces.Dict) for i in range(len(path))):
            raise UserError(f"privileged: {name} must be a key of a Dict, outside any Tuple")
    hidden = {leaf for path in named for leaf, _ in leaf_spaces(part_at(space, path), path)}
    for kept in sets:
        if kept.path not in hidden and kept.mask in hidden:
            raise UserError(f"privileged hides the mask of {kept.name} from the actor, but not it")
    needed = {x.mask for x in sets if x.path not in hidden}
    hidden |= {x.mask for x in sets if x.mask and x.mask not in needed}
    if hidden and without(space, hidden) is None:
        raise UserError("privileged leaves the actor nothing to observe")
    return tuple(sorted(hidden))


class SetEncoder(nn.Module):
    """Encodes an observation's `sets` with an `EntityEncoder`, whose context is all the rest."""

    has_images = False

    def __init__(self, space: Space[Any], sets: Sequence[EntitySet], config: NetworkConfig) -> None:
        super().__init__()
        self.sets = tuple(sets)
        taken = [path for x in sets for path in (x.path, x.mask) if path is not None]
        if config.pointer:  # A mask of the actions then grows with the set, and follows its order.
            taken += [path for path, _ in leaf_spaces(space) if path and path[0] in _ACTION_MASKS]
        self.paths = [path for path, _ in leaf_spaces(space)]
        self.growing = taken
        """The parts whose shapes depend on the number of slots."""
        rest = without(space, taken)
        self.context = None if rest is None else Encoder(rest)
        width = 0
        if self.context is not None:
            width, self.has_images = self.context.features, self.context.has_images
        self.entities = EntityEncoder(
            [x.features for x in sets],
            width,
            size=config.entity_size,
            heads=config.entity_heads,
            layers=config.entity_layers,
        )
        self.features = self.entities.features + width

    def forward(self, observations: Nested) -> Tensor:
        return self.parts(observations)[0]

    def parts(self, observations: Nested) -> tuple[Tensor, EncodedEntities]:
        """Return the features `[N, features]`, and the encoded entities that they summarise."""
        context = None if self.context is None else self.context(observations)
        sets = [at(observations, x.path).float() for x in self.sets]
        sets = [s if x.scale == 1 else s * x.scale for s, x in zip(sets, self.sets, strict=True)]
        masks = [None if x.mask is None else at(observations, x.mask) for x in self.sets]
        found = self.entities(sets, masks, context)
        return found.pooled if context is None else torch.cat([found.pooled, context], 1), found

    def slots(self, observations: Nested) -> tuple[int, ...]:
        """Return the number of slots that each set has in these observations."""
        return tuple(at(observations, x.path).shape[1] for x in self.sets)


class VisibleParts(nn.Module):
    """Wraps a user's encoder, and gives it only the parts of the observations that `space` has."""

    def __init__(self, encoder: nn.Module, space: Space[Any]) -> None:
        super().__init__()
        self.encoder, self._paths = encoder, [path for path, _ in leaf_spaces(space)]

    def forward(self, observations: Nested) -> Tensor:
        return self.encoder(nest((path, at(observations, path)) for path in self._paths))
