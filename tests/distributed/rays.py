"""What the tests that start Ray share."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

PATIENCE_SECONDS = 240


def require_loopback_only():
    """Ray looks outward as it starts, so it is started only where there is no way out."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("tests start Ray only under scripts/loopback_only.sh", pytrace=False)


def until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return result


def lines(out):
    """The whole lines of a run's metrics so far."""
    file = Path(out) / "metrics.jsonl"
    return [json.loads(x) for x in file.read_text().split("\n")[:-1]] if file.exists() else []


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Trainer:
    """`rl-engine *arguments` in a process group of its own, as a shell would start it."""

    def __init__(self, folder, *arguments):
        require_loopback_only()
        self._log = Path(folder) / f"{time.monotonic_ns()}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "rl_engine", *map(str, arguments)],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        def met():
            running, result = self.process.poll() is None, condition()
            assert result or running, self.output
            return result

        return until(met)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        """Those of the Ray that it started itself."""
        return [x for x in alive(self.family()) if "ray::EnvWorker" in "".join(x.cmdline()[:1])]

    def end_by(self, number):
        """Signals the whole group, sees that nothing is left, and returns the exit code."""
        family = self.family()
        os.killpg(self.process.pid, number)
        code = self.process.wait(PATIENCE_SECONDS)
        until(lambda: not alive(family), 20)
        assert "Traceback" not in self.output, self.output
        return code
