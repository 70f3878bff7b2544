"""Keeps keys and passwords out of run folders, trackers and messages.

A secret is recognised by its argument's name (`api_key=...`), by its form (`sk-...`) or by its
place in a URL. What is stored in its place is a reference, `${NAME}`, to an environment variable.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

REFERENCE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")

_SECRET_NAME = re.compile(
    r"(api|access|secret|private|auth|licen[cs]e|subscription)[_-]?(key|token)$|^(hf_)?token$"
    r"|secret$|passw(or)?d|passphrase|(^|_)(pwd|pass|auth)$|credential|authorization|bearer|cookie",
    re.IGNORECASE,
)
# These names are also used for columns and vocabulary: `key=answer`, `stop_token=END`.
_DOUBTFUL_NAME = re.compile(r"(key|token)$", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[a-z_]{1,19}\d?|[A-Z][a-z]*|[A-Z]{1,7}|[\d.]{1,7}|.*[^\w./+=:-].*", re.S)
# Each has a name and a value. They only look ahead, so that one within another is found too.
_NAMED_VALUES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r'(?="([\w-]+)"\s*:\s*"((?:[^"\\]|\\.)*)")',  # JSON
        r"(?='([\w-]+)'\s*:\s*'((?:[^'\\]|\\.)*)')",  # a Python dict
        r"""(?=["']([\w-]+)["']\s*:\s*(\d+)\s*[,}])""",  # a number in either
        r"""(?<=[?&])(?=([\w-]+)=([^\s&"',)\\]+))""",  # a URL's query
        r"""(?<![\w?&-])(?=(\w+)\s*=\s*r?(?:"(.*?)"|'(.*?)')\s*(?:[,)]|\Z))""",  # quoted arguments
        r"""(?<![\w?&-])(?=(\w+)\s*=\s*(?!r["'])([^,"'\s][^,"']*?)\s*(?:[,"']|\)?\Z))""",  # others
    )
]
_KNOWN_FORM = re.compile(
    r"""(?:(?<=["'=(,])|(?<=[,=] )|^)(sk-[\w-]+|(?:hf|gh[pousr]|gsk)_[A-Za-z0-9]{20,}"""
    r"|xox[a-z]-[\w-]+|AKIA[A-Z0-9]{16}|AIza[\w-]{30,})"
)
_URL_PASSWORD = re.compile(r"""://[^\s/:@"']*:([^\s/"']+)@""")
_NOT_SECRET = {"", "***", "none", "null", "true", "false"}
_SHORTEST = 4  # A shorter secret is hidden only where it is named, since it may be anything else.

_seen: dict[str, str] = {}  # each secret that this process was given, and its argument's name


def is_secret(name: str, value: str) -> bool:
    if value.lower() in _NOT_SECRET or value[0] == "<" or REFERENCE.search(value):
        return False
    if _SECRET_NAME.search(name):
        return True
    return bool(_DOUBTFUL_NAME.search(name)) and not _PLAIN_WORD.fullmatch(value)


def remember(text: str) -> None:
    """Note the secrets in `text`, so that they are also hidden where they appear with no name."""
    for start, end, name in _named(text):
        remember_value(name, text[start:end])


def remember_value(name: str, secret: str) -> None:
    if len(secret) >= _SHORTEST:
        _seen.setdefault(secret, name)


def conceal(value: Any) -> Any:
    """Return text, or lists and dicts of it, with a reference in place of each secret.

    The reference names the environment variable that holds the secret now, if one does, and
    otherwise `RL_ENGINE_SECRET_` followed by the argument's name.
    """
    variables: dict[str, str] = {}

    def reference(name: str, secret: str) -> str:
        if secret not in variables:
            variables[secret] = _variable_holding(secret) or _unused(name, {*variables.values()})
        return f"${{{variables[secret]}}}"

    def walk(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: walk(x) for key, x in item.items()}
        if isinstance(item, list | tuple):
            return [walk(x) for x in item]
        if not isinstance(item, str):
            return item
        return _replace(item, reference, r"""(?<=["'=(, ]){}(?=["',) ])""")

    return walk(value)


def same(first: Any, second: Any) -> bool:
    """Whether two settings are equal apart from their secrets."""
    one, other = (REFERENCE.sub("", json.dumps(conceal(x))) for x in (first, second))
    return first == second or one == other


def scrub(text: str) -> str:
    """Return a message with stars in place of the secrets that this process was given."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text


def starred(text: str) -> str:
    """Return a setting or a flag's value with stars in place of its secrets."""
    remember(text)
    return scrub(_replace(text, lambda *_: "***", None))


def _named(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each secret starts and ends, and its name."""
    for match in (match for pattern in _NAMED_VALUES for match in pattern.finditer(text)):
        group = match.lastindex or 2
        if is_secret(match[1], match[group]):
            yield *match.span(group), match[1]
    for pattern, name in ((_KNOWN_FORM, "key"), (_URL_PASSWORD, "password")):
        for match in pattern.finditer(text):
            if is_secret("secret", match[1]):
                yield *match.span(1), name


def _replace(text: str, substitute: Callable[[str, str], str], whole: str | None) -> str:
    """`whole` is the pattern within which a secret that was seen elsewhere counts as one here."""
    spans = list(_named(text))
    for secret, name in _seen.items() if whole else ():
        spans += [
            (*m.span(), name) for m in re.finditer(str(whole).format(re.escape(secret)), text)
        ]
    pieces, done = [], 0
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done:
            new = substitute(name, text[start:end])
            is_json_number = text[:start].rstrip().endswith('":')
            pieces += [text[done:start], f'"{new}"' if is_json_number else new]
            done = end
    return "".join([*pieces, text[done:]])


def _variable_holding(secret: str) -> str | None:
    holders = [name for name, value in os.environ.items() if value == secret]
    fitting = [x for x in holders if REFERENCE.fullmatch(f"${{{x}}}")]
    return min((x for x in fitting if len(secret) >= 8 or is_secret(x, "a-1")), default=None)


def _unused(name: str, taken: set[str]) -> str:
    base = "RL_ENGINE_SECRET_" + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    return next(x for n in range(1, len(taken) + 2) if (x := base + f"_{n}" * (n > 1)) not in taken)
