"""Faster or leaner `forward` methods for some layers of a user's model, mostly on the CPU."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl_engine.llm.model.converted_weight import ConvertedWeight, as_stored
from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.model.working_weights import using
from rl_engine.ops.decoding_linear import Linear, decoding_linear

Forwards = Mapping[nn.Module, Callable[..., Any]]
"""The replacement `forward` of each module."""

_PLAIN_WEIGHTS = (nn.Parameter, Tensor, ConvertedWeight)


@contextmanager
def replacing(forwards: Forwards) -> Iterator[None]:
    """Replace each module's `forward` during the block, unless it has been patched already."""
    replaced = [module for module in forwards if "forward" not in vars(module)]
    for module in replaced:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in replaced:
            del vars(module)["forward"]


def for_decoding(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Forwards:
    """Return the replacements for one rollout, which needs no gradients.

    Adapters are not merged: that would take a second copy of the base, and bf16 would round a small
    update away.
    """
    kernel = decoding_linear(device, dtype)
    linear = kernel and partial(_on_stored_weight, kernel)
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in model.modules():
        if linear and isinstance(module, nn.Linear) and _is_plain_linear(module):
            forwards[module] = partial(_apply, linear, module)
        elif lora := _plain_lora(module):
            forwards[module] = partial(_decoding_lora, linear or nn.functional.linear, lora)
    return forwards


def for_updating(model: nn.Module, device: torch.device, head: Tensor | None = None) -> Forwards:
    """Return the replacements for passes with gradients.

    `head` is the weight that gets a dense gradient in every backward pass, if there is one.
    """
    if device.type != "cpu":
        return {}
    adapted = {m: partial(_lean_lora, m) for m in model.modules() if _plain_lora(m)}
    forwards: dict[nn.Module, Callable[..., Any]] = {**adapted}
    with replacing(adapted):
        for module in model.modules():
            if _is_gated_mlp(module):
                forwards[module] = partial(_lean_gated_mlp, module)
            elif _is_plain_lookup(module) and module.weight is head:
                forwards[module] = partial(_tied_embedding, module)
    return forwards


class _Lora(NamedTuple):
    """A layer that computes `base(x) + scale * up(down(x))`."""

    base: nn.Linear
    down: nn.Linear
    up: nn.Linear
    scale: float


def _plain_lora(layer: Any) -> _Lora | None:
    """Return the parts of a peft layer, if it is currently plain LoRA with no hooks."""
    peft = sys.modules.get("peft.tuners.lora.layer")
    if peft is None or type(layer) is not peft.Linear or "forward" in vars(layer.base_layer):
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or layer.training:
        return None
    (name,) = names
    parts = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if name in layer.lora_variant or not all(
        _is_plain_linear(m) and not _has_hooks(m) for m in parts
    ):
        return None
    return _Lora(*parts, layer.scaling[name]) if parts[2].bias is None else None


def _decoding_lora(linear: Linear, lora: _Lora, x: Tensor) -> Tensor:
    """Apply LoRA in three operations, where peft takes five.

    On a few rows, each operation costs about the same.
    """
    rows = x.reshape(-1, x.shape[-1])
    out = linear(rows, lora.base.weight, lora.base.bias)
    low = nn.functional.linear(rows, lora.down.weight)
    out.addmm_(low, lora.up.weight.to(out.dtype).T, alpha=lora.scale)
    return out.view(*x.shape[:-1], out.shape[-1])


def _lean_lora(layer: Any, x: Tensor) -> Tensor:
    """Apply LoRA with three fewer passes over the wide output than peft, in each direction."""
    # In bf16, this order of rounding would make the pass differ from the reference's.
    if torch.is_autocast_enabled("cpu") or not (lora := _plain_lora(layer)):
        return type(layer).forward(layer, x)
    rows = x.reshape(-1, x.shape[-1])
    low = nn.functional.linear(rows, lora.down.weight) * lora.scale
    if type(lora.base.weight) is ConvertedWeight:
        out = nn.functional.linear(rows, lora.base.weight, lora.base.bias)
        return out.addmm(low, lora.up.weight.T).view(*x.shape[:-1], out.shape[-1])
    # The large product comes last, so that a recomputation can stop short of it.
    out = nn.functional.linear(low, lora.up.weight, lora.base.bias)
    return out.addmm_(rows, lora.base.weight.T).view(*x.shape[:-1], out.shape[-1])


def _tied_embedding(layer: nn.Embedding, input: Tensor) -> Tensor:
    """Look up embeddings with a sparse gradient.

    Its few rows are then added straight to the head's gradient, and not first to a table of zeros.
    """
    return nn.functional.embedding(input, layer.weight, layer.padding_idx, sparse=True)


def _is_plain_lookup(layer: nn.Module) -> TypeGuard[nn.Embedding]:
    return type(layer) is nn.Embedding and layer.max_norm is None and not layer.scale_grad_by_freq


def _lean_gated_mlp(mlp: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Run a gated MLP, and recompute two of its activations in the backward pass.

    It would keep four wide activations, over half of all that a layer keeps. Two of them take
    almost no time to compute again.
    """

    def finish(gate: Tensor, up: Tensor) -> Tensor:
        # By the time of the recomputation, `down_proj` has its own forward back.
        down = mlp.down_proj if type(mlp.down_proj) is nn.Linear else lean_down
        with using(weights):
            return down(mlp.act_fn(gate) * up)

    # These are the working weights of this pass, which it will have put away by then.
    modules = mlp.down_proj.modules()
    weights = {(m, name): p for m in modules for name, p in m._parameters.items() if p is not None}
    lean_down = partial(_lean_lora, mlp.down_proj)
    if not _is_linear_or_lora(mlp.down_proj) or _has_hooks(mlp.act_fn) or _has_hooks(mlp.down_proj):
        return type(mlp).forward(mlp, *args, **kwargs)  # A user's hook must run once.
    (x,) = (*args, *kwargs.values())
    # Recomputation stops once the product's operands are back, so the product is not repeated.
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return checkpoint(finish, gate, up, use_reentrant=False, preserve_rng_state=False)


def _has_hooks(module: nn.Module) -> bool:
    registry = nn.modules.module
    everywhere = registry._global_forward_hooks or registry._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or everywhere)


def _is_gated_mlp(module: Any) -> bool:
    """Return whether `_lean_gated_mlp` can replace this module.

    It must have the usual parts, and give equal results for inputs large enough to meet any clamp.
    """
    parts = {name for name, _ in module.named_children()}
    if parts != {"gate_proj", "up_proj", "down_proj", "act_fn"} or [*module.parameters(False)]:
        return False
    if not _is_linear_or_lora(module.down_proj) or len(signature(module.forward).parameters) != 1:
        return False
    if _has_hooks(module.act_fn) or _has_hooks(
        module.down_proj
    ):  # The comparison would prove nothing.
        return False
    width, generator = module.down_proj.out_features, torch.Generator().manual_seed(0)
    x = torch.randn(1, 5, width, generator=generator) * torch.logspace(-1, 3, 5)[:, None]
    try:
        return torch.equal(module(x), _lean_gated_mlp(module, x))
    except PROBE_FAILURES:
        return False


def _is_linear_or_lora(module: nn.Module) -> bool:
    return _is_plain_linear(module) or _plain_lora(module) is not None


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module.weight) in _PLAIN_WEIGHTS


def _on_stored_weight(kernel: Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return kernel(x, as_stored(weight), bias)


def _apply(linear: Linear, layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)
