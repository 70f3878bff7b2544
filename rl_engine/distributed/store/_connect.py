"""From a URL to a store."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

from rl_engine.distributed.store import _address
from rl_engine.distributed.store.protocol import Full, Store, Unreachable
from rl_engine.errors import UserError, require

DEFAULT_NAME = "default"
CONNECT_SECONDS, REPLY_SECONDS = 2, 30  # unless the URL says otherwise
_PACKAGES = {"redis": "redis", "mongo": "pymongo"}


def connect(url: str, name: str = DEFAULT_NAME) -> Store:
    """The run of this name in the Redis or MongoDB at `url`. Its first call opens a connection."""
    shown = _address.conceal(url)
    kind = _address.kind_of(shown)
    check_name(name)
    require(_PACKAGES[kind], kind, f"store {shown} needs the {_PACKAGES[kind]} package")
    module = import_module(f"{__package__}._{kind}")
    return getattr(module, f"{kind.title()}Store")(_address.reveal(shown), name)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", name):
        raise UserError(f"run_name must be up to 100 letters, digits, _, . and -, got {name!r}")


@contextmanager
def translating(
    url: str, passes: Callable[[Exception], bool], is_full: Callable[[Exception], bool]
) -> Iterator[None]:
    """Turns a client's errors into `Full`, `Unreachable` if they may pass, or else `UserError`."""
    try:
        yield
        return
    except (UserError, Full):
        raise
    except Exception as error:  # for a bad option in a URL, the clients raise all sorts
        cause = _address.scrubbed(error, url)
        full = is_full(error)
        retry = passes(error) and "CERTIFICATE_VERIFY_FAILED" not in str(error)
    # Out here, the new error does not carry the client's, which may quote the URL.
    shown = _address.conceal(url)
    if full:
        raise Full(f"store {shown} is full: {cause}") from None
    if retry:
        raise Unreachable(f"cannot reach {shown}: {cause}") from None
    raise UserError(f"cannot use store {shown}: {cause}") from None
