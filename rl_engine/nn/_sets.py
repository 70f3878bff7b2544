"""Which parts of an observation are sets of entities, and which are for the critic alone."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine._nested import Nested
from rl_engine.errors import UserError
from rl_engine.nn._spaces import Path, at, find, leaf_spaces, nest, part_at, without
from rl_engine.nn.config import NetworkConfig
from rl_engine.nn.encoder import Encoder
from rl_engine.nn.entities import EncodedEntities, EntityEncoder

_log = logging.getLogger(__name__)

_ACTION_MASKS = ("action_mask", "action_masks")


class EntitySet(NamedTuple):
    name: str
    path: Path
    mask: Path | None
    slots: int
    features: int
    scale: float
    """For bytes, as in `Encoder`."""


def entity_sets(
    space: Space[Any], config: NetworkConfig, *, strict: bool = False
) -> list[EntitySet]:
    """The sets that `config` names. `strict` refuses one whose mask may have been overlooked."""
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
                "entity_masks",
                name,
                likely,
            )
        scale = 1 / max(int(leaf.high.max(initial=0)), 1) if leaf.dtype == np.uint8 else 1.0
        found.append(EntitySet(name, path, mask, slots, features, scale))
    return found


def _usual_mask(space: Space[Any], path: Path, *, alone: bool) -> Path | None:
    if not path:
        return None
    names = [f"{path[-1]}_mask", f"{path[-1].removesuffix('s')}_mask"]
    names += ["entity_mask", "mask"] * alone
    known = [other for other, _ in leaf_spaces(space)]
    return next((mask for name in names if (mask := (*path[:-1], name)) in known), None)


def _flags_of(space: Space[Any], slots: int) -> str | None:
    """The name of a part that could be the mask of so many slots."""
    for path, leaf in leaf_spaces(space):
        unit = isinstance(leaf, spaces.Box) and not leaf.low.any() and (leaf.high == 1).all()
        flags = leaf.shape == (slots,) and (unit or isinstance(leaf, spaces.MultiBinary))
        if flags and path[0] not in _ACTION_MASKS:
            return ".".join(path)
    return None


def privileged_paths(
    space: Space[Any], config: NetworkConfig, sets: Sequence[EntitySet]
) -> tuple[Path, ...]:
    """The leaves that the actor does not get. A set takes its mask along."""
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
    """An `EntityEncoder` on `sets`, whose context is the rest of the observation."""

    has_images = False

    def __init__(self, space: Space[Any], sets: Sequence[EntitySet], config: NetworkConfig) -> None:
        super().__init__()
        self.sets = tuple(sets)
        taken = [path for x in sets for path in (x.path, x.mask) if path is not None]
        if config.pointer:  # A mask of the actions then grows with the set, and follows its order.
            taken += [path for path, _ in leaf_spaces(space) if path and path[0] in _ACTION_MASKS]
        self.paths = [path for path, _ in leaf_spaces(space)]
        self.growing = taken
        """The parts whose shapes follow the number of slots."""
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
        """The features `[N, features]`, and the entities that they sum up."""
        context = None if self.context is None else self.context(observations)
        sets = [at(observations, x.path).float() for x in self.sets]
        sets = [s if x.scale == 1 else s * x.scale for s, x in zip(sets, self.sets, strict=True)]
        masks = [None if x.mask is None else at(observations, x.mask) for x in self.sets]
        found = self.entities(sets, masks, context)
        return found.pooled if context is None else torch.cat([found.pooled, context], 1), found

    def slots(self, observations: Nested) -> tuple[int, ...]:
        return tuple(at(observations, x.path).shape[1] for x in self.sets)


class Visible(nn.Module):
    """A user's encoder, which is handed only the parts of the observations that `space` has."""

    def __init__(self, encoder: nn.Module, space: Space[Any]) -> None:
        super().__init__()
        self.encoder, self._paths = encoder, [path for path, _ in leaf_spaces(space)]

    def forward(self, observations: Nested) -> Tensor:
        return self.encoder(nest((path, at(observations, path)) for path in self._paths))
