"""Attention through the flash-attn 2 package, on CUDA or ROCm.

It calls the two functions beneath `flash_attn_varlen_func`, since that one's backward can only be
given its own output and log-sum-exp.
"""

from typing import Any

import torch
from flash_attn import flash_attn_interface as interface
from torch import Tensor

from rl_engine.ops.tree_attention.decomposition import LibraryCall
from rl_engine.ops.tree_attention.merging import Library
from rl_engine.ops.tree_attention.tree import Heads


def _settings(call: LibraryCall) -> dict[str, Any]:
    return {
        "cu_seqlens_q": call.bounds[0],
        "cu_seqlens_k": call.bounds[1],
        "max_seqlen_q": call.longest[0],
        "max_seqlen_k": call.longest[1],
        "dropout_p": 0.0,
        "softmax_scale": call.scale,
        "causal": call.causal,
        "window_size_left": call.lookback,
        "window_size_right": -1,
        "softcap": call.softcap,
        "alibi_slopes": None,
    }


def _attend(heads: Heads, call: LibraryCall) -> tuple[Tensor, Tensor]:
    out, log_sum, *_ = interface._flash_attn_varlen_forward(*heads[:3], **_settings(call))
    return out, log_sum


def _differentiate(
    heads: Heads, call: LibraryCall, out: Tensor, log_sum: Tensor, d_out: Tensor
) -> Heads:
    gradients = Heads(*[x.new_empty(x.shape) for x in heads[:3]])
    interface._flash_attn_varlen_backward(
        d_out,
        *heads[:3],
        out,
        log_sum,
        *gradients[:3],
        **_settings(call),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        rng_state=out.new_empty(2, dtype=torch.int64),  # Only dropout would read it.
    )
    return gradients


_LIBRARY = Library(_attend, _differentiate)
forward, backward = _LIBRARY.forward, _LIBRARY.backward
