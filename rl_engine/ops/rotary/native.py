"""The C++ kernels of the rotary embedding."""

from torch import Tensor

from rl_engine.ops.native import kernels, stream
from rl_engine.ops.rotary.arguments import Cache, Gradients, Rotation

_forward, _backward = kernels.rotary_forward_kernel.default, kernels.rotary_backward_kernel.default
_to_cache = kernels.rotary_to_cache_kernel.default


def forward(q: Tensor, k: Tensor, rotation: Rotation, q_out: Tensor, k_out: Tensor) -> None:
    _forward(q, k, *rotation, q_out, k_out, stream(q))


def to_cache(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, cache: Cache, q_out: Tensor
) -> None:
    _to_cache(q, k, v, *rotation, *cache, q_out, stream(q))


def backward(rotation: Rotation, q: Gradients, k: Gradients) -> None:
    d_out = k.d_out if q.d_out is None else q.d_out
    if d_out is not None:
        _backward(*rotation, *q, *k, stream(d_out))
