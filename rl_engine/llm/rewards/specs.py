"""Load the reward that a spec names: a user's function, a built-in or a model.

Arguments follow the name, as in `regex("\\d+", full=true)`. They are text, never code.
"""

import ast
import functools
import inspect
import os
import re
import textwrap
import types
import typing
from collections.abc import Callable
from typing import Any

from rl_engine import secrets, user_code
from rl_engine.errors import UserError
from rl_engine.llm.rewards.builtin import ExactMatch, Length, MathAnswer, Regex, arithmetic
from rl_engine.llm.rewards.classifier import Classifier
from rl_engine.llm.rewards.functions import TRL_ARGUMENTS, VERL_ARGUMENTS

_BUILT_IN: dict[str, Callable[..., Any]] = {
    "exact_match": ExactMatch,
    "regex": Regex,
    "length": Length,
    "math": MathAnswer,
    "classifier": Classifier,
}
_TASK_REWARDS = {"arithmetic": arithmetic}
_GIVEN_TO_REWARDS = {
    *TRL_ARGUMENTS,
    *VERL_ARGUMENTS,
    *VERL_ARGUMENTS.values(),
    "turn_ranges",
    "environments",
}
# A quote ends a value only before a comma or the end, so a pattern needs no escapes of ours.
_ARGUMENT = re.compile(r"""\s*(?:(\w+)\s*=\s*)?(?:r?(["'])(.*?)\2|([^,"']+?))\s*(?:,|\Z)""", re.S)
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def load_reward(spec: str) -> Callable[..., Any]:
    """Load the function for `file.py:name`, `module:name`, a built-in's name or a model's."""
    secrets.remember(spec)
    head, text = _split(spec)
    if head in _BUILT_IN:
        function = _BUILT_IN[head]
    else:
        function = (
            _TASK_REWARDS[head] if head in _TASK_REWARDS else user_code.load_object(head, "reward")
        )
        if text is None and not inspect.isclass(function) and not _returns_function(function):
            return function
    try:
        is_factory = inspect.isclass(function) or _is_factory(function, text or "")
        positional, keywords = _parse_arguments(
            function, text or "", is_factory, head not in _BUILT_IN
        )
        given = functools.partial(function, *positional, **keywords)
        if not is_factory:
            return given
        if not callable(made := given()):
            raise UserError(
                "it takes no completions, so it was called as a factory, but it returned "
                f"{type(made).__name__} and not a function"
            )
        return made
    except Exception as error:
        cause = error if isinstance(error, UserError) else f"it raised {user_code.describe(error)}"
        raise UserError(f"reward {secrets.starred(spec)}: {cause}") from error


def absolute_spec(spec: str) -> str:
    """Return `spec` in a form that means the same from any working directory."""
    head, text = _split(spec)
    if head == "classifier":
        text = _ARGUMENT.sub(_with_absolute_folder, text or "")
    elif user_code.is_spec(head):
        head = user_code.absolute_spec(head)
    return f"{head}({text})" if text is not None else head


def _split(spec: str) -> tuple[str, str | None]:
    """Split a spec into what it names and the text of its arguments."""
    head, text = user_code.split_call(spec)
    if head in _BUILT_IN or head in _TASK_REWARDS or user_code.is_spec(head):
        return head, text
    is_model = re.fullmatch(r"[\w.-]+/[\w.-]+", spec) and not spec.endswith(".py")
    if is_model or os.path.isfile(os.path.join(os.path.expanduser(spec), "config.json")):
        return "classifier", f'"{spec}"'
    raise UserError(
        f"reward {secrets.starred(spec)!r} must be file.py:function, module:function, a reward "
        f"model's name or folder, or a built-in reward ({', '.join([*_BUILT_IN, *_TASK_REWARDS])})"
    )


def _with_absolute_folder(argument: re.Match[str]) -> str:
    key, value = argument[1], argument[4] or argument[3]
    folder = os.path.expanduser(value)
    if key not in (None, "model", "tokenizer") or not os.path.isdir(folder):
        return argument[0]
    named = f"{key}=" if key else ""
    comma = "," if argument[0].endswith(",") else ""
    return f'{named}"{os.path.abspath(folder)}"{comma}'


def _is_factory(function: Callable[..., Any], text: str) -> bool:
    """Return whether a function makes a reward: given these arguments, it needs no sample."""
    parameters = inspect.signature(function).parameters
    if _returns_function(function):
        return True
    if parameters.keys() & _GIVEN_TO_REWARDS:
        return False
    names = [argument[1] for argument in _ARGUMENT.finditer(text)]
    left = [p for p in list(parameters.values())[names.count(None) :] if p.name not in names]
    return all(p.default is not p.empty or p.kind is p.VAR_POSITIONAL for p in left)


def _returns_function(function: Callable[..., Any]) -> bool:
    """Return whether its annotation or its last statement shows that it returns a function."""
    if "Callable" in str(getattr(function, "__annotations__", {}).get("return")):
        return True
    try:
        *_, last = body = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].body  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError, AttributeError):
        return False
    returned = last.value if isinstance(last, ast.Return) else None
    defined = {x.name for x in body if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef)}
    return isinstance(returned, ast.Lambda) or getattr(returned, "id", None) in defined


def _parse_arguments(
    function: Callable[..., Any], text: str, is_factory: bool, reads_variables: bool
) -> tuple[list[Any], dict[str, Any]]:
    """Parse the arguments in `text`. Only a factory takes positional ones."""
    signature = inspect.signature(function)
    names = list(signature.parameters)
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    place = 0
    while text[place:].strip():
        if not (argument := _ARGUMENT.match(text, place)):
            rest = secrets.starred(text[place:])
            raise UserError(f"cannot read the arguments from {rest!r:.60}. Check the quotes")
        key, quote, quoted, bare = argument.groups()
        if key is None and (keywords or not is_factory):
            raise UserError(
                f"{quoted or bare!r} needs a name, as in name=value. Quote a value that has a comma"
            )
        name = key or (names[len(positional)] if len(positional) < len(names) else "")
        written = quoted if quote else bare
        written = user_code.with_variables(written) if reads_variables else written
        if secrets.is_secret(name, written):
            secrets.remember_value(name, written)
        value = written if quote else _value(written, name, signature.parameters.get(name))
        if key:
            keywords[key] = value
        else:
            positional.append(value)
        place = argument.end()
    try:
        (signature.bind if is_factory else signature.bind_partial)(*positional, **keywords)
    except TypeError as error:
        raise UserError(f"{error}. Its arguments are: {', '.join(names)}") from None
    return positional, keywords


def _value(bare: str, name: str, parameter: inspect.Parameter | None) -> Any:
    """Parse an unquoted value as a number or a boolean, unless the parameter takes text."""
    kind = parameter.annotation if parameter else None
    kinds = typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)
    word = _WORDS.get(bare.lower(), bare)
    if str in kinds:
        return None if word is None and type(None) in kinds else bare
    if kind is bool and not isinstance(word, bool):
        raise UserError(f"{name} must be true or false; got {bare!r}")
    for number in (int, float):
        try:
            return number(bare)
        except ValueError:
            continue
    return word
