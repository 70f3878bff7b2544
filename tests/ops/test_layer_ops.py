"""What the ops of a decoder layer promise beyond their values: exact bits, and what they cost."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from rl_engine import backends, ops, verify
from rl_engine.verify import Maker, gated, rotary
from rl_engine.verify.compare import named_outputs
from rl_engine.verify.inputs import LAYOUTS, lay_out_all
from tests.ops.test_properties import one_of, seeded

FP32, BF16, FP16 = DTYPES = torch.float32, torch.bfloat16, torch.float16
DTYPE = one_of(*DTYPES)
ROWS = 150
MIXED = {"residual_dtype": FP32, "weight_dtype": FP32, "result": BF16}
HEADS = {"tokens": ROWS, "heads": (5, 2), "dim": 75, "width": 38, "merged": True}
WORKLOADS = {
    "norm": ("rms_norm", {"shape": (ROWS, 515), "offset": 1.0}),
    "added": ("add_rms_norm", {"shape": (ROWS, 515), **MIXED}),
    "rotary": ("rotary_embedding", HEADS),
    "normed_rotary": ("rotary_embedding", HEADS | rotary.EVERY_OPTION),
    "gated": ("gated_activation", {"shape": (ROWS, 515), "merged": True, "activation": "gelu"}),
}


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def build(workload, dtype=BF16, **changes):
    op, options = WORKLOADS[workload]
    return getattr(ops, op), verify.TABLES[op].build(Maker(dtype=dtype), **options | changes)


def leaves(inputs):
    return {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.requires_grad}


def results(op, inputs):
    """The outputs and the gradients by name, with each output as its own upstream gradient."""
    with backends.use("native"):
        outputs = named_outputs(op(**inputs))
    trained, upstream = leaves(inputs), [x.detach() for x in outputs.values()]
    gradients = torch.autograd.grad(list(outputs.values()), list(trained.values()), upstream)
    return outputs | {f"{name}.grad": x for name, x in zip(trained, gradients, strict=True)}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_a_rows_bits_depend_on_no_other_row_layout_or_thread(workload, dtype, set_threads):
    op, inputs = build(workload, dtype)
    whole = results(op, inputs)
    for layout in LAYOUTS:
        assert_identical(results(op, lay_out_all(inputs, layout)), whole)
    for threads in (1, 2, 5):
        set_threads(threads)
        assert_identical(results(op, inputs), whole)
    for rows in (slice(1), slice(ROWS - 1, ROWS), slice(5, 22), slice(1, None, 2)):
        cut = {name: x[rows] for name, x in inputs.items() if getattr(x, "ndim", 0) > 1}
        part = {name: x for name, x in results(op, inputs | cut).items() if x.ndim > 1}
        assert_identical(part, {name: whole[name][rows] for name in part})


@seeded
@given(seed=st.integers(0, 999), width=st.integers(1, 200), dtypes=st.tuples(*[DTYPE] * 4))
def test_the_added_norm_has_the_bits_of_a_sum_and_its_norm(target, seed, width, dtypes):
    make = Maker(target.device, seed=seed)
    x, residual = (make.floats(make.normal((3, width)), dtype=dtype) for dtype in dtypes[:2])
    weight = make.floats(make.normal([width]), dtype=dtypes[2])
    normed, total = ops.add_rms_norm(x, residual, weight, dtype=dtypes[3])
    assert_identical(total, x + residual)
    assert_identical(normed, ops.rms_norm(x + residual, weight, dtype=dtypes[3]))


@seeded
@given(
    dtype=DTYPE,
    half=st.integers(0, 40),
    rest=st.integers(1, 9),
    normed=one_of("", "k", "qk"),
    strays=st.integers(0, 6),
)
def test_the_cache_gets_the_bits_of_the_plain_op(target, dtype, half, rest, normed, strays):
    options = {"dim": 2 * half + rest, "width": 2 * half, "normed": normed, "merged": True}
    inputs = rotary.build_cached(Maker(target.device, dtype), 6, strays=strays, **options)
    v, keys, values, slots = (inputs.pop(name) for name in ("v", "keys", "values", "slots"))
    want, stored = ops.rotary_embedding(**inputs), [keys.clone(), values.clone()]
    stored[0][slots[strays:]], stored[1][slots[strays:]] = want.k[strays:], v[strays:]
    q = ops.rotary_embedding_to_cache(v=v, keys=keys, values=values, slots=slots, **inputs)
    assert_identical([q, keys, values], [want.q, *stored])


def test_a_slot_out_of_range_writes_nothing_around_the_cache(target):
    inputs = rotary.build_cached(Maker(target.device), 4, capacity=3)
    memory = torch.zeros(2, 9, *inputs["k"].shape[1:], device=target.device)
    slots = torch.tensor([-1, 3, -3, 5], device=target.device)
    cache = {"keys": memory[0, 3:6], "values": memory[1, 3:6], "slots": slots}
    ops.rotary_embedding_to_cache(**inputs | cache)
    assert not memory.any()


@seeded
@given(seed=st.integers(0, 999), half=st.integers(1, 40), shift=st.integers(-50, 50))
def test_a_score_depends_only_on_the_distance_between_positions(target, seed, half, shift):
    make = Maker(target.device, seed=seed)
    q, k = (make.floats(make.normal((4, 1, 2 * half))) for _ in range(2))
    frequencies = make.uniform([half]).double().repeat(2)

    def scores(positions):
        angles = positions[:, None] * frequencies
        turned = ops.rotary_embedding(q, k, make.floats(angles.cos()), make.floats(angles.sin()))
        return turned.q[:, 0] @ turned.k[:, 0].T

    positions = make.integers([4], 100)
    torch.testing.assert_close(scores(positions + shift), scores(positions), rtol=0, atol=1e-4)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu"])
def test_the_cpu_kernel_is_accurate_in_the_tail_and_for_every_bfloat16(activation):
    every = torch.arange(2**16).to(torch.int16).view(BF16).float()
    gate = torch.cat([every[every.isfinite()], torch.linspace(-14, 14, 20_001)]).requires_grad_()
    with backends.use("native"):
        got = ops.gated_activation(gate, torch.ones_like(gate), activation)
    exact = gate.detach().double().requires_grad_()
    want = gated.oracle(exact, torch.ones_like(exact), activation)["out"]
    torch.testing.assert_close(got.double(), want, rtol=2e-5, atol=1e-35)
    (slope,) = torch.autograd.grad(got.sum(), gate)
    torch.testing.assert_close(
        slope, torch.autograd.grad(want.sum(), exact)[0].float(), rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_shows_in_its_own_row_alone(target, workload, dtype):
    op, options = WORKLOADS[workload]
    inputs = verify.TABLES[op].build(Maker(target.device, dtype), **options)
    next(iter(inputs.values())).detach()[7, ..., -1] = math.nan
    out = next(iter(named_outputs(getattr(ops, op)(**inputs)).values()))
    assert out.isnan().flatten(1).any(1).nonzero().tolist() == [[7]]


class Work(TorchDispatchMode):
    """Collects the operators that do more than allocate memory or describe it anew."""

    def __init__(self):
        super().__init__()
        self.names, self.allocations = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "empty" in operator.name():
            self.allocations += 1
        elif not operator.is_view:
            self.names.append(operator.name())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("workload", "changes", "gradients"),
    [
        ("norm", {}, 2),
        ("norm", {"frozen": ["weight"]}, 1),
        ("added", {}, 3),
        ("added", {"residual_dtype": BF16}, 2),  # The addends share one gradient.
        ("added", {"frozen": ["x", "residual"]}, 1),
        ("rotary", {}, 1),
        ("normed_rotary", {}, 2),
        ("gated", {"shape": (2, 3, 19)}, 2),
        ("gated", {"shape": (1, 3, 1, 19), "frozen": ["up"]}, 1),
    ],
    ids=str,
)
def test_each_pass_is_one_kernel_that_forms_only_what_is_needed(workload, changes, gradients):
    """Only the first result is used, so the other must cost no gradient of zeros."""
    op, inputs = build(workload, **changes)
    with backends.use("native"), Work() as forward:
        out = next(iter(named_outputs(op(**inputs)).values()))
    upstream = torch.ones_like(out)
    with Work() as backward:
        torch.autograd.grad(out, list(leaves(inputs).values()), upstream, allow_unused=True)
    assert [name.endswith("_kernel") for name in forward.names + backward.names] == [True, True]
    assert backward.allocations == gradients


def test_the_cache_write_is_one_kernel():
    inputs = rotary.build_cached(Maker(dtype=BF16), **rotary.EVERY_OPTION)
    with backends.use("native"), Work() as work:
        ops.rotary_embedding_to_cache(**inputs)
    assert (work.names, work.allocations) == (["rl_engine::rotary_to_cache_kernel"], 1)


@pytest.mark.parametrize(
    ("workload", "kept"),
    [
        ("norm", ["x", "weight"]),
        ("added", ["sum", "weight"]),
        ("rotary", ["cos", "sin"]),
        ("normed_rotary", ["q", "k", "cos", "sin", "q_weight", "k_weight"]),
        ("gated", ["gate", "up"]),
    ],
)
def test_what_the_backward_pass_keeps(workload, kept):
    op, inputs = build(workload)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), id):
        known = named_outputs(op(**inputs)) | inputs
    assert saved == [known[name].data_ptr() for name in kept]


def test_addends_that_share_a_gradient_accumulate_apart(target):
    inputs = verify.TABLES["add_rms_norm"].build(Maker(target.device))
    (once,) = torch.autograd.grad(ops.add_rms_norm(**inputs).normed.sum(), inputs["x"])
    for _ in range(2):
        ops.add_rms_norm(**inputs).normed.sum().backward()
    assert_identical([inputs["x"].grad, inputs["residual"].grad], [2 * once, 2 * once])


def test_a_write_to_the_cache_is_noticed_by_a_graph_that_saved_it():
    keys, values = torch.zeros(3, 1, 2), torch.zeros(3, 1, 2)
    loss = (torch.ones(2, requires_grad=True) * values).sum()
    heads = torch.ones(3, 1, 1, 2)
    ops.rotary_embedding_to_cache(*heads, None, None, keys, values, torch.tensor([1]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
