"""An HTTP client for one vLLM server. It follows no proxy or redirect, which would leak the key."""

import http.client
import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from rl_engine.errors import UserError
from rl_engine.llm.vllm.launch import KEY_VARIABLE

_CONNECT_SECONDS = 10.0
PING_SECONDS = 10.0
"""The wait for a request that a healthy server answers at once."""


class ServerError(Exception):
    """A server is down, too slow or in an unexpected state. Another try may succeed."""


class RefusedError(UserError):
    """A server rejected the request, so another try would fail too."""


class Client:
    """Calls one server. No wait goes past `timeout`, nor far past the monotonic time `deadline`."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout, self.deadline = url, timeout, math.inf
        self._parts = urlsplit(url)
        self._root = self._parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE):
            if not (key.isascii() and key.isprintable()):
                raise UserError(f"{KEY_VARIABLE} must be printable ASCII, with no line break")
            self._headers["Authorization"] = f"Bearer {key}"

    @property
    def timeout(self) -> float:
        """The seconds that a request made now may take."""
        return min(self._timeout, max(self.deadline - time.monotonic(), 1.0))

    def get(self, path: str, timeout: float | None = None) -> Any:
        return self._call("GET", path, None, min(timeout or self.timeout, self.timeout))

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return self._call("POST", path, json.dumps(body or {}).encode(), self.timeout)

    def try_post(self, path: str) -> None:
        """Post and ignore any failure. This cleans up on a server that may be dead."""
        with suppress(ServerError, RefusedError):
            self._call("POST", path, b"{}", min(PING_SECONDS, self.timeout))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the server while its weights change, and resume it whatever happens.

        Its model is incomplete meanwhile, and a reload can use the memory of its cache only while
        it is paused.
        """
        try:
            self.post("/pause?mode=abort")
            yield
        except BaseException:
            self.try_post("/resume")
            raise
        self.post("/resume")

    def own_address(self) -> str:
        """Return the address from which this machine reaches the server."""
        with (
            _as_server_error("a connection", self.timeout),
            closing(self._connect(self.timeout)) as link,
        ):
            return link.sock.getsockname()[0]

    def _call(self, method: str, path: str, body: bytes | None, timeout: float) -> Any:
        """Make a request, and return the answer's JSON, or its text if it is not JSON."""
        deadline, chunks = time.monotonic() + timeout, []
        with _as_server_error(path, timeout), closing(self._connect(timeout)) as link:
            socket = link.sock
            socket.settimeout(timeout)
            link.request(method, self._root + path, body, self._headers)
            with link.getresponse() as response:
                # A socket's timeout applies to each read, so a trickle of bytes would never reach
                # it.
                while not response.isclosed():
                    if (left := deadline - time.monotonic()) <= 0:
                        raise TimeoutError
                    socket.settimeout(left)
                    if not (chunk := response.read1(1 << 20)):
                        break
                    chunks.append(chunk)
                if response.length:
                    raise http.client.IncompleteRead(b"", response.length)
        text = b"".join(chunks).decode(errors="replace")
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            answer = text
        if response.status == 200:
            return answer
        cause = f"{path} answered {response.status}: {_message(answer)}"
        if response.status >= 500 or response.status in (408, 429):
            raise ServerError(cause)
        advice = ""
        if response.status == 401:
            advice = f". Set {KEY_VARIABLE} to the server's key"
        elif response.status == 404 and not isinstance(_field(answer, "error"), dict):
            advice = ". It lacks a route that training needs; start it with `rl-engine serve`"
        raise RefusedError(f"the vLLM server {self.url}: {cause}{advice}")

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        secure = self._parts.scheme == "https"
        kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        link = kind(self._parts.netloc, timeout=min(timeout, _CONNECT_SECONDS))
        try:
            link.connect()
        except OSError as error:
            raise ServerError(f"cannot connect: {error.strerror or error}") from error
        return link


@contextmanager
def _as_server_error(what: str, timeout: float) -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ServerError(f"no answer to {what} within {timeout:g} s") from None
    except (OSError, http.client.HTTPException) as error:
        raise ServerError(f"the connection broke during {what}: {error!r}") from error


def _message(answer: Any) -> str:
    found = _field(answer, "error") or _field(answer, "detail") or answer
    return " ".join(str(_field(found, "message") or found).split())[:400]


def _field(answer: Any, name: str) -> Any:
    return answer.get(name) if isinstance(answer, dict) else None
