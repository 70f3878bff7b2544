"""The C++ scan kernel."""

from torch import Tensor

from rl_engine.ops.native import kernels, stream
from rl_engine.ops.scans.reference import Steps, Trace


def scan(steps: Steps, trace: Trace, advantages: Tensor, returns: Tensor) -> None:
    kernels.scan_kernel.default(*steps, *trace, advantages, returns, stream(returns))
