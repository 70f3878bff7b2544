"""Each CPU kernel beside its peers and its limit.

python -m benchmarks.cpu_kernels [logprob linear memory sample gae loss attention norm rotary gated
                                  steps products]
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks import measure, peers, recurrent_steps
from benchmarks.attention import attention_row
from benchmarks.measure import Row
from benchmarks.products import products
from rl_engine import ops
from rl_engine.ops.product import product
from rl_engine.verify import TABLES, Maker

VOCAB = 151_936
NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16"}
QWEN3_HEADS = {"heads": (16, 8), "dim": 128, "normed": "qk"}


def stream(reads: Sequence[Tensor], writes: Sequence[Tensor] = ()) -> Callable[[], None]:
    """Moves the bytes that an op must, and does nothing else. The outputs' memory is warm."""
    words = [x.detach().flatten().view(torch.float32) for x in reads]

    def run() -> None:
        for x in words:
            x.sum()
        for x in writes:
            x.fill_(1.0)

    return run


def logprob() -> Iterator[Row]:
    from trl.trainer.utils import selective_log_softmax_and_entropy

    inputs = TABLES["logprob_entropy"].build(Maker(), (1024, VOCAB))
    logits, tokens = inputs["logits"], inputs["tokens"]
    sides = {
        "rl_engine": ops.logprob_entropy,
        "eager": peers.logprob_entropy,
        "compiled": torch.compile(peers.logprob_entropy),
        "TRL": selective_log_softmax_and_entropy,
    }
    runs = {name: partial(fn, logits.detach(), tokens) for name, fn in sides.items()}
    yield Row(
        "logprob_entropy forward, 1024 x 151,936",
        runs.pop("rl_engine"),
        runs,
        ("one read", stream([logits])),
        {"compiled": 4},
        within=1.6,
    )

    upstream = torch.randn(1024), torch.randn(1024)

    def backward(fn: Callable[..., Sequence[Tensor]]) -> Sequence[Tensor]:
        return torch.autograd.grad(tuple(fn(logits, tokens)), logits, upstream)

    yield Row(
        "logprob_entropy with backward, 1024 x 151,936",
        partial(backward, ops.logprob_entropy),
        {name: partial(backward, sides[name]) for name in ("eager", "compiled")},
        ("two reads and a write", stream([logits, logits], [torch.empty_like(logits)])),
        {"compiled": 2},
    )


def linear_sides(rows: int) -> tuple[dict[str, measure.Run], Tensor, Tensor]:
    """`rows` completions of 512 tokens under SmolLM2-135M's head."""
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    make = Maker()
    hidden = make.normal((rows, 512, 576)).requires_grad_()
    weight = make.normal((49_152, 576), 0.04).requires_grad_()
    tokens, advantages = make.integers((rows, 512), 49_152), make.normal((rows,))
    old, mask = make.normal((rows, 512), 0.5) - 11.3, torch.ones(rows, 512, dtype=torch.bool)
    args = hidden, weight, tokens, old, advantages
    liger = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")
    losses = {
        "rl_engine": lambda: ops.linear_policy_loss(*args, mask=mask).loss,
        "eager": partial(peers.linear_policy_loss, *args, mask),
        "compiled": partial(torch.compile(peers.linear_policy_loss), *args, mask),
        "Liger": lambda: liger(*args[:3], mask.float(), advantages, old_per_token_logps=old)[0],
    }
    sides = {name: peers.with_gradients(loss, hidden, weight) for name, loss in losses.items()}
    return sides, hidden.detach().flatten(0, 1), weight.detach()


def linear() -> Iterator[Row]:
    sides, hidden, weight = linear_sides(8)
    logits = torch.empty(len(hidden), len(weight))
    d_hidden, d_weight = torch.empty_like(hidden), torch.empty_like(weight)

    def three_products() -> None:
        product(hidden, weight.T, logits)
        product(logits, weight, d_hidden)
        product(logits.T, hidden, d_weight)

    yield Row(
        "linear_policy_loss with backward, 4096 tokens, H 576, V 49,152",
        sides.pop("rl_engine"),
        sides,
        ("three matrix products", three_products),
        {"fastest": 1},
        within=1.15,
        tolerance=2e-2,  # A token within rounding of the clip's edge may fall on either side.
    )


def extra_megabytes(side: str, rows: int) -> float:
    run = linear_sides(rows)[0][side]
    measure.reset_peak_memory()
    before = measure.resident_megabytes("VmRSS")
    outputs = sum(x.nbytes for x in run()) / 1e6
    return measure.resident_megabytes("VmHWM") - before - outputs


def memory() -> bool:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        eager, short, long = (
            pool.apply(extra_megabytes, case)
            for case in (("eager", 8), ("rl_engine", 8), ("rl_engine", 80))
        )
    met = short <= eager / 8 and long <= 1.25 * short
    print(
        "\nlinear_policy_loss, peak memory above inputs and outputs, each in a fresh process\n"
        f"  eager {eager:.0f} MB; rl_engine {short:.0f} MB at 4096 tokens, {long:.0f} MB at 40,960"
        f"  (target <= 1/8 and flat: {'met' if met else 'MISSED'})"
    )
    return met


def sample() -> Iterator[Row]:
    from transformers import TopPLogitsWarper

    logits, top_p = TABLES["sample"].build(Maker(), (64, VOCAB))["logits"], TopPLogitsWarper(0.9)
    kept = top_p(None, logits).isfinite()
    yield Row(
        "sample, top-p 0.9, 64 x 151,936",
        lambda: [ops.sample(logits, top_p=0.9).tokens[:, None]],
        {"transformers": lambda: [top_p(None, logits).softmax(-1).multinomial(1)]},
        ("one read", stream([logits])),
        {"transformers": 50},
        agree=lambda *sides: all(kept.gather(1, tokens).all() for (tokens,) in sides),
    )


def gae_row(batch: int, time: int, dim: int, target: float) -> Row:
    from torchrl.objectives.value import functional

    make, shape = Maker(), (batch, time) if dim == 1 else (time, batch)
    rewards, values, next_values = (make.normal(shape) for _ in range(3))
    terminated, truncated = make.flags(shape, 0.01), make.flags(shape, 0.002)
    ends = {"next_values": next_values, "terminated": terminated, "truncated": truncated}
    theirs = [
        x[..., None] for x in (values, next_values, rewards, terminated | truncated, terminated)
    ]
    forms = functional.generalized_advantage_estimate, functional.vec_generalized_advantage_estimate
    return Row(
        f"gae, {batch} rows x {time} steps, as {'[B, T]' if dim == 1 else '[T, B]'}",
        partial(ops.gae, rewards, values, dim=dim, gamma=0.99, lam=0.95, **ends),
        {
            f"TorchRL {name}": partial(form, 0.99, 0.95, *theirs, time_dim=dim - 3)
            for name, form in zip(("loop", "vectorised"), forms, strict=True)
        },
        ("its bytes", stream([rewards, values, *ends.values()], torch.empty(2, *shape))),
        {"fastest": target},
    )


def gae() -> Iterator[Row]:
    for batch, time, target in ((4096, 128, 15), (64, 2048, 100)):
        for dim in (1, 0):
            yield gae_row(batch, time, dim, target)


def loss() -> Iterator[Row]:
    make, shape = Maker(), (256, 4096)
    logprobs = make.uniform(shape, -3.0, -0.1)
    old, ref = logprobs + make.normal(shape, 0.2), logprobs + make.normal(shape, 0.2)
    advantages, mask = make.normal(shape[:1]), make.flags(shape, 0.9)
    args = logprobs.requires_grad_(), old, advantages
    options = {"mask": mask, "ref_logprobs": ref, "kl_coef": 0.04}
    sides = {"eager": peers.policy_loss, "compiled": torch.compile(peers.policy_loss)}
    yield Row(
        "policy_loss with KL and backward, 256 x 4096",
        peers.with_gradients(lambda: ops.policy_loss(*args, **options).loss, logprobs),
        {
            name: peers.with_gradients(partial(fn, *args, **options), logprobs)
            for name, fn in sides.items()
        },
        ("its bytes", stream([logprobs, old, ref, mask], [torch.empty(shape)])),
        {"compiled": 1.5},
        tolerance=1e-2,
    )


def attention() -> Iterator[Row]:
    shape = {"prompt": 1024, "completions": 8, "length": 128, "heads": (9, 3), "dim": 64}
    yield attention_row("cpu", torch.float32, **shape, shared=True, target=2.5)
    yield attention_row("cpu", torch.float32, **shape, shared=False, target=0.9)
    latent = shape | {"heads": (4, 4), "dim": 192, "v_dim": 128}
    yield attention_row("cpu", torch.float32, **latent, shared=True, target=0)


Layer = Callable[..., Sequence[Tensor]]


def layer_row(
    name: str, ours: Layer, theirs: Layer, inputs: Sequence[Tensor], kept: Sequence[Tensor]
) -> Row:
    """An op of a decoder layer with its backward pass, which reads `kept` again."""
    leaves = [x for x in inputs if x.requires_grad]
    make = Maker(seed=1)
    upstream = [make.normal(x.shape).to(x.dtype) for x in ours(*inputs)]

    def run(layer: Layer) -> Sequence[Tensor]:
        outputs = tuple(layer(*inputs))
        return *outputs, *torch.autograd.grad(outputs, leaves, upstream)

    written = {x.data_ptr(): x.detach() for x in run(ours)}  # Two addends share one gradient.
    sides = {"transformers": theirs, "compiled": torch.compile(theirs, dynamic=False)}
    return Row(
        name,
        partial(run, ours),
        {side: partial(run, layer) for side, layer in sides.items()},
        ("its bytes", stream([*inputs, *upstream, *kept], list(written.values()))),
        {"fastest": 1},
        tolerance=1e-2 if inputs[0].dtype == torch.bfloat16 else 1e-4,
    )


def norm_row(dtype: torch.dtype) -> Row:
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

    inputs = TABLES["add_rms_norm"].build(Maker(dtype=dtype), (4096, 1024))
    module = Qwen3RMSNorm(1024)
    module.weight = torch.nn.Parameter(inputs["weight"].detach())

    def theirs(x: Tensor, residual: Tensor, _: Tensor) -> Sequence[Tensor]:
        total = x + residual
        return module(total), total

    name = f"add_rms_norm with backward, 4096 x 1024, {NAMES[dtype]}"
    tensors = inputs["x"], inputs["residual"], module.weight
    return layer_row(name, ops.add_rms_norm, theirs, tensors, [torch.zeros_like(inputs["x"])])


def norm() -> Iterator[Row]:
    yield from map(norm_row, NAMES)


def qwen3_heads(inputs: dict[str, Tensor]) -> Layer:
    """transformers' norms and rotation. The weights in `inputs` become those of its modules."""
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

    q_norm, k_norm = Qwen3RMSNorm(128), Qwen3RMSNorm(128)
    for name, module in (("q_weight", q_norm), ("k_weight", k_norm)):
        inputs[name] = module.weight = torch.nn.Parameter(inputs[name].detach())
    return lambda q, k, cos, sin, *_: apply_rotary_pos_emb(q_norm(q), k_norm(k), cos, sin)


def rotary_row(dtype: torch.dtype) -> Row:
    inputs = TABLES["rotary_embedding"].build(Maker(dtype=dtype), 2048, **QWEN3_HEADS)
    theirs = qwen3_heads(inputs)
    tensors = [inputs[name] for name in ("q", "k", "cos", "sin", "q_weight", "k_weight")]
    return layer_row(
        f"rotary_embedding with norms and backward, 2048 x (16 + 8) x 128, {NAMES[dtype]}",
        lambda *x: ops.rotary_embedding(*x[:4], q_weight=x[4], k_weight=x[5]),
        theirs,
        tensors,
        tensors[:4],
    )


def cache_row() -> Row:
    table = TABLES["rotary_embedding_to_cache"]
    inputs = table.build(Maker(), 64, capacity=4096, merged=True, **QWEN3_HEADS)
    embed = qwen3_heads(inputs)
    q, k, v, cos, sin, slots = (inputs[name] for name in ("q", "k", "v", "cos", "sin", "slots"))

    def theirs() -> Sequence[Tensor]:
        turned = embed(q, k, cos, sin)
        inputs["keys"].index_copy_(0, slots, turned[1])
        inputs["values"].index_copy_(0, slots, v)
        return [turned[0]]

    sides = {"transformers": theirs, "compiled": torch.compile(theirs)}
    return Row(
        "rotary_embedding_to_cache with norms, 64 x (16 + 8 + 8) x 128",
        torch.no_grad()(lambda: [ops.rotary_embedding_to_cache(**inputs)]),
        {name: torch.no_grad()(side) for name, side in sides.items()},
        ("its bytes", stream([q, k, v, cos, sin], [torch.empty(x.shape) for x in (q, k, v)])),
        {"fastest": 1},
    )


def rotary() -> Iterator[Row]:
    yield from map(rotary_row, NAMES)
    yield cache_row()


def gated_row(dtype: torch.dtype) -> Row:
    from transformers.activations import ACT2FN

    inputs = TABLES["gated_activation"].build(Maker(dtype=dtype), (2048, 3072))
    tensors, silu = (inputs["gate"], inputs["up"]), ACT2FN["silu"]
    return layer_row(
        f"gated_activation with backward, 2048 x 3072, {NAMES[dtype]}",
        lambda gate, up: [ops.gated_activation(gate, up)],
        lambda gate, up: [silu(gate) * up],
        tensors,
        tensors,
    )


def gated() -> Iterator[Row]:
    yield from map(gated_row, NAMES)


def steps() -> Iterator[Row]:
    return recurrent_steps.step_rows("cpu", torch.float32, heads=8, dim=128, layers=12)


ROWS = {
    rows.__name__: rows
    for rows in (
        logprob,
        linear,
        sample,
        gae,
        loss,
        attention,
        norm,
        rotary,
        gated,
        steps,
        products,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*ROWS, "memory"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - {*ROWS, "memory"}:
        parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
    print(measure.machine())
    met = []
    for name in options.names:
        if name == "memory":
            met.append(memory())
        else:
            met += [measure.report(row, options.rounds, "cpu-kernels") for row in ROWS[name]()]
    print(f"\n{sum(met)} of {len(met)} rows meet their targets")
    return 0


if __name__ == "__main__":
    sys.exit(main())
