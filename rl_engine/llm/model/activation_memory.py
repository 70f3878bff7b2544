"""Gradient checkpointing: keep only each layer's input, and run the layer again for its gradient.

The checkpointing is our own, since transformers' works only in train mode, which turns dropout on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.model.offload import HostMemory


def checkpointable_layers(model: nn.Module, config: TrainerConfig) -> list[nn.Module]:
    """Return the layers that can be checkpointed. Having none is an error if the user asked."""
    layers: list[Any] = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    # A layer inside another would be checkpointed in the first run and not in the second. The
    # backward pass would then take the wrong saved tensors, with no error if their shapes agree.
    nested = {inner for layer in layers for inner in layer.modules() if inner is not layer}
    layers = [layer for layer in layers if layer not in nested]
    asked = config.gradient_checkpointing or config.offload_activations
    flag = "--offload-activations" if config.offload_activations else "--gradient-checkpointing"
    if asked and not layers:
        raise UserError(f"{type(model).__name__} does not support {flag}")
    if not getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return layers
    if asked or any(layer.gradient_checkpointing for layer in layers):
        raise UserError(f"{flag} does not work with prefix or prompt tuning")
    return []


@contextmanager
def recomputing(
    layers: Sequence[nn.Module],
    context: Callable[[], AbstractContextManager[None]],
    host: HostMemory | None = None,
) -> Iterator[None]:
    """Checkpoint these layers during the block, so that the backward pass runs them again.

    Each second run happens inside `context()`. By then the block has ended, and on a GPU the thread
    is a different one, so `context` must restore whatever the first run depended on.

    With `host`, each layer's hidden states wait there. Its other inputs, such as a mask or rotary
    tables, are shared by the layers and stay on the device.
    """
    ended = False

    def run(forward: Callable[..., Any], name: str | None, /, *args: Any, **kwargs: Any) -> Any:
        if name is not None:
            args, kwargs = args[1:], {name: args[0], **kwargs}
        with context() if ended else nullcontext():
            return forward(*args, **kwargs)

    def checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = None if args else next(iter(kwargs))  # Only positional inputs are saved tensors.
        hidden, *others = args if name is None else [kwargs.pop(name)]
        saving: AbstractContextManager[None] = nullcontext()
        if host is not None and isinstance(hidden, Tensor):
            hidden = hidden.contiguous()
            saving = host.offloading(hidden)
        with saving:
            layer = partial(run, forward, name, **kwargs)
            return checkpoint(layer, hidden, *others, use_reentrant=False)

    if host is not None:
        host.start_pass()
    patched = [vars(layer).get("forward") for layer in layers]
    for layer in layers:
        layer.forward = partial(checkpointed, layer.forward)
    try:
        yield
    finally:
        ended = True
        for layer, forward in zip(layers, patched, strict=True):
            del layer.forward
            if forward is not None:
                layer.forward = forward
