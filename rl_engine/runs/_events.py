"""TensorBoard scalars, written in place: no background thread to lose rows or hide a full disk."""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from rl_engine.runs import _disk

_PREFIX = "events.out.tfevents."


class EventFile:
    """A new event file that tells TensorBoard to forget what it has from `first_step` onwards."""

    def __init__(self, folder: Path, first_step: int) -> None:
        # Readers take the files in order of name, so a count is safer there than a clock.
        numbers = [path.name.removeprefix(_PREFIX) for path in folder.glob(_PREFIX + "*")]
        last = max((int(number) for number in numbers if number.isdecimal()), default=0)
        self._path = folder / f"{_PREFIX}{last + 1:06d}"
        self._write(
            Event(file_version="brain.Event:2"),
            Event(step=first_step, session_log=SessionLog(status=SessionLog.START)),
        )

    def log(self, metrics: Mapping[str, Any]) -> None:
        event = Event(step=metrics["step"])
        for name, value in metrics.items():
            if name != "step" and isinstance(value, (int, float)):
                event.summary.value.add(tag=name.encode(errors="replace"), simple_value=value)
        self._write(event)

    def _write(self, *events: Event) -> None:
        records = io.BytesIO()
        for event in events:
            event.wall_time = time.time()
            RecordWriter(records).write(event.SerializeToString())
        _disk.append(self._path, records.getvalue())
