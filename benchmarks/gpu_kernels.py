"""Each GPU kernel, on each of its back ends, beside PyTorch and its limit.

python -m benchmarks.gpu_kernels [NAME ...]

The names are norm, rotary, cache_write, gated, decode, small_attention, latent_attention, steps,
conv, recurrences, experts, logprob, gae, sample, linear and attention.
"""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import gpu_recurrent, measure, peers, recurrent_steps
from benchmarks.attention import attention_row
from benchmarks.measure import Row
from rl_engine import backends, ops
from rl_engine.backends import selection

BF16 = torch.bfloat16


def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=dtype).normal_(0, std)


def moving(total_bytes: int) -> Callable[[], object]:
    """A copy that reads and writes this many bytes in all."""
    source, target = torch.empty(2, total_bytes // 16 * 2, dtype=torch.float32, device="cuda")
    return partial(target.copy_, source.normal_())


def logprob(rows: int = 8192, vocab: int = 151_936) -> Iterator[Row]:
    logits = normal(rows, vocab, std=2.0, dtype=BF16)
    tokens, upstream = torch.randint(vocab, (rows,), device="cuda"), tuple(normal(2, rows))
    compiled = torch.compile(peers.logprob_entropy)
    yield Row(
        f"logprob_entropy forward, {rows} x {vocab:,}, bf16",
        partial(ops.logprob_entropy, logits, tokens),
        {"compiled": partial(compiled, logits, tokens)},
        ("its bytes at the copy rate", moving(logits.nbytes)),
        within=1 / 0.9,
    )
    leaf = logits.detach().requires_grad_()

    def backward(fn: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        return torch.autograd.grad(tuple(fn(leaf, tokens)), leaf, upstream)

    yield Row(
        f"logprob_entropy with backward, {rows} x {vocab:,}, bf16",
        partial(backward, ops.logprob_entropy),
        {"compiled": partial(backward, compiled)},
        ("its bytes at the copy rate", moving(3 * logits.nbytes)),
        tolerance=1e-2,
    )


def linear(length: int = 1024, width: int = 4096, vocab: int = 131_072) -> Iterator[Row]:
    hidden, weight = (
        normal(8, length, width, dtype=BF16),
        normal(vocab, width, std=0.02, dtype=BF16),
    )
    flat, logits = hidden.flatten(0, 1), normal(8 * length, vocab, std=1e-3, dtype=BF16)
    outputs = [torch.empty_like(x) for x in (logits, flat, weight)]

    def products() -> None:
        torch.mm(flat, weight.T, out=outputs[0])
        torch.mm(logits, weight, out=outputs[1])
        torch.mm(logits.T, flat, out=outputs[2])

    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    tokens = torch.randint(vocab, (8, length), device="cuda")
    old = ops.linear_logprob_entropy(hidden, weight, tokens).logprobs
    args, mask = (*leaves, tokens, old, normal(8)), torch.ones_like(tokens, dtype=torch.bool)
    sides = {"eager": peers.linear_policy_loss, "compiled": torch.compile(peers.linear_policy_loss)}
    yield Row(
        f"linear_policy_loss with backward, {8 * length} x {width} x {vocab:,}, bf16",
        peers.with_gradients(lambda: ops.linear_policy_loss(*args, mask=mask).loss, *leaves),
        {k: peers.with_gradients(partial(fn, *args, mask), *leaves) for k, fn in sides.items()},
        ("three matrix products", products),
        at_most_ms=41,
        tolerance=3e-2,
    )


def gae(rows: int = 4096, steps: int = 2048) -> Iterator[Row]:
    for dim, shape in ((1, (rows, steps)), (0, (steps, rows))):
        # Several copies in turn, so that they come from memory and not from the L2 cache.
        inputs = *normal(2, *shape), normal(*shape) > 2.3
        sets = [tuple(x.clone() for x in inputs) for _ in range(4)]

        def run(dim: int = dim, sets: list[tuple[Tensor, ...]] = sets) -> Sequence[Tensor]:
            sets.append(sets.pop(0))
            rewards, values, ended = sets[0]
            return ops.gae(rewards, values, dim=dim, gamma=0.99, lam=0.95, terminated=ended)

        yield Row(
            f"gae, {rows} rows x {steps} steps, as {'[B, T]' if dim else '[T, B]'}",
            run,
            {"PyTorch's log-step scan": backends.use("torch")(run)},
            ("its bytes at the copy rate", moving(17 * rows * steps)),
            at_most_ms=0.080,
        )


def sample(rows: int = 128, vocab: int = 128_256) -> Iterator[Row]:
    def by_sorting(logits: Tensor) -> Sequence[Tensor]:
        p, order = logits.float().softmax(-1).sort(descending=True)
        return [order.gather(1, p.masked_fill(p.cumsum(-1) - p >= 0.9, 0.0).multinomial(1))]

    def in_nucleus(logits: Tensor, *sides: Sequence[Tensor]) -> bool:
        p = logits.double().softmax(-1)
        return all(((p > p.gather(1, x.view(-1, 1))) * p).sum(1).max() < 0.9001 for x, *_ in sides)

    for dtype in (BF16, torch.float32):
        logits = normal(rows, vocab, std=2.0, dtype=dtype)
        yield Row(
            f"sample, top-p 0.9, {rows} x {vocab:,}, {str(dtype)[6:]}",
            partial(ops.sample, logits, top_p=0.9),
            {"sort and multinomial": partial(by_sorting, logits)},
            ("one read at the copy rate", moving(logits.nbytes)),
            at_most_ms=0.3,
            agree=partial(in_nucleus, logits),
        )


def attention(prompt: int = 16_384, completions: int = 28, length: int = 2048) -> Iterator[Row]:
    sizes = {"prompt": prompt, "completions": completions, "length": length}
    row = attention_row("cuda", BF16, **sizes, heads=(32, 8), dim=128, shared=True, target=4)
    yield replace(row, too_slow=("native",))


def small_attention(prompt: int = 1024, completions: int = 8, length: int = 256) -> Iterator[Row]:
    """A call so small that the host's work may outlast the device's."""
    sizes = {"prompt": prompt, "completions": completions, "length": length}
    row = attention_row("cuda", BF16, **sizes, heads=(14, 2), dim=64, shared=True, target=0)

    def cudnn() -> Sequence[Tensor]:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return row.peers["SDPA's own choice"]()

    try:
        cudnn()
    except RuntimeError as error:
        print(f"\ncuDNN's attention does not run here: {str(error).splitlines()[0]}")
        yield row
    else:
        yield replace(row, peers=row.peers | {"cuDNN": cudnn}, at_least={"cuDNN": 1.0})


def latent_attention(prompt: int = 1024, completions: int = 8, length: int = 256) -> Iterator[Row]:
    """DeepSeek's heads, whose values are smaller than their keys."""
    sizes = {"prompt": prompt, "completions": completions, "length": length}
    yield attention_row(
        "cuda", BF16, **sizes, heads=(16, 16), dim=192, v_dim=128, shared=True, target=0
    )


def decode(prompt: int = 1024, length: int = 256, layers: int = 24) -> Iterator[Row]:
    """64 rows in groups of 8, each on its group's prompt and `length` tokens of its own."""
    q = normal(64, 14, 64, dtype=BF16)
    k, v = normal(2, 8 * prompt + 64 * length, 2, 64, dtype=BF16)
    starts = torch.tensor([[row // 8 * prompt, 8 * prompt + row * length] for row in range(64)])
    spans = torch.stack([starts, starts + torch.tensor([prompt, length])], 2)
    slots = torch.stack(
        [torch.cat([torch.arange(*span) for span in row]) for row in spans.tolist()]
    )
    padded = q[:, :, None], *(x[slots].transpose(1, 2).contiguous() for x in (k, v))
    sdpa = partial(functional.scaled_dot_product_attention, *padded, enable_gqa=True)
    step = partial(ops.decode_attention, q, k, v, spans.cuda())
    yield Row(
        f"decode_attention, 64 rows x {prompt + length:,} keys, 14 heads over 2, D 64, bf16; "
        f"{layers} layers in a graph",
        Graphed(step, layers),
        {"SDPA": Graphed(sdpa, layers)},
        ("its bytes at the copy rate", moving(layers * 2 * k.nbytes)),
        tolerance=2e-2,
    )


def layer_rows(
    op: str,
    sizes: str,
    peer: Callable[..., Sequence[Tensor]],
    make: Callable[[int], list[Tensor]],
    tokens: int,
    layers: int,
) -> Iterator[Row]:
    """A layer's op as decoding calls it, and then with backward, as an update does.

    `make(tokens)` gives the arguments, and marks those that get a gradient.
    """

    def ours(*inputs: Tensor) -> Sequence[Tensor]:
        result = getattr(ops, op)(*inputs)
        return result if isinstance(result, tuple) else [result]

    compiled = torch.compile(peer, dynamic=False)
    sides: dict[str, Any] = {"ours": ours, "eager": peer, "compiled": compiled}
    few = [x.detach() for x in make(64)]
    runs: dict[str, Any] = {
        name: Graphed(lambda side=side: side(*few)[0], layers)  # type: ignore[misc]
        for name, side in sides.items()
    }
    idle = Graphed(few[0].new_zeros(1).zero_, layers)
    name = f"{op}, 64 x {sizes}, bf16; {layers} layers in a graph"
    yield Row(name, runs.pop("ours"), runs, ("as many empty launches", idle), tolerance=2e-2)

    inputs = make(tokens)
    leaves, upstream = [x for x in inputs if x.requires_grad], [x.detach() for x in ours(*inputs)]

    def backward(side: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        return torch.autograd.grad(tuple(side(*inputs)), leaves, upstream)

    # Each pass moves the results or their gradients once, and the inputs or theirs. Backward also
    # reads what was kept: the norm's sum, the gate and `up`, or only the tables.
    kept = {"add_rms_norm": upstream[1:], "gated_activation": leaves}.get(op, [])
    moved = sum(x.nbytes for x in (*inputs, *upstream, *upstream, *inputs, *kept))
    runs = {name: partial(backward, side) for name, side in sides.items()}
    limit = "its bytes at the copy rate", moving(moved)
    name = f"{op} with backward, {tokens:,} x {sizes}, bf16"
    yield Row(name, runs.pop("ours"), runs, limit, tolerance=2e-2)


def norm(tokens: int = 24_576, width: int = 3584, layers: int = 28) -> Iterator[Row]:
    def peer(x: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
        total = x + residual
        return functional.rms_norm(total, [width], weight, 1e-6).to(BF16), total

    def make(rows: int) -> list[Tensor]:
        shapes = (rows, width), (rows, width), (width,)
        return [normal(*shape, dtype=BF16).requires_grad_() for shape in shapes]

    return layer_rows("add_rms_norm", str(width), peer, make, tokens, layers)


def rotary(tokens: int = 24_576, dim: int = 128, layers: int = 28) -> Iterator[Row]:
    def peer(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Sequence[Tensor]:
        def turned(x: Tensor) -> Tensor:
            low, high = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

        return turned(q), turned(k)

    def make(rows: int) -> list[Tensor]:
        q, k, _ = normal(rows, 36, dim, dtype=BF16).split([28, 4, 4], 1)
        angles = normal(rows, dim, dtype=BF16)
        return [*(x.detach().requires_grad_() for x in (q, k)), angles.cos(), angles.sin()]

    return layer_rows("rotary_embedding", f"28 heads over 4, D {dim}", peer, make, tokens, layers)


def cache_write(dim: int = 128, layers: int = 28) -> Iterator[Row]:
    q, k, v = normal(64, 36, dim, dtype=BF16).split([28, 4, 4], 1)
    (cos, sin), (keys, values) = normal(2, 64, dim), normal(2, 1024, 4, dim, dtype=BF16)
    slots = torch.arange(64, device="cuda") * 16

    def apart() -> Tensor:
        turned = ops.rotary_embedding(q, k, cos, sin)
        keys.index_copy_(0, slots, turned.k)
        values.index_copy_(0, slots, v)
        return turned.q

    fused = partial(ops.rotary_embedding_to_cache, q, k, v, cos, sin, keys, values, slots)
    yield Row(
        f"rotary_embedding_to_cache, 64 x 28 heads over 4, D {dim}, bf16; "
        f"{layers} layers in a graph",
        Graphed(fused, layers),
        {"rotary_embedding and two copies": Graphed(apart, layers)},
        ("as many empty launches", Graphed(q.new_zeros(1).zero_, layers)),
        tolerance=1e-2,
    )


def gated(tokens: int = 8192, width: int = 18_944, layers: int = 28) -> Iterator[Row]:
    def peer(gate: Tensor, up: Tensor) -> Sequence[Tensor]:
        return [functional.silu(gate) * up]

    def make(rows: int) -> list[Tensor]:
        halves = normal(rows, 2 * width, dtype=BF16).chunk(2, 1)
        return [x.detach().requires_grad_() for x in halves]

    return layer_rows("gated_activation", f"{width:,}", peer, make, tokens, layers)


def steps(heads: int = 32, dim: int = 128, layers: int = 24) -> Iterator[Row]:
    """The layers are replayed as one graph."""
    return recurrent_steps.step_rows("cuda", BF16, heads, dim, layers, Graphed)


def experts(groups: int = 128, width: int = 2048, outputs: int = 1536) -> Iterator[Row]:
    """The sizes of decoding and of an update. Groups are equal, so a batched product is a peer."""
    weight = normal(groups, outputs, width, std=0.02, dtype=BF16)

    def row(rows: int) -> Row:
        x = normal(groups, rows, width, dtype=BF16)
        offsets = torch.arange(groups + 1, device="cuda") * rows
        dense = partial(torch.mm, x.flatten(0, 1), weight[0].T)
        reading = "its weights at the copy rate", moving(weight.nbytes)
        return Row(
            f"grouped_linear, {groups} experts x {rows} rows, {width} to {outputs}, bf16",
            lambda: [ops.grouped_linear(x.flatten(0, 1), weight, offsets, max_rows=rows)],
            {"a batched product": lambda: [torch.bmm(x, weight.mT)]},
            reading if rows < 128 else ("its FLOPs", dense),
            tolerance=1e-2,
        )

    return map(row, (4, 512))


class Graphed:
    """Replays `calls` calls, captured once for each back end that is forced."""

    def __init__(self, run: Callable[[], Tensor], calls: int) -> None:
        self.run, self.calls = run, calls
        self.graphs: dict[str | None, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self) -> Sequence[Tensor]:
        if (backend := selection.forced()) not in self.graphs:
            self.run()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.graphs[backend] = graph, [self.run() for _ in range(self.calls)][-1]
        graph, result = self.graphs[backend]
        graph.replay()
        return [result]


def with_each_backend(row: Row, names: Sequence[str]) -> Row:
    """Adds the back ends that were not chosen as peers, where they have the op and can run it."""

    def forcing(name: str) -> Sequence[Tensor]:
        with backends.use(name):
            return row.ours()

    with backends.record() as default:
        row.ours()
    chosen, others = set().union(*default.values()), {}
    for name in (name for name in names if name not in (*chosen, *row.too_slow)):
        try:
            with backends.record() as used:
                forcing(name)
        except backends.BackendError:
            continue
        if any(name in ran for ran in used.values()):
            others[name] = partial(forcing, name)
    return replace(row, name=f"{row.name}; on {', '.join(chosen)}", others=others)


ROWS = {
    rows.__name__: rows
    for rows in (
        *(norm, rotary, cache_write, gated, decode, small_attention, latent_attention),
        *(steps, gpu_recurrent.conv, gpu_recurrent.recurrences, experts),
        *(logprob, gae, sample, linear, attention),
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ROWS))
    parser.add_argument("--backends", nargs="*", default=["flash_attn", "sdpa", "triton", "native"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("these benchmarks need a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    met, status = [], 0
    for name in options.names:
        try:
            for row in ROWS[name]():
                timed = with_each_backend(row, options.backends)
                met.append(measure.report(timed, options.rounds, "gpu-kernels"))
        except Exception:  # The other rows are still worth having.
            traceback.print_exc()
            status = 1
    print(f"\n{sum(met)} of {len(met)} rows meet their targets")
    return status


if __name__ == "__main__":
    sys.exit(main())
