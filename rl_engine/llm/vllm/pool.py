"""Spread requests over vLLM servers, and go on with those that are left when one fails."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from rl_engine.errors import UserError
from rl_engine.llm.concurrency import in_thread
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.model import quantized
from rl_engine.llm.vllm import weights
from rl_engine.llm.vllm.client import ServerError
from rl_engine.llm.vllm.engine import Generation, Request
from rl_engine.llm.vllm.launch import is_loopback
from rl_engine.llm.vllm.nccl import NcclSender
from rl_engine.llm.vllm.server import LOADING, Server

_log = logging.getLogger(__name__)

_CONNECTIONS = 512  # in all, which stays under the usual limit of 1,024 open files
_LONGEST_WAIT = 30
_SHARE_OF_RANK_TIMEOUT = 0.9


class ServerPool:
    """An `Engine` over vLLM servers.

    A completion is kept only if its server held the current weights before and after sampling it.
    """

    def __init__(self, model: Any, config: RolloutConfig) -> None:
        self._model, self._config = model, config
        run = secrets.token_hex(6)
        self._servers = [Server(url, config.vllm_timeout, run) for url in config.vllm_url]
        self._exports = weights.WeightExporter(config.vllm_sync_dir)
        self._senders: dict[Server, NcclSender] = {}
        self._version, self._writing = 0, threading.Lock()
        self._folder: Path | None = None  # the whole weights, or with an adapter its base
        self._adapter: Path | None = None
        # The other ranks wait for this one, which must give up while they can still save the run.
        shared = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        self._time_limit = _SHARE_OF_RANK_TIMEOUT * config.rank_timeout if shared else math.inf
        self._deadline = math.inf

        self._each(self._servers, self._connect)
        if not (met := self._ready()):
            raise self._no_server_error()
        dtypes = {server.dtype for server in met}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        self._rank = weights.adapter_rank(model)
        local = all(is_loopback(urlsplit(url).hostname or "") for url in config.vllm_url)
        if not (local or config.vllm_sync_dir):  # NCCL is the only way there, and takes no adapter
            self._rank = None
        if self._rank and (reason := self._reason_to_merge(self._rank)):
            _log.warning("the whole model will be sent at each sync: %s", reason)
            self._rank = None

    def load(self) -> None:
        self._give_up_after(self._time_limit)
        self._version += 1
        by_nccl = self._config.vllm_sync == "nccl" and not self._rank
        if self._rank:
            self._adapter = self._exports.adapter(self._model)
        elif not by_nccl:
            self._folder = self._exports.model(weights.named_weights(self._model, self._dtype))
        if by_nccl:
            for server in self._servers:  # one thread at a time may use the GPU's communicators
                self._each([server], self._broadcast)
        else:
            self._each(self._servers, partial(self._update, at_sync=True))

    @contextmanager
    def awake(self) -> Iterator[None]:
        if self._deadline == math.inf:  # Otherwise the time has been running since the sync.
            self._give_up_after(self._time_limit)
        try:
            yield
        finally:
            self._give_up_after(math.inf)

    def complete(self, requests: Sequence[Request]) -> list[list[Generation]]:
        results: dict[int, list[Generation]] = {}

        def serve(shares: dict[Server, list[int]], server: Server) -> None:
            own = shares[server]

            def work() -> None:
                while (i := _pop(own)) is not None:
                    results[i] = server.complete(requests[i], self._version)

            threads = min(len(own), max(_CONNECTIONS // len(shares), 1))
            workers = [in_thread(work) for _ in range(threads)]
            for error in [worker.exception() for worker in workers]:
                if error is not None:
                    raise error

        retries = 0
        while left := [i for i in range(len(requests)) if i not in results]:
            if ready := self._ready():
                shares = {server: left[i :: len(ready)] for i, server in enumerate(ready)}
                self._each(ready, partial(serve, shares), restores=False)
                continue
            if retries == self._config.vllm_retries:
                raise self._no_server_error()
            wait = min(2**retries, _LONGEST_WAIT)
            if time.monotonic() + wait > self._deadline:
                raise self._no_server_error("--rank-timeout")
            time.sleep(wait)
            retries += 1
            self._each(self._servers, self._update)
        return [results[i] for i in range(len(requests))]

    def _give_up_after(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        for server in self._servers:
            server.client.deadline = self._deadline

    def _connect(self, server: Server) -> str:
        """Call `Server.connect`, and check that the server has the trainer's type of model."""
        label, own = server.connect(), self._model.config.model_type
        if server.model_type not in (None, own):
            raise UserError(
                f"{server.name} has a {server.model_type} model and the trainer a {own} one, whose "
                "weights have other names. Serve the checkpoint that is trained, and train a "
                "multimodal one whole, not its language model alone"
            )
        if server.quantization and quantized.method_of(self._model.config):
            raise UserError(
                f"{server.name} has a model that is quantised with {server.quantization}, and so "
                "cannot take the trainer's base, which is sent dequantised. Serve the unquantised "
                "checkpoint"
            )
        return label

    def _reason_to_merge(self, rank: int) -> str | None:
        """Return why the servers cannot apply the adapter themselves, or None if they can."""
        if any(server.lora_rank < rank for server in self._ready()):
            return f"not every server was started with `rl-engine serve --lora-rank {rank}`"
        adapter, reasons = self._exports.adapter(self._model), []

        def ask(server: Server) -> None:
            if reason := server.why_unapplied(adapter):
                reasons.append(f"{server.name} needs it merged, since {reason}")

        self._each(self._ready(), ask)
        if not self._ready():
            raise self._no_server_error()
        return min(reasons, default=None)

    def _ready(self) -> list[Server]:
        return [server for server in self._servers if server.failure is None]

    def _update(self, server: Server, at_sync: bool = False) -> None:
        """Bring a server up to date from the files of the last `load`.

        The model itself may be read only `at_sync`, since it may be training at other times.
        """
        label = self._connect(server)
        if label == server.label(self._version):
            return
        if self._rank is None:
            if self._folder is None:
                raise ServerError("it needs the weights again, and NCCL sends them only at a sync")
            server.load(self._version, partial(server.reload, self._folder), None)
            return
        if server.lora_rank < self._rank:
            raise ServerError(f"it was not started with --lora-rank {self._rank}")
        # A server's own files hold the weights from before they were quantised.
        files = None if quantized.method_of(self._model.config) else self._model.name_or_path
        has_base = server.has_base(label, files)
        send = None if has_base else partial(server.reload, self._base(at_sync))
        server.load(self._version, send, self._adapter)

    def _base(self, at_sync: bool) -> Path:
        """Export the adapter's base, for a server whose weights an earlier run has replaced."""
        with self._writing:
            if self._folder is None and not at_sync:
                raise ServerError("it needs the adapter's base, which is sent only at a sync")
            if self._folder is None:
                base = weights.named_weights(self._model, self._dtype, merged=False)
                self._folder = self._exports.model(base)
        return self._folder

    def _broadcast(self, server: Server) -> None:
        """Send the current weights to a server over NCCL."""
        label = self._connect(server)
        if not server.takes_nccl:
            raise UserError(f"{server.name} takes no weights over NCCL; start it with --nccl")
        if label != server.label(self._version - 1):  # its end of the group may be gone
            if server in self._senders:
                self._senders[server].close()
            self._senders[server] = NcclSender(server.client, self._model, self._dtype)
        if label.endswith(LOADING):  # as a trainer that was killed leaves it
            self._senders[server].abandon()
        server.load(self._version, self._senders[server].send, None)

    def _each(
        self, servers: Sequence[Server], work: Callable[[Server], Any], restores: bool = True
    ) -> None:
        """Run `work` for all these servers at once.

        A server whose work fails is left out, until later work that `restores` it succeeds.
        """
        futures = [in_thread(partial(work, server)) for server in servers]
        errors = [future.exception() for future in futures]
        for server, error in zip(servers, errors, strict=True):
            if isinstance(error, ServerError):
                if server.failure is None and (self._version or len(self._servers) > 1):
                    _log.warning("%s is left out until it recovers: %s", server.name, error)
                first = server.failure and server.failure.partition("; then ")[0]
                repeated = first in (None, str(error))
                server.failure = str(error) if repeated else f"{first}; then {error}"
            elif error is not None:
                raise error
            elif restores and server.failure is not None:
                _log.warning("%s is back, with the current weights", server.name)
                server.failure = None

    def _no_server_error(self, limits: str = "--vllm-timeout or --vllm-retries") -> UserError:
        causes = "".join(f"\n  {s.client.url}: {s.failure}" for s in self._servers)
        return UserError(
            f"no vLLM server can sample:{causes}\nStart one with `rl-engine serve`, or raise "
            f"{limits} if it is only slow"
        )


def _pop(places: list[int]) -> int | None:
    try:
        return places.pop(0)
    except IndexError:  # another thread took the last
        return None
