"""Limit the memory of activations: gradient checkpointing, and the size of a micro-batch.

The checkpointing is our own, since transformers' works only in train mode, which turns dropout on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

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
