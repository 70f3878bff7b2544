"""Which attention calls each back end refuses, and why."""

import torch
from torch import Tensor

from rl_engine.backends import support
from rl_engine.backends.selection import Refusals
from rl_engine.ops.tree_attention.decomposition import longest_shared_path
from rl_engine.ops.tree_attention.tree import Scoring, SegmentTree

_MAX_SEGMENTS = 65_535  # The libraries give each sequence a row of their launch grid.


def of_heads(x: Tensor, decoding: bool = False) -> Refusals:
    """Why back ends refuse a call whose largest heads are those of `x`."""
    refusals: Refusals = ()
    if x.shape[2] > 256:
        refusals += (("flash_attn", "takes heads of at most 256 elements"),)
        if torch.version.hip:  # Some of AMD's chips take 512, but not all.
            refusals += (("sdpa", "takes heads of at most 256 elements on ROCm"),)
    if x.shape[2] > (512 if decoding and x.element_size() == 2 else 256):
        refusals += (("triton", "takes heads of up to 256 elements, or 512 to decode in 16 bits"),)
    elif x.is_cuda and support.is_before_ampere(x.device):  # Its tiles outgrow their memory.
        refusals += (("triton", "has attention on NVIDIA GPUs only from Ampere on"),)
    elif x.is_cuda and x.shape[2] > 128 and x.dtype == torch.float32:  # They would spill.
        refusals += (("triton", "takes float32 heads of at most 128 elements"),)
    if x.shape[2] > 512 and x.is_cuda:
        refusals += (("native", "takes heads of at most 512 elements on a GPU"),)
    return refusals


def sdpa_uses_flash(x: Tensor) -> bool:
    """Whether torch's FlashAttention takes heads like these. If not, its memory-efficient kernel
    does, which has no limit on their size."""
    return x.shape[2] <= 256 and support.torch_has_flash(x.device, x.dtype)


def of_libraries(
    x: Tensor, offsets: Tensor, parents: Tensor | None, tree: SegmentTree | None, scoring: Scoring
) -> Refusals:
    """Why the attention libraries refuse a call whose largest heads are those of `x`.

    `tree` is None in a trace, whose choice must hold for any values of `offsets`.
    """
    both = flash_attn = sdpa = None
    if scoring.scale <= 0:  # They mask scores and find their maximum before they scale them.
        both = "needs a positive scale"
    elif offsets.shape[0] - 1 > _MAX_SEGMENTS:
        both = f"takes at most {_MAX_SEGMENTS} segments"
    elif scoring.window and parents is not None:
        if tree is None:
            both = "cannot tell in a trace whether the window hides a key of an ancestor"
        elif scoring.window < longest_shared_path(tree):
            both = "takes no window that hides a key of an ancestor"
    if scoring.softcap:
        sdpa = "has no soft cap"
        flash_attn = "has no soft cap on ROCm" if torch.version.hip else None
    elif scoring.window and not sdpa_uses_flash(x):
        sdpa = "takes a window only in 16 bits, with heads up to 256, on NVIDIA from Ampere on"
    reasons = ("flash_attn", both or flash_attn), ("sdpa", both or sdpa)
    return tuple([(name, reason) for name, reason in reasons if reason])
