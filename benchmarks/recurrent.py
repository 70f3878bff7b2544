"""The ops of recurrent layers on a group of completions, beside transformers' own functions.

    python -m benchmarks.recurrent [delta mamba conv]

Each row is a forward and a backward pass on the CPU. The peer runs the prompt once too, and then
its completions as one batch that starts from the prompt's state.
"""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.cpu_kernels import NAMES, stream
from benchmarks.measure import Row
from rl_engine import backends, ops
from rl_engine.ops.product import product
from rl_engine.verify import Maker, attention, delta_rule
from rl_engine.verify.inputs import Inputs

PROMPT, COMPLETIONS, LENGTH = 320, 8, 128
GROUP = attention.group(PROMPT, *[LENGTH] * COMPLETIONS)
TOKENS = PROMPT + COMPLETIONS * LENGTH
TREE: Inputs = {
    "offsets": torch.tensor([0, *range(PROMPT, TOKENS + 1, LENGTH)]),
    "parents": torch.tensor(GROUP["parents"]),
}

Layer = Callable[..., Tensor]
Limit = tuple[str, Callable[[], object]]


def split(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """The prompt's rows of each tensor as a batch of one, and then the completions' as a batch."""
    parts = [x.split([PROMPT, TOKENS - PROMPT]) for x in tensors]
    yield [prompt[None] for prompt, _ in parts]
    yield [rest.unflatten(0, (COMPLETIONS, LENGTH)) for _, rest in parts]


def joined(prompt: Tensor, completions: Tensor) -> Tensor:
    return torch.cat([prompt[0], completions.flatten(0, 1)])


def row(name: str, ours: Layer, theirs: Layer, inputs: Sequence[Tensor], limit: Limit) -> Row:
    with torch.no_grad():
        like = ours(*inputs)
    upstream = Maker(seed=1).normal(like.shape).to(like.dtype)

    def run(layer: Layer) -> Sequence[Tensor]:
        out = layer(*inputs)
        return out, *torch.autograd.grad(out, inputs, upstream)

    def on_torch() -> Sequence[Tensor]:
        with backends.use("torch"):
            return run(ours)

    return Row(
        f"{name}, a prompt of {PROMPT} and {COMPLETIONS} x {LENGTH} tokens, {NAMES[like.dtype]}",
        partial(run, ours),
        {"transformers": partial(run, theirs)},
        limit,
        {"fastest": 1},
        others={"torch": on_torch},
        tolerance=1e-4 if like.dtype == torch.float32 else 2e-2,
    )


def state_products(count: int, heads: int, dims: tuple[int, int]) -> Limit:
    """`count` products of each token with its state, as one square product of as many FLOPs.

    It leaves out the work within a chunk, and computing the states again in the backward pass.
    """
    side = round((count * TOKENS * heads * dims[0] * dims[1]) ** (1 / 3) / 16) * 16
    square, out = torch.randn(2, side, side)
    return "its FLOPs", lambda: product(square, square, out)


def delta_row(heads: tuple[int, int], dim: int, dtype: torch.dtype) -> Row:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    rule = partial(torch_chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True)

    def theirs(q: Tensor, k: Tensor, *rest: Tensor) -> Tensor:
        if heads[0] != heads[1]:
            q, k = (x.repeat_interleave(heads[1] // heads[0], 1) for x in (q, k))
        prompt, completions = split(q, k, *rest)
        out, state = rule(*prompt, output_final_state=True)
        states = state.expand(COMPLETIONS, -1, -1, -1)
        return joined(out, rule(*completions, initial_state=states)[0])

    x = delta_rule.build(Maker(dtype=dtype), **GROUP, heads=heads, dims=(dim, dim))
    return row(
        f"gated_delta_rule, {heads[0]} key and {heads[1]} value heads of {dim}",
        lambda *inputs: ops.gated_delta_rule(*inputs, **TREE, normalize=True).out,
        theirs,
        [x[name] for name in ("q", "k", "v", "g", "beta")],
        state_products(9, heads[1], (dim, dim)),
    )


def delta() -> Iterator[Row]:
    yield delta_row((4, 4), 128, torch.float32)
    yield delta_row((6, 6), 64, torch.float32)
    yield delta_row((16, 32), 128, torch.bfloat16)


def mamba() -> Iterator[Row]:
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    heads, dims = 16, (128, 64)
    x = delta_rule.build(Maker(), **GROUP, heads=(1, heads), dims=dims)
    rates = -torch.linspace(0.01, 1, heads)

    def ours(c: Tensor, b: Tensor, x: Tensor, dt: Tensor) -> Tensor:
        return ops.gated_linear_attention(c, b, x * dt[..., None], rates * dt, **TREE, scale=1).out

    def scan(batch: Sequence[Tensor], states: Tensor | None) -> Sequence[Tensor]:
        c, b, x, dt = batch
        return mamba2_chunk_scan(
            x, dt, rates, b, c, 64, initial_states=states, return_final_states=True
        )

    def theirs(*inputs: Tensor) -> Tensor:
        prompt, completions = split(*inputs)
        out, state = scan(prompt, None)
        return joined(out, scan(completions, state.expand(COMPLETIONS, -1, -1, -1))[0])

    name = f"gated_linear_attention as Mamba-2, {heads} heads of {dims[1]}, state {dims[0]}"
    inputs = [x[name] for name in ("q", "k", "v", "beta")]
    yield row(name, ours, theirs, inputs, state_products(6, heads, dims))


def conv_row(channels: int, dtype: torch.dtype) -> Row:
    from transformers.models.qwen3_next.modeling_qwen3_next import causal_conv1d_fn

    make, width = Maker(dtype=dtype), 4
    x, weight = (make.floats(make.normal(s)) for s in ((TOKENS, channels), (channels, width)))

    def theirs(x: Tensor, weight: Tensor) -> Tensor:
        (prompt,), (completions,) = split(x)
        before = prompt[:, 1 - width :].expand(COMPLETIONS, -1, -1)
        batches = prompt, torch.cat([before, completions], 1)
        first, rest = (causal_conv1d_fn(y.mT, weight, None, "silu").mT for y in batches)
        return joined(first, rest[:, width - 1 :])

    return row(
        f"causal_conv with SiLU, {channels} channels",
        lambda x, weight: ops.causal_conv(x, weight, None, **TREE, activation="silu").out,
        theirs,
        [x.requires_grad_(), weight.requires_grad_()],
        ("its bytes", stream([x, x.detach().clone(), x], list(x.new_empty(2, *x.shape)))),
    )


def conv() -> Iterator[Row]:
    yield conv_row(1536, torch.float32)
    yield conv_row(8192, torch.bfloat16)


ROWS = {rows.__name__: rows for rows in (delta, mamba, conv)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    print(measure.machine())
    for name in options.names:
        for each in ROWS[name]():
            measure.report(each, options.rounds, "recurrent")
    return 0


if __name__ == "__main__":
    sys.exit(main())
