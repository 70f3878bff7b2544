"""A store in Redis. Each call is one command or one script, and so is atomic.

A Redis at its `maxmemory` refuses whatever may add data, and any transaction. The trainer must
still get through, since only it can free the room. So there are no transactions, and a script that
replaces a value deletes it first, after which Redis lets the script finish.
"""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import MasterDownError
from redis.retry import Retry

from rl_engine import secrets
from rl_engine.distributed.store.protocol import (
    CONNECT_SECONDS,
    REPLY_SECONDS,
    Backlog,
    Full,
    Store,
    check_size,
    translate_errors,
)
from rl_engine.errors import UserError

# These take the hash of payloads, then all held keys and the waiting ones, scored by arrival.
_PUT = """
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then return 1 end
if redis.call('ZCARD', KEYS[3]) >= tonumber(ARGV[3]) then return 0 end
local place = (tonumber(redis.call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2]) or 0) + 1
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('ZADD', KEYS[2], place, ARGV[1])
redis.call('ZADD', KEYS[3], place, ARGV[1])
return 1
"""
_PEEK = """
while true do
  local key = redis.call('ZRANGE', KEYS[3], 0, 0)[1]
  if not key then return {} end
  local payload = redis.call('HGET', KEYS[1], key)
  if payload then return {key, payload} end
  redis.call('ZREM', KEYS[2], key)  -- evicted, so its sampler will send it again
  redis.call('ZREM', KEYS[3], key)
end
"""
_REWIND = """
redis.call('DEL', KEYS[3])
redis.call('ZUNIONSTORE', KEYS[3], 1, KEYS[2])
"""
_ACKNOWLEDGE = """
for _, key in ipairs(ARGV) do
  redis.call('HDEL', KEYS[1], key)
  redis.call('ZREM', KEYS[2], key)
  redis.call('ZREM', KEYS[3], key)
end
"""
_COUNT = "return {redis.call('ZCARD', KEYS[3]), redis.call('ZCARD', KEYS[2])}"

# These take the hashes of published payloads and of their versions. A new name needs room.
_PUBLISH = """
if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 then
  redis.call('HDEL', KEYS[1], ARGV[1])
  redis.call('HDEL', KEYS[2], ARGV[1])
end
if ARGV[3] then
  redis.call('HSET', KEYS[1], ARGV[1], ARGV[3])
  redis.call('HSET', KEYS[2], ARGV[1], ARGV[2])
end
"""
_FETCH = """
local version = redis.call('HGET', KEYS[2], ARGV[1])
if not version or version == ARGV[2] then return {} end
local payload = redis.call('HGET', KEYS[1], ARGV[1])
return payload and {version, payload} or {}
"""

# This takes the hash of notes, then each name with its text, which is empty to delete it.
_POST = """
for i = 1, #ARGV, 2 do
  redis.call('HDEL', KEYS[1], ARGV[i])
  if ARGV[i + 1] ~= '' then redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 1]) end
end
"""
# A server is read-only during a failover, busy while it runs another's long script, and refuses
# writes while it cannot save to its disk or reach its replicas.
_TRANSIENT = re.compile(r"\b(BUSY|READONLY|MISCONF|NOREPLICAS|MASTERDOWN)\b")


class RedisStore(Store):
    """A `Store` in Redis 6.2 or later."""

    def __init__(self, url: str, name: str) -> None:
        self._url = url
        parts = ("payloads", "held", "waiting", "published", "versions", "notes")
        self._keys = [f"rl-engine:{{{name}}}:{part}" for part in parts]
        self._queue, self._published, self._notes = self._keys[:3], self._keys[3:5], self._keys[5]
        self._held, self._waiting = self._queue[1:]
        self._checked = False
        with self._errors():
            self._client: Any = redis.Redis.from_url(
                url,
                socket_connect_timeout=CONNECT_SECONDS,
                socket_timeout=REPLY_SECONDS,
                retry=Retry(NoBackoff(), 0),  # callers have a back-off that heeds Ctrl-C
            )
            # A URL's options outrank the keywords, and other programs may want text from this one.
            self._client.connection_pool.connection_kwargs["decode_responses"] = False
        self._script = functools.cache(self._client.register_script)

    def put(self, key: str, payload: bytes, limit: int) -> bool:
        check_size("a trajectory", payload)
        try:
            return bool(self._run(_PUT, self._queue, key, payload, limit))
        except Full:
            self._ask_for_room("a trajectory", payload)
            if not any(self.backlog()):  # The room is not this run's to free.
                raise
            return False

    def peek(self) -> tuple[str, bytes] | None:
        found = self._run(_PEEK, self._queue)
        return (found[0].decode(), found[1]) if found else None

    def take(self, keys: Sequence[str]) -> None:
        if keys:
            with self._errors():
                self._client.zrem(self._waiting, *keys)

    def rewind(self) -> None:
        self._run(_REWIND, self._queue)

    def acknowledge(self, keys: Sequence[str]) -> None:
        if keys:
            self._run(_ACKNOWLEDGE, self._queue, *keys)

    def missing(self, keys: Sequence[str]) -> list[str]:
        if not keys:
            return []
        with self._errors():
            places = self._client.zmscore(self._held, list(keys))
        return [key for key, place in zip(keys, places, strict=True) if place is None]

    def backlog(self) -> Backlog:
        waiting, held = self._run(_COUNT, self._queue)
        return Backlog(waiting, held - waiting)

    def publish(self, name: str, version: int, payload: bytes | None) -> None:
        if payload is None:
            self._run(_PUBLISH, self._published, name)
            return
        check_size(name, payload)
        try:
            self._run(_PUBLISH, self._published, name, version, payload)
        except Full:
            self._ask_for_room(name, payload)
            raise

    def fetch(self, name: str, known: int | None = None) -> tuple[int, bytes] | None:
        found = self._run(_FETCH, self._published, name, "" if known is None else known)
        return (int(found[0]), found[1]) if found else None

    def post(self, notes: Mapping[str, Any]) -> None:
        texts = {name: "" if value is None else json.dumps(value) for name, value in notes.items()}
        self._run(_POST, [self._notes], *itertools.chain(*texts.items()))

    def notes(self) -> dict[str, Any]:
        with self._errors():
            self._check_version()
            texts = self._client.hgetall(self._notes)
        notes = {}
        for name, text in texts.items():
            with suppress(ValueError):
                notes[name.decode()] = json.loads(text)
        return notes

    def clear(self) -> None:
        with self._errors():
            self._client.unlink(*self._keys)

    def close(self) -> None:
        self._client.close()

    def _run(self, script: str, keys: Sequence[str], *arguments: Any) -> Any:
        with self._errors():
            return self._script(script)(keys, arguments)

    def _ask_for_room(self, name: str, payload: bytes) -> None:
        """Set the note "full" for the trainer, or raise if the payload can never fit."""
        with self._errors(), suppress(redis.ResponseError):  # A host may forbid INFO.
            memory = self._client.info("memory")
            most = memory.get("maxmemory", 0)
            if 0 < most < len(payload) + memory.get("used_memory_startup", 0):
                raise UserError(
                    f"{name} takes {len(payload) / 2**20:,.1f} MiB, which can never fit in the "
                    f"store's maxmemory of {most / 2**20:,.1f} MiB. Raise that setting of Redis"
                )
        self.post({"full": True})

    def _check_version(self) -> None:
        """Try the newest command that the store uses. Every client reads notes first."""
        try:
            if not self._checked:
                self._client.zmscore(self._held, [""])
        except redis.ResponseError as error:
            if "unknown command" not in str(error):
                raise
            raise UserError(
                f"store {secrets.conceal_url(self._url)} is too old: it must be Redis 6.2 or later"
            ) from None
        self._checked = True

    def _errors(self) -> AbstractContextManager[None]:
        return translate_errors(self._url, _is_transient, _is_full)


def _is_full(error: Exception) -> bool:
    return "used memory > 'maxmemory'" in str(error)  # Redis 6 wraps a script's errors in its own.


def _is_transient(error: Exception) -> bool:
    if isinstance(error, redis.AuthenticationError):
        return False
    transient = (redis.ConnectionError, redis.TimeoutError, redis.ReadOnlyError, MasterDownError)
    return isinstance(error, transient) or bool(_TRANSIENT.search(str(error)))
