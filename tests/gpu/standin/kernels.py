"""Our own kernels: the PyTorch reference that runs in the place of each, and what a GPU launches.

The launches are the most that the Triton back end makes on an H100, with any of torch's operators
that it calls. tests/gpu/triton_interpreted.py holds this table to that. Where the native back end
is the default, the emulator's suite checks that it launches no more.
"""

import importlib
from collections.abc import Callable
from typing import NamedTuple


class Kernel(NamedTuple):
    folder: str  # in rl_engine/ops
    function: str  # of each back end's module there
    launches: int | Callable[..., int]  # a function gets the call's arguments
    # Whether the reference runs as one step that no rule looks into. It may then read values on
    # the host, and all of its tensors must be on the device.
    opaque: bool = False

    def module(self, backend):
        return importlib.import_module(f"rl_engine.ops.{self.folder}.{backend}")

    def names(self, *args):
        count = self.launches(*args) if callable(self.launches) else self.launches
        return [str(self)] * count

    def __str__(self):
        return f"{self.folder}.{self.function}"


def _of_norm_backward(*args):
    d_weight = args[-1]
    return 1 + (d_weight is not None)


def _of_rotary_backward(rotation, q, k):
    return 1 + (q.d_weight is not None or k.d_weight is not None)


def _of_conv_backward(*args):
    d_x, d_weight, d_bias, d_initial = [x is not None for x in args[-1]]
    return 1 + (d_x or d_initial) + (d_weight or d_bias)


KERNELS = [
    Kernel("tree_attention", "forward", 1),
    Kernel("tree_attention", "backward", 3),
    Kernel("tree_attention", "decode", 2, opaque=True),
    Kernel("logprob", "forward", 1),
    Kernel("logprob", "backward", 1),
    Kernel("losses", "terms", 2),
    Kernel("sampling", "sample", 2),
    Kernel("scans", "scan", 1),
    Kernel("norm", "forward", 1, opaque=True),
    Kernel("norm", "backward", _of_norm_backward, opaque=True),
    Kernel("rotary", "forward", 1, opaque=True),
    Kernel("rotary", "to_cache", 1, opaque=True),
    Kernel("rotary", "backward", _of_rotary_backward, opaque=True),
    Kernel("gated", "forward", 1, opaque=True),
    Kernel("gated", "backward", 1, opaque=True),
    Kernel("causal_conv", "forward", 1, opaque=True),
    Kernel("causal_conv", "backward", _of_conv_backward, opaque=True),
    Kernel("causal_conv", "step", 1, opaque=True),
    Kernel("delta_step", "step", 1, opaque=True),
    Kernel("grouped", "forward", 1),
    Kernel("grouped", "weight_gradient", 1),
]
