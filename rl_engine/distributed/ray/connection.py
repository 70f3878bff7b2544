"""Starts or joins a Ray cluster, and shuts down only what it started."""

import importlib.metadata
import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rl_engine.errors import UserError, install_command, require

_START = (
    "import sys; sys.path[:] = sys.argv[4:]; import rl_engine.distributed.ray.head as h; h.main()"
)
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is loopback, on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_enable_metrics_collection": "0",
    # Our workers need the real home folder, which workers that start early would not have.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}
_LONGEST_FOLDER = 24  # Ray makes sockets deep under it, whose paths may have 103 bytes
_CONNECT_SECONDS = 10
_OLDEST_RAY = (2, 60)


def check_installed() -> None:
    """Raise unless a recent enough Ray is installed."""
    require("ray", "ray", "this needs Ray")
    version = importlib.metadata.version("ray")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_RAY:
        raise UserError(
            f"this needs Ray {_OLDEST_RAY[0]}.{_OLDEST_RAY[1]} or later, for its authentication, "
            f"but {version} is installed. Run: {install_command('ray')}"
        )


@contextmanager
def cluster(address: str | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster at `address` or to a new local one.

    A local cluster listens on loopback only, reports nothing, and ends with the block or this
    process. If Ray is connected already, it is used and left as it is. Signal handlers are not
    changed.
    """
    check_installed()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if address is None or address == "local":
            address = stack.enter_context(_local_head())
            options["runtime_env"] = {"env_vars": {"HOME": os.path.expanduser("~")}}
        else:
            _check_reachable(address)

        import ray

        stack.callback(ray.shutdown)
        _connect(ray, address, options)
        yield ray


def check_resources(ray: Any, address: str | None, cpus: float, gpus: float) -> None:
    """Raise if a local Ray has less than the workers reserve. Any other cluster may still grow."""
    if address not in (None, "local"):
        return
    flags = {"CPU": "--collector-cpus", "GPU": "--collector-gpus"}
    for kind, needed in (("CPU", cpus), ("GPU", gpus)):
        if needed > (present := ray.cluster_resources().get(kind, 0)):
            raise UserError(
                f"the workers need {needed:g} {kind}s, and Ray has {present:g} here. Use fewer "
                f"workers, or reserve less for each, as with {flags[kind]}"
            )


def _connect(ray: Any, address: str, options: Mapping[str, Any]) -> None:
    from ray._private import ray_constants

    # Ray reads these as it is imported, which the user may have done. With the first it would swap
    # a loopback address for the outward one, and with the second upload the working directory.
    off = ["ENABLE_RAY_CLUSTER"]
    if options:
        off.append("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    with ExitStack() as stack:
        for name in off:
            stack.callback(setattr, ray_constants, name, getattr(ray_constants, name, False))
            setattr(ray_constants, name, False)
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            stack.callback(signal.signal, signal.SIGTERM, handler)
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise UserError(
                f"cannot join the Ray cluster at {address}: {cause:.400}. The trainer must run on "
                "one of its nodes, with the same versions of Python and Ray"
            ) from error


def _check_reachable(address: str) -> None:
    """Raise at once if nothing answers at `address`. Ray itself would retry for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise UserError(
            f"--ray-address must be HOST:PORT, ray://HOST:PORT or auto, got {address!r}"
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"no Ray cluster answers at {address}: {error}. With --ray-address local, Ray is "
            "started on this machine"
        ) from None


@contextmanager
def _local_head() -> Iterator[str]:
    """Start Ray on this machine, and yield its address."""
    short = len(tempfile.gettempdir()) <= _LONGEST_FOLDER - len("/ray-12345678")
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir=None if short else "/tmp"))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        # Without this file in the home folder, Ray asks cloud metadata addresses where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        stack.enter_context(_own_token())
        log = stack.enter_context(tempfile.TemporaryFile())
        ours, theirs = os.pipe()
        report = stack.enter_context(open(ours, "rb"))
        try:
            head = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _START,
                    str(folder),
                    str(theirs),
                    str(os.getpid()),
                    *sys.path,
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                env={**os.environ, **_LOCAL, "HOME": str(folder)},
                start_new_session=True,
            )
        finally:
            os.close(theirs)
        stack.callback(head.communicate, b"\n")  # which tells it to end, and waits

        import ray  # noqa: F401  (it loads while the head starts)

        if not (address := report.read().decode()):
            log.seek(0)
            cause = " ".join(log.read().decode(errors="replace").split())[-600:]
            raise UserError(f"Ray did not start: {cause}")
        yield address


@contextmanager
def _own_token() -> Iterator[None]:
    """Turn on Ray's authentication, which keeps the machine's other users out."""

    def reload() -> None:
        if raylet := sys.modules.get("ray._raylet"):  # It reads both variables only once.
            raylet.Config.initialize("")
            raylet.AuthenticationTokenLoader.instance().reset_cache()

    before = {name: os.environ.get(name) for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = before["RAY_AUTH_TOKEN"] or secrets.token_hex(32)
    reload()
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        reload()
