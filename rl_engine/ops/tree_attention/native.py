"""The C++ attention kernels."""

from torch import Tensor

from rl_engine.ops.native import kernels, stream
from rl_engine.ops.tree_attention.tree import Heads, Scoring, SegmentTree


def forward(
    heads: Heads, tree: SegmentTree, causal: bool, scoring: Scoring, out: Tensor, log_sum: Tensor
) -> None:
    kernels.attention_forward_kernel.default(
        *heads, tree.table, causal, *scoring, out, log_sum, stream(out)
    )


def backward(
    heads: Heads,
    tree: SegmentTree,
    causal: bool,
    scoring: Scoring,
    out: Tensor,
    log_sum: Tensor,
    d_out: Tensor,
    gradients: Heads,
) -> None:
    kernels.attention_backward_kernel.default(
        *heads, tree.table, causal, *scoring, out, log_sum, d_out, *gradients, stream(out)
    )


def decode(heads: Heads, spans: Tensor, scoring: Scoring, out: Tensor) -> None:
    kernels.decode_kernel.default(*heads, spans, *scoring, out, stream(out))
