from typing import NamedTuple

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from rl_engine import backends


class Target(NamedTuple):
    backend: str
    device: str


@pytest.fixture(params=[Target("torch", "cpu"), Target("native", "cpu")], ids="-".join)
def target(request):
    """Runs the test once on each back end and device, with that back end forced."""
    with backends.use(request.param.backend):
        yield request.param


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
