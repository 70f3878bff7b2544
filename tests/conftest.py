import gc
import multiprocessing
import signal
import sys
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl_engine import backends
from rl_engine.backends import bnb, selection, support, verdicts


class Target(NamedTuple):
    backend: str
    device: str


# The attention libraries turn many calls down, so they have tests of their own in tests/gpu.
TARGETS = [Target("torch", "cpu"), Target("native", "cpu")]
if torch.cuda.is_available():
    TARGETS += [Target(backend, "cuda") for backend in ("torch", "native", "triton")]


def pytest_collection_finish():
    if "transformers" in sys.modules:  # Tests call peft and transformers themselves too.
        bnb.preload()
    gc.freeze()  # Otherwise each full garbage collection searches all the imported libraries.


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton prints a list of leaks at exit.


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, and run by `make test-slow`")


@pytest.fixture(params=TARGETS, ids="-".join)
def target(request):
    """Runs the test once on each back end and device, with that back end forced."""
    backend, device = request.param
    if device == "cuda" and (
        reason := support.refusal(backend, torch.device(device), torch.float32, True)
    ):
        pytest.skip(f"{backend} {reason}")
    with backends.use(backend), selection.unchecked():
        yield request.param


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """Keeps the self-check's verdicts on planted faults, and the record of the tests' runs, out of
    the user's own folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(verdicts.VARIABLE, str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.delenv("RL_ENGINE_TRUST", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_as_on_a_terminal():
    """A shell's background job starts with SIGINT ignored, and so would the tests' processes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _default_start_method():
    """Importing TorchRL selects spawn, with which each copy in an AsyncVectorEnv imports torch."""
    multiprocessing.set_start_method(None, force=True)


class Spy(TorchDispatchMode):
    """Inside `with spy:`, records each operator that runs as (operator, args, kwargs, result)."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @property
    def kernels(self):
        """The calls that reached our own kernels."""
        return [call for call in self.calls if call[0].namespace == "rl_engine"]


@pytest.fixture
def spy():
    return Spy()
