"""The PyTorch path, which defines the op.

Every back end has a `forward`, a `to_cache` and a `backward` with these arguments.
"""

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.norm import reference as norm
from rl_engine.ops.rotary.arguments import Cache, Gradients, Rotation


def _wide(x: Tensor, rotation: Rotation) -> Tensor:
    return x.to(check.result_dtype(x, rotation.cos, rotation.q_weight, rotation.k_weight))


def _rotated(x: Tensor, rotation: Rotation, transposed: bool = False) -> Tensor:
    if rotation.cos is None or rotation.sin is None:
        return x
    cos, sin, width = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    half = width // 2
    first, second = x[..., :half], x[..., half:width]
    if transposed:
        to_first, to_second = sin[..., half:], -sin[..., :half]
    else:
        to_first, to_second = -sin[..., :half], sin[..., half:]
    low = first * cos[..., :half] + second * to_first
    high = second * cos[..., half:] + first * to_second
    return torch.cat([low, high, x[..., width:]], -1)


def differentiable(x: Tensor, weight: Tensor | None, rotation: Rotation) -> Tensor:
    """The result for the queries or the keys, in ops that torch can differentiate in any mode."""
    y = _wide(x, rotation)
    if weight is not None:
        y = norm.normalized(y, weight, rotation.eps, rotation.offset)
    return _rotated(y, rotation).to(x.dtype)


def unrotated(d_out: Tensor, rotation: Rotation) -> Tensor:
    """The gradient of the rotation's input, in fp32 or wider."""
    return _rotated(_wide(d_out, rotation), rotation, transposed=True)


def forward(q: Tensor, k: Tensor, rotation: Rotation, q_out: Tensor, k_out: Tensor) -> None:
    q_out.copy_(differentiable(q, rotation.q_weight, rotation))
    k_out.copy_(differentiable(k, rotation.k_weight, rotation))


def to_cache(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, cache: Cache, q_out: Tensor
) -> None:
    q_out.copy_(differentiable(q, rotation.q_weight, rotation))
    store(differentiable(k, rotation.k_weight, rotation), v, cache)


def store(k: Tensor, v: Tensor, cache: Cache) -> None:
    """Writes the tokens whose slots are in range, without waiting to learn which those are."""
    size, slots = cache.keys.shape[0], cache.slots
    if size == 0 or slots.shape[0] == 0:
        return
    valid = (slots >= 0) & (slots < size)
    # A token that is left out repeats the first valid token's write. If there is no such token,
    # a slot gets what it already holds.
    tokens = torch.arange(slots.shape[0], device=slots.device).where(valid, valid.int().argmax())
    slots, some = slots[tokens].clamp(0, size - 1), valid.any()
    cache.keys[slots] = k[tokens].where(some, cache.keys[slots])
    cache.values[slots] = v[tokens].where(some, cache.values[slots])


def backward(rotation: Rotation, q: Gradients, k: Gradients) -> None:
    for (x, d_out, d_x, d_weight), weight in ((q, rotation.q_weight), (k, rotation.k_weight)):
        if d_out is None:
            continue
        d = unrotated(d_out, rotation)
        if x is not None and d_weight is not None:
            d_weight.copy_(norm.weight_gradient(x.to(d.dtype), rotation.eps, d))
        if d_x is None:
            continue
        if x is not None and weight is not None:
            d = norm.input_gradient(x.to(d.dtype), weight, rotation.eps, rotation.offset, d)
        d_x.copy_(d)
