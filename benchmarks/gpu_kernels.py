"""Each GPU kernel, on each of its back ends, beside PyTorch and its limit.

python -m benchmarks.gpu_kernels [logprob linear gae sample attention decode]
"""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks import measure, peers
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


def logprob() -> Iterator[Row]:
    logits = normal(8192, 151_936, std=2.0, dtype=BF16)
    tokens, upstream = torch.randint(151_936, (8192,), device="cuda"), tuple(normal(2, 8192))
    compiled = torch.compile(peers.logprob_entropy)
    yield Row(
        "logprob_entropy forward, 8192 x 151,936, bf16",
        partial(ops.logprob_entropy, logits, tokens),
        {"compiled": partial(compiled, logits, tokens)},
        ("its bytes at the copy rate", moving(logits.nbytes)),
        within=1 / 0.9,
    )
    leaf = logits.detach().requires_grad_()

    def backward(fn: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        return torch.autograd.grad(tuple(fn(leaf, tokens)), leaf, upstream)

    yield Row(
        "logprob_entropy with backward, 8192 x 151,936, bf16",
        partial(backward, ops.logprob_entropy),
        {"compiled": partial(backward, compiled)},
        ("its bytes at the copy rate", moving(3 * logits.nbytes)),
        tolerance=1e-2,
    )


def linear() -> Iterator[Row]:
    hidden, weight = normal(8, 1024, 4096, dtype=BF16), normal(131_072, 4096, std=0.02, dtype=BF16)
    flat, logits = hidden.flatten(0, 1), normal(8192, 131_072, std=1e-3, dtype=BF16)
    outputs = [torch.empty_like(x) for x in (logits, flat, weight)]

    def products() -> None:
        torch.mm(flat, weight.T, out=outputs[0])
        torch.mm(logits, weight, out=outputs[1])
        torch.mm(logits.T, flat, out=outputs[2])

    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    tokens = torch.randint(131_072, (8, 1024), device="cuda")
    old = ops.linear_logprob_entropy(hidden, weight, tokens).logprobs
    args, mask = (*leaves, tokens, old, normal(8)), torch.ones_like(tokens, dtype=torch.bool)
    sides = {"eager": peers.linear_policy_loss, "compiled": torch.compile(peers.linear_policy_loss)}
    yield Row(
        "linear_policy_loss with backward, 8192 x 4096 x 131,072, bf16",
        peers.with_gradients(lambda: ops.linear_policy_loss(*args, mask=mask).loss, *leaves),
        {k: peers.with_gradients(partial(fn, *args, mask), *leaves) for k, fn in sides.items()},
        ("three matrix products", products),
        at_most_ms=42,
        tolerance=3e-2,
    )


def gae() -> Iterator[Row]:
    for dim, shape in ((1, (4096, 2048)), (0, (2048, 4096))):
        # Several copies in turn, so that they come from memory and not from the L2 cache.
        inputs = *normal(2, *shape), normal(*shape) > 2.3
        sets = [tuple(x.clone() for x in inputs) for _ in range(4)]

        def run(dim: int = dim, sets: list[tuple[Tensor, ...]] = sets) -> Sequence[Tensor]:
            sets.append(sets.pop(0))
            rewards, values, ended = sets[0]
            return ops.gae(rewards, values, dim=dim, gamma=0.99, lam=0.95, terminated=ended)

        yield Row(
            f"gae, 4096 rows x 2048 steps, as {'[B, T]' if dim else '[T, B]'}",
            run,
            {"PyTorch's log-step scan": backends.use("torch")(run)},
            ("its bytes at the copy rate", moving(17 * 4096 * 2048)),
            at_most_ms=0.080,
        )


def sample() -> Iterator[Row]:
    def by_sorting(logits: Tensor) -> Sequence[Tensor]:
        p, order = logits.float().softmax(-1).sort(descending=True)
        return [order.gather(1, p.masked_fill(p.cumsum(-1) - p >= 0.9, 0.0).multinomial(1))]

    def in_nucleus(logits: Tensor, *sides: Sequence[Tensor]) -> bool:
        p = logits.double().softmax(-1)
        return all(((p > p.gather(1, x.view(-1, 1))) * p).sum(1).max() < 0.9001 for x, *_ in sides)

    for dtype in (BF16, torch.float32):
        logits = normal(128, 128_256, std=2.0, dtype=dtype)
        yield Row(
            f"sample, top-p 0.9, 128 x 128,256, {str(dtype)[6:]}",
            partial(ops.sample, logits, top_p=0.9),
            {"sort and multinomial": partial(by_sorting, logits)},
            ("one read at the copy rate", moving(logits.nbytes)),
            at_most_ms=0.3,
            agree=partial(in_nucleus, logits),
        )


def attention() -> Iterator[Row]:
    shapes = (16_384, 28, 2048, (32, 8), 128), (1024, 8, 256, (14, 2), 64)
    for prompt, completions, length, heads, dim in shapes:
        sizes = {"prompt": prompt, "completions": completions, "length": length, "dim": dim}
        large = prompt == 16_384
        row = attention_row("cuda", BF16, **sizes, heads=heads, shared=True, target=4 * large)
        yield replace(row, too_slow=("native",) if large else ())


def decode() -> Iterator[Row]:
    """64 rows in groups of 8, each on a prompt of 1,024 tokens and 256 of its own."""
    q, (k, v) = normal(64, 14, 64, dtype=BF16), normal(2, 8 * 1024 + 64 * 256, 2, 64, dtype=BF16)
    starts = torch.tensor([[row // 8 * 1024, 8192 + row * 256] for row in range(64)])
    spans = torch.stack([starts, starts + torch.tensor([1024, 256])], 2)
    slots = torch.stack(
        [torch.cat([torch.arange(*span) for span in row]) for row in spans.tolist()]
    )
    padded = q[:, :, None], *(x[slots].transpose(1, 2).contiguous() for x in (k, v))
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, *padded, enable_gqa=True)
    step = partial(ops.decode_attention, q, k, v, spans.cuda())
    yield Row(
        "decode_attention, 64 rows x 1,280 keys, 14 heads over 2, D 64, bf16; 24 layers in a graph",
        Graphed(step, 24),
        {"SDPA": Graphed(sdpa, 24)},
        ("its bytes at the copy rate", moving(24 * 2 * k.nbytes)),
        tolerance=2e-2,
    )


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


ROWS = {rows.__name__: rows for rows in (logprob, gae, sample, linear, decode, attention)}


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
