"""Dense attention in fp64, and what rounding may cost a kernel. Both attention ops share it.

`seen` `[queries, keys]` counts how often each query sees each key; it is all that differs.
"""

import torch
from torch import Tensor


def _per_query_head(x: Tensor, heads: int) -> Tensor:
    """`[tokens, Hkv, D]` as `[Hq, tokens, D]`."""
    return x.repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)


def _operands(q: Tensor, k: Tensor, v: Tensor, seen: Tensor) -> list[Tensor]:
    unused = (seen.sum(0) == 0)[:, None, None]
    return [
        _per_query_head(x, q.shape[1]) for x in (q, *(x.masked_fill(unused, 0) for x in (k, v)))
    ]


def _weights(
    scores: Tensor, seen: Tensor, softcap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The weights of the keys `[Hq, queries, keys]`, and of the sinks `[Hq, queries, 1]`."""
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if sinks is None:
        sinks = scores.new_full((len(scores),), -torch.inf)
    # An infinite sink has the limit of large ones.
    column = sinks.clamp(max=1e300)[:, None, None].expand(-1, len(seen), 1)
    weights = torch.cat([scores + seen.log(), column], 2).softmax(2)
    return weights[..., :-1].masked_fill(seen == 0, 0), weights[..., -1:]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    scale = q.shape[2] ** -0.5 if scale is None else scale
    q, k, v = _operands(q, k, v, seen)
    return (_weights(scale * q @ k.mT, seen, softcap, sinks)[0] @ v).transpose(0, 1)


def rounding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    d_out: Tensor | None,
    like: Tensor,
) -> dict[str, Tensor]:
    """How far each result may move, for a kernel given tensors `like` that one. Three roundings:

    - A score is summed and scaled in fp32, so a weight's relative error grows with the score.
    - Backward may take each row's `out . d_out` from the output as it was returned.
    - On a GPU, 16-bit tensor cores round the weights and the score gradients that they multiply.

    Their errors are independent, so they add in squares. Three times that root is the worst case
    for up to nine terms, and over five standard deviations for more.
    """
    scale = q.shape[2] ** -0.5 if scale is None else scale
    kv_heads, output_unit = k.shape[1], torch.finfo(like.dtype).eps / 2
    score_unit = min(output_unit, torch.finfo(torch.float32).eps / 2)
    operand_unit = 0.0 if like.is_cpu or like.element_size() > 2 else output_unit

    q, k, v = _operands(q, k, v, seen)
    scores = scale * q @ k.mT
    weights, of_sinks = _weights(scores, seen, softcap, sinks)
    relative = operand_unit**2 + (q.shape[2] + 4) * (score_unit * scores) ** 2
    squares = {"out": relative * weights**2 @ v**2}
    if d_out is not None:
        d_out, out = d_out.transpose(0, 1), weights @ v
        slope = scale * (1 if softcap is None else 1 - torch.tanh(scores / softcap) ** 2)
        mean = (d_out * out).sum(2, keepdim=True)
        d_scores = slope * weights * (d_out @ v.mT - mean)
        per_score = relative * d_scores**2
        per_row = (d_out**2 * (squares["out"] + (output_unit * out) ** 2)).sum(2, keepdim=True)
        d_k = (per_score + per_row * (slope * weights) ** 2).mT @ q**2
        d_v = (relative * weights**2).mT @ d_out**2
        squares["q.grad"] = per_score @ k**2 + per_row * (slope * weights @ k) ** 2
        squares["k.grad"] = d_k.unflatten(0, (kv_heads, -1)).sum(1)
        squares["v.grad"] = d_v.unflatten(0, (kv_heads, -1)).sum(1)
        # A sink's weight comes from the log-sum-exp, which is as far off as the scores in it.
        of_log_sum = (q.shape[2] + 4) * (weights * (score_unit * scores) ** 2).sum(2, keepdim=True)
        squares["sinks.grad"] = (of_sinks**2 * (per_row + of_log_sum * mean**2)).sum((1, 2))
    return {name: 3 * x.sqrt().movedim(0, min(x.ndim - 1, 1)) for name, x in squares.items()}
