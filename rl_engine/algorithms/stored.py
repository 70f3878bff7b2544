"""The state of the built-in algorithms, under the keys that released checkpoints have."""

import copy
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.errors import UserError
from rl_engine.runs.attributes import (
    GENERATORS,
    contents,
    generator_state,
    has_state_dict,
    module_contents,
    set_generator_state,
)


class Stored:
    """Gives an algorithm, or a part of one, `state_dict` and `load_state_dict` from `_stored`."""

    device: torch.device
    _stored: ClassVar[Mapping[str, str]] = {}
    """Each key of the state, and the attribute that it holds, such as "_learner.updates"."""

    def state_dict(self) -> dict[str, Any]:
        return {key: _state_of(attrgetter(name)(self)) for key, name in type(self)._stored.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, name in type(self)._stored.items():
            part, _, attribute = name.rpartition(".")
            holder = attrgetter(part)(self) if part else self
            live = getattr(holder, attribute)
            setattr(holder, attribute, _loaded(live, state[key], self.device, key))


def _state_of(value: Any) -> Any:
    if has_state_dict(value):
        return value.state_dict()
    if isinstance(value, GENERATORS):
        return generator_state(value)
    if isinstance(value, dict):
        return {key: _state_of(x) for key, x in value.items()}
    return [_state_of(x) for x in value] if isinstance(value, list) else value


def _loaded(live: Any, saved: Any, device: torch.device, key: str) -> Any:
    """`live` with the saved state, or for plain data a copy of `saved` on `device`."""
    if has_state_dict(live):
        # An optimiser takes tensors over, and these may be another algorithm's own.
        live.load_state_dict(copy.deepcopy(saved) if isinstance(live, nn.Optimizer) else saved)
    elif isinstance(live, GENERATORS):
        set_generator_state(live, saved)
    elif any(has_state_dict(x) or isinstance(x, GENERATORS) for _, x in contents(live, key)):
        if len(saved) != len(live):
            raise UserError(f"the saved state has {len(saved)} {key}, not {len(live)}")
        for place in list(live) if isinstance(live, dict) else range(len(live)):
            live[place] = _loaded(live[place], saved[place], device, key)
    elif isinstance(saved, Mapping):
        return {name: _loaded(None, x, device, key) for name, x in saved.items()}
    elif isinstance(saved, list):
        return [_loaded(None, x, device, key) for x in saved]
    else:
        return saved.to(device) if isinstance(saved, Tensor) else saved
    return live


def stored_networks(owner: Stored) -> dict[str, torch.nn.Module]:
    """The outermost networks that the owner's `_stored` saves, by path."""
    networks: dict[str, torch.nn.Module] = {}
    inner: set[int] = set()
    for path, value in stored_objects(owner):
        if isinstance(value, torch.nn.Module) and id(value) not in inner:
            networks[path] = value
            inner.update(map(id, value.modules()))
    return networks


def stored_objects(owner: Stored, prefix: str = "self") -> Iterator[tuple[str, Any]]:
    """The owner, and every network, optimiser and generator that its `_stored` saves."""
    yield prefix, owner
    for name in type(owner)._stored.values():
        for path, value in contents(attrgetter(name)(owner), f"{prefix}.{name}"):
            if isinstance(value, torch.nn.Module):
                yield from module_contents(value, path)
            elif isinstance(value, Stored):
                yield from stored_objects(value, path)
            elif has_state_dict(value) or isinstance(value, GENERATORS):
                yield path, value
