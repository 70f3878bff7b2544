"""Writes scalars to TensorBoard's event files.

The three messages that this needs, and the CRC of each record, are encoded here. The writers of
TensorBoard and tensorboardX would add protobuf to the dependencies and their import to every run's
start-up. They also write from a background thread, which can lose rows or hide a full disk. The
field numbers are those of TensorBoard's `event.proto` and `summary.proto`.
"""

import functools
import math
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rl_engine.runs import disk

_PREFIX = "events.out.tfevents."
_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_STATUS_START = b"\x08\x01"


def position(metrics: Mapping[str, Any]) -> int:
    """Return a line's place on a chart's x axis: its env steps, or else its updates."""
    steps = metrics.get("env_steps")
    if steps == 0:
        steps = metrics.get("updates", 0)
    return steps if isinstance(steps, int) else metrics["step"]


class EventFile:
    """A new event file, which makes TensorBoard discard earlier data from step `first` on."""

    def __init__(self, folder: Path, first: int) -> None:
        # Readers take the files in order of name, so a count is safer there than a clock.
        numbers = [path.name.removeprefix(_PREFIX) for path in folder.glob(_PREFIX + "*")]
        last = max((int(number) for number in numbers if number.isdecimal()), default=0)
        self._path = folder / f"{_PREFIX}{last + 1:06d}"
        version = _event(0, _FILE_VERSION, b"brain.Event:2")
        disk.append(self._path, version + _event(first, _SESSION_LOG, _STATUS_START))

    def log(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Append the numbers of each row as one event."""
        if events := b"".join(_event(position(row), _SUMMARY, _summary(row)) for row in rows):
            disk.append(self._path, events)


def _summary(metrics: Mapping[str, Any]) -> bytes:
    return b"".join(
        _value_head(name) + _float32(value)
        for name, value in metrics.items()
        if name != "step" and isinstance(value, (int, float))
    )


@functools.lru_cache(maxsize=1024)
def _value_head(tag: str) -> bytes:
    """Encode a `Summary.value`, up to the four bytes of its `simple_value`."""
    return _field(1, _field(1, tag.encode(errors="replace")) + b"\x15" + bytes(4))[:-4]


def _float32(value: float) -> bytes:
    try:
        return struct.pack("<f", value)
    except (OverflowError, struct.error):
        return struct.pack("<f", math.inf if value > 0 else -math.inf)


def _event(step: int, field: int, content: bytes) -> bytes:
    """Encode an `Event` as one record of the file."""
    head = struct.pack("<BdB", 0x09, time.time(), 0x10)
    event = head + _varint(step % 2**64) + _field(field, content)
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _checksum(data: bytes) -> bytes:
    """Return the CRC-32C of `data`, masked as the record format requires."""
    crc, table = 0xFFFFFFFF, _crc_table()
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc >> 1 ^ 0x82F63B78 * (crc & 1) for crc in table]
    return table
