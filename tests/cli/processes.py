"""Runs commands in real processes."""

import os
import sys
import tempfile
import time
from pathlib import Path

from rl_engine.cli import main
from tests.forking import CONTEXT

PATIENCE_SECONDS = 120


class Command:
    """`rl-engine *arguments`, started in `folder` and not waited for."""

    def __init__(self, arguments, folder):
        descriptor, self._log = tempfile.mkstemp(".log", dir=folder)
        os.close(descriptor)
        arguments = [str(argument) for argument in arguments]
        self.process = CONTEXT.Process(target=_run, args=(arguments, folder, self._log))
        self.process.start()

    @property
    def output(self):
        """Standard output and standard error so far."""
        return Path(self._log).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            alive = self.process.is_alive()
            if condition():
                return
            assert alive, self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(0.002)

    def finish(self, code=0):
        """Wait for it to end with this exit code and no traceback, and return its output."""
        self.process.join(PATIENCE_SECONDS)
        assert self.process.exitcode == code, self.output
        assert "Traceback" not in self.output
        return self.output


def _run(arguments, folder, log):
    os.chdir(folder)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.exit(main(arguments))
