"""Rows of `benchmarks.cpu_kernels` for the matrix products, on the shapes of SmolLM2-135M's MLP."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.measure import Row
from rl_engine.ops.decoding_linear import decoding_linear
from rl_engine.ops.product import product

HIDDEN, WIDE, LAYERS, TOKENS = 576, 1536, 30, 776
NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def _cached_products(multiply_adds: int, dtype: torch.dtype) -> Callable[[], None]:
    """As much arithmetic in our fastest case: operands that are aligned and stay in the cache."""
    a, b = _random(1536, 384, dtype=dtype), _random(384, 576, dtype=dtype)
    out, rows = torch.empty(1536, 576), multiply_adds // b.numel()

    def run() -> None:
        for start in range(0, rows, len(a)):
            product(a[: rows - start], b, out[: rows - start])

    return run


def update_row(dtype: torch.dtype) -> Row:
    x, weight = _random(TOKENS, HIDDEN, dtype=dtype), _random(WIDE, HIDDEN, dtype=dtype)
    g = _random(TOKENS, WIDE, dtype=dtype)

    def three(multiply: Callable[[Tensor, Tensor], Tensor]) -> Sequence[Tensor]:
        return multiply(x, weight.T), multiply(g, weight), multiply(g.T, x)

    return Row(
        f"a linear layer's three products, {TOKENS} x {HIDDEN} x {WIDE:,}, {NAMES[dtype]}",
        partial(three, product),
        {"torch.mm": partial(three, torch.mm)},
        ("products in the cache", _cached_products(3 * TOKENS * weight.numel(), dtype)),
        tolerance=1e-2,
    )


def decoding_row(rows: int) -> Row:
    """Every layer has its own weights, so that they come from memory as a model's do."""
    x, table = _random(rows, HIDDEN), _random(LAYERS, 2, WIDE, HIDDEN)
    layers = [pair.unbind() for pair in table]
    linears = [decoding_linear(pair, (None, None), x.dtype) for pair in layers]
    assert all(linears)
    read = "one read", table.sum
    arithmetic = "products in the cache", _cached_products(rows * table.numel(), x.dtype)
    return Row(
        f"decoding {LAYERS} layers' gate and up, {rows} x {HIDDEN} x {2 * WIDE:,}",
        lambda: [linear(x) for linear in linears],
        {"torch.mm": lambda: [x @ merged.T for merged in table.flatten(1, 2)]},
        read if rows <= 12 else arithmetic,
    )


def products() -> Iterator[Row]:
    yield from map(update_row, NAMES)
    yield from map(decoding_row, (1, 8, 32))
