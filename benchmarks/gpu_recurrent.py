"""The rows of `gpu_kernels` for the ops of recurrent layers, on a prompt and its completions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import Row
from rl_engine import backends, ops


def group(prompt: int, completions: int, length: int) -> dict[str, Any]:
    offsets = torch.tensor([0, *range(prompt, prompt + completions * length + 1, length)])
    return {"offsets": offsets, "parents": torch.tensor([-1, *[0] * completions])}


def conv(
    prompt: int = 1024, completions: int = 64, length: int = 256, channels: int = 8192
) -> Iterator[Row]:
    """The peers convolve the same tokens as one sequence, which is no more work."""
    tokens = prompt + completions * length
    x, upstream = torch.randn(2, tokens, channels, device="cuda").bfloat16()
    x, weight = x.requires_grad_(), torch.randn(channels, 4, device="cuda").bfloat16()
    leaves, scratch = (x, weight.requires_grad_()), torch.empty_like(upstream)
    tree = group(prompt, completions, length)

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return ops.causal_conv(x, weight, None, **tree, activation="silu").out

    def conv1d(x: Tensor, weight: Tensor) -> Tensor:
        total = functional.conv1d(x.T[None], weight[:, None], padding=3, groups=channels)
        return functional.silu(total[0, :, :tokens]).T

    def shifted(x: Tensor, weight: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, 3, 0))
        terms = [padded[j : j + tokens] * weight[:, j] for j in range(4)]
        return functional.silu(sum(terms[1:], terms[0]))

    def with_backward(side: Callable[..., Tensor]) -> Sequence[Tensor]:
        out = side(*leaves)
        d_x, _ = torch.autograd.grad(out, leaves, upstream)
        return [out[:prompt], d_x[: prompt - 3]]  # where a tree and a sequence agree

    def moving() -> None:
        torch.neg(x.detach(), out=scratch)
        torch.add(x.detach(), upstream, out=scratch)

    peers = {"conv1d": conv1d, "compiled": torch.compile(shifted)}
    yield Row(
        f"causal_conv with backward, {tokens:,} x {channels:,}, bf16",
        partial(with_backward, ours),
        {name: partial(with_backward, side) for name, side in peers.items()},
        ("its bytes", moving),
        {"fastest": 1},
        tolerance=2e-2,
    )


def recurrences(
    prompt: int = 1024, completions: int = 16, length: int = 256, heads: int = 32, dim: int = 128
) -> Iterator[Row]:
    """Without flash-linear-attention, both sides are the PyTorch path."""
    tokens, tree = prompt + completions * length, group(prompt, completions, length)
    q, k, v, upstream = torch.randn(4, tokens, heads, dim, device="cuda").bfloat16()
    g, beta = torch.rand(2, tokens, heads, device="cuda")
    leaves = [x.detach().requires_grad_() for x in (q, k, v, -0.1 * g, beta)]

    def with_backward(op: Callable[..., Any], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        out = op(*inputs, **tree).out
        return out, *torch.autograd.grad(out, inputs, upstream)

    # Each op multiplies every token with its state this many times, in both passes together.
    for name, op, inputs, products in (
        ("gated_delta_rule", partial(ops.gated_delta_rule, normalize=True), leaves, 9),
        ("gated_linear_attention", ops.gated_linear_attention, leaves[:4], 6),
    ):
        side = round((products * tokens * heads * dim**2) ** (1 / 3) / 16) * 16
        square = torch.randn(side, side, device="cuda").bfloat16()
        run = partial(with_backward, op, inputs)  # type: ignore[arg-type]
        yield Row(
            f"{name} with backward, {tokens:,} x {heads} heads of {dim}, bf16",
            run,
            {"our PyTorch path": backends.use("torch")(run)},
            ("its FLOPs", partial(torch.mm, square, square)),
            tolerance=3e-2,
        )
