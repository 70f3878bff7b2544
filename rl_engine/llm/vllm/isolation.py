"""Undo what starting vLLM changes in the trainer's process."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import nn

from rl_engine.runs import rng_state, set_rng_state

# vLLM on the CPU sets these for workers that it does not have here; our children would get them.
_OVERWRITTEN = ("LD_PRELOAD", "LOCAL_WORLD_SIZE")
# A launcher's description of the job. vLLM is no part of it: with TORCHELASTIC_USE_AGENT_STORE,
# for one, a group that starts over TCP would wait for a store that nobody serves.
_RENDEZVOUS = re.compile(
    r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
_starting: ContextVar[bool] = ContextVar("starting", default=False)


@contextmanager
def starting_vllm(model: nn.Module, variables: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables for vLLM's import and start, and undo its side effects.

    torchrun's variables are hidden meanwhile. Afterwards `model`, its classes, torch's settings
    and the generators work as they did before.
    """
    with _torch_settings_kept(), _classes_kept(model), ExitStack() as stack:
        stack.callback(set_rng_state, rng_state())
        # vLLM goes on reading its own variables, which mean nothing to other programs.
        hidden = list(filter(_RENDEZVOUS.fullmatch, os.environ))
        for name in {*_OVERWRITTEN, *variables, *hidden}:
            if not name.startswith("VLLM_"):
                stack.callback(_set_variable, name, os.environ.get(name))
        for name in hidden:
            del os.environ[name]
        os.environ.update(variables)
        stack.callback(_starting.reset, _starting.set(True))
        yield


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


@contextmanager
def _torch_settings_kept() -> Iterator[None]:
    """Restore torch's threads, matmul precision and cuDNN attention, all of which vLLM changes."""
    threads, set_threads = torch.get_num_threads(), torch.set_num_threads
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    backends: Any = torch.backends
    matmuls = [backends.cuda.matmul, backends.mkldnn.matmul]
    by_backend, overall = [matmul.fp32_precision for matmul in matmuls], "highest"
    with suppress(RuntimeError):  # torch will not say, once a back end has a setting of its own
        overall = torch.get_float32_matmul_precision()
    try:
        yield
    finally:
        torch.set_num_threads = set_threads  # on the CPU, vLLM replaces it with a stub
        set_threads(threads)
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
        torch.set_float32_matmul_precision(overall)
        for matmul, precision in zip(matmuls, by_backend, strict=True):
            matmul.fp32_precision = precision


@contextmanager
def _classes_kept(model: nn.Module) -> Iterator[None]:
    """Keep the model's classes working outside vLLM.

    For a model that it runs through transformers, vLLM decorates the decoder's class in place. The
    new `__call__` fails on an instance that was made earlier and skips a module's hooks, and the
    new `__init__` fails outside vLLM.
    """
    kinds: set[Any] = {kind for module in model.modules() for kind in type(module).__mro__}
    before = {kind: (kind.__bases__, kind.__init__, kind.__call__) for kind in kinds}
    try:
        yield
    finally:
        for kind, (bases, init, call) in before.items():
            if kind.__bases__ != bases:  # the decorator adds a base, and runs once for a class
                _split_methods(kind, init, call)


def _split_methods(
    kind: Any, plain_init: Callable[..., None], plain_call: Callable[..., Any]
) -> None:
    """Keep vLLM's methods for the instances that vLLM makes, and the plain ones for all others."""
    vllm_init, vllm_call = kind.__init__, kind.__call__

    @wraps(plain_init)
    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        (vllm_init if _starting.get() else plain_init)(self, *args, **kwargs)

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        made_by_vllm = "do_not_compile" in self.__dict__
        return (vllm_call if made_by_vllm else plain_call)(self, *args, **kwargs)

    kind.__init__, kind.__call__ = init, call
