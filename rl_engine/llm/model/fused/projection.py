"""Linear layers that share an input, with their LoRA adapters, as one node of autograd.

That saves the casts and sums between the layers, and one product for each adapter but the first.
The input need not be kept either, if the caller says how to compute it again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_engine import backends
from rl_engine.backends.selection import forced
from rl_engine.llm.model.converted_weight import ConvertedWeight
from rl_engine.llm.model.patching import is_untouched
from rl_engine.llm.parallel.sharding import is_sharded
from rl_engine.ops.product import product

_PLAIN_WEIGHTS = (nn.Parameter, Tensor, ConvertedWeight)
_LORA_LAYERS = {
    ("peft.tuners.lora.layer", "Linear"),
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.bnb", "Linear8bitLt"),
}


class Lora(NamedTuple):
    """An adapter that adds `scale * up(down(x))`."""

    down: nn.Linear
    up: nn.Linear
    scale: float


class Part(NamedTuple):
    """A layer that computes `base(x)`, plus its adapter's term if it has one."""

    base: Any
    is_plain: bool
    """Whether we multiply by the base's weight. Any other, such as a quantised one, is called."""
    lora: Lora | None

    @classmethod
    def of(cls, layer: Any) -> "Part":
        """Take a layer apart as it is now. An adapter may be switched off between passes."""
        lora = _plain_lora(layer)
        base = layer.base_layer if lora else layer
        return cls(base, is_plain_linear(base), lora)


class Source(NamedTuple):
    """How to compute a tensor again, from tensors that the backward pass keeps anyway."""

    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


class Projection:
    """Applies each of `layers` to the same input. It reads their weights at every call."""

    def __init__(self, layers: Iterable[nn.Module], dtype: torch.dtype) -> None:
        self.parts, self.dtype = [Part.of(layer) for layer in layers], dtype

    def __call__(self, x: Tensor, source: Source | None = None) -> Sequence[Tensor]:
        """Return the result `[..., O]` of each layer for `x` `[..., I]`."""
        own = [part for part in self.parts if part.is_plain or part.lora]
        results = iter(self._multiply(own, x, source) if own else ())
        outputs = []
        for part in self.parts:
            out = None
            if part.is_plain or part.lora:
                out = next(results)
                out = out.view(*x.shape[:-1], out.shape[1])
            if not part.is_plain:  # This comes last, so that a recomputation can stop short of it.
                base = part.base(x).to(self.dtype)
                out = base if out is None else base + out
            outputs.append(out)
        return outputs  # type: ignore[return-value]

    def _multiply(self, parts: list[Part], x: Tensor, source: Source | None) -> Sequence[Tensor]:
        dtype = self.dtype
        rows = _rows(x, dtype)
        operands = [_Operands.of(part, dtype) for part in parts]
        downs = [operand(part.lora.down.weight, dtype) for part in parts if part.lora]
        down = torch.cat(downs) if len(downs) > 1 else next(iter(downs), None)
        scales = [part.lora.scale if part.lora else 0.0 for part in parts]
        low = None if down is None else product(rows, down.T)
        if torch.is_grad_enabled():
            outputs = _Products.apply((scales, low, source), rows, down, *chain(*operands))
        else:
            outputs = [rows.new_empty(len(rows), own.width) for own in operands]
        # The node has saved its tensors by now, so a recomputation can stop short of the products.
        with torch.no_grad():
            columns = _columns(operands)
            for own, scale, place, out in zip(operands, scales, columns, outputs, strict=True):
                own.apply(rows, None if low is None else low[:, place], scale, out.detach())
        return outputs


def operand(weight: Any, dtype: torch.dtype) -> Any:
    """Return a weight or a bias in the form that `product` takes."""
    if type(weight) is ConvertedWeight:
        return weight.stored
    return weight if weight is None or weight.dtype == dtype else weight.to(dtype)


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether a call of it does nothing but multiply by its weight and add its bias."""
    if type(module) is not nn.Linear or not is_untouched(module):
        return False
    # FSDP will have gathered a shard by the time that it is read.
    return type(module.weight) in _PLAIN_WEIGHTS or is_sharded(module.weight)


def _plain_lora(layer: Any) -> Lora | None:
    """Return the adapter of a peft layer, if it is currently plain LoRA."""
    if (type(layer).__module__, type(layer).__name__) not in _LORA_LAYERS:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or layer.disable_adapters or layer.merged or not is_untouched(layer):
        return None
    (name,) = names
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    plain = all(is_plain_linear(m) and m.bias is None for m in (down, up))
    if name in layer.lora_variant or not (plain and is_untouched(dropout)):
        return None
    return Lora(down, up, layer.scaling[name])


class _Operands(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    up: Tensor | None

    @classmethod
    def of(cls, part: Part, dtype: torch.dtype) -> "_Operands":
        base = (part.base.weight, part.base.bias) if part.is_plain else (None, None)
        return cls(*(operand(x, dtype) for x in (*base, part.lora and part.lora.up.weight)))

    @property
    def width(self) -> int:
        return len(self.up if self.weight is None else self.weight)  # type: ignore[arg-type]

    def apply(self, rows: Tensor, low: Any, scale: float, out: Tensor) -> None:
        weight, bias, up = self
        if weight is not None:
            if bias is not None and not rows.is_cpu and weight.dtype == rows.dtype:
                torch.addmm(bias, rows, weight.T, out=out)
            else:
                product(rows, weight.T, out)
                if bias is not None:
                    out += bias
        if up is not None:
            product(low, up.T, out, add=weight is not None, alpha=scale)


def _rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.reshape(-1, x.shape[-1]).to(dtype)


def _columns(operands: Iterable[_Operands]) -> Iterator[slice]:
    """Yield each part's columns in the product of the input with all the adapters' `down`."""
    end = 0
    for own in operands:
        start, end = end, end + (0 if own.up is None else own.up.shape[1])
        yield slice(start, end)


def _in_threes(flat: Sequence[Any]) -> list[_Operands]:
    return [_Operands(*flat[i : i + 3]) for i in range(0, len(flat), 3)]


class _Products(torch.autograd.Function):
    """The node. Its forward pass only allocates the results, and the caller fills them."""

    @staticmethod
    def forward(ctx: Any, settings: Any, rows: Tensor, down: Any, *flat: Any) -> Any:
        ctx.scales, low, source = settings
        _, _, of_down, *wanted = ctx.needs_input_grad
        ctx.backend, ctx.recompute = forced(), None
        kept: tuple[Tensor, ...] = ()
        if of_down or any(wanted[::3]) or any(wanted[2::3]):
            ctx.recompute, kept = source or (lambda x: x, (rows,))
        ctx.save_for_backward(low, down, *flat, *kept)
        return tuple(rows.new_empty(len(rows), own.width) for own in _in_threes(flat))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        with backends.use(ctx.backend) if ctx.backend else nullcontext():
            return None, *_gradients(ctx, upstream)


def _gradients(ctx: Any, upstream: Sequence[Tensor]) -> list[Tensor | None]:
    saved = iter(ctx.saved_tensors)
    low, down = islice(saved, 2)
    operands = _in_threes([*islice(saved, 3 * len(upstream))])
    _, of_rows, of_down, *flat = ctx.needs_input_grad
    wanted, columns = _in_threes(flat), [*_columns(operands)]

    d_low = torch.empty_like(low) if down is not None and (of_rows or of_down) else None
    rows = _rows(ctx.recompute(*saved), upstream[0].dtype) if ctx.recompute else None
    multiply = _differentiable_product if torch.is_grad_enabled() else product
    if torch.is_grad_enabled() and rows is not None and down is not None:
        low = multiply(rows, down.T)  # The saved one has no graph.
    gradients: list[Tensor | None] = []
    for own, needs, place, scale, g in zip(
        operands, wanted, columns, ctx.scales, upstream, strict=True
    ):
        if own.up is not None and d_low is not None:
            multiply(g, own.up, d_low[:, place], alpha=scale)
        gradients += (
            multiply(g.T, rows) if needs.weight else None,  # type: ignore[arg-type]
            g.sum(0) if needs.bias else None,
            multiply(g.T, low[:, place], alpha=scale) if needs.up else None,
        )
    d_down = multiply(d_low.T, rows) if of_down else None  # type: ignore[union-attr, arg-type]
    del rows  # It is as large as its gradient, which can now take its memory.

    d_rows = None
    pairs: list[Any] = [(g, own.weight) for g, own in zip(upstream, operands, strict=True)]
    pairs.append((d_low, down))
    for gradient, weight in pairs:
        if of_rows and weight is not None:
            d_rows = multiply(gradient, weight, d_rows, add=d_rows is not None)
    return [d_rows, d_down, *gradients]


def _differentiable_product(
    a: Tensor, b: Tensor, out: Tensor | None = None, *, add: bool = False, alpha: float = 1.0
) -> Tensor:
    """`product` for a backward pass with `create_graph=True`."""
    result = alpha * (a @ b.to(a.dtype))
    return result if out is None else out + result if add else out.copy_(result)
