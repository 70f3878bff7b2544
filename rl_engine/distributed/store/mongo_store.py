"""A store in MongoDB. It needs no transactions, so a server on its own will do.

A payload too large for one document is written in pieces first, and the document that names them
last. So whoever finds that document finds all of them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import pymongo
from bson import Timestamp
from pymongo import errors

from rl_engine.distributed.store.protocol import (
    CONNECT_SECONDS,
    REPLY_SECONDS,
    Backlog,
    Store,
    check_size,
    translate_errors,
)

_PIECE_BYTES = 8 << 20  # a document holds 16 MB
_GENERATIONS = 3  # of a published payload's pieces, so that a slow reader can finish
_TIMEOUTS = {
    "serverSelectionTimeoutMS": CONNECT_SECONDS * 1000,
    "connectTimeoutMS": CONNECT_SECONDS * 1000,
    "socketTimeoutMS": REPLY_SECONDS * 1000,
}
# What a server answers while it shuts down, or hands over to another.
_TRANSIENT_CODES = {6, 7, 89, 91, 189, 262, 9001, 10107, 11600, 11602, 13435, 13436}
_TRANSIENT_CODES |= {112, 146, 365}  # WriteConflict, ExceededMemoryLimit, TemporarilyUnavailable
_FULL_CODES = {371, 14031}  # UserWritesBlocked, as a host does to a full disk, and OutOfDiskSpace


class MongoStore(Store):
    """A `Store` in MongoDB."""

    def __init__(self, url: str, name: str) -> None:
        self._url, self._run, self._indexed = url, name, False
        self._has_put = False
        timeouts: Any = {k: v for k, v in _TIMEOUTS.items() if f"{k.lower()}=" not in url.lower()}
        with self._errors():
            self._client: Any = pymongo.MongoClient(url, connect=False, **timeouts)
            database = self._client.get_default_database("rl_engine")
        self._queue, self._published, self._pieces, self._notes = (
            database[f"rl_engine_{part}"] for part in ("queue", "published", "pieces", "notes")
        )
        self._waiting = {"run": name, "waiting": True}

    def put(self, key: str, payload: bytes, limit: int) -> bool:
        check_size("a trajectory", payload)
        own, self._has_put = self._id(key), True
        with self._errors():
            self._index()
            if self._queue.count_documents(self._waiting) >= limit:
                return self._queue.find_one({"_id": own}, ["_id"]) is not None
            body = self._write_pieces(f"queue/{own}", payload)
            try:  # the server fills in an empty timestamp, so no sampler's clock matters
                self._queue.insert_one(
                    {"_id": own, "arrived": Timestamp(0, 0), **self._waiting, **body}
                )
            except errors.DuplicateKeyError:
                return True
            # Others may have seen the same room. Whoever finds too many goes back out.
            if self._queue.count_documents(self._waiting) <= limit:
                return True
            if not self._queue.delete_one({"_id": own, "waiting": True}).deleted_count:
                return True
            self._pieces.delete_many({"owner": f"queue/{own}"})
            return False

    def peek(self) -> tuple[str, bytes] | None:
        with self._errors():
            while found := self._queue.find_one(self._waiting, sort=[("arrived", 1)]):
                if (payload := self._read(f"queue/{found['_id']}", found)) is not None:
                    return found["_id"].partition("/")[2], payload
                self._queue.delete_one({"_id": found["_id"]})  # its sampler will send it again
        return None

    def take(self, keys: Sequence[str]) -> None:
        with self._errors():
            self._queue.update_many(self._among(keys), {"$set": {"waiting": False}})

    def rewind(self) -> None:
        self._indexed = False  # a trainer rewinds after a restart, which may have lost them
        with self._errors():
            self._index()
            self._queue.update_many(self._waiting | {"waiting": False}, {"$set": {"waiting": True}})

    def acknowledge(self, keys: Sequence[str]) -> None:
        with self._errors():
            self._queue.delete_many(self._among(keys))
            self._pieces.delete_many({"owner": {"$in": [f"queue/{self._id(k)}" for k in keys]}})

    def missing(self, keys: Sequence[str]) -> list[str]:
        with self._errors():
            held = {found["_id"] for found in self._queue.find(self._among(keys), ["_id"])}
        return [key for key in keys if self._id(key) not in held]

    def backlog(self) -> Backlog:
        with self._errors():
            count = self._queue.count_documents
            return Backlog(count(self._waiting), count(self._waiting | {"waiting": False}))

    def publish(self, name: str, version: int, payload: bytes | None) -> None:
        check_size(name, payload or b"")
        own = {"_id": self._id(name)}
        owner = f"published/{own['_id']}"
        with self._errors():
            if payload is None:
                self._published.delete_one(own)
                self._pieces.delete_many({"owner": owner})
                return
            body = self._write_pieces(owner, payload)
            change = {
                "$set": {"run": self._run, "version": version, **body},
                "$push": {"digests": {"$each": [body["digest"]], "$slice": -_GENERATIONS}},
            }
            before = self._published.find_one_and_update(own, change, ["digests"], upsert=True)
            if any(digests := before["digests"] if before else []):
                kept = [*digests, body["digest"]][-_GENERATIONS:]
                self._pieces.delete_many({"owner": owner, "digest": {"$nin": kept}})

    def fetch(self, name: str, known: int | None = None) -> tuple[int, bytes] | None:
        own = self._id(name)
        with self._errors():
            if found := self._published.find_one({"_id": own, "version": {"$ne": known}}):
                payload = self._read(f"published/{own}", found)
                return None if payload is None else (int(found["version"]), payload)
        return None

    def post(self, notes: Mapping[str, Any]) -> None:
        # A field's name cannot hold every character.
        fields = {f"notes.{name.encode().hex()}": value for name, value in notes.items()}
        change = {
            "$set": {name: json.dumps(x) for name, x in fields.items() if x is not None},
            "$unset": {name: "" for name, x in fields.items() if x is None},
        }
        if change := {operator: part for operator, part in change.items() if part}:
            with self._errors():
                self._notes.update_one({"_id": self._run}, change, upsert=True)

    def notes(self) -> dict[str, Any]:
        with self._errors():
            found = self._notes.find_one({"_id": self._run}) or {}
        notes = {}
        for name, text in found.get("notes", {}).items():
            with suppress(ValueError, TypeError):
                notes[bytes.fromhex(name).decode()] = json.loads(text)
        return notes

    def clear(self) -> None:
        with self._errors():
            self._notes.delete_one({"_id": self._run})
            for collection in (self._queue, self._published, self._pieces):
                collection.delete_many({"run": self._run})

    def close(self) -> None:
        if self._has_put:
            # A sampler that has left cannot send again. This write changes nothing, but returns
            # only once all earlier ones are on the disk.
            durable = self._queue.with_options(write_concern=pymongo.WriteConcern(j=True))
            with suppress(errors.PyMongoError):
                durable.delete_one({"_id": self._run})
        self._client.close()

    def _id(self, name: str) -> str:
        return f"{self._run}/{name}"

    def _among(self, keys: Sequence[str]) -> dict[str, Any]:
        return {"_id": {"$in": [self._id(key) for key in keys]}}

    def _index(self) -> None:
        if not self._indexed:
            self._queue.create_index([("run", 1), ("waiting", 1), ("arrived", 1)])
            self._pieces.create_index("owner")
            self._indexed = True

    def _write_pieces(self, owner: str, payload: bytes) -> dict[str, Any]:
        """Write any pieces of `payload`, and return the fields for its document."""
        if len(payload) <= _PIECE_BYTES:
            return {"payload": payload, "digest": None, "pieces": 0}
        digest, starts = hashlib.sha256(payload).hexdigest(), range(0, len(payload), _PIECE_BYTES)
        for number, start in enumerate(starts):
            data = payload[start : start + _PIECE_BYTES]
            piece = {"run": self._run, "owner": owner, "digest": digest, "data": data}
            self._pieces.replace_one({"_id": f"{owner}/{digest}/{number}"}, piece, upsert=True)
        return {"payload": b"", "digest": digest, "pieces": len(starts)}

    def _read(self, owner: str, document: Mapping[str, Any]) -> bytes | None:
        """Read a document's payload. Returns None if a piece is gone."""
        parts = [document.get("payload")]
        for number in range(document.get("pieces", 0)):
            piece = self._pieces.find_one({"_id": f"{owner}/{document['digest']}/{number}"})
            if piece is None:
                return None
            parts.append(piece["data"])
        return b"".join(part for part in parts if isinstance(part, bytes))

    def _errors(self) -> AbstractContextManager[None]:
        return translate_errors(self._url, _is_transient, _is_full)


def _is_full(error: Exception) -> bool:
    return isinstance(error, errors.OperationFailure) and (
        error.code in _FULL_CODES
        or "space quota" in str(error)  # Atlas has one code for all errors
    )


def _is_transient(error: Exception) -> bool:
    if isinstance(error, errors.ConnectionFailure | errors.CursorNotFound | errors.WTimeoutError):
        return True
    return isinstance(error, errors.OperationFailure) and error.code in _TRANSIENT_CODES
