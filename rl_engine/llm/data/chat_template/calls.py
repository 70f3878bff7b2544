"""Parse tool calls in the formats that models write. The text is never evaluated as code."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

_BARE = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*'
    r'"(?:parameters|arguments)"\s*:'
)
_GAP = re.compile(r"[\s;]*")
_UNESCAPED = re.compile(r"""(\w=)(['"])(.*?)\2(?=, \w+=|\)(?:, [\w.-]+\(|\]\s*$))""", re.DOTALL)
_STRING_OR_NONE = re.compile(
    r'(?P<string><\|"\|>.*?<\|"\|>|"(?:\\.|[^"\\])*")|\bNone(?=\s*[,\]}])', re.DOTALL
)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_MAX_DEPTH = 32
_FORM = 'a tool call must be a JSON object with "name" and "arguments"'
UNREADABLE = "the tool call could not be read"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


class Call(NamedTuple):
    """A tool call that was parsed."""

    name: str
    arguments: dict[str, Any]


class Malformed(NamedTuple):
    """A tool call that could not be parsed, with the reason to tell the model."""

    problem: str


Schemas = Sequence[Mapping[str, Any]] | None
_Reader = Callable[[re.Match[str], Schemas], tuple[list[Call], int]]


class _Form(NamedTuple):
    """One family of models' format for tool calls."""

    start: str
    """A pattern for the start of a call. Text that has it counts as a call, readable or not."""
    bodies: Sequence[tuple[str, _Reader]]
    """For each syntax of the body: the pattern that begins it, and the function that reads on."""
    end: str = ""
    """A pattern for the markup that may follow."""


def _json_calls(head: re.Match[str], _: Schemas) -> tuple[list[Call], int]:
    """Read JSON objects that each hold a name and arguments, or a list of them."""
    text, at = head.string, head.end()
    calls: list[Call] = []
    while not calls or _BARE.match(text, _after_gap(text, at)):
        value, at = JSON.raw_decode(text, _after_gap(text, at))
        calls += map(_call, value if isinstance(value, list) and value else [value])
    return calls, at


def _json_arguments(head: re.Match[str], _: Schemas) -> tuple[list[Call], int]:
    """Read the arguments as JSON, after a head that holds the name."""
    arguments, at = JSON.raw_decode(head.string, _after_gap(head.string, head.end()))
    return [_call({"name": head["name"], "arguments": arguments})], at


def _python_calls(head: re.Match[str], _: Schemas) -> tuple[list[Call], int]:
    """Read calls such as `f(a=1)`, in a list or one on each line."""
    try:
        module = _syntax(head["body"], "exec")
    except ValueError:  # LFM2.5's first templates escape no quote or line break in a string.
        module = _syntax(_UNESCAPED.sub(lambda m: m[1] + repr(m[3]), head["body"]), "exec")
    calls = []
    for statement in module.body:
        value = statement.value if isinstance(statement, ast.Expr) else statement
        for node in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
            if not isinstance(node, ast.Call) or node.args or not all(k.arg for k in node.keywords):
                raise ValueError("a tool call must be like name(argument=value)")
            arguments = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
            calls.append(_call({"name": ast.unparse(node.func), "arguments": arguments}))
    if not calls:
        raise ValueError(UNREADABLE)
    return calls, head.end()


def _gemma_arguments(head: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
    """Read Gemma's JSON, which has bare keys, quotes of its own and `None` for null."""
    body = _STRING_OR_NONE.sub(lambda found: found["string"] or "null", head["body"])
    options = {"unquoted_keys": True, "string_delims": [['<|"|>'] * 2]}
    return _parsed("json", options, head["name"], body, tools), head.end()


def _parsed(content: str, options: Any, name: str, body: str, tools: Schemas) -> list[Call]:
    """Read arguments with transformers' response parser, which types them by the tool's schema."""
    from transformers.utils.chat_parsing import parse_response

    if "tag_pattern" in options and re.sub(options["tag_pattern"], "", body, flags=re.S).strip():
        raise ValueError(UNREADABLE)  # Otherwise the tool would run without a misspelt argument.
    transform = {"function": {"name": name, "arguments": "{content}"}}
    field = {"content": content, "content_args": options, "transform": transform}
    spec = {"start_anchor": "\0", "fields": {"call": field}}
    try:
        found = parse_response(body, spec, prefix="", tools=[dict(tool) for tool in tools or ()])
    except (ValueError, KeyError):
        raise ValueError(UNREADABLE) from None
    return [_call(found.get("call") or {"name": name})]


def _tags(pattern: str) -> _Reader:
    """Make a reader of arguments in tags. `pattern` has the groups `key` and `value`."""

    def read(head: re.Match[str], tools: Schemas) -> tuple[list[Call], int]:
        options = {"tag_pattern": pattern}
        return _parsed("xml-inline", options, head["name"].strip(), head["body"], tools), head.end()

    return read


def _until(closing: str, opening: str) -> str:
    """Make a pattern for a call's body, which must not run on into the next call."""
    return rf"(?P<body>(?:(?!{opening}).)*?){closing}"


_NAME = r"(?P<name>[\w.-]+)"
_BAR, _LOW = "\uff5c", "\u2581"  # DeepSeek's markers have these for | and _
_DEEPSEEK = f"<{_BAR}tool{_LOW}%s{_BAR}>"
_INVOKE = f"(?:{_BAR}DSML{_BAR} ?|atem:)"
_FORMS = (
    _Form(
        r"<tool_call>",
        [
            (  # Qwen3-Coder
                r"\s*<function=(?P<name>[^>\n]+)>" + _until("</function>", "<function="),
                _tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
            ),
            (  # GLM, Laguna
                rf"\s*{_NAME}\s*(?=<arg_key>|</tool_call>)"
                + _until("(?=</tool_call>)", "<tool_call>"),
                _tags(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
            ),
            ("", _json_calls),  # Hermes, Qwen
        ],
        "</tool_call>",
    ),
    _Form(rf"\A(?={_BARE.pattern})|<\|python_tag\|>", [("", _json_calls)]),  # Llama
    _Form(  # Mistral
        r"\[TOOL_CALLS\]",
        [(rf"\s*{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", _json_arguments), ("", _json_calls)],
    ),
    _Form(  # gpt-oss, which names the tool before or after the channel
        r"(?:<\|channel\|>\w+ )?to=functions\.",
        [(rf"{_NAME}[^{{}}]{{0,80}}?<\|message\|>", _json_arguments)],
    ),
    _Form(  # Gemma 4
        r"<\|tool_call>",
        [(rf"\s*call:{_NAME}" + _until(r"<tool_call\|>", r"<\|tool_call>"), _gemma_arguments)],
    ),
    _Form(  # OLMo 3
        "<function_calls>", [(_until("</function_calls>", "<function_calls>"), _python_calls)]
    ),
    _Form(  # LFM2
        r"<\|tool_call_start\|>",
        [
            (r"(?=\s*\[?\s*\{)", _json_calls),
            (_until(r"<\|tool_call_end\|>", r"<\|tool_call_start\|>"), _python_calls),
        ],
        r"<\|tool_call_end\|>",
    ),
    _Form(  # DeepSeek-V3 and V3.1
        _DEEPSEEK % f"calls?{_LOW}begin" + rf"(?:\s*{_DEEPSEEK % f'call{_LOW}begin'})?",
        [
            (rf"function{_DEEPSEEK % 'sep'}{_NAME}\s*```json", _json_arguments),
            (_NAME + _DEEPSEEK % "sep", _json_arguments),
        ],
        rf"(?:```)?(?:\s*{_DEEPSEEK % f'calls?{_LOW}end'})*",
    ),
    _Form(  # DeepSeek-V4, Muse
        rf"(?:to=[\w.-]+<\|message\|>)?<{_INVOKE}\w*calls>(?:\s*<{_INVOKE}invoke)?|<{_INVOKE}invoke",
        [
            (
                rf' name="{_NAME}">' + _until(f"</{_INVOKE}invoke>", f"<{_INVOKE}invoke"),
                _tags(
                    rf'<{_INVOKE}parameter name="(?P<key>[^"]+)"[^>]*>'
                    rf"(?P<value>.*?)</{_INVOKE}parameter>"
                ),
            )
        ],
        rf"</{_INVOKE}\w*calls>",
    ),
    _Form(  # MiniCPM
        '<function name="',
        [
            (
                rf'{_NAME}">' + _until("</function>", '<function name="'),
                _tags(
                    r'<param name="(?P<key>[^"]+)">(?P<raw><!\[CDATA\[)?'
                    r"(?P<value>.*?)(?(raw)\]\]>)</param>"
                ),
            )
        ],
    ),
    _Form(r"(?<![\w.-])[\w.-]*<\|content_invoke_tool_json\|>", [("", _json_calls)]),  # Inkling
)
START = "|".join(f"(?P<form{i}>{form.start})" for i, form in enumerate(_FORMS))
"""A pattern for the start of a call in any form."""


def read_calls(start: re.Match[str], tools: Schemas) -> tuple[list[Call | Malformed], int | None]:
    """Return the calls at a match of `START`, and where they end, or None if they are malformed."""
    form, text = _FORMS[int(str(start.lastgroup).removeprefix("form"))], start.string
    for pattern, read in form.bodies:
        if head := re.compile(pattern, re.DOTALL).match(text, start.end()):
            try:
                calls, end = read(head, tools)
            except (ValueError, RecursionError) as error:
                return [Malformed(_problem(error))], None
            end = _after_gap(text, end)
            closing = re.compile(form.end).match(text, end)
            return [*calls], closing.end() if closing else end
    return [Malformed(UNREADABLE)], None


def calls_of(message: Mapping[str, Any]) -> list[Call | Malformed]:
    """Return the calls in a message from a tokenizer's own response parser."""
    calls: list[Call | Malformed] = []
    listed = message.get("tool_calls") or []
    for item in listed if isinstance(listed, list) else [listed]:
        try:
            calls.append(_call(item))
        except (ValueError, RecursionError) as error:
            calls.append(Malformed(_problem(error)))
    return calls


def value_of(text: str) -> Any:
    """Parse an argument that is written as JSON or as a Python literal, or raise ValueError."""
    try:
        return JSON.decode(text)
    except ValueError:
        return _literal(_syntax(text, "eval").body)


def _syntax(source: str, mode: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # about escapes such as \d
            return ast.parse(source.strip(), mode=mode)
    except (SyntaxError, MemoryError):
        raise ValueError(UNREADABLE) from None


def _literal(node: ast.AST | None) -> Any:
    """Return the JSON value of a syntax node, in Python's spelling or in JSON's."""
    if isinstance(node, ast.Name) and node.id in _JSON_WORDS:
        return _JSON_WORDS[node.id]
    if isinstance(node, ast.List | ast.Tuple):
        return [_literal(item) for item in node.elts]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(_literal(key)): _literal(value) for key, value in pairs}
    if isinstance(node, ast.Constant | ast.UnaryOp):
        value = ast.literal_eval(node)
        if isinstance(value, str | int | float | None):
            return value
    raise ValueError("an argument must be a string, a number, a list or a dict")


def _call(value: Any) -> Call:
    if isinstance(value, Mapping) and isinstance(value.get("function"), Mapping):
        value = value["function"]
    if not isinstance(value, Mapping) or not isinstance(value.get("name"), str):
        raise ValueError(_FORM)
    arguments = next((value[k] for k in ("arguments", "parameters", "args") if k in value), None)
    if isinstance(arguments, str):  # OpenAI's form
        arguments = JSON.decode(arguments)
    if not isinstance(arguments, dict | None):
        raise ValueError(_FORM)
    _check_loggable(arguments, _MAX_DEPTH)
    return Call(value["name"], arguments or {})


def _check_loggable(value: Any, depth_left: int) -> None:
    """Raise unless `value` can later be copied and logged as JSON, by code that recurses too."""
    if depth_left < 0:
        raise RecursionError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_loggable(item, depth_left - 1)
    elif isinstance(value, int | float):
        # This refuses an infinity, and an integer too long to print.
        JSON.decode(json.dumps(value))


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"the tool call is not valid JSON: {error.msg}"
    return "the tool call is nested too deeply" if isinstance(error, RecursionError) else str(error)
