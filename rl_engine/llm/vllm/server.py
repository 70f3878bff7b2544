"""The state of one vLLM server, and how to give it new weights."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from rl_engine.errors import UserError
from rl_engine.llm.gap import SampleSource
from rl_engine.llm.vllm import launch, worker
from rl_engine.llm.vllm.client import PING_SECONDS, Client, RefusedError, ServerError
from rl_engine.llm.vllm.engine import Generation, Request

LABEL_PREFIX = "rl-engine-"
LOADING = "-loading"
"""Ends the label of a server that is taking weights, or that failed to."""
_UNTOUCHED = "default"  # vLLM's label for the weights that it started with
_RESET_WAITS = (0.1, 0.4, 1.5, None)  # requests that were given up on take a moment to go


class Server:
    """One vLLM server, and the label of the weights that it holds.

    The server stores the label, so a restart loses it and another trainer changes it. /health
    proves less: it answers 200 for a restarted server, and for some dead engines.

    Attributes:
        failure: why it was last left out, until it next takes weights.
        lora_rank: the largest adapter that it takes, or 0.
        model_type: the type of its model, if `rl-engine serve` started it.
    """

    def __init__(self, url: str, timeout: float, run: str) -> None:
        self.client, self._run = Client(url, timeout), f"{LABEL_PREFIX}{run}"
        self.failure: str | None = None
        self.dtype, self.lora_rank, self.takes_nccl = torch.float32, 0, False
        self.model_type: str | None = None
        self.quantization: str | None = None
        self._model = ""
        self._known = self._unsent = False
        self._adapter: str | None = None

    @property
    def name(self) -> str:
        return f"the vLLM server {self.client.url}"

    def label(self, version: int) -> str:
        """Return this run's label for a version of the weights."""
        return f"{self._run}-{version}"

    def current_label(self, timeout: float | None = PING_SECONDS) -> str:
        """Ask for the label of the weights that it has now."""
        with _reading("/weight_info"):
            label = str(self.client.get("/weight_info", timeout)["weight_version"])
        if self._known and label.startswith(LABEL_PREFIX) and not label.startswith(self._run):
            raise UserError(f"another run has taken over {self.name}. Each needs its own servers")
        return label

    def connect(self) -> str:
        """Return `current_label`, after reading the settings of a new or restarted server."""
        label = self.current_label()
        if not label.startswith(self._run):
            self._known = False
            self._read_settings()
        return label

    def has_base(self, label: str, name: str | None) -> bool:
        """Return whether it has the base from the folder or hub name `name`, or was sent ours.

        A base with no name was made in memory, and is taken to be what the server started with.
        With None, it is known to be in no files.
        """
        if label == _UNTOUCHED:
            if name is None:
                return False
            return not name or os.path.realpath(name) == os.path.realpath(self._model)
        return label.startswith(self._run) and not self._unsent

    def why_unapplied(self, adapter: Path) -> str | None:
        """Return why it would not apply all of this adapter, or None if it would."""
        body = {"method": "unapplied_lora", "args": [str(adapter)]}
        with self._from_files(adapter), _reading("/collective_rpc"):
            reports = self.client.post("/collective_rpc", body)["results"]
            if not all(report["found"] for report in reports):
                raise ServerError("it finds no adapter")
            return worker.why_unapplied(reports)

    def load(self, version: int, send: Callable[[], None] | None, adapter: Path | None) -> None:
        """Give it new weights: `send` sends a whole model, and `adapter` goes on top of that."""
        self._mark(self._run + LOADING)
        self._known, self._unsent = True, send is not None
        if send is not None:
            send()
        self._unsent = False
        self._adapter = self.label(version) if adapter else None
        if self.lora_rank:
            self._unload_adapters()
        if adapter:
            with self._from_files(adapter):
                body = {"lora_name": self._adapter, "lora_path": str(adapter)}
                self.client.post("/v1/load_lora_adapter", body)
        self._reset_prefix_cache()
        if self.current_label(None) != self._run + LOADING:
            raise ServerError("it restarted while it was taking the weights")
        self._mark(self.label(version))

    def reload(self, folder: Path) -> None:
        """Make it read the whole model from `folder`."""
        with self.client.paused(), self._from_files(folder):
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self.client.post("/collective_rpc", body)

    def complete(self, request: Request, version: int) -> list[Generation]:
        """Sample a request, and check that the server still holds this version of the weights."""
        body = {"prompt": request.prompt, "model": self._adapter, **request.options}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        try:
            answer = self.client.post("/v1/completions", body)
        except RefusedError:
            self._check_holds(version)  # after a restart, it no longer knows the adapter
            raise
        self._check_holds(version)
        sampler = SampleSource(self.name, self.dtype)
        with _reading("/v1/completions"):
            draws = [
                Generation(
                    [int(token) for token in choice["token_ids"]],
                    [float(value) for value in choice["logprobs"]["token_logprobs"]],
                    choice["finish_reason"],
                    sampler,
                )
                for choice in sorted(answer["choices"], key=lambda choice: choice["index"])
            ]
        whole = all(draw.ids and len(draw.ids) == len(draw.logprobs) for draw in draws)
        if not whole or len(draws) != request.options["n"]:
            raise ServerError("its answer lacks some completions, tokens or log-probs")
        if cut := {draw.finish_reason for draw in draws} - {"stop", "length"}:
            raise ServerError(f"it ended a completion with the reason {cut.pop()!r}")
        return draws

    def _check_holds(self, version: int) -> None:
        if self.current_label(None) != self.label(version):
            raise ServerError("it restarted, and lost the weights that it was given")

    def _mark(self, label: str) -> None:
        self.client.post("/update_weight_version", {"new_version": label})

    def _read_settings(self) -> None:
        with _reading("/server_info"):
            launch.check_version(self.client.get("/version")["version"], self.name)
            info = self.client.get("/server_info?config_format=json")
            config, model = info["vllm_config"], info["vllm_config"]["model_config"]
            mode = model["logprobs_mode"]
            self.dtype = getattr(torch, model["dtype"].removeprefix("torch."))
            self._model, self.quantization = model.get("model", ""), model.get("quantization")
            updatable = info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
            # Without our extension there is no knowing whether it applies an adapter.
            extension = config.get("parallel_config", {}).get("worker_extension_cls")
            extended, self.model_type = extension == launch.WORKER_EXTENSION, None
            if extended:
                answer = self.client.post("/collective_rpc", {"method": "served_model_type"})
                self.model_type = answer["results"][0]
            adapters = config["lora_config"] if updatable and extended else None
            self.lora_rank = adapters["max_lora_rank"] if adapters else 0
            self.takes_nccl = (config["weight_transfer_config"] or {}).get("backend") == "nccl"
        if mode != "processed_logprobs":
            raise UserError(
                f"{self.name} gives {mode}, not the log-probs that it samples from. Start it with "
                "`rl-engine serve`, or with --logprobs-mode processed_logprobs"
            )

    def _unload_adapters(self) -> None:
        """Unload this run's last adapter, and any that an earlier run left."""
        with _reading("/v1/models"):
            names = [m["id"] for m in self.client.get("/v1/models")["data"] if m["parent"]]
        for name in names:
            if name.startswith(LABEL_PREFIX):
                self.client.post("/v1/unload_lora_adapter", {"lora_name": name})

    def _reset_prefix_cache(self) -> None:
        for wait in _RESET_WAITS:
            with _reading("/reset_prefix_cache"):
                if self.client.post("/reset_prefix_cache")["success"] is True:
                    return
            if wait:
                time.sleep(wait)
        raise ServerError(
            "it refused to reset its prefix cache, which is of older weights. It does so while "
            "it serves other requests"
        )

    @contextmanager
    def _from_files(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except (ServerError, RefusedError) as error:
            raise type(error)(
                f"{error}. It was to read {folder}, so it must see that path (see --vllm-sync-dir) "
                "and serve the same kind of model"
            ) from error


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ServerError(f"its answer to {path} is not vLLM's ({error!r})") from error
