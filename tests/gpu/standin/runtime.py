"""What stands in for `torch.cuda`: its generators, graphs, streams and facts about the card."""

import secrets
import struct
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch.utils.checkpoint
from torch.utils._python_dispatch import _disable_current_modes

from tests.gpu.standin.state import CUDA, is_marked, names_cuda, tensors_in

_HostGenerator = torch.Generator
_CARD = SimpleNamespace(
    name="stand-in",
    major=8,
    minor=0,
    total_memory=40 * 2**30,
    multi_processor_count=108,
    clock_rate=1_410_000,
    memory_clock_rate=1_215_000,
    memory_bus_width=5120,
    shared_memory_per_block_optin=166_912,
)
_STATE = struct.Struct("<QQ")


class DeviceGenerator(_HostGenerator):
    """Like CUDA's, its whole state is a seed and an offset, in 16 bytes."""

    device = CUDA

    def __new__(cls):
        return super().__new__(cls)

    def __init__(self):
        self.manual_seed(0)

    def manual_seed(self, seed):
        self._seed, self._offset = seed % 2**64, 0
        return self

    def seed(self):
        return self.manual_seed(secrets.randbits(63)).initial_seed()

    def initial_seed(self):
        return self._seed

    def get_state(self):
        return torch.frombuffer(bytearray(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8)

    def set_state(self, state):
        if is_marked(state):
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(state.numpy().tobytes())
        return self

    def __reduce__(self):
        return DeviceGenerator, (), vars(self).copy()

    def __setstate__(self, state):
        vars(self).update(state)

    def next_stream(self):
        """A generator of the host's for one draw, which follows from the state and moves it on."""
        self._offset += 1
        return _HostGenerator().manual_seed(hash((self._seed, self._offset)))

    @contextmanager
    def replacing_the_hosts(self):
        """For a draw that takes no generator. The host's default one is left as it was."""
        before = torch.default_generator.get_state()
        torch.default_generator.set_state(self.next_stream().get_state())
        try:
            yield
        finally:
            torch.default_generator.set_state(before)


class _EitherGenerator(type):
    def __call__(cls, device="cpu"):
        return DeviceGenerator() if names_cuda(device) else _HostGenerator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


class Generator(metaclass=_EitherGenerator):
    """In the place of `torch.Generator`."""


class Graph:
    """Runs the captured operators again on the captured tensors, so a stale address shows."""

    def __init__(self):
        self._launches = []

    def record(self, kernel, args, kwargs, result):
        # An alias keeps today's storage, even if the tensor is later given another.
        def alias(x):
            return x.detach() if type(x) in (torch.Tensor, torch.nn.Parameter) else x

        self._launches.append((kernel, [*map(alias, args)], kwargs, tensors_in([result])))

    def pool(self):
        return None

    def replay(self):
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            for kernel, args, kwargs, outputs in self._launches:
                results = tensors_in([kernel(*args, **kwargs)])
                for output, result in zip(outputs, results, strict=True):
                    output.copy_(result)


class Stream:
    """Work is over as soon as it is asked for, so there is nothing to order."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self):
        return SimpleNamespace(query=lambda: True)


class _CurrentDevice(nullcontext):
    """In the place of `torch.cuda.device`. There is only one to choose."""


def patches(device):
    """Context managers that make torch believe in `device`."""
    return [
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.multiple(torch.cuda, **_card(), **_execution(device), **_randomness(device)),
        *_autocast(),
        # This check compares `.device`, which it reads with and without our function mode.
        mock.patch.dict(
            torch.utils.checkpoint._allowed_determinism_checks_to_fns,
            default=lambda x: {"shape": x.shape, "dtype": x.dtype, "device": is_marked(x)},
        ),
    ]


def _answering(value):
    return lambda *args, **kwargs: value


def _card():
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": _CARD.name,
        "get_device_properties": _CARD,
        "get_device_capability": (_CARD.major, _CARD.minor),
        "mem_get_info": (_CARD.total_memory, _CARD.total_memory),
        "memory_allocated": 0,
        "memory_reserved": 0,
        "init": None,
        "set_device": None,
        "empty_cache": None,
    }
    return {name: _answering(value) for name, value in answers.items()}


def _execution(device):
    @contextmanager
    def capturing(graph, *args, **kwargs):
        device.graph = graph
        try:
            yield
        finally:
            device.graph = None

    return {
        "device": _CurrentDevice,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "synchronize": lambda *_: device.wait("synchronize"),
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(device, "sync_debug_mode", mode),
        "CUDAGraph": Graph,
        "graph": capturing,
        "is_current_stream_capturing": lambda: device.graph is not None,
    }


def _randomness(device):
    generator = device.default_generator = DeviceGenerator()
    return {
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda *_: generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": lambda state, *_: generator.set_state(state),
        "set_rng_state_all": lambda states: generator.set_state(*states),
    }


def _autocast():
    """The CPU's autocast serves for CUDA's."""

    def on_the_host(function):
        return lambda kind="cuda": function("cpu" if kind == "cuda" else kind)

    initialize = torch.autocast.__init__

    def its_initialize(self, device_type, *args, **kwargs):
        initialize(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return [
        mock.patch.object(torch.autocast, "__init__", its_initialize),
        mock.patch.object(torch, "is_autocast_enabled", on_the_host(torch.is_autocast_enabled)),
        mock.patch.object(torch, "get_autocast_dtype", on_the_host(torch.get_autocast_dtype)),
    ]
