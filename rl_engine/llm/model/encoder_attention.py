"""Run an image encoder's attention on our CPU kernel, where that is faster than torch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rl_engine import ops
from rl_engine.ops.cpu_products import has_faster_product

NAME = "rl_engine_encoder"


def configs_to_switch(model: Any) -> Sequence[Any]:
    """Return the configs that should name this attention in place of SDPA."""
    vision = getattr(model.config, "vision_config", None)
    suits = getattr(vision, "_attn_implementation", None) == "sdpa" and model.device.type == "cpu"
    return [vision] if suits else []


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **others: Any
) -> Any:
    """`[B, heads, N, D]` in, `[B, N, heads, D]` out. Any call with a mask goes to SDPA."""
    is_causal = others.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_plain = attention_mask is None and not is_causal and query.shape == key.shape == value.shape
    if (
        not (is_plain and query.is_cpu and query.dtype == key.dtype == value.dtype)
        or any(others.get(name) is not None for name in ("position_bias", "softcap"))
        or not has_faster_product(query.dtype)
    ):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **others)
    images, _, patches, _ = query.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    offsets = torch.arange(images + 1) * patches
    out = ops.attention(q, k, v, offsets, causal=False, scale=others.get("scaling"))
    return out.unflatten(0, (images, patches)), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
