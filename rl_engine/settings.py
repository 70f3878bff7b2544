"""The base class of every config, and the marks that its fields can carry.

A field is fixed for the life of a run unless its type says otherwise: `steps: MayChange[int]`.
"""

import ast
import difflib
import enum
import functools
import inspect
import logging
import math
import numbers
import textwrap
import types
import typing
from collections.abc import Callable, Collection
from dataclasses import MISSING, dataclass, fields
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

from rl_engine.errors import UserError
from rl_engine.secrets import starred

_log = logging.getLogger(__name__)

T = TypeVar("T")
_UNIONS = (types.UnionType, typing.Union)


class OnResume(enum.Enum):
    """How a setting may differ when its run is resumed."""

    FREE = enum.auto()
    REPORTED = enum.auto()
    MOVED = enum.auto()
    SECRET = enum.auto()


MayChange = Annotated[T, OnResume.FREE]
"""A setting that says how long, where or how closely watched a run is, but not what it learns."""
ChangeIsReported = Annotated[T, OnResume.REPORTED]
"""A setting that changes the step size, the rounding or the draws. Resuming warns of a change."""
MayMove = Annotated[T, OnResume.MOVED]
"""A path that may change. The run has a hash of its content, or no longer needs it."""
MayHoldSecret = Annotated[T, OnResume.SECRET]
"""A setting that may be given again to supply its secrets, and must otherwise be the same."""


class Needs:
    """Marks a setting that has an effect only if the setting `switch` has one of `values`.

    With no values, `switch` must differ from its default.
    """

    def __init__(self, switch: str, *values: object) -> None:
        self.switch, self.values = switch, values


field_types: Callable[[type], dict[str, Any]] = functools.lru_cache(256)(typing.get_type_hints)
"""Returns a config's field types, without their marks. Reading them is most of making a config."""


def marks(config: type, kind: type[T]) -> dict[str, T]:
    """Return each field's mark of this kind. A field that a subclass redeclares keeps its mark."""
    return {
        name: mark
        for base in reversed(config.__mro__)
        for name, hint in inspect.get_annotations(base, eval_str=True).items()
        for mark in getattr(hint, "__metadata__", ())
        if isinstance(mark, kind)
    }


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A frozen dataclass that checks its fields against their types.

    A subclass adds its own rules in `__post_init__`, after calling this one.
    """

    def __post_init__(self) -> None:
        hints = field_types(type(self))
        for field in fields(self):
            value, hint = getattr(self, field.name), hints[field.name]
            try:
                object.__setattr__(self, field.name, _conform(value, hint))
            except TypeError:
                got = starred(repr(value))
                raise UserError(f"{field.name} must be {_describe(hint)}, got {got}") from None
            held = getattr(self, field.name)
            counts = [x for x in (held if isinstance(held, tuple) else [held]) if type(x) is int]
            self._require(field.name, max(counts, default=0) < 2**63, "below 2**63")

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise UserError(f"{name} must be {rule}, got {starred(repr(getattr(self, name)))}")

    def _at_least(self, low: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(name, value is None or value >= low, f"at least {low}")

    def _above(self, low: int, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(name, value is None or value > low, f"above {low}")

    def _fraction(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            self._require(name, value is None or 0 <= value <= 1, "between 0 and 1")


def check_config_class(config: type) -> None:
    """Raise if a user's config has a field that could not be a flag, or would be ignored."""
    if not (isinstance(config, type) and issubclass(config, Settings)):
        raise UserError(f"Config must be a subclass of one of rl_engine's configs, got {config!r}")
    hints, title = field_types(config), config.__name__
    names = {field.name for field in fields(config)}
    for base in config.__mro__:
        declared = inspect.get_annotations(base)
        if declared and "__dataclass_fields__" not in vars(base):
            raise UserError(f"{base.__name__} needs the decorator @dataclass(frozen=True)")
        if bare := sorted(names.intersection(vars(base)) - declared.keys()):
            raise UserError(
                f"{base.__name__}.{bare[0]} needs a type, as in `{bare[0]}: float = 0.1`. Without "
                "one, a dataclass keeps the default of its base"
            )
    for field in fields(config):
        if field.default is MISSING and field.default_factory is MISSING:
            raise UserError(f"{title}.{field.name} needs a default")
        if not _is_supported(hints[field.name]):
            raise UserError(
                f"{title}.{field.name} has the type {hints[field.name]}. A setting is a bool, an "
                "int, a float, a str, a Literal, a tuple of numbers or str, or one of those | None"
            )
    check_overrides(config)


def check_overrides(config: type) -> None:
    """Refuse a user's config that turns our checks off. Warn of a field that takes over ours."""
    if base := skipping_super(config, "__post_init__", Settings):
        raise UserError(
            f"{base.__qualname__}.__post_init__ must call super().__post_init__(), which checks "
            "the other settings"
        )
    _warn_of_redeclared_fields(config)


def skipping_super(cls: type, method: str, root: type) -> type | None:
    """Return the user's class, among `cls` and its bases, whose `method` never calls its base's."""
    for base in cls.__mro__[: cls.__mro__.index(root)]:
        code = getattr(inspect.unwrap(vars(base).get(method, len)), "__code__", None)
        if code and not _is_ours(base) and method not in code.co_names:
            return base
    return None


def with_suggestion(name: str, known: Collection[str]) -> str:
    """Quote a misspelt name, followed by the one that was probably meant."""
    close = difflib.get_close_matches(name.lower(), known, n=1)
    return repr(name) + (f" (did you mean {close[0]!r}?)" if close else "")


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("rl_engine.")


@functools.cache
def _warn_of_redeclared_fields(config: type) -> None:
    """A new default is an ordinary change. A new type or help suggests a new meaning."""
    ours = [base for base in config.__mro__ if _is_ours(base)]
    for base in (x for x in config.__mro__ if x not in ours):
        for name in inspect.get_annotations(base):
            owner = next((x for x in ours if name in inspect.get_annotations(x)), None)
            if owner is None:
                continue
            meaning = _help_strings(owner).get(name, "")
            kinds = {_plain_type(typing.get_type_hints(x)[name]) for x in (base, owner)}
            if len(kinds) > 1 or _help_strings(base).get(name, meaning) != meaning:
                _log.warning(
                    "%s.%s is not a new setting: it sets rl_engine's own --%s (%s). If you mean "
                    "something else, rename it. To change only the default, keep the type and "
                    "give no help string",
                    base.__qualname__,
                    name,
                    name.replace("_", "-"),
                    meaning.rstrip(".") or f"of {owner.__name__}",
                )


def _help_strings(config: type) -> dict[str, str]:
    """Return the string under each field. A class that was made in memory has no source to read."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(config))).body[0]
    except (OSError, TypeError, SyntaxError):
        return {}
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


def _plain_type(hint: Any) -> Any:
    """Return a type without its `| None`, its choices or its length."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in _UNIONS:
        return _plain_type(args[0])
    return type(args[0]) if origin is Literal else (origin, args[:1]) if origin else hint


def _is_supported(hint: Any) -> bool:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in _UNIONS:
        return args[1:] == (type(None),) and _is_supported(args[0])
    if origin is tuple:
        return args[:1] in ((int,), (float,), (str,)) and set(args) <= {args[0], ...}
    return origin is Literal or hint in (bool, int, float, str)


def _conform(value: Any, hint: Any) -> Any:
    """Return `value` as the plain type `hint`, so that equal settings compare equal."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in _UNIONS:
        return None if value is None else _conform(value, args[0])
    if origin is Literal and value in args:
        return value
    if origin is tuple and isinstance(value, list | tuple):
        if args[-1] is ... or len(value) == len(args):
            return tuple(_conform(item, args[0]) for item in value)
    elif hint in (bool, str) and isinstance(value, hint):
        return value
    elif not isinstance(value, bool):
        if hint is int and isinstance(value, numbers.Integral):
            return int(value)
        if hint is float and isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
    raise TypeError


def _describe(hint: Any) -> str:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in _UNIONS:
        return f"{_describe(args[0])} or None"
    if origin is Literal:
        return "one of " + ", ".join(map(repr, args))
    if origin is tuple and args[0] is str:
        return "a list of strings"
    if origin is tuple:
        items = "integers" if args[0] is int else "finite numbers"
        return f"a list of {items}" if args[-1] is ... else f"{len(args)} {items}"
    return {int: "an integer", float: "a finite number", bool: "true or false", str: "text"}[hint]
