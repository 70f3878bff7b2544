"""A worker process: steps its rows when told to. Loads torch only if the env does."""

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
from functools import partial
from typing import Any

from rl_engine.envs import seeding
from rl_engine.envs.agents.adapters import spaces_of
from rl_engine.envs.agents.batch import AgentEnvBatch, agent_buffers, agent_signature, build_games
from rl_engine.envs.batch import EnvBatch, build_copies, close_all, different_spaces, signature
from rl_engine.envs.buffers import Buffers
from rl_engine.envs.config import AgentEnvConfig, EnvConfig
from rl_engine.envs.source import Source
from rl_engine.errors import UserError
from rl_engine.user_code import describe

_WATCH_SECONDS = 2.0


def serve(
    channel: socket.socket, memory: int, order: dict[str, Any], source: Source | None
) -> None:
    """Until told to close, or the parent has gone. `source` is None in a new interpreter."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_die_with, args=(order["parent"],), daemon=True).start()
    seeding.seed_globals(None)
    envs: list[Any] = []
    try:
        several, (first, last) = "teams" in order["config"], order["rows"]
        config: Any = (AgentEnvConfig if several else EnvConfig)(**order["config"])
        source = source or Source.from_json(order["source"])
        envs = (build_games if several else build_copies)(source, config, last - first)
        if several:
            spaces = spaces_of(source.name, envs[0], config)[0]
            own, buffers = agent_signature(spaces), partial(agent_buffers, spaces)
        else:
            sides = envs[0].observation_space, envs[0].action_space
            own, buffers = signature(envs[0]), partial(Buffers, *sides)
        if own != order["signature"]:
            raise different_spaces(source.name, order["signature"], own)
        arrays = buffers(config.num_envs, lambda size: mmap.mmap(memory, size)).rows(first, last)
        block = (AgentEnvBatch if several else EnvBatch)(source.name, envs, first, arrays, config)
        _obey(channel, block, arrays["actions"], first)
    except (EOFError, ConnectionError):
        pass  # the parent has gone
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else describe(error)
        send(channel, {"error": message, "traceback": traceback.format_exc()})
    finally:
        close_all(envs)


def _obey(channel: socket.socket, block: Any, actions: Any, first: int) -> None:
    reply = None
    while True:
        send(channel, reply)
        match receive(channel):
            case None:
                block.step(actions)
                reply = None
            case ["reset", seed]:
                if seed is not None:
                    seeding.seed_globals(seed + first)
                reply = block.reset(seed)
            case ["restart"]:
                reply = block.restart()
            case ["saved_moments"]:
                reply = block.saved_moments()
            case ["load_moments", saved]:
                reply = block.load_moments(saved)
            case _:
                return


def _die_with(parent: int) -> None:
    """A killed parent's channel closes too, but a worker that is stuck in its env would not see."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    time.sleep(_WATCH_SECONDS)  # time for the envs to close
    os._exit(1)


def main() -> None:
    channel, memory = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    channel.set_inheritable(False)
    serve(channel, memory, receive(channel), None)


_LENGTH = struct.Struct("<I")
_EMPTY = _LENGTH.pack(0)


def send(channel: socket.socket, message: Any = None) -> None:
    """None is the message of every step, and costs no encoding."""
    if message is None:
        channel.sendall(_EMPTY)
    else:
        body = json.dumps(message).encode()
        channel.sendall(_LENGTH.pack(len(body)) + body)


def receive(channel: socket.socket, alive: Callable[[], bool] = lambda: True) -> Any:
    """Raises `EOFError` once the other side has gone. `alive` is asked when a wait times out."""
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
