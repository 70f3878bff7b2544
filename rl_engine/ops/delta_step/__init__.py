"""One decoding step of the gated delta rule (Yang et al., 2024) and of gated linear attention."""

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.delta_step import reference
from rl_engine.ops.delta_step.reference import Tokens
from rl_engine.ops.derivatives import transformed, wants_gradient
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.state_pool import checked_slots
from rl_engine.ops.strides import dense_last, empty

BACKENDS = ("native", "triton", "torch")


def gated_delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
    normalize: bool = False,
) -> Tensor:
    """`gated_delta_rule` for one new token in each row, which updates `states[slots]` in place.

    `q` and `k` are `[R, Hk, K]`, `v` is `[R, Hv, V]`, and `g` and `beta` are `[R, Hv]`. With a
    state `S` `[K, V]` for each value head:

        S = exp(g) S;   S += k (beta (v - S^T k))^T;   out = scale S^T q

    `states` `[S, Hv, K, V]` is fp32 and contiguous. `slots` `[R]` are distinct, int64 and on the
    device. A row whose slot is not in `[0, S)` touches no state, and its result is 0. The result
    has the shape and dtype of `v`, and no gradient.
    """
    _check(q, k, v, g)
    check.floating("beta", beta, g.shape, q.device)
    return _run("gated_delta_step", Tokens(q, k, v, g, beta), states, slots, scale, bool(normalize))


def gated_linear_attention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    states: Tensor,
    slots: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """`gated_delta_step` with the update `S = exp(g) S + k v^T`, which is Mamba-2's step."""
    _check(q, k, v, g)
    return _run(
        "gated_linear_attention_step", Tokens(q, k, v, g, None), states, slots, scale, False
    )


def _check(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> None:
    check.floating("q", q)
    shape, device = q.shape, q.device
    if len(shape) != 3 or shape[1] == 0 or shape[2] == 0:
        raise ValueError(f"q must have shape [R, Hk, K] with Hk, K >= 1; got {list(shape)}")
    check.floating("k", k, shape, device)
    check.floating("v", v, None, device)
    rows, heads, shape = shape[0], shape[1], v.shape
    if len(shape) != 3 or shape[0] != rows or not shape[1] or shape[1] % heads or not shape[2]:
        raise ValueError(
            f"v must have shape [{rows}, Hv, V] with Hv a multiple of {heads} and Hv, V >= 1; "
            f"got {list(shape)}"
        )
    check.floating("g", g, (rows, shape[1]), device)


def _run(
    op: str, tokens: Tokens, states: Tensor, slots: Tensor, scale: float | None, normalize: bool
) -> Tensor:
    q, k, v, g, beta = tokens
    dim, (_, heads, width) = q.shape[2], v.shape
    wide = check.result_dtype(*tokens)
    slots = checked_slots(states, slots, q, (heads, dim, width), wide)
    scale = dim**-0.5 if scale is None else check.number("scale", scale)
    is_transformed = transformed()
    if is_transformed or wants_gradient(*tokens):
        q, k, v, g, states = [x.detach() for x in (q, k, v, g, states)]
        tokens = Tokens(q, k, v, g, None if beta is None else beta.detach())
    order = ("torch",) if is_transformed else BACKENDS
    backend = select(op, order, q.device, wide if wide == torch.float64 else v.dtype)
    return _step(backend, tokens, states, slots, scale, normalize)[0]


@opaque("delta_step", lambda tokens, *_: (empty(tokens.v),), writes="states")
def _step(
    backend: str, tokens: Tokens, states: Tensor, slots: Tensor, scale: float, normalize: bool
) -> tuple[Tensor]:
    q, k, v, g, beta = tokens
    out = empty(v)
    if not q.stride(2) == k.stride(2) == v.stride(2) == 1:
        tokens = Tokens(dense_last(q), dense_last(k), dense_last(v), g, beta)
    if out.numel():
        if backend == "torch":
            reference.step(tokens, states, slots, scale, normalize, out)
        else:
            load(__name__, backend).step(tokens, states, slots, scale, normalize, out)
            torch.autograd.graph.increment_version(states)  # as any write in place does
    return (out,)
