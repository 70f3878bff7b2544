"""Faster or leaner `forward` methods for some layers of a user's model."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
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
_LAYER_NUMBERS = ("layer_idx", "layer_id", "layer_number")
_LORA_LAYERS = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
}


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


def as_now(module: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Return a context that gives a module the weights and the `forward` methods that it has now.

    Those belong to the current pass, which will have put them away before any recomputation.
    """
    modules = list(module.modules())
    weights = {(m, name): p for m in modules for name, p in m._parameters.items() if p is not None}
    forwards = {m: vars(m)["forward"] for m in modules if "forward" in vars(m)}

    @contextmanager
    def restored() -> Iterator[None]:
        with using(weights), replacing(forwards):
            yield

    return restored


def has_hooks(module: nn.Module) -> bool:
    """Return whether a call of the module runs any hook, in either direction."""
    registry = nn.modules.module
    everywhere = registry._global_forward_hooks or registry._global_forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or backward or everywhere)


def kind_of(module: nn.Module) -> Hashable:
    """Describe how a module is built, so that one experiment can stand for all that are alike."""
    return tuple(
        (
            type(inner),
            "forward" in vars(inner),
            *(p.shape for p in inner.parameters(recurse=False)),
            *(
                (name, value)
                for name, value in vars(inner).items()
                if isinstance(value, int | float | str | None) and name not in _LAYER_NUMBERS
            ),
        )
        for inner in module.modules()
    )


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
            product = (linear or nn.functional.linear) if lora.has_bare_base else None
            forwards[module] = partial(_decoding_lora, product, lora)
    return forwards


def for_adapters(model: nn.Module) -> Forwards:
    """Return the replacements for LoRA layers, which suit passes with and without gradients."""
    return {m: partial(_lean_lora, m) for m in model.modules() if _plain_lora(m)}


def for_updating(model: nn.Module, device: torch.device, head: Tensor | None = None) -> Forwards:
    """Return the replacements for passes with gradients and no checkpointing.

    `head` is the weight that gets a dense gradient in every backward pass, if there is one.
    """
    adapted, on_cpu = for_adapters(model), device.type == "cpu"
    if not (on_cpu or adapted):
        return {}
    forwards: dict[nn.Module, Callable[..., Any]] = {**adapted}
    verdicts: dict[Hashable, bool] = {}
    with replacing(adapted):
        for module in model.modules():
            if _has_gated_parts(module):
                if (kind := kind_of(module)) not in verdicts:
                    verdicts[kind] = _is_same_when_lean(module, device)
                if verdicts[kind]:
                    forwards[module] = partial(_lean_gated_mlp, module)
            elif on_cpu and _is_plain_lookup(module) and module.weight is head:
                forwards[module] = partial(_tied_embedding, module)
    return forwards


class _Lora(NamedTuple):
    """A layer that computes `base(x) + scale * up(down(x))`. Its base may be quantized."""

    base: Any
    down: nn.Linear
    up: nn.Linear
    scale: float

    @property
    def has_bare_base(self) -> bool:
        """Whether calling the base does nothing but multiply by its weight and add its bias."""
        base = self.base
        return _is_plain_linear(base) and "forward" not in vars(base) and not has_hooks(base)


def _plain_lora(layer: Any) -> _Lora | None:
    """Return the parts of a peft layer, if it is currently plain LoRA with no hooks on those."""
    if (type(layer).__module__, type(layer).__name__) not in _LORA_LAYERS:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or layer.training:
        return None
    (name,) = names
    down, up = layer.lora_A[name], layer.lora_B[name]
    if name in layer.lora_variant or not all(
        _is_plain_linear(m) and m.bias is None and not has_hooks(m) for m in (down, up)
    ):
        return None
    return _Lora(layer.base_layer, down, up, layer.scaling[name])


def _decoding_lora(linear: Linear | None, lora: _Lora, x: Tensor) -> Tensor:
    """Apply LoRA in three operations, where peft takes five.

    On a few rows, each operation costs about the same. With no `linear`, the base is called.
    """
    rows = x.reshape(-1, x.shape[-1])
    out = linear(rows, lora.base.weight, lora.base.bias) if linear else lora.base(x)
    out = out.reshape(-1, out.shape[-1])
    low = nn.functional.linear(rows, lora.down.weight)
    out.addmm_(low.to(out.dtype), lora.up.weight.to(out.dtype).T, alpha=lora.scale)
    return out.view(*x.shape[:-1], out.shape[-1])


def _lean_lora(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply LoRA with fewer wide temporaries than peft, and fewer passes over them.

    In 16 bits it rounds exactly as peft does. The base's product comes last, so that a
    recomputation can stop short of it.
    """
    if args or kwargs or not (lora := _plain_lora(layer)):
        return type(layer).forward(layer, x, *args, **kwargs)
    autocast = torch.is_autocast_enabled(x.device.type)
    if not (autocast or x.dtype == lora.down.weight.dtype == torch.float32):
        return type(layer).forward(layer, x)
    low = nn.functional.linear(x, lora.down.weight)
    if not autocast and lora.has_bare_base and type(lora.base.weight) is not ConvertedWeight:
        rows, low = x.reshape(-1, x.shape[-1]), low.reshape(-1, low.shape[-1])
        out = nn.functional.linear(low * lora.scale, lora.up.weight, lora.base.bias)
        return out.addmm_(rows, lora.base.weight.T).view(*x.shape[:-1], out.shape[-1])
    if not autocast or math.frexp(lora.scale)[0] == 0.5:  # A power of two changes no rounding.
        out = nn.functional.linear(low * lora.scale, lora.up.weight)
    else:
        out = nn.functional.linear(low, lora.up.weight).mul_(lora.scale)
    base = lora.base(x)
    return out.add_(base) if base.dtype == out.dtype else (base + out).to(base.dtype)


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
        with restored():
            return mlp.down_proj(mlp.act_fn(gate) * up)

    restored = as_now(mlp)
    if not _can_finish_twice(mlp):
        return type(mlp).forward(mlp, *args, **kwargs)  # A user's hook must run once.
    (x,) = (*args, *kwargs.values())
    # Recomputation stops once the product's operands are back, so the product is not repeated.
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return checkpoint(finish, gate, up, use_reentrant=False, preserve_rng_state=False)


def _can_finish_twice(mlp: Any) -> bool:
    down = mlp.down_proj
    is_product = isinstance(down, nn.Linear) or _plain_lora(down) is not None
    return is_product and not any(map(has_hooks, (mlp.act_fn, *down.modules())))


def _has_gated_parts(module: Any) -> bool:
    parts = {name for name, _ in module.named_children()}
    if parts != {"gate_proj", "up_proj", "down_proj", "act_fn"} or [*module.parameters(False)]:
        return False
    return _can_finish_twice(module) and len(signature(module.forward).parameters) == 1


def _is_same_when_lean(module: Any, device: torch.device) -> bool:
    """Compare `_lean_gated_mlp` with the module, on inputs large enough to meet any clamp."""
    width, generator = module.down_proj.out_features, torch.Generator().manual_seed(0)
    x = torch.randn(1, 5, width, generator=generator) * torch.logspace(-1, 3, 5)[:, None]
    try:
        x = x.to(device)
        return torch.equal(module(x), _lean_gated_mlp(module, x))
    except PROBE_FAILURES:
        return False


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module.weight) in _PLAIN_WEIGHTS


def _on_stored_weight(kernel: Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return kernel(x, as_stored(weight), bias)


def _apply(linear: Linear, layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)
