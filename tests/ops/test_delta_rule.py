"""The recurrences over a tree, beyond their case tables."""

import math
import random

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.ops.delta_rule import reference
from rl_engine.ops.native import kernels
from rl_engine.verify import Maker, attention, delta_rule

TABLES = delta_rule.GATED_DELTA_RULE, delta_rule.GATED_LINEAR_ATTENTION
each_op = pytest.mark.parametrize("table", TABLES, ids=lambda table: table.op)


def results(op, inputs):
    """The outputs, and then the gradients."""
    outputs = getattr(ops, op)(**inputs)
    leaves = [x for x in inputs.values() if getattr(x, "requires_grad", False)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, [x.detach().cos() for x in outputs])]


@pytest.mark.parametrize("seed", range(24))
def test_random_forests(target, monkeypatch, seed):
    """Stages of two or three short chunks make states cross between stages, and share slots."""
    draw = random.Random(seed)
    count = draw.randint(1, 14)
    monkeypatch.setattr(reference, "CHUNK", 5)
    monkeypatch.setattr(reference, "CPU_STAGE", draw.choice([0, 400, 1500]))
    case = TABLES[seed % 2].case(
        f"forest_{seed}",
        lengths=[draw.choice([0, 0, 1, 1, 3, 7, 18]) for _ in range(count)],
        parents=[draw.choice([i - 1, draw.randrange(-1, i)]) for i in range(count)],
        finals=draw.choices(range(count), k=draw.randrange(4)),
        initial=draw.random() < 0.5,
        heads=draw.choice([(1, 1), (1, 2)]),
        dims=(3, 5),
    )
    result = verify.check(case, *target)
    assert result.passed, str(result)


@each_op
def test_paths_so_long_that_the_kernel_keeps_few_states(table):
    shape = attention.tree((700, 1, 420, 128, 129, 15, 300), (-1, 0, 0, 2, 2, 0, 5))
    inputs = table.build(Maker(), **shape, heads=(1, 2), dims=(5, 6), decay=0.01, finals=(2, 3))
    got = results(table.op, inputs)
    with backends.use("torch"):
        want = results(table.op, verify.compare.in_fp64(inputs))
    assert max(verify.compare.error(a, b, 2e-5) for a, b in zip(got, want, strict=True)) <= 1


@each_op
@pytest.mark.parametrize("heads", [(3, 3), (1, 20), (16, 32)])
def test_threads_change_no_bit(set_threads, table, heads):
    inputs = table.build(Maker(), **delta_rule.LONG | delta_rule.STATES | {"heads": heads})
    found = []
    for threads in (1, 3):
        set_threads(threads)
        found.append(results(table.op, inputs))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@each_op
def test_a_nan_reaches_no_sibling_and_no_other_tree(target, table):
    inputs = table.build(Maker(target.device), (5, 20, 3, 4), (-1, 0, 0, -1))
    want = results(table.op, inputs)
    for name in "qkvg":
        inputs[name].detach()[5:25] = math.nan
    got = results(table.op, inputs)
    assert torch.equal(got[0][:5], want[0][:5])
    assert all(torch.equal(a[25:], b[25:]) for a, b in zip(got, want, strict=True))


@each_op
def test_only_the_inputs_are_kept_for_backward(target, table):
    inputs, saved = table.build(Maker(target.device), merged=True, initial=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        getattr(ops, table.op)(**inputs)
    given = {x.data_ptr() for x in inputs.values() if torch.is_tensor(x)}
    assert {x.data_ptr() for x in saved if x.numel()} == given


def test_the_kernel_leaves_subnormals_switched_on(set_threads):
    set_threads(1)
    results("gated_delta_rule", delta_rule.build(Maker()))
    assert torch.tensor(1e-30) * 1e-10 > 0


def test_beside_transformers():
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    x = delta_rule.build(Maker(), (70,), None, heads=(2, 2), initial=True, finals=(0,))
    q, k, v, g, beta = (x[name][None] for name in ("q", "k", "v", "g", "beta"))
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, state = torch_chunk_gated_delta_rule(
        q, k, v, g=g, beta=beta, initial_state=x["initial"], **options
    )
    torch.testing.assert_close(tuple(ops.gated_delta_rule(**x, normalize=True)), (out[0], state))

    dt, rates = beta, torch.tensor([-0.1, -2.0])
    out = mamba2_chunk_scan(v, dt, rates, k, q, 16)
    ours = ops.gated_linear_attention(
        q[0], k[0], (v * dt[..., None])[0], rates * dt[0], x["offsets"], scale=1
    )
    torch.testing.assert_close(ours.out, out[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(32, 20), "k": torch.ones(32, 20)}, ValueError, "q must have shape"),
        ({"k": torch.ones(32, 2, 9)}, ValueError, r"k must have shape \[32, 2, 10\]"),
        ({"v": torch.ones(32, 3, 5)}, ValueError, "a multiple of its heads"),
        ({"v": torch.ones(31, 4, 5)}, ValueError, "the tokens of k"),
        ({"g": torch.ones(32, 2)}, ValueError, r"g must have shape \[32, 4\]"),
        ({"g": torch.ones(32, 4, device="meta")}, ValueError, "g must be on the device"),
        ({"beta": None}, TypeError, "beta must be a tensor"),
        ({"beta": torch.ones(32, 4, dtype=torch.int64)}, TypeError, "beta must be float32"),
        ({"initial": torch.ones(2, 4, 22, 10)}, ValueError, r"\[roots, 4, 10, 22\]"),
        ({"initial": torch.ones(6, 4, 10, 22)}, ValueError, "each of the 2 roots; got 6"),
        ({"finals": (6,)}, ValueError, r"finals must lie in \[0, 5\]; got 6"),
        ({"finals": (-1,)}, ValueError, "finals must lie in"),
        ({"finals": (0.0,)}, TypeError, "finals must be an integer"),
        ({"finals": torch.tensor([0])}, TypeError, "finals must be a sequence"),
        ({"offsets": torch.tensor([0, 1, 2, 3, 4, 5, 6])}, ValueError, "from 0 to 32"),
        ({"parents": torch.tensor([-1, 0])}, ValueError, "each of the 6 segments"),
        ({"parents": torch.tensor([-1, 1, 0, 0, 0, 0])}, ValueError, "an earlier segment"),
        ({"scale": math.nan}, ValueError, "scale must lie"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ops.gated_delta_rule(**delta_rule.build(Maker()) | change)


@pytest.mark.parametrize(
    ("runs", "finals"),
    [
        ([[0, 0, -1], [0, 5, 0]], []),
        ([[0, 0, -1], [0, 3, 0]], []),
        ([[0, 4, -1]], []),
        ([[0, 0, -1], [0, 0, -1], [0, 4, 0]], []),
        ([[0, 0, -1], [0, 4, 0]], [2]),
    ],
)
def test_the_kernel_refuses_a_malformed_table(runs, finals):
    x, tables = torch.ones(4, 1, 2), (torch.tensor(runs), torch.tensor(finals, dtype=torch.int64))
    outputs = torch.empty(4, 1, 2), torch.empty(len(finals), 1, 2, 2)
    with pytest.raises(RuntimeError, match="run"):
        kernels.recurrence_forward_kernel(
            x, x, x, x[..., 0], None, None, *tables, 1.0, False, *outputs
        )


@pytest.mark.slow
def test_one_compiled_graph_serves_every_tree(target):
    torch.compiler.reset()
    compiled = torch.compile(
        ops.gated_delta_rule, fullgraph=True, backend="aot_eager", dynamic=True
    )
    for i, shape in enumerate([attention.group(21, 5, 1, 17, 8, 2, 9), attention.TREES["chain"]]):
        inputs = delta_rule.build(Maker(target.device), **shape, initial=True, finals=(2 + i, 4))
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            got = compiled(**inputs)
        torch.testing.assert_close(got, ops.gated_delta_rule(**inputs), rtol=0, atol=0)
