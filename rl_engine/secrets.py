"""Keeps keys and passwords out of run folders, trackers and messages.

A secret is recognised by its argument's name (`api_key=...`), by its form (`sk-...`) or by its
place in a URL. A run stores a reference to an environment variable, `${NAME}`, in its place.

A store's URL is concealed as soon as it is read, so settings, messages and `config.json` only ever
hold stars for its password. This module remembers the original for the database client.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

REFERENCE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")
OWN_VARIABLES = "RL_ENGINE_SECRET_"
STARS = "***"

_SECRET_NAME = re.compile(
    r"(api|access|secret|private|auth|licen[cs]e|subscription|session|client|service|bot|hf|github"
    r"|openai|anthropic|azure|aws|google|gemini|wandb)[_-]?(key|token)|^token$|secret$|passw(or)?d"
    r"|passphrase|(^|_)(pwd|pass|auth)$|^cookies?$|credential|authorization|bearer",
    re.IGNORECASE,
)
# These names are also used for columns and vocabulary, so plain words are not secret there:
# `key=answer`, `obs_key=rgb.front`, `stop_token=END`.
_DOUBTFUL_NAME = re.compile(r"(key|token)s?(_\d+)?$", re.IGNORECASE)
_WORD = (
    r"(?:(?:[A-Z]?[a-z]{2,15}|[A-Z]{1,7}(?![A-Z])|[a-z](?![A-Za-z]))(?:[A-Z][a-z]{2,15})*\d?"
    r"|\d{1,4})"
)
_WORDS = re.compile(rf"\W*(?:{_WORD}(?:[_./: -]{{1,2}}{_WORD})*\W*)?")
# Each pattern captures a name and a value. They are lookaheads, so that nested ones are found too.
_ARGUMENTS = (
    r"""(?<=[?&])(?=([\w-]+)=([^\s&"',)\\]+))""",  # a URL's query
    r"""(?<![\w?&-])(?=(\w+)\s*=\s*r?(?:"(.*?)"|'(.*?)')\s*(?:[,)]|\Z))""",  # quoted
    r"""(?<![\w?&-])(?=(\w+)\s*=\s*(?!r["'])([^,"'\s][^,"']*?)\s*(?:[,"']|\)?\Z))""",  # bare
)
# For messages, which may quote text that is not well formed.
_ANY_PAIR = (
    r"""(?<![\w-])(?=([\w-]+)\\?["']?\s*[:=][\s\[]*"""
    r"""(?:\\?"([^"]*)"|'([^']*)'|([^\s"',)}$]+)))"""
)
_FORMS = {
    "key": r"(?<![\w/.-])(sk-[\w-]+|(?:hf|gh[pousr]|gsk)_[A-Za-z0-9]{20,}|xox[a-z]-[\w-]+"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{30,})",
    "token": r"""\bBearer ([^\s"',)]+)|://([^\s/:@"']{8,})@""",
    "password": r"""://[^\s/:@"']*:(?!\d+/)([^\s"']+)@""",
}
_NOT_SECRET = {"", "***", "none", "null", "true", "false"}
_SHORTEST = 4  # A shorter secret is hidden only where it is named, since it may be anything else.

# The secrets in a store's URL.
URL_OPTION = re.compile(
    r"([?&;][^=&;?]*(?:password|authMechanismProperties)=)([^&]*)", re.IGNORECASE
)
# Matches up to the last @, since a password may hold one that was not escaped. With no colon,
# redis-cli takes the user's name for a password. The scheme may have been left out.
_URL_LOGIN = re.compile(r"^([^:@]*:/+(?:[^:@/]*:)?|[^:@]*:|)(.+)(?=@)", re.DOTALL)
_STORE_SCHEMES = ("redis", "valkey", "mongo", "unix:")

Substitute = Callable[[str, str], str]
"""Takes a secret's name and the secret, and returns the text that replaces it."""

_seen: dict[str, str] = {}  # each secret that this process was given, and its argument's name
_original_urls: dict[str, str] = {}  # each store URL that had a secret, by its concealed form


def is_secret(name: str, value: str) -> bool:
    """Whether `value` is a secret when it is given under `name`."""
    if value.lower() in _NOT_SECRET or value[0] == "<" or REFERENCE.search(value):
        return False
    if value.isdigit() and len(value) < _SHORTEST:
        return False
    if _SECRET_NAME.search(name):
        return True
    doubtful = _DOUBTFUL_NAME.search(name) and len(value) >= _SHORTEST and not value.isdigit()
    return bool(doubtful) and ("secret" in value.lower() or not _WORDS.fullmatch(value))


def remember(given: Any) -> None:
    """Record the secrets in text or in keyword arguments, so that every message hides them."""
    _replace(given, remember_value, loosely=True)


def remember_value(name: str, secret: str) -> str:
    """Record one secret, and return it."""
    if len(secret) >= _SHORTEST:
        for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1]):
            _seen.setdefault(form, name)
    return secret


def conceal(value: Any) -> Any:
    """Return a spec or JSON text, or a list of them, with a reference in place of each secret.

    The reference names the environment variable that holds the secret now, if one does, and
    otherwise `OWN_VARIABLES` followed by the argument's name.
    """
    variables: dict[str, str] = {}

    def reference(name: str, secret: str) -> str:
        if secret not in variables:
            variables[secret] = _variable_holding(secret) or _unused_variable(
                name, {*variables.values()}
            )
        return f"${{{variables[secret]}}}"

    if isinstance(value, list):
        return [_replace(item, reference) for item in value]
    return _replace(value, reference)


def same(first: Any, second: Any) -> bool:
    """Whether two settings are equal apart from their secrets."""
    one, other = (REFERENCE.sub("", json.dumps(_parsed(conceal(x)))) for x in (first, second))
    return one == other


def scrub(text: str) -> str:
    """Return a message with stars in place of the secrets that this process was given."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", text)
    return text


def scrub_error(error: BaseException | None) -> None:
    """Scrub an exception and its causes in place, for any traceback that shows them."""
    done = set()
    while error is not None and id(error) not in done:
        done.add(id(error))
        error.args = tuple(scrub(x) if isinstance(x, str) else x for x in error.args)
        error = error.__cause__ or error.__context__


def starred(text: str) -> str:
    """Return a setting or a flag's value with stars in place of its secrets."""
    remember(text)
    return scrub(_replace(text, lambda *_: "***", loosely=True))


def conceal_url(url: str) -> str:
    """Return a store's URL with stars for its secrets, even if it is not well formed."""
    shown = _URL_LOGIN.sub(rf"\1{STARS}", URL_OPTION.sub(rf"\1{STARS}", url))
    if shown != url:
        _original_urls[shown] = url
    return shown


def original_url(shown: str) -> str:
    """Undo `conceal_url`. A URL that this process did not conceal is returned unchanged."""
    return _original_urls.get(shown, shown)


def conceal_store_urls(argv: list[str]) -> list[str]:
    """Conceal the store URLs in a command line, since a parser may quote it in an error."""
    words = []
    for before, word in zip(["", *argv], argv, strict=False):
        flag, equals, value = word.partition("=") if word[:2] == "--" else ("", "", word)
        has_scheme = value.lower().startswith(_STORE_SCHEMES) and ":/" in value
        is_url = has_scheme or "--store" in (before, flag)
        words.append(flag + equals + conceal_url(value) if is_url else word)
    return words


def scrub_client_error(error: BaseException, url: str) -> str:
    """Return a database client's message on one line, without the secrets of `url`."""
    found = [match[2] for match in URL_OPTION.finditer(url)]
    found += [match[2] for match in _URL_LOGIN.finditer(URL_OPTION.sub("", url))]
    text = str(error)
    for secret in sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True):
        text = text.replace(secret, STARS)
    return " ".join(text.split())[:300]


def _replace(value: Any, substitute: Substitute, name: str = "", *, loosely: bool = False) -> Any:
    """Return `value` with its secrets substituted. `name` is the key that holds `value`."""

    def within(item: Any, key: Any) -> Any:
        # Everything under a secret's name is secret, as in "credentials": {...}.
        own = name if _SECRET_NAME.search(name) and not _SECRET_NAME.search(str(key)) else str(key)
        return _replace(item, substitute, own, loosely=loosely)

    if isinstance(value, dict):
        return {key: within(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], str) and _SECRET_NAME.search(value[0]):
            return [value[0], within(value[1], value[0])]  # a header and its value
        return [within(item, name) for item in value]
    if type(value) in (str, int) and name and is_secret(name, str(value)):
        return substitute(name, str(value))
    if not isinstance(value, str):
        return value
    if (parsed := _parsed(value)) is not value:
        replaced = within(parsed, name)
        return value if replaced == parsed else json.dumps(replaced)
    pieces, done = [], 0
    for start, end, key in sorted(_spans(value, loosely), key=lambda span: (span[0], -span[1])):
        if start >= done:
            pieces += [value[done:start], substitute(key, value[start:end])]
            done = end
    return "".join([*pieces, value[done:]])


def _parsed(value: Any) -> Any:
    """Parse `value` if it is a JSON list or object, and otherwise return it unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _spans(text: str, loosely: bool) -> Iterator[tuple[int, int, str]]:
    """Yield where each secret starts and ends in `text`, and its name."""
    for pattern in (*_ARGUMENTS, _ANY_PAIR) if loosely else _ARGUMENTS:
        for match in re.finditer(pattern, text, re.DOTALL):
            if is_secret(match[1], match[group := match.lastindex or 2]):
                yield *match.span(group), match[1]
    for name, pattern in _FORMS.items():
        for match in re.finditer(pattern, text):
            if is_secret("secret", match[group := match.lastindex or 1]):
                yield *match.span(group), name
    for secret, name in list(_seen.items()):  # A positional argument has no name in the text.
        for match in re.finditer(rf"""[(,]\s*["']?({re.escape(secret)})(?=["']?\s*[,)])""", text):
            yield *match.span(1), name


def _variable_holding(secret: str) -> str | None:
    holders = [name for name, value in os.environ.items() if value == secret]
    fitting = [x for x in holders if REFERENCE.fullmatch(f"${{{x}}}")]
    return min((x for x in fitting if len(secret) >= 8 or is_secret(x, "a1b2c")), default=None)


def _unused_variable(name: str, taken: set[str]) -> str:
    """Return a variable's name for the secret `name` that is not `taken`."""
    base = OWN_VARIABLES + re.sub(r"\W", "_", name, flags=re.ASCII).upper()
    candidates = [base] + [f"{base}_{n}" for n in range(2, len(taken) + 2)]
    return next(candidate for candidate in candidates if candidate not in taken)
