"""Saves and restores what a user's algorithm or objective keeps on `self`.

Each value becomes a node that says what kind of value it was, and that a checkpoint can hold. So it
can be restored in place, or made again if it was first set in an update. Nothing is pickled.
"""

import copy
import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import logging
import random
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.runs.seeds import restore_generator
from rl_engine.settings import Settings

_SCALARS = (type(None), bool, int, float, str)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_COLLECTIONS = (list, tuple, deque, set, frozenset)
_DICTS = (dict, OrderedDict, Counter, defaultdict)
_FACTORIES = {x.__name__: x for x in (int, float, list, dict, set, deque)}
_KNOWN_CLASSES = (
    *_COLLECTIONS,
    *_DICTS,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
    torch.Size,
    types.SimpleNamespace,
)
_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_MUTABLE = (list, dict, set, deque, Tensor, np.ndarray, torch.nn.Module, *GENERATORS)
_LIBRARIES = ("torch.", "rl_engine.")
_ABSENT, _EMPTY_CELL = object(), types.CellType()

Shared = Iterable[tuple[str, Any]]


def attributes_of(owner: Any, *, private: bool = True) -> dict[str, Any]:
    """`vars(owner)`, and the lists, dicts and so on of its classes, which it can change in place.

    Without `private`, those of its classes whose names start with an underscore are left out.
    """
    inherited = {
        name: value
        for cls in reversed(type(owner).__mro__)
        if not cls.__module__.startswith(_LIBRARIES)
        for name, value in vars(cls).items()
        if name != "not_saved" and not name.startswith("__" if private else "_")
    }
    return {name: x for name, x in inherited.items() if isinstance(x, _MUTABLE)} | vars(owner)


def save_attributes(
    owner: Any, names: Iterable[str], device: torch.device, shared: Shared = ()
) -> dict[str, Any]:
    """The state of these attributes of `owner`. Raises for one that cannot be saved.

    `device` is where the owner works. `shared` gives the path and the value of each object that is
    saved elsewhere, which attributes then only refer to.
    """
    writer = _Writer(owner, device, shared)
    state = writer.fields(owner, names, "self")
    writer.note_what_optimizers_train()
    return state


def restore_attributes(
    owner: Any, state: Mapping[str, Any], device: torch.device, shared: Shared = ()
) -> None:
    """Restore what `save_attributes` gave. Raises for an attribute that cannot be made again."""
    reader = _Reader(owner, device, shared)
    reader.fill(owner, state, "self")
    reader.check_what_optimizers_train()


def save_layers(network: torch.nn.Module, device: torch.device) -> dict[str, Any]:
    """What the user's layers in one of our networks keep beside their `state_dict`."""
    writer = _Writer(network, device, module_contents(network, "self"))
    return writer.layers(network, "self", users=False)


def restore_layers(
    network: torch.nn.Module, state: Mapping[str, Any], device: torch.device
) -> None:
    """Restore what `save_layers` gave."""
    _Reader(network, device, module_contents(network, "self")).layers(network, state, "self")


def not_saved_by(cls: type) -> set[str]:
    """The names in the `not_saved` of a class and of its bases."""
    listed = (vars(base).get("not_saved", ()) for base in cls.__mro__)
    return {name for names in listed for name in ([names] if isinstance(names, str) else names)}


class _Writer:
    """Turns values into nodes. A value that was met before becomes a reference to its path."""

    def __init__(self, owner: Any, device: torch.device, shared: Shared) -> None:
        self._owner, self._device = owner, device
        self._seen: dict[int, tuple[str, Any]] = {}
        for path, value in (("self", owner), *shared):
            self._seen.setdefault(id(value), (path, value))
        self._optimizers: list[tuple[list[str | None], list[Tensor]]] = []

    def note_what_optimizers_train(self) -> None:
        """Fill in the paths of the optimisers' parameters, now that all have been met."""
        for paths, parameters in self._optimizers:
            paths += [self._seen[id(p)][0] if id(p) in self._seen else None for p in parameters]

    def fields(self, owner: Any, names: Iterable[str], path: str) -> dict[str, Any]:
        """The nodes of these attributes of `owner`."""
        values = attributes_of(owner)
        nodes = {name: self.node(values[name], f"{path}.{name}") for name in names}
        for name in nodes.keys() - vars(owner).keys():
            nodes[name]["of_class"] = True
        return nodes

    def layers(self, network: torch.nn.Module, path: str, *, users: bool) -> dict[str, Any]:
        """The nodes of the plain attributes and non-persistent buffers of the user's layers."""
        state = {}
        for prefix, layer in _user_layers(network, "", users):
            at, skipped = f"{path}.{prefix}".rstrip("."), not_saved_by(type(layer))
            kept = attributes_of(layer, private=False).items()
            names = [name for name, x in kept if name not in skipped and _is_kept(layer, name, x)]
            unsaved = set(getattr(layer, "_non_persistent_buffers_set", ())) - skipped
            buffers = {
                name: self.node(x, f"{at}.{name}")
                for name, x in layer._buffers.items()
                if name in unsaved and is_data(x)
            }
            if names or buffers:
                state[prefix] = {"buffers": buffers, "fields": self.fields(layer, names, at)}
        return state

    def node(self, value: Any, path: str) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, np.generic):
            return {"kind": "number", "value": np.asarray(value)}
        if isinstance(value, bytes):
            return {"kind": "bytes", "value": value.hex()}
        if isinstance(value, enum.Enum):
            return {"kind": "enum", "class": _class_name(value), "name": value.name}
        if id(value) in self._seen:
            return {"kind": "reference", "path": self._seen[id(value)][0]}
        if (label := _constant_label(value)) is not None:
            return {"kind": "constant", "label": label, "code": code_digest(value)}
        if not isinstance(value, tuple | frozenset):
            self._seen[id(value)] = path, value
        return {"class": _class_name(value), **self._content(value, path)}

    def _content(self, value: Any, path: str) -> dict[str, Any]:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            learns = value.requires_grad and value.is_leaf
            return {
                "kind": "tensor",
                "value": value.detach(),
                "on_device": value.device.type == self._device.type,
                "learns": learns,
                "grad": value.grad if learns else None,
            }
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"kind": "array", "value": value}
        if isinstance(value, GENERATORS):
            return {"kind": "generator", "state": generator_state(value)}
        if isinstance(value, Space):
            return {"kind": "space", "states": space_states(value)}
        if isinstance(value, torch.nn.Module):
            return self._module(value, path)
        if has_state_dict(value):
            trains: list[str | None] = []
            self._optimizers.append((trains, _trained_by(value)))
            return {"kind": "stateful", "state": value.state_dict(), "trains": trains}
        if type(value) in _DICTS:
            pairs = [
                [self.node(key, path), self.node(x, f"{path}[{key!r}]")] for key, x in value.items()
            ]
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return {"kind": "dict", "pairs": pairs, "factory": factory}
        if type(value) in _COLLECTIONS or isinstance(value, tuple):
            items = [self.node(x, f"{path}[{i}]") for i, x in enumerate(value)]
            maxlen, module = getattr(value, "maxlen", None), type(value).__module__
            return {"kind": "collection", "items": items, "maxlen": maxlen, "module": module}
        if _is_plain_object(value):
            fields = self.fields(value, attributes_of(value, private=False), path)
            return {"kind": "object", "fields": fields}
        raise UserError(
            f"cannot save {path} of {type(self._owner).__name__}, which is a "
            f"{type(value).__name__}. Give it state_dict and load_state_dict methods, or if "
            f"resuming does not need it, {_how_to_skip(path)}"
        )

    def _module(self, module: torch.nn.Module, path: str) -> dict[str, Any]:
        for inner, value in module_contents(module, path):
            self._seen.setdefault(id(value), (inner, value))
        return {
            "kind": "module",
            "layers": repr(module),
            "state": module.state_dict(),
            "training": [layer.training for layer in module.modules()],
            "learns": [p.requires_grad for p in module.parameters()],
            "grads": [p.grad for p in module.parameters()],
            "loose": self.layers(module, path, users=True),
        }


class _Reader:
    """Turns nodes back into values, in the order in which `_Writer` made them."""

    def __init__(self, owner: Any, device: torch.device, shared: Shared) -> None:
        self._owner, self._device = owner, device
        self._values: dict[str, Any] = dict(shared, self=owner)
        self._taken = {id(x) for x in self._values.values()}
        self._classes = {x.__qualname__: x for x in (*_KNOWN_CLASSES, *_own_classes(type(owner)))}
        self._optimizers: list[tuple[str, list[str | None], list[Tensor]]] = []
        self._layer: tuple[type, str] | None = None  # the one being restored, with its path

    def check_what_optimizers_train(self) -> None:
        """Raise for an optimiser that would now train other weights than when it was saved."""
        for path, saved_paths, parameters in self._optimizers:
            for saved, parameter in zip(saved_paths, parameters, strict=False):
                if saved is not None and self._values.get(saved) is not parameter:
                    raise UserError(
                        f"cannot restore {path}, which trained {saved} and would now train other "
                        "weights. Swap two networks' weights, not the attributes that hold them"
                    )

    def value(self, node: Any, path: str, live: Any = _ABSENT) -> Any:
        """The saved value. Where it can be, that is `live` itself, which others may refer to."""
        if not isinstance(node, Mapping):
            return node
        kind = node["kind"]
        if kind == "number":
            return node["value"][()]
        if kind == "bytes":
            return bytes.fromhex(node["value"])
        if kind == "reference":
            return self._values[node["path"]]
        if kind == "constant":
            codes = code_digest(live).items()
            same_code = all(node["code"].get(python, code) == code for python, code in codes)
            if _constant_label(live) != node["label"] or not same_code:
                raise self._cannot_make(path, node["label"])
            return live
        if _class_name(live) != node["class"] or id(live) in self._taken:
            live = _ABSENT
        value = getattr(self, f"_{kind}")(node, path, live)
        return value if isinstance(value, tuple | frozenset | enum.Enum) else self._at(path, value)

    def _at(self, path: str, value: Any) -> Any:
        self._values[path] = value
        self._taken.add(id(value))
        return value

    def _enum(self, node: Any, path: str, live: Any) -> Any:
        return self._class(node, path, live)[node["name"]]

    def _tensor(self, node: Any, path: str, live: Any) -> Tensor:
        saved = node["value"]
        alike = live is not _ABSENT and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if alike and live.is_leaf and 0 not in live.stride():
            live.detach().copy_(saved)
        else:
            live = saved.to(self._device if node["on_device"] else "cpu", copy=True)
            if node["class"] == "Parameter":
                live = torch.nn.Parameter(live, requires_grad=False)
        _restore_gradient(live, node["learns"], node["grad"])
        return live

    def _array(self, node: Any, path: str, live: Any) -> np.ndarray:
        saved = node["value"]
        alike = live is not _ABSENT and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if not (alike and live.flags.writeable):
            return saved.copy()
        live[...] = saved
        return live

    def _generator(self, node: Any, path: str, live: Any) -> Any:
        state = node["state"]
        if live is _ABSENT and isinstance(state, Tensor):
            on_cpu = state.numel() == torch.get_rng_state().numel()
            live = torch.Generator("cpu" if on_cpu else self._device)
        elif live is _ABSENT:
            live = self._class(node, path, live)
            live = np.random.default_rng() if live is np.random.Generator else live()
        set_generator_state(live, state)
        return live

    def _space(self, node: Any, path: str, live: Any) -> Any:
        if live is _ABSENT:
            raise self._cannot_make(path, node["class"])
        for part, state in zip(_subspaces(live), node["states"], strict=True):
            if state is not None:
                set_generator_state(part.np_random, state)
        return live

    def _module(self, node: Any, path: str, live: Any) -> torch.nn.Module:
        if live is _ABSENT:  # A snapshot that an update took of another network can be made again.
            known = [x for _, x in contents(vars(self._owner), "")] + [*self._values.values()]
            modules = (x for x in known if isinstance(x, torch.nn.Module))
            original = next((x for x in modules if repr(x) == node["layers"]), None)
            if original is None:
                raise self._cannot_make(path, node["class"])
            live = copy.deepcopy(original)
        try:
            live.load_state_dict(node["state"])
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise UserError(f"the saved weights do not fit {path}: {cause:.400}") from None
        for inner, value in module_contents(live, path):
            self._at(inner, value)
        for layer, training in zip(live.modules(), node["training"], strict=False):
            layer.training = training
        for p, learns, grad in zip(live.parameters(), node["learns"], node["grads"], strict=True):
            _restore_gradient(p, learns, grad)
        self.layers(live, node["loose"], path)
        return live

    def layers(self, network: torch.nn.Module, state: Mapping[str, Any], path: str) -> None:
        """Restore what `_Writer.layers` gave."""
        layers, outer = dict(network.named_modules(remove_duplicate=False)), self._layer
        for prefix, saved in state.items():
            at = f"{path}.{prefix}".rstrip(".")
            if (layer := layers.get(prefix)) is None:
                raise UserError(f"the saved weights do not fit {path}, which has no layer {prefix}")
            self._layer, skipped = (type(layer), at), not_saved_by(type(layer))
            buffers, fields = (
                {name: x for name, x in saved[part].items() if name not in skipped}
                for part in ("buffers", "fields")
            )
            for name, node in buffers.items():
                value = self.value(node, f"{at}.{name}", layer._buffers.get(name, _ABSENT))
                layer.register_buffer(name, value, persistent=False)
            self.fill(layer, fields, at)
        self._layer = outer

    def _stateful(self, node: Any, path: str, live: Any) -> Any:
        if live is _ABSENT:
            raise self._cannot_make(path, node["class"])
        live.load_state_dict(copy.deepcopy(node["state"]))
        self._optimizers.append((path, node["trains"], _trained_by(live)))
        return live

    def _dict(self, node: Any, path: str, live: Any) -> Any:
        if live is _ABSENT:
            live = self._class(node, path, live)()
            if node["factory"] is not None:
                if node["factory"] not in _FACTORIES:
                    raise self._cannot_make(path, node["class"])
                live.default_factory = _FACTORIES[node["factory"]]
        before = dict(self._at(path, live))
        live.clear()
        for key_node, item in node["pairs"]:
            key = self.value(key_node, path)
            live[key] = self.value(item, f"{path}[{key!r}]", before.get(key, _ABSENT))
        return live

    def _collection(self, node: Any, path: str, live: Any) -> Any:
        kind = self._class(node, path, live)
        before = {} if live is _ABSENT else dict(enumerate(live))
        items = [
            self.value(item, f"{path}[{i}]", before.get(i, _ABSENT))
            for i, item in enumerate(node["items"])
        ]
        if kind is list and live is not _ABSENT:
            live[:] = items
            return live
        if kind is deque and live is not _ABSENT and live.maxlen == node["maxlen"]:
            live.clear()
            live.extend(items)
            return live
        return (
            deque(items, node["maxlen"]) if kind is deque else getattr(kind, "_make", kind)(items)
        )

    def _object(self, node: Any, path: str, live: Any) -> Any:
        if live is _ABSENT:
            kind: Any = self._class(node, path, live)
            live = kind.__new__(kind)
        self.fill(self._at(path, live), node["fields"], path)
        return live

    def fill(self, owner: Any, nodes: Mapping[str, Any], path: str) -> None:
        """Restore these attributes of `owner`."""
        fields = vars(owner)
        for name, node in nodes.items():
            of_class = isinstance(node, Mapping) and node.get("of_class")
            live = (attributes_of(owner) if of_class else fields).get(name, _ABSENT)
            value = self.value(node, f"{path}.{name}", live)
            if value is not live:
                fields[name] = value

    def _class(self, node: Any, path: str, live: Any) -> Any:
        if live is not _ABSENT:
            return type(live)
        if node.get("module", "").startswith("rl_engine."):  # a named tuple, such as a Step
            ours = getattr(sys.modules.get(node["module"]), node["class"], None)
            if isinstance(ours, type) and issubclass(ours, tuple):
                return ours
        if node["class"] not in self._classes and self._layer:
            self._classes = {
                x.__qualname__: x for x in _own_classes(self._layer[0])
            } | self._classes
        if node["class"] not in self._classes:
            raise self._cannot_make(path, node["class"])
        return self._classes[node["class"]]

    def _cannot_make(self, path: str, what: str) -> UserError:
        if self._layer:
            kind, name = self._layer[0].__name__, attribute_of(path[len(self._layer[1]) + 1 :])
            return UserError(
                f"cannot restore {kind}.{name} ({what}), since a new {kind} has nothing like it. "
                f"Make it in __init__, or if a new one's will do, add `not_saved = ({name!r},)` "
                "to that class"
            )
        return UserError(
            f"cannot restore {path} ({what}), since a new {type(self._owner).__name__} has nothing "
            f"like it to load it into. Make it in build(), or if resuming does not need it, "
            f"{_how_to_skip(path)}"
        )


def space_states(space: Space[Any]) -> list[Any]:
    """The states of the generators behind `space.sample()`, with None for one not yet seeded."""
    generators = (part._np_random for part in _subspaces(space))
    return [None if x is None else generator_state(x) for x in generators]


def networks_in(values: Iterable[Any]) -> list[torch.nn.Module]:
    """The modules among these values, and in their lists and dicts."""
    return [x for _, x in contents(list(values), "") if isinstance(x, torch.nn.Module)]


def attribute_of(path: str) -> str:
    """The attribute that a path such as "self.critics[0].bias" begins with."""
    return path.removeprefix("self.").partition(".")[0].partition("[")[0]


def _how_to_skip(path: str) -> str:
    return f"add `not_saved = ({attribute_of(path)!r},)` to the class"


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def may_have_state(value: Any) -> bool:
    """Whether an object's attributes are state. Ours are constant unless it has a `state_dict`."""
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    ours = type(value).__module__.startswith("rl_engine.")
    return has_state_dict(value) or (not ours and _is_plain_object(value))


def _trained_by(value: Any) -> list[Tensor]:
    """The parameters of torch's optimiser or of ours. Nothing for any other value."""
    if isinstance(value, torch.optim.Optimizer):
        return [p for group in value.param_groups for p in group["params"]]
    parameters = getattr(value, "_parameters", None)
    return list(parameters.values()) if isinstance(parameters, dict) else []


def _class_name(value: Any) -> str:
    return type(value).__qualname__


def _constant_label(value: Any) -> str | None:
    """A name for a value that has no state, such as a function. None for any other value."""
    if isinstance(value, functools.partial):
        return _constant_label(value.func) or "partial"
    if inspect.isroutine(value) or isinstance(value, type | types.ModuleType | np.ufunc):
        return str(getattr(value, "__name__", type(value).__name__))
    if isinstance(value, torch.dtype | np.dtype | range | slice):
        return repr(value)
    if isinstance(value, torch.device | PurePath | Settings | logging.Logger):
        return type(value).__name__
    # Our schedules and the parts of our algorithms have a state_dict if they have any state.
    module = type(value).__module__
    schedule = module.startswith("rl_engine.nn.") and dataclasses.is_dataclass(value)
    if (schedule or module.startswith("rl_engine.algorithms.")) and not has_state_dict(value):
        return type(value).__name__
    return None


def code_digest(value: Any) -> dict[str, str]:
    """What tells two functions of one name apart, under the version of Python that it holds for.

    That is where it is defined, the numbers bound into it and, for a lambda, its code.
    """

    def parts(x: Any, depth: int) -> Any:
        if type(x) in _SCALARS or isinstance(x, np.number):
            return x
        if depth == 0:
            return None
        if isinstance(x, tuple):
            inner: Any = x
        elif isinstance(x, types.CodeType):
            inner = x.co_code.hex(), x.co_consts, x.co_names
        elif isinstance(x, functools.partial):
            inner = x.func, x.args, *x.keywords.items()
        elif isinstance(x, types.FunctionType):
            cells = [cell.cell_contents for cell in x.__closure__ or () if cell != _EMPTY_CELL]
            inner = x.__qualname__, x.__defaults__, *(x.__kwdefaults__ or {}).items(), *cells
            inner += (x.__code__,) if x.__name__ == "<lambda>" else ()
        else:
            return x.__name__ if inspect.isbuiltin(x) else None
        return [parts(item, depth - 1) for item in inner]

    if not isinstance(value, types.FunctionType | functools.partial):
        return {}
    return {
        sys.implementation.cache_tag: hashlib.sha256(repr(parts(value, 6)).encode()).hexdigest()
    }


def _user_layers(
    layer: torch.nn.Module, prefix: str, users: bool
) -> Iterator[tuple[str, torch.nn.Module]]:
    """The layers that are the user's. One of torch's is if its parent is, which `users` says."""
    home = type(layer).__module__
    ours = home.startswith("rl_engine.")
    if users := not ours and (users or not home.startswith("torch.")):
        yield prefix, layer
    for name, child in layer.named_children():
        # Our wrappers hold the user's network as `module`.
        yield from _user_layers(
            child, f"{prefix}.{name}".lstrip("."), users or (ours and name == "module")
        )


def _is_kept(layer: torch.nn.Module, name: str, value: Any) -> bool:
    """Whether a layer's plain attribute is state. Its device and what torch derives are not."""
    derived = any(name + end in layer._parameters for end in ("_g", "_orig"))  # as by weight_norm
    if derived or name in _MODULE_FIELDS or name.startswith("_flat_weights") or name == "device":
        return False
    if inspect.isroutine(value):  # Libraries patch in `forward` and private functions.
        return name != "forward" and not name.startswith("_")
    return is_data(value)


def is_data(value: Any, depth: int = 6) -> bool:
    """Whether it holds only numbers, tensors, generators and networks."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    if type(value) in _SCALARS or isinstance(value, (*GENERATORS, enum.Enum, torch.nn.Module)):
        return True
    if type(value) in _DICTS:
        items: Any = [*value, *value.values()]
    elif type(value) in _COLLECTIONS or isinstance(value, tuple):
        items = value
    elif type(value).__module__.startswith(_LIBRARIES) or isinstance(
        value, type | Settings | Space
    ):
        return False
    elif _is_plain_object(value):
        items = attributes_of(value, private=False).values()
    else:
        return False
    return depth > 0 and all(is_data(x, depth - 1) for x in items)


def _is_plain_object(value: Any) -> bool:
    """Whether all of its state is in its `__dict__`, as `copy` would find."""
    if type(value) is types.SimpleNamespace:
        return True
    try:
        make, arguments, state, *items = value.__reduce_ex__(4)
    except (TypeError, ValueError, RuntimeError):
        return False
    plain = make is copyreg.__newobj__ and len(arguments) == 1 and not any(items)  # type: ignore[attr-defined]
    return plain and hasattr(value, "__dict__") and not isinstance(state, tuple)


def _own_classes(owner: type) -> Iterator[type]:
    """The classes that the user's files define. A checkpoint can make objects of no others."""
    for cls in owner.__mro__:
        if cls.__module__.startswith(_LIBRARIES):
            continue
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(cls).values())):
            for value in (*method.__globals__.values(), *vars(cls).values()):
                if isinstance(value, type) and value.__module__ == cls.__module__:
                    yield value


def contents(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves of nested dicts and lists, with their paths."""
    if isinstance(value, dict):
        for key, x in value.items():
            yield from contents(x, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple | deque):
        for i, x in enumerate(value):
            yield from contents(x, f"{path}[{i}]")
    else:
        yield path, value


def module_contents(module: torch.nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    """The layers and tensors that the module's `state_dict` covers, with their paths."""
    for name, x in (*module.named_modules(), *module.named_parameters()):
        yield (f"{path}.{name}" if name else path), x
    persistent = module.state_dict().keys()
    yield from ((f"{path}.{name}", x) for name, x in module.named_buffers() if name in persistent)


def _subspaces(space: Space[Any]) -> Iterator[Space[Any]]:
    yield space
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _subspaces(part)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        restore_generator(generator, state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.bit_generator.state = state


def _restore_gradient(tensor: Tensor, learns: bool, grad: Tensor | None) -> None:
    """A gradient is state too, where an algorithm accumulates one over several updates."""
    tensor.requires_grad_(learns)
    tensor.grad = None if grad is None else grad.to(tensor.device, copy=True)
