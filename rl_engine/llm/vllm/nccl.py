"""Broadcast weights from the trainer's GPU to a server's, with vLLM's own transfer engine."""

import socket
from typing import Any

import torch

from rl_engine.llm.concurrency import in_thread
from rl_engine.llm.model import merging
from rl_engine.llm.vllm import launch, weights
from rl_engine.llm.vllm.client import Client, ServerError


class NcclSender:
    """Sends weights to one server. Each has its own NCCL group, so a dead one affects no other."""

    def __init__(self, client: Client, model: Any, dtype: torch.dtype) -> None:
        self._client, self._source = client, _Source(model, dtype)
        self._device = model.device
        self._engine: Any = None

    def send(self) -> None:
        """Pause the server, and send it the model's current weights."""
        with self._client.paused():
            # NCCL waits without end for a peer that has died.
            timeout = self._client.timeout
            try:
                in_thread(self._send).result(timeout)
            except BaseException as error:
                self.abandon()
                if not isinstance(error, Exception):
                    raise
                late = isinstance(error, TimeoutError)
                cause = f"it did not end within {timeout:g} s" if late else str(error)
                raise ServerError(f"the NCCL transfer failed: {cause}") from error

    def abandon(self) -> None:
        """End a transfer that was cut short. The server starts no other while one is open."""
        self.close()
        self._client.try_post("/finish_weight_update")

    def close(self) -> None:
        """Abort the group. A broadcast left on the GPU would block its next synchronisation."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.shutdown()

    def _send(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own current device
        self._engine = engine = self._engine or self._join()
        engine.send_weights()

    def _join(self) -> Any:
        import vllm

        launch.check_version(vllm.__version__, "the installed vLLM")
        from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        address = self._client.own_address()
        with socket.socket() as probe:
            probe.bind((address, 0))
            port = probe.getsockname()[1]
        workers = self._client.get("/get_world_size")["world_size"]
        group = NCCLTrainerInitInfo(address, port, world_size=1 + workers, rank=0)
        # WeightSource's own methods differ between releases; ModuleSource hides that.
        return WeightTransferTrainerFactory.trainer_init(
            group, client=_Routes(self._client), source=ModuleSource(self._source)
        )


class _Source:
    """The part of a module's interface that `ModuleSource` reads."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype

    def named_parameters(self) -> merging.Weights:
        return weights.named_weights(self._model, self._dtype)


class _Routes:
    """An implementation of vLLM's `VLLMWeightSyncClient`. vLLM's own sends no API key."""

    def __init__(self, client: Client) -> None:
        self._post = client.post

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._post("/start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("/update_weights", {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("/finish_weight_update")
