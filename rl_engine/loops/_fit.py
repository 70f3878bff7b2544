"""How what a policy is given may differ from training: sets of other sizes, no privileged keys."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import space_layout
from rl_engine.envs.transforms.normalization import can_normalize
from rl_engine.nested import Nested
from rl_engine.nn.autoregressive import AutoregressiveHead
from rl_engine.nn.entities import SetEncoder
from rl_engine.nn.spaces import Path, at, leaf_spaces, nest, part_at, replaced, without

Spaces = tuple[Space[Any], Space[Any]]


def visible(actor: Any, space: Space[Any]) -> Space[Any]:
    """`space` without what only the critic saw."""
    left = without(space, getattr(actor, "_privileged", ()))
    return space if left is None else left


def visible_statistics(
    actor: Any, space: Space[Any], statistics: Mapping[str, Tensor]
) -> Mapping[str, Tensor]:
    """The normaliser's for `visible(actor, space)`, from those for `space`."""
    if not statistics or not (hidden := getattr(actor, "_privileged", ())):
        return statistics
    normalized = [path for path, leaf in leaf_spaces(space) if can_normalize(leaf)]
    kept = [i for i, path in enumerate(normalized) if path not in hidden]
    return {
        f"statistics.{new}.{name}": statistics[f"statistics.{old}.{name}"]
        for new, old in enumerate(kept)
        for name in ("mean", "var")
    }


def spaces_for(policy: Any, observations: Any) -> Spaces:
    """The policy's spaces, with as many slots as these raw observations have."""

    def shape(path: Path) -> tuple[int, ...]:
        value, space = observations, policy.observation_space
        for i, key in enumerate(path):
            value = space_layout.part_of(part_at(space, path[:i]), value, key, "observations")
        return tuple(np.shape(value)[1:])

    return _sized(policy, shape)


def spaces_in(policy: Any, env: Any) -> tuple[Spaces, Spaces]:
    """The policy's spaces and the env's, in forms that are alike if it can act there."""
    theirs = visible(policy.actor, env.observation_space)
    ours = _sized(policy, lambda path: tuple(part_at(theirs, path).shape or ()))
    if ours[0] is not policy.observation_space:
        for path in _growing(policy.actor):
            theirs = replaced(theirs, path, _any(part_at(theirs, path).shape))
    return ours, (theirs, env.action_space)


def unpadded(actor: Any, observations: Nested) -> Nested:
    """With 0 in every empty slot, where NaN is no mistake."""
    if (encoder := _encoder(actor)) is None:
        return observations
    masks = {x.path: at(observations, x.mask) for x in encoder.sets if x.mask is not None}
    given = ((path, at(observations, path)) for path in encoder.paths)
    return nest((p, x.where(masks[p][..., None] != 0, 0) if p in masks else x) for p, x in given)


def _sized(policy: Any, shape: Callable[[Path], tuple[int, ...]]) -> Spaces:
    """Where the shapes make no sense, the policy's own spaces serve to say so."""
    observed, actions = policy.observation_space, policy.action_space
    if (encoder := _encoder(policy.actor)) is None:
        return observed, actions
    try:
        shapes = {path: shape(path) for path in _growing(policy.actor)}
        slots = [shapes[x.path][0] for x in encoder.sets]
    except (LookupError, TypeError, ValueError):
        return observed, actions
    if slots == [x.slots for x in encoder.sets] or any(
        len(shapes[x.path]) != 2 for x in encoder.sets
    ):
        return observed, actions
    for x, count in zip(encoder.sets, slots, strict=True):
        shapes |= {x.path: (count, x.features)} | ({x.mask: (count,)} if x.mask else {})
    for path, wanted in shapes.items():
        observed = replaced(observed, path, _any(wanted))
    if isinstance(head := policy.actor.head, AutoregressiveHead):
        actions = head._fitted(slots).space
    return observed, actions


def _any(shape: Any) -> Box:
    return Box(-np.inf, np.inf, shape, np.float32)


def _growing(actor: Any) -> list[Path]:
    return [] if (encoder := _encoder(actor)) is None else encoder.growing


def _encoder(actor: Any) -> SetEncoder | None:
    encoder = getattr(getattr(actor, "tower", None), "encoder", None)
    return encoder if isinstance(encoder, SetEncoder) else None
