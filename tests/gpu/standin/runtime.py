"""What stands in for `torch.cuda`: its generators, streams, memory and facts about the card."""

import itertools
import secrets
import struct
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import torch.utils.checkpoint

from tests.gpu.standin import autocast
from tests.gpu.standin.graphs import Graph
from tests.gpu.standin.state import CUDA, is_marked, names_cuda, resize_storage

_HostGenerator = torch.Generator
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


class Event:
    """Work is over as soon as it is asked for, so there is nothing to order."""

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass

    def query(self):
        return True


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass


class _CurrentDevice(nullcontext):
    """In the place of `torch.cuda.device`. There is only one to choose."""


# Each stand-in has one stream. Its handle is new, so no table from an earlier one is used again.
_stream_handles = itertools.count(1)


def patches(device):
    """Context managers that make torch believe in `device`."""
    return [
        mock.patch.object(torch, "Generator", Generator),
        mock.patch.object(torch.UntypedStorage, "resize_", resize_storage),
        mock.patch.multiple(torch.cuda, **_card(device), **_memory(device.memory)),
        mock.patch.multiple(torch.cuda, **_execution(device), **_randomness(device)),
        mock.patch.object(
            torch._C, "_cuda_getCurrentRawStream", _answering(next(_stream_handles)), create=True
        ),
        *autocast.patches(),
        # This check compares `.device`, which it reads with and without our function mode.
        mock.patch.dict(
            torch.utils.checkpoint._allowed_determinism_checks_to_fns,
            default=lambda x: {"shape": x.shape, "dtype": x.dtype, "device": is_marked(x)},
        ),
    ]


def _answering(value):
    return lambda *args, **kwargs: value


def _card(device):
    """An A100, or without bf16 a card of the T4's generation."""
    card = SimpleNamespace(
        name="stand-in",
        major=8 if device.has_bf16 else 7,
        minor=0 if device.has_bf16 else 5,
        total_memory=device.memory.total,
        multi_processor_count=108,
        clock_rate=1_410_000,
        memory_clock_rate=1_215_000,
        memory_bus_width=5120,
        shared_memory_per_block_optin=166_912,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_properties": card,
        "get_device_capability": (card.major, card.minor),
        "init": None,
        "set_device": None,
        "empty_cache": None,
    }

    def is_bf16_supported(including_emulation=True):
        return device.has_bf16 or including_emulation

    functions = {name: _answering(value) for name, value in answers.items()}
    return {**functions, "is_bf16_supported": is_bf16_supported}


def _memory(memory):
    def set_fraction(fraction, device=None):
        memory.fraction = fraction

    return {
        "memory_allocated": lambda device=None: memory.allocated,
        "max_memory_allocated": lambda device=None: memory.peak,
        "memory_reserved": lambda device=None: memory.reserved,
        "max_memory_reserved": lambda device=None: memory.peak_reserved,
        "reset_peak_memory_stats": lambda device=None: memory.reset_peaks(),
        "mem_get_info": lambda device=None: (memory.total - memory.reserved, memory.total),
        "get_per_process_memory_fraction": lambda device=None: memory.fraction,
        "set_per_process_memory_fraction": set_fraction,
    }


def _execution(device):
    @contextmanager
    def capturing(graph, pool=None, *args, **kwargs):
        with graph.capturing(pool or device.memory.new_pool(), device.launches):
            device.graph, device.memory.pool = graph, graph.pool()
            try:
                yield
            finally:
                device.graph = device.memory.pool = None

    return {
        "device": _CurrentDevice,
        "Event": Event,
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
