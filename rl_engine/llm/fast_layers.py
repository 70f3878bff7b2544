"""Stand-ins for the layers of a user's model that cost a CPU needless time or memory."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl_engine.llm.head import PROBE_FAILURES
from rl_engine.ops._few_rows import Linear, decoding_linear

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replacing(forwards: Forwards) -> Iterator[None]:
    """Gives each module another `forward` for a while. One that already has its own keeps it."""
    replaced = [module for module in forwards if "forward" not in vars(module)]
    for module in replaced:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in replaced:
            del vars(module)["forward"]


def for_decoding(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Forwards:
    if (linear := decoding_linear(device, dtype)) is None:
        return {}
    return {
        m: partial(_apply, linear, m)
        for m in model.modules()
        if isinstance(m, nn.Linear) and _is_plain_linear(m)
    }


def for_updating(model: nn.Module, device: torch.device, head: Tensor | None = None) -> Forwards:
    """`head` is a weight that gets a dense gradient in every backward pass, if there is one."""
    if device.type != "cpu":
        return {}
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if _is_gated_mlp(module):
            forwards[module] = partial(_lean_gated_mlp, module)
        elif type(module) is nn.Embedding and module.weight is head and _is_plain_lookup(module):
            forwards[module] = partial(_tied_embedding, module)
    return forwards


def _tied_embedding(layer: nn.Embedding, input: Tensor) -> Tensor:
    """Its few rows are added to the head's gradient, rather than first to a table of zeros."""
    return nn.functional.embedding(input, layer.weight, layer.padding_idx, sparse=True)


def _is_plain_lookup(layer: nn.Embedding) -> bool:
    return layer.max_norm is None and not layer.scale_grad_by_freq


def _lean_gated_mlp(mlp: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """A gated MLP keeps four wide activations for backward, over half of all that a layer keeps.
    Two of them take next to no time to form again."""

    def finish(gate: Tensor, up: Tensor) -> Tensor:
        return mlp.down_proj(mlp.act_fn(gate) * up)

    if not _is_plain_linear(mlp.down_proj) or _hooked(mlp.act_fn) or _hooked(mlp.down_proj):
        return type(mlp).forward(mlp, *args, **kwargs)  # A user's hook must run once.
    (x,) = (*args, *kwargs.values())
    # Recomputation stops once the product's operands are back, so the product is not repeated.
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return checkpoint(finish, gate, up, use_reentrant=False, preserve_rng_state=False)


def _hooked(module: nn.Module) -> bool:
    registry = nn.modules.module
    everywhere = registry._global_forward_hooks or registry._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or everywhere)


def _is_gated_mlp(module: Any) -> bool:
    """By its parts, and by equal results from small inputs to ones that would meet any clamp."""
    parts = {name for name, _ in module.named_children()}
    if parts != {"gate_proj", "up_proj", "down_proj", "act_fn"} or [*module.parameters(False)]:
        return False
    if not _is_plain_linear(module.down_proj) or len(signature(module.forward).parameters) != 1:
        return False
    if _hooked(module.act_fn) or _hooked(module.down_proj):  # The experiment would prove nothing.
        return False
    width, generator = module.down_proj.out_features, torch.Generator().manual_seed(0)
    x = torch.randn(1, 5, width, generator=generator) * torch.logspace(-1, 3, 5)[:, None]
    try:
        return torch.equal(module(x), _lean_gated_mlp(module, x))
    except PROBE_FAILURES:
        return False


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter


def _apply(linear: Linear, layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)
