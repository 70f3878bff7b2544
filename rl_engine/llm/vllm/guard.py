"""ASGI middleware that `rl-engine serve` hands to vLLM's `--middleware`.

vLLM's own API key covers only paths under /v1, /v2, /inference and /cohere. That leaves out
/collective_rpc, which calls any method of a worker, and every route that changes the weights.
"""

import hmac
import json
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from rl_engine.llm.vllm.launch import KEY_VARIABLE

Send = Callable[[dict[str, Any]], Awaitable[None]]


class Guard:
    """Requires the API key, if there is one, on every route but /health, and refuses web pages."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._key = app, os.environ.get(KEY_VARIABLE, "").encode()

    async def __call__(self, scope: Mapping[str, Any], receive: Any, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        if refusal is None:
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            status, reason = refusal
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": json.dumps(reason).encode()})

    def _refusal(self, scope: Mapping[str, Any]) -> tuple[int, dict[str, str]] | None:
        headers = dict(scope["headers"])
        # vLLM allows every origin, so any page in a browser on this machine could reach loopback.
        if b"origin" in headers:
            return 403, {"error": "requests from web pages are refused"}
        if not self._key or (scope["path"], scope.get("method")) == ("/health", "GET"):
            return None
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key):
            return None
        return 401, {"error": "Unauthorized"}
