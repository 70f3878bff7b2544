"""Check a text or a chat, and convert messages to the one form that all chat templates take."""

import contextlib
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.data.cells import parse_literal, parse_object
from rl_engine.text_files import JSON

ROLES = ("user", "system", "assistant", "tool")
SUPPORTED = 'Only text and images are supported, and images only in "images" or in image parts'

_SHAREGPT_ROLES = {
    "user": "user",
    "human": "user",
    "system": "system",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function_response": "tool",
}
_OPENS_AS_JSON = re.compile(r"""\s*(?:\[\s*["']?)?\{\s*["']""")
_OPENS_AS_MESSAGES = re.compile(r"""\s*\[\s*["']?\{\s*["'](?:role|content|from)["']\s*:""")
_SPEAKER = re.compile(
    r"""["'](?:role|from)["']\s*:\s*["'](?:user|human|assistant|gpt|system|developer)["']""", re.I
)
_IMAGE_COLUMNS = frozenset({"image", "images"})
_MEDIA_COLUMNS = _IMAGE_COLUMNS | {"video", "videos", "audio", "audios"}
_IMAGE_KEYS = ("image", "image_url", "path", "url", "base64")
_MEDIA_WORD = re.compile("image|video|audio")
_MEDIA_FILE = re.compile(
    r"^(data:|https?://)|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|mov|avi|webm|wav|flac|ogg)$", re.I
)


def text_or_messages(value: Any, name: str, *, may_be_empty: bool = False) -> Any:
    """Return `value` as text, or as a list of messages. Errors call it `name`.

    A message's content is text, unless it has an image. Then it is a list of parts.
    """
    if isinstance(value, str) and "{" in value and _OPENS_AS_JSON.match(value):
        value = _chat_in_text(value, name)
    if isinstance(value, str):
        if not value.isascii():
            _check_encodable(value, f"the {name}")
    elif isinstance(value, (list, tuple)) or getattr(value, "ndim", None) == 1:
        given, value = value, []
        for number, message in enumerate(given, 1):
            value.append(message := _message(message, number, name))
            if "tool_calls" in message and _came_through_arrow(given):
                value[-1] = {key: without_nulls(item) for key, item in message.items()}
        may_be_empty = False
    else:
        raise UserError(f"the {name} must be text or a list of messages; got {value!r:.60}")
    if not value and not may_be_empty:
        raise UserError(f"the {name} is empty")
    return value


def tool_schemas(tools: Any) -> tuple[Any, bool]:
    """Return a `tools` cell as plain JSON schemas, and whether Arrow had added null keys to them.

    Anything else is returned as it is: some data has a column of this name for its rewards alone.
    """
    tools = _with_lists(parse_object(tools, '"tools"'))
    if not isinstance(tools, list):
        return [] if tools == "[]" else tools, False
    tools = [parse_object(tool, "a tool") for tool in tools]
    filled = _has_stray_null(tools)
    return without_nulls(tools) if filled else tools, filled


def without_nulls(value: Any) -> Any:
    """Return `value` without the keys, at any depth, whose value is null."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    value = _with_lists(value)
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def media_columns(columns: Any) -> list[str]:
    """Return those of `columns` in which TRL and verl look for images, video or sound."""
    return [column for column in columns if column.strip().lower() in _MEDIA_COLUMNS]


def image_columns(columns: Any) -> list[str]:
    """Return those of `columns` in which TRL looks for images."""
    return [column for column in columns if column.strip().lower() in _IMAGE_COLUMNS]


def holds_media(value: Any) -> bool:
    """Return whether a cell holds an image, a video or sound, or the name of one.

    Other text does not count, since `image` may also mean a container.
    """
    if isinstance(value, (list, tuple)):
        return any(map(holds_media, value))
    if isinstance(value, str):
        return bool(_MEDIA_FILE.search(value))
    return value is not None and not isinstance(value, (int, float))


def refuse_media(value: Any, column: str) -> None:
    if holds_media(value):
        raise UserError(f"{column!r} holds an image, a video or sound. {SUPPORTED}")


def text_of(content: Any) -> str:
    """Return the text in a message's content, without its images."""
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content or ""


def _chat_in_text(text: str, name: str) -> Any:
    """Parse `text` if it is a chat in JSON. Other text, and other JSON, is returned as it is."""
    if not (_OPENS_AS_MESSAGES.match(text) or _SPEAKER.search(text)):
        return text
    if (parsed := parse_literal(text)) is None:
        with contextlib.suppress(ValueError, RecursionError):
            JSON.raw_decode(text.lstrip())
            return text  # JSON and then prose, as in a question about it
        if text.lstrip()[0] == "[":
            raise UserError(f"the {name} starts like a chat in JSON but is not: {text!r:.80}")
    items = parsed if isinstance(parsed, list) else [parsed]
    if isinstance(parsed, dict) and isinstance(parsed.get("messages"), list):
        items = parsed["messages"]
    return parsed if any(map(_is_message, items)) else text


def _is_message(value: Any) -> bool:
    if isinstance(value, str):
        value = parse_literal(value)
    if not isinstance(value, dict):
        return False
    if "role" in value:
        return "content" in value or "tool_calls" in value
    return "value" in value and str(value.get("from")).lower() in _SHAREGPT_ROLES


def _from_sharegpt(turn: Mapping[str, Any], name: str) -> dict[str, Any]:
    message = dict(turn)
    speaker, said = str(message.pop("from")).lower(), message.pop("value", None)
    if speaker not in _SHAREGPT_ROLES:
        raise UserError(f"{name} is from {turn['from']!r:.60}; expected human, gpt, system or tool")
    message |= {"role": _SHAREGPT_ROLES[speaker], "content": said}
    if speaker == "function_call":
        calls = parse_object(said, name)
        calls = calls if isinstance(calls, list) else [calls]
        if not all(isinstance(call, Mapping) and "name" in call for call in calls):
            raise UserError(f'{name} must be a call with "name" and "arguments"; got {said!r:.60}')
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        message["content"] = None
    return message


def _came_through_arrow(messages: Any) -> bool:
    """Return whether a chat came through Arrow, which gives each object every key of the others.

    If it did not, a null among a call's arguments is intended.
    """
    nulls = (isinstance(m, Mapping) and m.get("tool_calls", ()) is None for m in messages)
    return hasattr(messages, "ndim") or any(nulls)


def _has_stray_null(schema: Any) -> bool:
    """Return whether there is a null where no JSON schema can have one."""
    if isinstance(schema, Mapping):
        kept = (item for key, item in schema.items() if key not in ("default", "const", "examples"))
        return any(item is None or _has_stray_null(item) for item in kept)
    return isinstance(schema, list) and any(map(_has_stray_null, schema))


def _with_lists(value: Any) -> Any:
    """Convert the tuples and arrays in `value`, which a DataFrame's cells have, to lists."""
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_with_lists(item) for item in value] if isinstance(value, (list, tuple)) else value


def _message(message: Any, number: int, column: str) -> dict[str, Any]:
    """Check one message, and return it in the standard form."""
    if (
        type(message) is dict
        and len(message) == 2
        and type(content := message.get("content")) is str
        and message.get("role") in ROLES
        and content.isascii()
    ):
        return message
    name = f"message {number} of the {column}"
    message = _with_lists(parse_object(message, name))
    if isinstance(message, Mapping) and message.get("role") is None and "from" in message:
        message = _from_sharegpt(message, name)
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise UserError(
            f'{name} must be like {{"role": "user", "content": "..."}}; got {message!r:.60}'
        )
    if role not in ROLES:
        # A chat template would silently drop a misspelt role, or print it as it is.
        meant = re.sub(r"\W", "", unicodedata.normalize("NFKC", role)).lower()
        if meant in ROLES:
            raise UserError(f"{name} has the role {role!r:.60}; chat templates expect {meant!r}")
    for key in media_columns(key for key in message if isinstance(key, str)):
        refuse_media(message[key], key)
    # A table gives each message every key that any has, and templates ask `"tool_calls" in m`.
    message = {key: item for key, item in message.items() if item is not None}
    if "tool_calls" in message:
        message["tool_calls"] = parse_object(message["tool_calls"], f"tool_calls in {name}")
    content = message.setdefault("content", None)
    if isinstance(content, (list, tuple)):
        parts = [_part(part, name) for part in content]
        content = text_of(parts)
        message["content"] = parts if any(x["type"] == "image" for x in parts) else content
    if isinstance(content, str):
        _check_encodable(content, name)
    elif content is not None or not message.get("tool_calls"):
        raise UserError(f'{name} must have text as its "content"; got {content!r:.60}')
    return message


def _part(part: Any, name: str) -> dict[str, Any]:
    """Return a part as text, as an image, or as a placeholder for one of the row's images."""
    if isinstance(part, Mapping):
        given = {key: item for key, item in part.items() if item is not None}
        kind = given.get("type", "image" if "image" in given else "text")
        if kind in ("image", "image_url", "input_image"):
            images = (given[key] for key in _IMAGE_KEYS if given.get(key, "") != "")
            own = next(({"image": image} for image in images), None)
            return {"type": "image"} | (own or _index(given.get("index"), name))
        if medium := _MEDIA_WORD.search(" ".join(map(str, [kind, *given]))):
            raise UserError(f"{name} holds {medium[0]} content in a {kind} part. {SUPPORTED}")
        if isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
    raise UserError(
        f'{name} must have text, or parts like {{"type": "text", "text": "..."}}, as its '
        f'"content"; got the part {part!r:.60}'
    )


def _index(index: Any, name: str) -> dict[str, int]:
    """Return which of the row's images a placeholder names, if any. pandas makes it a float."""
    if index is None or index != index:
        return {}
    if type(index) not in (int, float) or index % 1 or index < 0:
        raise UserError(f'an image\'s "index" in {name} must be 0, 1, 2...; got {index!r:.60}')
    return {"index": int(index)}


def _check_encodable(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{name} holds half of a character ({text[error.start]!a}), which no tokenizer accepts"
        ) from None
