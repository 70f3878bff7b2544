"""The C++ scan kernel."""

from torch import Tensor

from rl_engine.ops._native import kernels, stream
from rl_engine.ops.scans.steps import Steps, Trace


def scan(steps: Steps, trace: Trace, advantages: Tensor, returns: Tensor) -> None:
    kernels.scan_kernel.default(*steps, *trace, advantages, returns, stream(returns))
