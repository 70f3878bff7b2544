"""Chooses a memory plan."""

from typing import Any

import torch

from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.memory.plan import MemoryPlan

# The bytes that the backward pass keeps for each token, layer and unit of the model's width.
_LAYER_BYTES, _RECOMPUTED_LAYER_BYTES = 80, 4
_LOGIT_BYTES = 12
# A CPU's products are at full speed by a few hundred rows, so more memory would buy nothing.
_CPU_BYTES, _CPU_MAX_TOKENS = 1 << 30, 2048
_MIN_TOKENS, _GPU_MAX_TOKENS = 512, 32768


def default_budget(model: Any, *, recomputed: bool, holds_logits: bool, shards: int = 1) -> int:
    """Return the default number of tokens in a micro-batch.

    Their activations take 1 GiB on a CPU, and on a GPU half of what the weights and Adam leave.
    """
    config = model.config.get_text_config()
    width = model.get_input_embeddings().weight.shape[-1]
    layers = getattr(config, "num_hidden_layers", 32)
    per_width = layers * _LAYER_BYTES
    if recomputed:
        per_width = layers * _RECOMPUTED_LAYER_BYTES + 2 * _LAYER_BYTES
    per_token = width * per_width
    if holds_logits:
        per_token += config.vocab_size * _LOGIT_BYTES

    memory, most = _CPU_BYTES, _CPU_MAX_TOKENS
    if model.device.type == "cuda":
        # 8 bytes hold a weight and its bf16 copies for the rollout and the update. 16 more hold a
        # trained weight's gradient, two moments and reference. The GPU's total memory is used, and
        # not what is free, so that runs repeat.
        fixed = sum(p.numel() * (24 if p.requires_grad else 8) for p in model.parameters())
        if shards > 1:  # a rollout still has a whole copy in bf16
            fixed = fixed // shards + 2 * sum(p.numel() for p in model.parameters())
        memory = (torch.cuda.get_device_properties(model.device).total_memory - fixed) // 2
        most = _GPU_MAX_TOKENS
    return min(max(memory // per_token, _MIN_TOKENS), most)


def default_plan(
    model: Any, config: TrainerConfig, *, packs: bool, holds_logits: bool
) -> MemoryPlan:
    """Plan for a model that is loaded, and whose samples are not known."""
    checkpointing = config.gradient_checkpointing or config.offload_activations
    budget = config.micro_batch_tokens or default_budget(
        model, recomputed=checkpointing, holds_logits=holds_logits
    )
    return MemoryPlan(
        budget=budget,
        checkpointing=checkpointing,
        offload=config.offload_activations,
        rollout_rows=getattr(config, "rollout_batch_size", None) or 64,
        cache_tokens=getattr(config, "cache_tokens", None),
    )
