"""The rows of the recurrent decoding steps, which `cpu_kernels` and `gpu_kernels` both run."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measure import Row
from rl_engine import ops

Repeat = Callable[[Callable[[], Tensor], int], Callable[[], Sequence[Tensor]]]
"""Takes a layer's call and a number of layers, and gives a function that runs them all."""


def in_a_loop(run: Callable[[], Tensor], calls: int) -> Callable[[], Sequence[Tensor]]:
    def run_all() -> Sequence[Tensor]:
        for _ in range(calls - 1):
            run()
        return [run()]

    return run_all


def step_rows(
    device: str, dtype: torch.dtype, heads: int, dim: int, layers: int, repeat: Repeat = in_a_loop
) -> Iterator[Row]:
    """64 rows, each with its own slot. The peers get the states in the order of the rows.

    Every side starts from a fixed point of its step, so all agree however often each has run.
    """
    slots, channels = torch.arange(64, device=device), 3 * heads * dim
    q, k, v = torch.randn(64, 3 * heads, dim, device=device).to(dtype).chunk(3, 1)
    g, beta = torch.full((64, heads), -30.0, device=device), torch.rand(64, heads, device=device)
    x, weight = torch.cat([q, k, v], 1).flatten(1), torch.randn(channels, 4, device=device)

    def row(
        name: str, ours: Callable[[Tensor], Tensor], peer: Callable[[Tensor], Tensor], state: Tensor
    ) -> Row:
        pools = cycle([state.clone() for _ in range(layers)])  # so that they come from memory

        def over_layers(side: Callable[[Tensor], Tensor]) -> Callable[[], Sequence[Tensor]]:
            return repeat(lambda: side(next(pools)), layers)

        return Row(
            f"{name}, {str(dtype)[6:]}; {layers} layers",
            over_layers(ours),
            {"eager": over_layers(peer), "compiled": over_layers(torch.compile(peer))},
            ("scaling the states in place", over_layers(lambda states: states.mul_(1.0))),
            {"fastest": 1},
            tolerance=2e-2 if dtype.itemsize == 2 else 1e-4,
        )

    def recur(states: Tensor, delta: bool) -> Tensor:
        queries, keys, written = q.float(), k.float(), v.float()
        states.mul_(g.exp()[:, :, None, None])
        if delta:
            queries, keys = (functional.normalize(y, dim=2, eps=1e-3) for y in (queries, keys))
            written = beta[:, :, None] * (written - (keys[:, :, None] @ states)[:, :, 0])
        states.addcmul_(keys[..., None], written[:, :, None])
        return ((queries[:, :, None] @ states)[:, :, 0] * dim**-0.5).to(dtype)

    def convolve(states: Tensor) -> Tensor:
        window = torch.cat([states, x.float()[:, None]], 1)
        states.copy_(window[:, 1:])
        return functional.silu((window * weight.T).sum(1)).to(dtype)

    sizes, zeros = f"64 x {heads} heads x {dim} x {dim}", x.new_zeros(64, heads, dim, dim).float()
    yield row(
        f"gated_delta_step, {sizes}",
        lambda states: ops.gated_delta_step(q, k, v, g, beta, states, slots, normalize=True),
        partial(recur, delta=True),
        zeros,
    )
    yield row(
        f"gated_linear_attention_step, {sizes}",
        lambda states: ops.gated_linear_attention_step(q, k, v, g, states, slots),
        partial(recur, delta=False),
        zeros,
    )
    yield row(
        f"causal_conv_step, 64 x {channels:,}",
        lambda states: ops.causal_conv_step(x, weight, None, states, slots, activation="silu"),
        convolve,
        x.float()[:, None].repeat(1, 3, 1),
    )
