"""Rotary position embedding (Su et al., 2021), with the norm of each head and the cache write."""

from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import guard, transformed, wants_gradient
from rl_engine.ops.rotary import reference
from rl_engine.ops.rotary.arguments import Cache, Rotation
from rl_engine.ops.rotary.autograd import Rotary, dense, forward, kernels
from rl_engine.ops.strides import dense_last, empty

BACKENDS = ("native", "triton", "torch")


class QueriesKeys(NamedTuple):
    q: Tensor
    k: Tensor


def rotary_embedding(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
) -> QueriesKeys:
    """Rotates the heads of `q` `[T, Hq, D]` and `k` `[T, Hkv, D]`, and rounds once to their dtype.

    With a weight `[D]`, each head first goes through `rms_norm` with `eps` and `offset`. Then its
    first `R` values become `x * cos + rotate_half(x) * sin`, and the rest pass unchanged. The
    tables `cos` and `sin` are `[T, R]`, as transformers makes them, or both None for no rotation.
    They get no gradient. Column slices of a wider matrix are read in place.
    """
    rotation = _checked(q, k, cos, sin, q_weight, k_weight, eps, offset)
    for name, table in (("cos", cos), ("sin", sin)):
        if wants_gradient(table):
            raise ValueError(f"{name} must not require a gradient, as it gets none; detach it")
    dtype = check.kernel_dtype(q, cos, q_weight, k_weight)
    if transformed():
        select("rotary_embedding", ("torch",), q.device, dtype)
        q = guard(reference.differentiable(q, q_weight, rotation))
        return QueriesKeys(q, guard(reference.differentiable(k, k_weight, rotation)))
    backend = select("rotary_embedding", BACKENDS, q.device, dtype)
    if not wants_gradient(q, k, q_weight, k_weight):
        return QueriesKeys(*forward(backend, q, k, rotation))
    q_out, k_out = Rotary.apply(q, k, *rotation, backend)
    name = "rotary_embedding under torch.compile"
    q_out = guard(q_out, q, q_weight, first_order=name)
    return QueriesKeys(q_out, guard(k_out, k, k_weight, first_order=name))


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
    """`rotary_embedding` for decoding: it returns `q`, and stores `k` and `v` in the same launch.

    The rotated `k` goes to `keys[slots]` and `v` `[T, Hkv, D]` to `values[slots]`. Both caches are
    `[S, Hkv, D]`, and `slots` is int64 `[T]` on their device. A token whose slot is not in `[0, S)`
    is not stored. If tokens share a slot, each element there comes from any one of them. Nothing
    has a gradient.
    """
    rotation = _checked(q, k, cos, sin, q_weight, k_weight, eps, offset)
    cache = _checked_cache(k, v, keys, values, slots)
    is_transformed = transformed()
    if is_transformed or wants_gradient(q, k, v, cos, sin, q_weight, k_weight):
        q, k, v = q.detach(), k.detach(), v.detach()
        cos, sin, q_weight, k_weight = [x if x is None else x.detach() for x in rotation[:4]]
        rotation = Rotation(cos, sin, q_weight, k_weight, rotation.eps, rotation.offset)
    dtype = check.kernel_dtype(q, cos, q_weight, k_weight)
    order = ("torch",) if is_transformed else BACKENDS
    backend = select("rotary_embedding_to_cache", order, q.device, dtype)
    if torch.compiler.is_compiling():  # A compiler must see the writes, and can fuse them.
        q, k = forward(backend, q, k, rotation)
        reference.store(k, v, cache)
        return q
    out = empty(q)
    if q.shape[0]:
        heads = dense_last(q), dense_last(k), dense_last(v)
        kernels(backend).to_cache(*heads, dense(rotation), cache, out)
        torch.autograd.graph.increment_version((keys, values))  # as any write in place does
    return out


def _checked(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    offset: float,
) -> Rotation:
    check.floating("q", q)
    shape, device = q.shape, q.device
    if len(shape) != 3 or shape[1] == 0 or shape[2] == 0:
        raise ValueError(f"q must have shape [T, Hq, D] with Hq, D >= 1; got {list(shape)}")
    tokens, _, dim = shape
    check.tensor("k", k, None, device)
    check.like("k", k, "q", q.dtype)
    shape = k.shape
    if len(shape) != 3 or shape[0] != tokens or shape[1] == 0 or shape[2] != dim:
        raise ValueError(
            f"k must have shape [{tokens}, Hkv, {dim}] with Hkv >= 1; got {list(shape)}"
        )
    if cos is not None and sin is not None:
        check.floating("cos", cos, None, device)
        shape = cos.shape
        if len(shape) != 2 or shape[0] != tokens or shape[1] % 2 or shape[1] > dim:
            raise ValueError(
                f"cos must have shape [{tokens}, R] with R even and <= {dim}; got {list(shape)}"
            )
        check.tensor("sin", sin, shape, device)
        check.like("sin", sin, "cos", cos.dtype)
        if shape[1] == 0:
            cos = sin = None
    elif cos is not None or sin is not None:
        missing, given = ("cos", "sin") if cos is None else ("sin", "cos")
        raise ValueError(f"{missing} must be given if {given} is; got None")
    if q_weight is not None:
        check.floating("q_weight", q_weight, (dim,), device)
    if k_weight is not None:
        check.floating("k_weight", k_weight, (dim,), device)
    eps, offset = check.number("eps", eps, 0.0), check.number("offset", offset)
    return Rotation(cos, sin, q_weight, k_weight, eps, offset)


def _checked_cache(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Cache:
    device, dtype = k.device, k.dtype
    tokens, heads, dim = k.shape
    check.tensor("v", v, k.shape, device)
    check.like("v", v, "q", dtype)
    check.tensor("keys", keys, None, device)
    shape = keys.shape
    if len(shape) != 3 or shape[1] != heads or shape[2] != dim:
        raise ValueError(f"keys must have shape [S, {heads}, {dim}]; got {list(shape)}")
    check.tensor("values", values, shape, device)
    for name, x in (("keys", keys), ("values", values)):
        check.like(name, x, "q", dtype)
        if x.requires_grad:
            raise ValueError(f"{name} must not require a gradient, as it is written in place")
        if not x.is_contiguous() and not _writable(x):
            raise ValueError(
                f"{name} must be dense in its last dimension and not expanded, as it is written "
                f"in place; got strides {list(x.stride())}"
            )
    check.tensor("slots", slots, (tokens,), device)
    if slots.dtype != torch.int64:
        raise TypeError(f"slots must be int64; got {slots.dtype}")
    return Cache(keys, values, dense_last(slots))


def _writable(x: Tensor) -> bool:
    spaced = all(
        n == 1 or step >= x.shape[2] for n, step in zip(x.shape[:2], x.stride()[:2], strict=True)
    )
    return spaced and (x.shape[2] == 1 or x.stride(2) == 1)
