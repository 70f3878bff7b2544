"""Reads and writes the folder of one run."""

import json
import logging
import os
import platform
import uuid
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.runs import checkpoints, dependencies, disk, jsonl, published, trust
from rl_engine.runs.disk import FolderLock
from rl_engine.runs.tensorboard import EventFile, position
from rl_engine.version import __version__

_log = logging.getLogger(__name__)

_LOGS = ("metrics.jsonl", "samples.jsonl")
_STARTING_POINT = (published.KEPT_BASE, published.INITIAL_ADAPTER, "critic")
_WRITTEN = (
    "config.json",
    *_LOGS,
    "checkpoints",
    "model",
    "best",
    *_STARTING_POINT,
    "policy.safetensors",
    "best.safetensors",
    "league.json",
    "pool.safetensors",
)
_MAY_HOLD_SECRETS = ("env_kwargs", "stages", "vllm_url", "vllm_options", "ray_address")


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a run's `config.json`. This takes no lock."""
    file = Path(path).expanduser() / "config.json"
    try:
        config = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        cause = "it has no config.json" if file.parent.is_dir() else "there is no such folder"
        raise UserError(f"{path} holds no run: {cause}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {file}: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("format_version"), int):
        raise UserError(f"{path} holds no run: its config.json was not written by rl-engine")
    checkpoints.check_version(config["format_version"], file)
    return config


def read_description(run: Path) -> dict[str, Any]:
    """Read a run's `config.json`, and update the paths of files that moved with the run."""
    return dependencies.relocated(read_config(run), run)


def stamped(
    description: Mapping[str, Any], run: Path, untrusted: Collection[str] = ()
) -> dict[str, Any]:
    """Return the `config.json` for a run that this user starts or resumes in `run`.

    Its secrets are removed. The code that it names is recorded as trusted, except for the roles in
    `untrusted`.
    """
    config = json.loads(json.dumps(description, default=jsonl.plain))
    tables = [config.get(name, {}) for name in ("config", "workers")]
    places: list[Any] = [(x, key) for x in tables for key in _MAY_HOLD_SECRETS if key in x]
    rewards, code = config.get("rewards", []), dependencies.code_of(config)
    places += [(rewards, i) for i in range(len(rewards)) if f"reward {i + 1}" in code]
    concealed = secrets.conceal([table[key] for table, key in places])
    for (table, key), value in zip(places, concealed, strict=True):
        table[key] = value
    for name in dict.fromkeys(secrets.REFERENCE.findall(json.dumps(concealed))):
        if name not in os.environ:
            _log.warning("a secret is not stored with the run. To resume or score it, set %s", name)
    config |= {"id": uuid.uuid4().hex, "location": os.path.abspath(run.expanduser())}
    trust.remember(config, but=untrusted)
    return config


def check_restart(run: Path) -> None:
    """Raise if a run with no checkpoint holds weights, which starting again would replace.

    The best weights do not count, since only better ones replace them.
    """
    if (run / "policy.safetensors").exists() or any(run.glob("model/*.safetensors")):
        way = checkpoints.way_to_start_from(run)
        raise UserError(
            f"cannot resume {run}: it has no checkpoint, and starting again from step 0 would "
            f"replace its trained weights. {way}"
        )


def read_metrics(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Read the complete lines of a run's `metrics.jsonl`. This takes no lock."""
    return jsonl.read(Path(path).expanduser() / "metrics.jsonl")


class RunFolder:
    """The writer of one run. Make it with `create` or `open`; it holds the lock until closed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config: dict[str, Any] = {}
        self._events: EventFile | None = None
        with disk.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self.path)

    @staticmethod
    def check_free(path: str | os.PathLike[str]) -> None:
        """Raise unless a new run can start in `path` without replacing anything.

        A run that ended before its first step holds nothing but its settings, and may be replaced.
        """
        folder = Path(path).expanduser().absolute()
        nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
        if not nearest.is_dir():
            raise UserError(f"cannot write a run to {path}: {nearest} is a file, not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"cannot write a run to {path}: no permission to write in {nearest}")
        if taken := [name for name in _WRITTEN if os.path.lexists(folder / name)]:
            try:
                config = read_config(folder)
            except UserError:
                raise UserError(
                    f"{path} already holds {', '.join(taken)}, which a new run would overwrite. "
                    "Choose another folder"
                ) from None
            untrained = ("config.json", *(_STARTING_POINT if "id" in config else ()))
            if all(name in untrained or _is_empty(folder / name) for name in taken):
                return
            raise UserError(
                f"{path} already holds a run. Continue it with `rl-engine resume {path}` "
                "(resume=True in Python), or choose another folder"
            )

    @classmethod
    def create(cls, path: str | os.PathLike[str], config: Mapping[str, Any]) -> "RunFolder":
        """Start a run. `config.json` also gets `format_version` and the libraries' `versions`."""
        import torch

        cls.check_free(path)
        versions = {
            "rl_engine": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            **config.get("versions", {}),
        }
        run = cls(path)
        try:
            cls.check_free(path)  # another process may have come and gone before we had the lock
            with disk.writing(run.path):
                for leftover in filter(Path.is_dir, map(run._file, _STARTING_POINT)):
                    disk.remove_folder(leftover)
            run.update_config(
                {**config, "format_version": checkpoints.FORMAT_VERSION, "versions": versions}
            )
        except BaseException:
            run.close()
            raise
        return run

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """Take over an existing run. Follow with `load_checkpoint` and `rewind`."""
        read_config(path)  # leave no lock file in a folder that is not a run
        run = cls(path)
        try:
            run.config = read_config(path)
            with disk.writing(run.path):
                disk.recover(run.path)
                disk.recover(run.path / "checkpoints")
        except BaseException:
            run.close()
            raise
        return run

    def update_config(self, changes: Mapping[str, Any]) -> None:
        """Replace these top-level keys of `config.json`, atomically."""
        text = json.dumps({**self.config, **changes}, indent=2, default=jsonl.plain)
        disk.replace_file(self._file("config.json"), text.encode() + b"\n")
        self.config = json.loads(text)

    def _note_backends(self, used: Mapping[str, Collection[str]]) -> None:
        """Add the back ends from `backends.record` to those that `config.json` lists."""
        known = self.config.get("backends", {})
        merged = {op: sorted({*names, *known.get(op, ())}) for op, names in used.items()}
        if known | merged != known:
            self.update_config({"backends": known | merged})

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add a line, which must have a `step`, to `metrics.jsonl` and to TensorBoard."""
        self._log_many([metrics], charted=[metrics])

    def _log_many(
        self, rows: Sequence[Mapping[str, Any]], charted: Iterable[Mapping[str, Any]]
    ) -> None:
        """Add `rows` to `metrics.jsonl` in one write, and only the `charted` to TensorBoard."""
        if rows:
            events = self._events or self._start_events(position(jsonl.plain(rows[0])))
            jsonl.append(self._file("metrics.jsonl"), rows)
            events.log(map(jsonl.plain, charted))

    def log_samples(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add lines, which must each have a `step`, to `samples.jsonl`."""
        jsonl.append(self._file("samples.jsonl"), rows)

    def save_checkpoint(self, step: int, state: Any, keep: int | None = None) -> Path:
        """Save nested dicts, lists and tuples of tensors, arrays and JSON values.

        All but the newest `keep` checkpoints are deleted, once this one is safely on the disk.
        """
        self._sync_logs()
        return checkpoints.save(self.path, step, state, keep)

    def load_checkpoint(self) -> tuple[int, Any] | None:
        """Load the newest intact checkpoint as `(step, state)` on the CPU, if there is one."""
        return checkpoints.load(self.path, owner=True)

    def rewind(self, step: int) -> None:
        """Drop what was logged after `step`, and any torn last line."""
        with disk.writing(self.path):
            last = jsonl.rewind(self._file("metrics.jsonl"), step)
            jsonl.rewind(self._file("samples.jsonl"), step)
        self._start_events((position(last) if last else step) + 1)

    def publish(self, name: str) -> AbstractContextManager[Path]:
        """Yield an empty folder that replaces `<run>/<name>` once the block has filled it."""
        return disk.replace_folder(self._file(name))

    def publish_file(self, name: str, data: bytes) -> None:
        """Replace `<run>/<name>` atomically."""
        disk.replace_file(self._file(name), data)

    def close(self) -> None:
        """Release the lock."""
        self._lock.release()

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _file(self, name: str) -> Path:
        if not self._lock.held:
            raise RuntimeError(f"the run folder {self.path} is closed")
        return self.path / name

    def _sync_logs(self) -> None:
        """Flush the logs to the disk, so that no checkpoint is ever ahead of them."""
        with disk.writing(self.path):
            for log in filter(Path.exists, map(self._file, _LOGS)):
                disk.sync(log)

    def _start_events(self, first: int) -> EventFile:
        self._events = EventFile(self._file("."), first)
        return self._events


def _is_empty(path: Path) -> bool:
    return not os.listdir(path) if path.is_dir() else path.is_file() and not path.stat().st_size
