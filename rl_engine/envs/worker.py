"""An env worker process, which steps its rows on command. It imports torch only if the env does.

It exchanges JSON messages with its parent over a socket. Arrays go through shared memory.
"""

import json
import mmap
import os
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from rl_engine.envs import seeding
from rl_engine.envs.agents.batch import AgentEnvBatch
from rl_engine.envs.batch import EnvBatch, close_all, different_spaces
from rl_engine.envs.config import AgentEnvConfig, EnvConfig
from rl_engine.envs.source import EnvSource
from rl_engine.errors import UserError
from rl_engine.user_code import describe

_WATCH_SECONDS = 2.0
_LENGTH = struct.Struct("<I")
_EMPTY = _LENGTH.pack(0)


def serve(
    channel: socket.socket, memory: int, setup: dict[str, Any], source: EnvSource | None
) -> None:
    """Build the envs and run commands, until told to close or the parent has gone.

    `memory` is the file descriptor of the shared buffers. `source` is None in a new interpreter,
    which finds the env from `setup`.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(setup["parent"],), daemon=True).start()
    seeding.seed_globals(None)
    envs: list[Any] = []
    try:
        several, (first, last) = "teams" in setup["config"], setup["rows"]
        config: Any = (AgentEnvConfig if several else EnvConfig)(**setup["config"])
        source = source or EnvSource.from_json(setup["source"])
        kind = AgentEnvBatch if several else EnvBatch
        envs = kind.build(source, config, last - first)
        plan = kind.plan(source.name, envs[0], config)
        if plan.signature != setup["signature"]:
            raise different_spaces(source.name, setup["signature"], plan.signature)
        arrays = plan.make(config.num_envs, lambda size: mmap.mmap(memory, size)).rows(first, last)
        batch = kind(source.name, envs, first, arrays, config)
        _run_commands(channel, batch, arrays["actions"], first)
    except (EOFError, ConnectionError):
        pass  # the parent has gone
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else describe(error)
        send(channel, {"error": message, "traceback": traceback.format_exc()})
    finally:
        close_all(envs)


def _run_commands(channel: socket.socket, batch: Any, actions: Any, first: int) -> None:
    reply = None
    while True:
        send(channel, reply)
        match receive(channel):
            case None:
                batch.step(actions)
                reply = None
            case ["reset", seed]:
                if seed is not None:
                    seeding.seed_globals(seed + first)
                reply = batch.reset(seed)
            case ["restart"]:
                reply = batch.restart()
            case ["saved_moments"]:
                reply = batch.saved_moments()
            case ["load_moments", saved]:
                reply = batch.load_moments(saved)
            case _:
                return


def _exit_with_parent(parent: int) -> None:
    """End this process after its parent, even if it is stuck in an env and reads no command."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    time.sleep(_WATCH_SECONDS)  # time for the envs to close
    os._exit(1)


def main() -> None:
    """Run a worker in a new interpreter."""
    channel, memory = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    channel.set_inheritable(False)
    serve(channel, memory, receive(channel), None)


def send(channel: socket.socket, message: Any = None) -> None:
    """Send a JSON message. None, which is the message of every step, costs no encoding."""
    if message is None:
        channel.sendall(_EMPTY)
    else:
        body = json.dumps(message).encode()
        channel.sendall(_LENGTH.pack(len(body)) + body)


def receive(channel: socket.socket, alive: Callable[[], bool] = lambda: True) -> Any:
    """Return the next message, or raise `EOFError` once the other side has gone.

    `alive` is asked each time that a wait times out.
    """
    header = _read(channel, _LENGTH.size, alive)
    if header == _EMPTY:
        return None
    return json.loads(_read(channel, _LENGTH.unpack(header)[0], alive))


def _read(channel: socket.socket, size: int, alive: Callable[[], bool]) -> bytes:
    data = b""
    while len(data) < size:
        try:
            more = channel.recv(size - len(data))
        except BlockingIOError:
            if alive():
                continue
            more = b""
        if not more:
            raise EOFError
        data += more
    return data
