"""The CPU kernels of a decoding step, called with no Python checks, dispatch or autograd.

On a few rows those take several times as long as these kernels. Each function has the arguments and
the bits of the op of its name. The kernels still refuse a tensor of the wrong shape or dtype.
"""

import sys
from types import ModuleType

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.backends.selection import select
from rl_engine.ops.gated.reference import ACTIVATIONS
from rl_engine.ops.native import kernels
from rl_engine.ops.strides import dense_rows, empty
from rl_engine.ops.tree_attention import sink

_OPS = "add_rms_norm", "rotary_embedding_to_cache", "decode_attention", "gated_activation"


def decoding_ops(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """Return this module if the four ops would run these kernels, and otherwise `ops`."""
    native = device.type == "cpu" and all(
        select(op, ("native", "triton", "torch"), device, dtype) == "native" for op in _OPS
    )
    return sys.modules[__name__] if native else ops


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float,
    offset: float,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    total = empty(x, x.dtype if x.dtype == residual.dtype else torch.float32)
    out = torch.empty_like(total, dtype=dtype)
    kernel = kernels.norm_forward_kernel.default._op
    kernel(dense_rows(x), dense_rows(residual), weight.contiguous(), eps, offset, out, total, 0)
    return out, total


def rotary_embedding_to_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
) -> Tensor:
    out = empty(q)
    if cos is not None and sin is not None:
        cos, sin = cos.contiguous(), sin.contiguous()
    kernel = kernels.rotary_to_cache_kernel.default._op
    kernel(q, k, v, cos, sin, q_weight, k_weight, eps, offset, keys, values, slots, out, 0)
    return out


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    *,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, heads, dim = q.shape
    out = q.new_empty(rows, heads, v.shape[2])
    scoring = dim**-0.5 if scale is None else scale, min(window or 0, 2**31 - 1), softcap or 0.0
    if sinks is not None:
        sinks = sink.readable(sinks, q)
    kernels.decode_kernel.default._op(q.contiguous(), k, v, sinks, spans, *scoring, out, 0)
    return out


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    out = empty(gate)
    if out.numel():  # An expert may have no token.
        kernels.gated_forward_kernel.default._op(gate, up, ACTIVATIONS.index(activation), out, 0)
    return out
