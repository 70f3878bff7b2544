"""The process that runs a local Ray, and ends all of it when the trainer has gone.

It has a session of its own. So a signal to the trainer's process group leaves Ray working while the
run is saved, and not even a SIGKILL of the trainer leaves anything behind.
"""

import ctypes
import os
import select
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    folder, report, parent = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    os.set_inheritable(report, False)
    if sys.platform == "linux":  # so that a process whose parent has died is still found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    try:
        import ray
        from ray._private.node import Node

        # One machine needs no autoscaler. The other server starts even with the dashboard off, for
        # usage statistics. Each takes seconds, and `ray.init` has no option for either.
        Node.start_monitor = Node.start_api_server = lambda *args, **kwargs: None  # type: ignore
        ray.init(
            "local",
            include_dashboard=False,
            log_to_driver=False,
            resources={"TPU": 0},  # Ray would ask a metadata address about any that it found
            _temp_dir=str(folder),
        )
        with suppress(BrokenPipeError):
            os.write(report, ray.get_runtime_context().gcs_address.encode())
        os.close(report)
        # The pipe's end is not enough, as a fork of the parent may hold it open.
        while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.2)[0]:
            _reap()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        _end(folder)


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _end(folder: Path) -> None:
    import psutil  # Ray's own copy, if no other is installed

    deadline = time.monotonic() + 10
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        _reap()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)
