"""Limit the memory of activations: gradient checkpointing, and the size of a micro-batch.

The checkpointing is our own, since transformers' works only in train mode, which turns dropout on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine.errors import UserError


def layers_to_recompute(model: nn.Module, everywhere: bool) -> list[nn.Module]:
    """Return the layers to checkpoint: all, or those for which the user has turned it on."""
    layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    if everywhere and not layers:
        raise UserError(f"{type(model).__name__} does not support --gradient-checkpointing")
    chosen: list[nn.Module] = [x for x in layers if everywhere or x.gradient_checkpointing]
    if chosen and getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UserError("--gradient-checkpointing does not work with prefix or prompt tuning")
    return chosen


@contextmanager
def recomputing(
    layers: Sequence[nn.Module], context: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Checkpoint these layers during the block, so that the backward pass runs them again.

    Each second run happens inside `context()`. By then the block has ended, and on a GPU the thread
    is a different one, so `context` must restore whatever the first run depended on.
    """
    ended = False

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with context() if ended else nullcontext():
            return forward(*args, **kwargs)

    patched = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(checkpoint, partial(run, layer.forward), use_reentrant=False)
    try:
        yield
    finally:
        ended = True
        for layer, forward in zip(layers, patched, strict=True):
            del layer.forward
            if forward is not None:
                layer.forward = forward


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
