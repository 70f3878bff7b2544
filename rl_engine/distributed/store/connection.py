"""Connects to a store by its URL, and waits out the times when the database is unreachable."""

import logging
import os
import random
import re
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar
from urllib.parse import quote

from rl_engine import secrets
from rl_engine.distributed.store.protocol import Store, Unreachable
from rl_engine.errors import UserError, require
from rl_engine.runs import stop

DEFAULT_NAME = "default"
_PACKAGES = {"redis": "redis", "mongo": "pymongo"}
URL_VARIABLE, PASSWORD_VARIABLE = "RL_ENGINE_STORE", "RL_ENGINE_STORE_PASSWORD"
KINDS = {
    **dict.fromkeys(("redis", "rediss", "unix"), "redis"),
    **dict.fromkeys(("mongodb", "mongodb+srv"), "mongo"),
}
_WITHHELD = re.compile(r"(?<=[:/=])\*{3}(?=@|&|$)")  # a whole secret, not stars within one
_log = logging.getLogger(__name__)
_jitter = random.Random()  # the global generator is part of a run's state
T = TypeVar("T")


def connect(url: str, name: str = DEFAULT_NAME) -> Store:
    """Return the run of this name in the Redis or MongoDB at `url`. Its first call connects."""
    shown = secrets.conceal_url(url)
    kind = kind_of(shown)
    check_name(name)
    require(_PACKAGES[kind], kind, f"store {shown} needs the {_PACKAGES[kind]} package")
    module = import_module(f"{__package__}.{kind}_store")
    return getattr(module, f"{kind.title()}Store")(reveal(shown), name)


def check_name(name: str) -> None:
    """Raise unless `name` is a valid name for a run."""
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", name):
        raise UserError(f"--run-name must be up to 100 letters, digits, _, . and -, got {name!r}")


def kind_of(shown: str) -> str:
    """Return "redis" or "mongo" for a concealed URL, or raise if it is not valid."""
    scheme, marker, rest = shown.partition("://")
    if not marker or scheme not in KINDS:
        known = ", ".join(f"{name}://" for name in KINDS)
        raise UserError(f"--store must begin with one of {known}; got {shown!r}")
    login = (
        secrets.URL_OPTION.sub("", secrets.original_url(shown))
        .partition("://")[2]
        .rpartition("@")[0]
    )
    if set(login) & set("@/?#[]"):
        raise UserError(
            f"store {shown} has @, /, ?, # or a bracket before its last @. In a password or an "
            "option, write those as %40, %2F, %3F, %23, %5B and %5D"
        )
    if not rest.rpartition("@")[2].partition("?")[0].partition("/")[2 if scheme == "unix" else 0]:
        raise UserError(f"store {shown} names no host")
    return KINDS[scheme]


def reveal(shown: str) -> str:
    """Return a concealed URL with its secrets, as it was given or else from the environment."""
    if secrets.STARS not in shown:
        return shown
    url = secrets.original_url(shown)
    if url == shown and secrets.conceal_url(exported := os.environ.get(URL_VARIABLE, "")) == shown:
        url = exported
    # Either of those may itself have stars for a secret.
    if not _WITHHELD.search(url):
        return url
    if password := os.environ.get(PASSWORD_VARIABLE):
        return _WITHHELD.sub(quote(password, safe=""), url)
    raise UserError(
        f"the password of {shown} is not known, since it is never saved. Give the whole URL with "
        f"--store, or set {PASSWORD_VARIABLE}"
    )


class Backoff:
    """Sleeps twice as long each time, with random jitter so that clients spread out."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest, self._next = first, longest, first

    def sleep(self) -> None:
        left = self._next * _jitter.uniform(0.5, 1)
        self._next = min(2 * self._next, self._longest)
        while left > 0 and not stop.requested():
            time.sleep(min(left, 0.1))
            left -= 0.1

    def reset(self) -> None:
        self._next = self._first


class OutageGuard:
    """A context manager that swallows `Unreachable` and backs off, for a loop that retries."""

    def __init__(self) -> None:
        self.count = 0
        self._backoff, self._down = Backoff(0.05, 2), False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, Unreachable):
            if not self._down:
                self.count, self._down = self.count + 1, True
                _log.warning("%s. Trying until it is back", str(error).rstrip("."))
            self._backoff.sleep()
            return True
        if self._down and error is None:
            self._down = False
            self._backoff.reset()
            _log.warning("the store is back")
        return False

    def retry(self, call: Callable[..., T], *arguments: Any) -> T:
        """Call `call` until the database answers."""
        while True:
            with self:
                return call(*arguments)


def retry_for(seconds: float, call: Callable[[], T]) -> T:
    """Call `call`, and retry for up to `seconds` while the database is unreachable."""
    end, backoff = time.monotonic() + seconds, Backoff(0.05, 1)
    while True:
        try:
            return call()
        except Unreachable as error:
            if time.monotonic() >= end or stop.requested():
                raise UserError(str(error)) from None
        backoff.sleep()


def connect_within(url: str, name: str, seconds: float) -> Store:
    """Connect, and wait up to `seconds` for the store's first answer."""
    store = connect(url, name)
    try:
        retry_for(seconds, store.notes)
    except BaseException:
        store.close()
        raise
    return store
