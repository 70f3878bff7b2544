"""Wrap a function as a tool: derive its schema, and check the arguments that a model wrote."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.llm.data.chat_template.calls import value_of

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class BadArgumentsError(Exception):
    """The model called a tool with the wrong arguments. The message is shown to the model."""


class Tool:
    """A function that the model may call.

    With `method`, a call goes to that method of the sample's own environment.
    """

    def __init__(self, function: Any, method: str | None = None) -> None:
        if not callable(function) or inspect.isclass(function):
            raise UserError(f"a tool must be a function or a callable object; got {function!r:.80}")
        self.function, self.method = function, method
        self._inner, fixed = function, set[str]()
        while isinstance(self._inner, functools.partial):
            secrets.remember(self._inner.keywords)
            fixed |= self._inner.keywords.keys()
            self._inner = self._inner.func
        default = getattr(self._inner, "__name__", type(self._inner).__name__)
        self.name: str = method or getattr(function, "__name__", default)
        if self.name == "<lambda>":
            raise UserError("a tool needs a name for the model to call; define it with def")
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise UserError(f"tool {self.name!r} has no signature; wrap it in a def") from None
        # The model may not change what a partial has fixed, such as a key or a folder.
        self._fixed = fixed
        self._parameters = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind not in VARIADIC and name not in fixed
        }
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        if any(p.kind is p.POSITIONAL_ONLY for p in self._parameters.values()):
            raise UserError(f"tool {self.name!r} must take its arguments by keyword")

    @functools.cached_property
    def schema(self) -> dict[str, Any]:
        """The JSON schema that transformers derives, as in TRL, or else one from the signature."""
        with suppress(Exception):
            schema = _derive(self.function)
            if schema["function"]["parameters"]["properties"].keys() == self._parameters.keys():
                schema["function"]["name"] = self.name
                return schema
        properties = {name: self._type_of(p) for name, p in self._parameters.items()}
        parameters = {"type": "object", "properties": properties, "required": self._required}
        text = inspect.getdoc(self._inner) or ""
        function = {"name": self.name, "description": text, "parameters": parameters}
        return {"type": "function", "function": function}

    def checked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Check a call's arguments, and convert each to the type in the schema."""
        if missing := [name for name in self._required if name not in arguments]:
            raise BadArgumentsError(f"{self.name} needs the argument {missing[0]}")
        properties = self.schema["function"]["parameters"]["properties"]
        keywords = dict(arguments)
        for name, value in arguments.items():
            if name not in self._parameters:
                if not self._takes_any or name in self._fixed:
                    takes = ", ".join(self._parameters) or "none"
                    raise BadArgumentsError(f"{self.name} has no argument {name}; it takes {takes}")
            elif value is not None or self._parameters[name].default is not None:
                try:
                    keywords[name] = _coerce(value, properties[name])
                except ValueError:
                    wanted = {k: v for k, v in properties[name].items() if k != "description"}
                    raise BadArgumentsError(f"{name} must fit {json.dumps(wanted)}") from None
        return keywords

    @property
    def _required(self) -> list[str]:
        return [name for name, p in self._parameters.items() if p.default is p.empty]

    def _type_of(self, parameter: inspect.Parameter) -> dict[str, Any]:
        def probe(value: Any) -> None: ...

        # Some templates fail on a parameter that has no description.
        found: dict[str, Any] = {"description": ""}
        with suppress(Exception):  # no hint, or one that JSON cannot express
            probe.__doc__ = "Probe.\n\nArgs:\n    value: Any."
            probe.__annotations__ = {"value": parameter.annotation}
            scope = getattr(inspect.unwrap(self._inner), "__globals__", None)
            probe.__annotations__ = typing.get_type_hints(probe, scope)
            found = _derive(probe)["function"]["parameters"]["properties"]["value"] | found
        return found


def _derive(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    return get_json_schema(function)


def _coerce(value: Any, schema: Mapping[str, Any]) -> Any:
    """Convert `value` to fit `schema` (7 for "7" or 7.0, "7" for 7), or raise ValueError."""
    readings = [value]
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            readings.append(value_of(value))
    elif type(value) in (int, float):
        readings.append(str(value))
    readings += [int(x) for x in readings if isinstance(x, float) and x.is_integer()]
    for reading in readings:
        if reading is None and schema.get("nullable"):
            return None
        for option in schema.get("anyOf", [schema]):
            with suppress(ValueError):
                return _check_value(reading, option)
    raise ValueError


def _check_value(value: Any, schema: Mapping[str, Any]) -> Any:
    names = schema.get("type", [])
    names = [names] if isinstance(names, str) else names
    if names and not any(type(value) in _TYPES.get(name, ()) for name in names):
        raise ValueError
    if value not in schema.get("enum", [value]):
        raise ValueError
    if isinstance(value, list) and (each := schema.get("prefixItems")):
        return [_coerce(*pair) for pair in zip(value, each, strict=True)]
    if isinstance(value, list) and (items := schema.get("items")):
        return [_coerce(item, items) for item in value]
    if isinstance(value, dict) and (items := schema.get("additionalProperties")):
        return {key: _coerce(item, items) for key, item in value.items()}
    return value
