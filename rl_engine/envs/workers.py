"""Starts and commands the worker processes, which each step some rows into shared memory.

A worker is a new interpreter whenever the env can be found by name, so no thread, lock or GPU
context of this process matters to it. An env that lives only in memory cannot get there without
pickle, so its workers are forked.
"""

import dataclasses
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import warnings
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rl_engine.envs import worker
from rl_engine.envs.batch import BufferPlan
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.source import EnvSource
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply

_CLOSE_SECONDS = 3.0
_RECEIVE_TIMEOUT = struct.pack("ll", 1, 0)  # a timeval of one second
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_START = "import sys; sys.path[:] = sys.argv[3:]; from rl_engine.envs.worker import main; main()"


class WorkerTraceback(Exception):
    """The traceback of an error in a worker, as the cause of the error raised here."""


class _Process:
    """One worker process and the socket to it.

    It has a process group of its own. A signal to the trainer's group is meant for the trainer,
    which goes on to the end of its rollout.
    """

    def __init__(self, label: str, source: EnvSource, memory: int, setup: dict[str, Any]) -> None:
        self.label = label
        self._status: int | None = None
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(True)  # whatever socket.setdefaulttimeout has said
        theirs.setblocking(True)
        self._child: subprocess.Popen[bytes] | None = None
        with theirs:
            if setup["source"] is None:
                self.pid = self._fork(theirs, memory, setup, source)
            else:
                descriptors = theirs.fileno(), memory
                self._child = subprocess.Popen(
                    [sys.executable, "-c", _START, *map(str, descriptors), *map(str, sys.path)],
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    env=dict.fromkeys(_THREAD_VARIABLES, "1") | dict(os.environ),
                    start_new_session=True,
                )
                self.pid = self._child.pid
                self.send(setup)
        # Use the system's own timeout, since Python's would cost each step another system call.
        self.channel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _RECEIVE_TIMEOUT)

    def _fork(
        self, theirs: socket.socket, memory: int, setup: dict[str, Any], source: EnvSource
    ) -> int:
        _flush()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # It warns of threads: see below.
            pid = os.fork()
        if pid:
            return pid
        status = 1
        try:
            os.setsid()
            self.channel.close()
            # The pool's threads were not copied, and a parallel op would wait for them for ever.
            torch.set_num_threads(1)
            worker.serve(theirs, memory, setup, source)
            status = 0
        finally:
            with suppress(Exception):
                _flush()
            os._exit(status)

    def send(self, message: Any) -> None:
        with suppress(OSError):  # if it has died, `receive` says how
            worker.send(self.channel, message)

    def receive(self) -> Any:
        """Return its reply. Raise `EOFError` if it has died, even if its child holds the socket."""
        return worker.receive(self.channel, lambda: self.status() is None)

    def status(self) -> int | None:
        """Return its exit code, minus the signal that ended it, or None while it runs."""
        if self._child is not None:
            return self._child.poll()
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # reaped by another part of the program
                self._status = 0
        return self._status

    def join(self, deadline: float) -> int:
        """Wait for it to end, kill it at `deadline`, and return its status."""
        while (status := self.status()) is None:
            if time.monotonic() > deadline:
                for kill in (os.killpg, os.kill):
                    with suppress(ProcessLookupError):
                        kill(self.pid, signal.SIGKILL)
            time.sleep(0.002)
        return status


class EnvWorkers:
    """An `EnvBatch` that is spread over worker processes. After any error it stays closed."""

    def __init__(self, source: EnvSource, config: EnvConfig, plan: BufferPlan) -> None:
        if os.name != "posix":
            raise UserError("env workers need Linux or macOS; use --workers 0")
        self._name = source.name
        self._processes: list[_Process] = []
        self.close = weakref.finalize(self, _stop, self._processes, os.getpid())
        memory = _anonymous_file()
        try:

            def allocate(size: int) -> mmap.mmap:
                os.ftruncate(memory, size)
                return mmap.mmap(memory, size)

            self.buffers = plan.make(config.num_envs, allocate)
            setup: dict[str, Any] = {
                "source": source.to_json(),
                "config": dataclasses.asdict(config),
                "signature": plan.signature,
                "parent": os.getpid(),
            }
            for index in range(config.workers):
                rows = [i * config.num_envs // config.workers for i in (index, index + 1)]
                label = f"worker {index} (copies {rows[0]} to {rows[1] - 1})"
                self._processes.append(_Process(label, source, memory, setup | {"rows": rows}))
            for process in self._processes:
                self._reply(process)
        except BaseException:
            self.close()
            raise
        finally:
            os.close(memory)

    def reset(self, seed: int | None) -> list[str]:
        masked = self._command(["reset", seed])
        if any(paths != masked[0] for paths in masked):
            raise UserError(f"the copies of env {self._name} mask different actions: {masked}")
        return masked[0]

    def restart(self) -> None:
        self._command(["restart"])

    def saved_moments(self) -> list[Any]:
        """Return the reward statistics. Stopped workers give none, so that a run can still save."""
        replies = self._command(["saved_moments"]) if self._processes else []
        return [copy for reply in replies for copy in reply]

    def load_moments(self, saved: list[Any]) -> None:
        self._command(["load_moments", saved])

    def step(self, actions: Nested) -> None:
        apply(np.copyto, self.buffers.arrays["actions"], actions)
        self._command(None)

    def _command(self, message: Any) -> list[Any]:
        if not self._processes:
            raise UserError(f"the workers of env {self._name} have stopped")
        try:
            for process in self._processes:
                process.send(message)
            return [self._reply(process) for process in self._processes]
        except BaseException:  # some replies are unread, so the next would be out of step
            self.close()
            raise

    def _reply(self, process: _Process) -> Any:
        try:
            reply = process.receive()
        except (EOFError, ConnectionError):
            status = process.join(time.monotonic() + _CLOSE_SECONDS)
            how = f"with exit code {status}"
            if status < 0:
                how = f"of signal {-status} ({signal.strsignal(-status)})"
            raise UserError(f"env {self._name}: {process.label} died {how}") from None
        if type(reply) is dict:
            cause = WorkerTraceback("\n" + reply["traceback"])
            raise UserError(f"{reply['error']}, in {process.label}") from cause
        return reply


def _stop(processes: list[_Process], owner: int) -> None:
    if os.getpid() != owner:  # This is a forked copy of the trainer.
        return
    for process in processes:
        process.send(["close"])
    deadline = time.monotonic() + _CLOSE_SECONDS
    while processes:
        process = processes.pop()
        process.join(deadline)
        process.channel.close()


def _anonymous_file() -> int:
    """Open a file with no name, so that nothing is left behind however the processes end."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rl-engine-envs")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
