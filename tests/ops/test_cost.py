"""What the ops promise about memory and work, and the chunks that keep those promises."""

import itertools
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import measure
from rl_engine import backends, ops, verify
from rl_engine.ops.linear import head
from rl_engine.verify import Maker, attention, decoding, linear, logprobs

pytestmark = pytest.mark.slow

LINEAR = ["linear_logprob_entropy", "linear_policy_loss"]
SMALL_LINEAR_CASES = [
    case
    for op in LINEAR
    for case in verify.cases(op)
    if case.dtype in (torch.float32, torch.bfloat16) and "heavy" not in case.tags
]


@pytest.fixture
def on_cpu(target):
    if target.device != "cpu":
        pytest.skip("a GPU has its own chunk sizes, and cannot drop masked rows without a stall")


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Chunks of 8 tokens, which cut through the rows of even the smallest cases."""
    for device in ("CPU", "GPU"):
        monkeypatch.setattr(head, f"_{device}_CHUNK_BYTES", 0)
        monkeypatch.setattr(head, f"_{device}_MIN_ROWS", 8)
    monkeypatch.setattr(head, "_SLAB_ELEMENTS", 500)


def peak_bytes(function):
    """The most memory that `function` holds in tensors at any one time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def forward_and_backward(op, inputs):
    getattr(ops, op)(**inputs)[0].sum().backward()


@pytest.mark.parametrize("case", SMALL_LINEAR_CASES, ids=str)
@pytest.mark.usefixtures("tiny_chunks")
def test_case_in_many_chunks(case, target):
    result = verify.check(case, *target)
    assert result.passed, str(result)


@pytest.mark.parametrize("op", LINEAR)
def test_the_two_chunks_cases_overflow_one_chunk(op):
    inputs = next(case for case in verify.cases(op) if case.name == "two_chunks").inputs()
    rows, vocab = int(inputs["mask"].sum()), len(inputs["weight"])
    assert rows > max(head._CPU_MIN_ROWS, head._CPU_CHUNK_BYTES // (4 * vocab))


@pytest.mark.parametrize("op", LINEAR)
@pytest.mark.usefixtures("on_cpu")
def test_the_linear_ops_never_hold_all_the_logits(op):
    tokens, vocab = 2048, 49_152
    inputs = linear.build_head(Maker(), (8, tokens // 8), width=2, vocab=vocab)
    if op == "linear_policy_loss":
        inputs |= {"old_logprobs": None, "advantages": torch.ones(8)}
    peak = peak_bytes(lambda: forward_and_backward(op, inputs))
    assert 4 * vocab < peak < 4 * tokens * vocab / 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("on_cpu")
def test_shifted_logits_are_not_copied(dtype):
    logits = torch.zeros(4, 129, 49_152, dtype=dtype)[:, :-1].requires_grad_()
    inputs = {"logits": logits, "tokens": torch.zeros(4, 128, dtype=torch.int64)}
    assert peak_bytes(lambda: ops.logprob_entropy(**inputs)) < logits.nbytes / 2

    def with_gradient():
        torch.autograd.grad(ops.logprob_entropy(**inputs).logprobs.sum(), logits)

    assert logits.nbytes <= peak_bytes(with_gradient) < 1.75 * logits.nbytes


@pytest.mark.parametrize(
    ("op", "options", "products"),
    [
        ("linear_policy_loss", {}, 3),
        ("linear_policy_loss", {"frozen": ["weight"]}, 2),
        ("linear_policy_loss", {"frozen": ["hidden"]}, 2),
        ("linear_policy_loss", {"loss": {"objective": "cispo", "entropy_coef": 0.1}}, 3),
        ("linear_policy_loss", {"loss": {"reduction": "sequence_mean", "sampler": True}}, 3),
        ("linear_policy_loss", {"loss": {"objective": "gspo"}}, 4),
        ("linear_logprob_entropy", {}, 4),
        ("linear_logprob_entropy", {"frozen": ["weight"]}, 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("kept", [None, 0.3])
@pytest.mark.usefixtures("on_cpu", "tiny_chunks")
def test_matrix_products_are_few_and_skip_masked_rows(spy, op, options, products, kept):
    inputs = verify.TABLES[op].build(Maker(), (6, 11), width=5, vocab=37, kept=kept, **options)
    with spy:
        forward_and_backward(op, inputs)
    rows = 66 if kept is None else int(inputs["mask"].sum())
    assert multiplications(spy) == products * rows * 5 * 37


@pytest.mark.parametrize("op", LINEAR)
@pytest.mark.usefixtures("on_cpu")
def test_no_gradient_is_formed_under_no_grad(spy, op):
    inputs = verify.TABLES[op].build(Maker(), (6, 11), width=5, vocab=37)
    with spy, torch.no_grad():
        getattr(ops, op)(**inputs)
    assert multiplications(spy) == 66 * 5 * 37


def multiplications(spy):
    calls = [(op.name().split(".")[0], args) for op, args, *_ in spy.calls]
    products = [args[-2:] for name, args in calls if name.endswith(("mm", "mm_"))]
    products += [args[:2] for name, args in calls if name == "rl_engine::matmul_kernel"]
    return sum(a.numel() * b.shape[-1] for a, b in products)


@pytest.mark.usefixtures("on_cpu")
def test_backward_keeps_only_the_logits_and_a_few_numbers_a_row():
    inputs, saved = logprobs.build(Maker(), (16, 1031)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ops.logprob_entropy(**inputs)
    large = {x.data_ptr() for x in saved if x.numel() > 16 * 4}
    assert large == {inputs["logits"].data_ptr()}


TREES = {
    "one_sequence": lambda tokens: attention.tree([tokens]),
    "group": lambda tokens: attention.group(tokens // 2, *[128] * (tokens // 256)),
}


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.usefixtures("on_cpu")
def test_attention_holds_tensors_linear_in_the_tokens(tree):
    def peak(tokens):
        inputs = attention.build(Maker(), **TREES[tree](tokens), heads=(1, 1), dim=4)
        return peak_bytes(lambda: forward_and_backward("attention", inputs))

    small, large = peak(2048), peak(4096)
    assert small < large < 2.2 * small
    assert large < 4096**2  # The bytes of an N x N mask.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("tree", TREES)
def test_the_attention_kernels_own_buffers_are_small(tree):
    """They are not tensors, so only the process's resident size shows them."""
    inputs = attention.build(Maker(), **TREES[tree](16_384), heads=(1, 1), dim=4)
    with backends.use("native"):
        forward_and_backward("attention", attention.build(Maker()))  # Loads what backward needs.
        measure.reset_peak_memory()
        before = measure.resident_megabytes("VmRSS")
        forward_and_backward("attention", inputs)
    assert measure.resident_megabytes("VmHWM") - before < 16  # A bit for each pair would take 34.


@pytest.mark.usefixtures("on_cpu")
def test_decoding_does_not_copy_a_shared_prompt_for_every_row():
    inputs = decoding.build(Maker(), decoding.groups((4096, *[1] * 64)), heads=(2, 2), dim=64)
    assert peak_bytes(lambda: ops.decode_attention(**inputs)) < 64 * inputs["k"].nbytes / 3
