"""The PyTorch path, which defines the op.

Every back end has a `forward` and a `backward` with these arguments. Inputs `[..., H]` come from
`dense_rows` and are not empty, and outputs are contiguous. All have one dtype.
"""

import torch
from torch import Tensor
from torch.nn import functional

from rl_engine.ops import checks as check

ACTIVATIONS = ("silu", "gelu_tanh", "gelu")  # in the order of the kernels' enum `Gate`

_APPROXIMATE = {"gelu_tanh": "tanh", "gelu": "none"}
_FLAT = 30.0  # GELU's slope is 0 or 1 from here on. Far beyond, torch's formula gives 0 * inf.


def _activated(gate: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return functional.silu(gate)
    return functional.gelu(gate, approximate=_APPROXIMATE[activation])


def differentiable(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """The result in ops that torch can differentiate in any mode, to any order."""
    wide = check.result_dtype(gate)
    x = gate.to(wide)
    # The backward pass of torch's silu has no forward-mode derivative.
    y = x * x.sigmoid() if activation == "silu" else _activated(x, activation)
    return (y * up.to(wide)).to(gate.dtype)


def forward(gate: Tensor, up: Tensor, activation: str, out: Tensor) -> None:
    out.copy_(_activated(gate.to(check.result_dtype(gate)), activation) * up)


def backward(
    gate: Tensor,
    up: Tensor,
    activation: str,
    d_out: Tensor,
    d_gate: Tensor | None,
    d_up: Tensor | None,
) -> None:
    """Writes each gradient that is not None."""
    wide = check.result_dtype(gate)
    gate, d_out = gate.to(wide), d_out.to(wide)
    if d_gate is not None and activation == "silu":
        d_gate.copy_(torch.ops.aten.silu_backward(d_out * up, gate))
    elif d_gate is not None:
        near, approximate = gate.clamp(-_FLAT, _FLAT), _APPROXIMATE[activation]
        d_gate.copy_(torch.ops.aten.gelu_backward(d_out * up, near, approximate=approximate))
    if d_up is not None:
        d_up.copy_(d_out * _activated(gate, activation))
