"""The Triton kernels in Triton's interpreter.

TRITON_INTERPRET=1 must be set before Triton is imported, so test_triton_interpreted.py runs this
file in a process of its own. The whole tables take about 20 minutes there. By default this runs
their quick cases and an even sample of the others; RL_ENGINE_ALL_CASES=1 runs all but the heavy.
"""

import functools
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import interpreter

from rl_engine import backends, ops, verify
from rl_engine.ops import triton as our_triton
from rl_engine.ops.logprob import reference
from rl_engine.ops.logprob import triton as kernels
from rl_engine.ops.logprob.rows import LogitTransform, TokenTargets, empty_stats
from rl_engine.ops.norm import triton as norm
from rl_engine.ops.rotary import triton as rotary
from rl_engine.ops.sampling.reference import Filters
from rl_engine.ops.sampling.triton import sample
from rl_engine.ops.tree_attention import tree, triton_plan
from rl_engine.verify import Maker, attention, decoding, scans
from tests.conftest import Target
from tests.gpu.standin.kernels import KERNELS
from tests.gpu.standin.launches import of_operator
from tests.gpu.test_decode_reads import SHARING, assert_each_key_is_read_once
from tests.gpu.triton_compiler import call
from tests.ops.test_attention_prefix import assert_matches as assert_matches_after_prefix
from tests.ops.test_causal_conv import random_case
from tests.ops.test_layer_ops import (  # noqa: F401
    test_a_slot_out_of_range_writes_nothing_around_the_cache,
)
from tests.ops.test_pitfalls import *  # noqa: F403

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on inf and NaN

CASES = [case for case in verify.kernel_cases("cuda") if "heavy" not in case.tags]
SLOW = ("sample", "attention")
SAMPLE = [
    case
    for i, case in enumerate(CASES)
    if i % (47 if case.op in SLOW else 11) == 0
    or ("quick" in case.tags and (case.op not in SLOW or case.name.startswith("every")))
]


@pytest.fixture(scope="module", autouse=True)
def faithful_interpreter():
    """Gives the interpreter a GPU's bf16: it truncates, and multiplies the bits as integers."""
    builder = interpreter.InterpreterBuilder
    cast, dot = builder.cast_impl, builder.create_dot

    def rounding_cast(self, x, to):
        if x.dtype.scalar == tl.bfloat16:
            wide = (x.data.astype(np.uint32) << 16).view(np.float32)
            x = interpreter.TensorHandle(wide, tl.float32)
        if to.scalar != tl.bfloat16:
            return cast(self, x, to)
        narrow = torch.tensor(x.data).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(narrow.numpy(), tl.bfloat16)

    def widening_dot(self, a, b, *rest):
        return dot(self, self.cast_impl(a, tl.float32), self.cast_impl(b, tl.float32), *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "cast_impl", rounding_cast)
        patch.setattr(builder, "create_dot", widening_dot)
        # For speed: the overflow checks are never reported, and each call of a jit function would
        # patch the whole language again.
        options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
        patch.setattr(interpreter.interpreter_builder, "options", options)
        scopes = [interpreter._patch_lang(jit.fn) for jit in (tl.standard.cdiv, our_triton.tanh)]
        patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
        yield
        for scope in reversed(scopes):
            scope.restore()


@pytest.fixture(autouse=True)
def target():
    with backends.use("triton"):
        yield Target("triton", "cpu")


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that have run."""
    names, run = [], interpreter.GridExecutor.__call__

    def recording(self, *args, **options):
        names.append(self.fn.__name__)
        run(self, *args, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", recording)
    return names


def check(case):
    if case.op.endswith("attention"):  # Tensor cores round their operands, here as on a GPU.
        slack = functools.partial(slack_on_a_gpu, case.judge.slack)
        case = replace(case, judge=replace(case.judge, slack=slack))
    result = verify.check(case, "triton", "cpu")
    assert result.passed, str(result)
    assert result.ran == {"triton"}


def slack_on_a_gpu(slack, inputs, *rest):
    move = functools.cache(lambda x: x.to("meta"))  # A tensor given twice stays one tensor.
    return slack({name: move(inputs[name]) for name in "qkv"}, *rest)


@pytest.mark.parametrize(
    "case", CASES if os.environ.get("RL_ENGINE_ALL_CASES") else SAMPLE, ids=str
)
def test_case(case, launches):
    check(case)
    assert launches or "quick" not in case.tags


@pytest.mark.parametrize(
    ("name", "processors"),
    [
        ("attention-long_every_option-float32", 0),
        ("attention-shared_prompt_not_causal-float32", 0),
        ("attention-shared_prompt-bfloat16", 132),
        ("attention-sinks_every_option-bfloat16", 132),
        ("attention-sinks_extreme-float16", 0),
        ("attention-values_72_keys_16-float32", 132),
        ("attention-values_16_keys_72-float32", 0),
        ("decode_attention-sinks_long-bfloat16", 132),
        ("decode_attention-sinks_extreme_blind_rows-float32", 0),
        ("decode_attention-values_16_keys_72-float32", 132),
        ("decode_attention-values_512_keys_512-float16", 132),
        ("decode_attention-long_window_200-float32", 0),
        ("decode_attention-long-bfloat16", 132),
    ],
)
def test_attention_in_small_tiles(name, processors, monkeypatch):
    """Short paths then have blocks of every kind. With no processors to fill, no work is split."""
    tilings = dict.fromkeys(triton_plan.TILINGS, ((32, 16, 4, 1),) * 2 + ((16, 16, 4, 1),) * 2)
    monkeypatch.setattr(triton_plan, "TILINGS", tilings)
    monkeypatch.setattr(triton_plan, "CACHE_BYTES", 0)
    monkeypatch.setattr(our_triton, "chip", lambda _: our_triton.Chip("hopper", processors))
    monkeypatch.setattr(tree, "_cached_tree", tree.SegmentTree)  # Trees keep their plans.
    check(next(case for case in CASES if str(case) == name))


@pytest.mark.parametrize("name", SHARING)
def test_decoding_reads_each_key_once(name, launches, monkeypatch):
    load, addresses = interpreter.InterpreterBuilder.create_masked_load, []

    def noting(self, pointers, mask, *rest):
        addresses.append(pointers.data[np.broadcast_to(mask.data, pointers.data.shape) != 0])
        return load(self, pointers, mask, *rest)

    def run(**inputs):
        out, k = ops.decode_attention(**inputs), inputs["k"]
        slots = (np.concatenate(addresses).astype(np.int64) - k.data_ptr()) // k[0].nbytes
        return out, torch.tensor(slots[(slots >= 0) & (slots < len(k))]).bincount(minlength=len(k))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", noting)
    monkeypatch.setattr(our_triton, "chip", lambda _: our_triton.Chip("hopper", 16))
    monkeypatch.setattr(triton_plan, "TEAM_TILES", {(4, 64): triton_plan.TEAM_TILES[2, 64]})
    assert_each_key_is_read_once(run, name)
    assert launches == ["decode", "merge"]


def test_attention_offsets_past_32_bits():
    stride, generator = 2**30 + 16, torch.Generator().manual_seed(0)
    memory = torch.empty(2 * stride + 16, dtype=torch.bfloat16)
    far = memory.as_strided((3, 1, 16), (stride, 16, 1)).normal_(generator=generator)

    def run(x):
        out = ops.attention(x.requires_grad_(), x, x, torch.tensor([0, 3]))
        step = ops.decode_attention(x, x, x, torch.tensor([[[0, 3]]] * 3))
        return out, step, torch.autograd.grad(out.sum(), x)

    torch.testing.assert_close(run(far), run(far.contiguous()), rtol=0, atol=0)


def draw(logits, uniforms, **filters):
    tokens, logprobs = torch.empty(len(uniforms), dtype=torch.int64), torch.empty(len(uniforms))
    settings = Filters(1.0, False, 0, 1.0, 0.0)._replace(**filters)
    uniforms = torch.tensor(uniforms, dtype=torch.float64)
    sample(logits.expand(len(uniforms), -1), uniforms, settings, tokens, logprobs)
    return tokens.tolist(), logprobs


@pytest.mark.parametrize("lead", [0, 5000])
@pytest.mark.parametrize("filters", [{}, {"top_k": 2}, {"top_p": 0.9}], ids=str)
def test_a_draw_at_an_end_point(lead, filters):
    logits = torch.tensor([-torch.inf] * lead + [0, -torch.inf])
    assert draw(logits, [0, 1 - 2**-53], **filters)[0] == [lead, lead]


def test_the_far_tail_is_drawn():
    logits = torch.tensor([0.0] + [-20.5] * 262_144)
    each = np.exp(-20.5)
    uniforms = [(1 + (token - 0.5) * each) / (1 + 262_144 * each) for token in (3, 200_000)]
    assert draw(logits, uniforms)[0] == [3, 200_000]


def test_the_temperature_is_applied_once():
    assert draw(torch.tensor([1.0, 0.0]), [0.8807, 0.8809], gain=2.0)[0] == [0, 1]


def test_a_cutoff_parts_neighbouring_floats():
    logits = torch.tensor([0x3F800000 + i for i in (0, 2, 1, 3)], dtype=torch.int32)
    assert draw(logits.view(torch.float32), [0.0, 0.4, 0.6], top_k=2)[0] == [1, 1, 3]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_cannot_be_sampled(bad):
    tokens, logprobs = draw(torch.tensor([-torch.inf, bad]), [0.5], top_k=1, top_p=0.5)
    assert tokens == [0]
    assert logprobs.isnan().all()


def test_sampled_logprobs_are_the_trainers():
    logits = Maker().normal((3, 4099), 2.0)
    tokens, logprobs = ops.sample(logits, temperature=0.7, top_p=0.9)
    assert torch.equal(logprobs, ops.logprob_entropy(logits, tokens, temperature=0.7).logprobs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_gradients_go_to_another_dtype_or_in_place_and_bad_ids_give_nan(dtype):
    def run(backend):
        make = Maker()
        logits = make.normal((4, 4099))
        rows = (
            logits,
            TokenTargets(torch.tensor([4098, -1, 2**32, 5]), None),
            LogitTransform(1.3, 0.0),
        )
        stats = empty_stats(rows[1].tokens, torch.float32)
        out = logits if dtype == torch.float32 else torch.empty_like(logits, dtype=dtype)
        backend.forward(*rows, stats)
        backend.backward(*rows, stats, make.normal([4]), make.normal([4]), out)
        return stats.logprobs, out

    torch.testing.assert_close(run(kernels), run(reference), equal_nan=True)


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("logprob_entropy", {"shape": (19, 4099), "kept": 0.9}),
        ("vtrace", {"shape": (19, 1031), **scans.EVERY_OPTION}),
        ("gae", {"shape": (300, 19), "dim": 0, "kept": 0.9}),
    ],
)
def test_the_batch_does_not_change_a_rows_bits(op, options):
    inputs, axis = verify.TABLES[op].build(Maker(), **options), 1 - options.get("dim", 1)
    whole = getattr(ops, op)(**inputs)
    for rows in ((18, 1), (3, 5)):
        tensors = {name: x for name, x in inputs.items() if torch.is_tensor(x)}
        part = {name: x.narrow(axis, *rows).contiguous() for name, x in tensors.items()}
        for got, want in zip(getattr(ops, op)(**inputs | part), whole, strict=True):
            assert torch.equal(got, want.narrow(axis, *rows))


def test_attention_after_a_prefix():
    assert_matches_after_prefix(1, 259)


@pytest.mark.parametrize(
    "name", ["add_rms_norm-several_runs_of_rows-float32", "rotary_embedding-many_heads-float32"]
)
def test_a_program_that_sums_a_weights_gradient_over_several_rows(name, monkeypatch):
    monkeypatch.setattr(norm, "SUMMING_ELEMENTS", 5 * 512)
    monkeypatch.setattr(rotary, "SUMMING_ELEMENTS", 1)
    monkeypatch.setitem(norm.SUM_TILES, "narrow", {"ROWS": 4, "COLUMNS": 8})
    check(next(case for case in CASES if str(case) == name))


@pytest.mark.parametrize("name", ["add_rms_norm-real_width-bfloat16", "rms_norm-width_33-float32"])
def test_a_norm_of_rows_that_are_wider_than_a_program(name, monkeypatch):
    monkeypatch.setattr(norm, "WIDEST", 512 if "real" in name else 16)
    monkeypatch.setattr(norm, "_options", norm._options.__wrapped__)
    check(next(case for case in CASES if str(case) == name))


@pytest.mark.parametrize("seed", [1, 3])
def test_the_convolution_over_a_random_tree(seed):
    check(random_case(seed))


class Noting(TorchDispatchMode):
    """Adds to `names` what a GPU would launch for torch's operators."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.names += of_operator(operator, args, kwargs or {}, result)
        return result


HEADS = {"heads": (14, 2), "dim": 64}
COUNTED_CALLS = [
    ("attention", HEADS | attention.group(1024, *[256] * 8)),
    ("attention", HEADS | attention.group(9, 5, 3)),
    ("decode_attention", HEADS | {"spans": decoding.groups(*[(1024, *[128] * 8)] * 8)}),
    ("decode_attention", HEADS | {"spans": decoding.groups((9, 5, 3))}),
    ("attention", HEADS | attention.group(1024, *[256] * 8) | attention.SINKS | {"v_dim": 32}),
    ("decode_attention", HEADS | attention.SINKS | {"v_dim": 32}),
    ("logprob_entropy", {"shape": (2, 4099)}),
    ("sample", {"shape": (2, 4099), "top_p": 0.9}),
    ("policy_loss", {"shape": (8, 300), "on_policy": True}),
    ("gae", {"shape": (9, 100)}),
    ("add_rms_norm", {"residual_dtype": torch.float32}),
    ("rms_norm", {"frozen": ["weight"]}),
    ("rotary_embedding", {"merged": True}),
    ("rotary_embedding", {"merged": True, "normed": "qk"}),
    ("rotary_embedding_to_cache", {"merged": True, "normed": "qk"}),
    ("gated_activation", {"merged": True}),
    ("causal_conv", {"merged": True, "started": True, "finals": [1]}),
    ("causal_conv", {"frozen": ["weight", "bias"]}),
    ("causal_conv_step", {"merged": True}),
    ("gated_delta_step", {"merged": True}),
    ("grouped_linear", {"biased": True}),
]


def test_the_stand_in_counts_the_most_that_each_kernel_launches(monkeypatch):
    names, spare = [], {}

    def launch(executor, *args, **options):
        names.append(executor.fn.__name__)

    def comparing(kernel, function, *args):
        function(*args)  # Attention plans a tree on the host, once.
        names.clear()
        with Noting(names):
            function(*args)
        spare.setdefault(str(kernel), []).append(len(kernel.names(*args)) - len(names))

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    for kernel in KERNELS:
        module = kernel.module("triton")
        counted = functools.partial(comparing, kernel, getattr(module, kernel.function))
        monkeypatch.setattr(module, kernel.function, counted)
    for op, options in COUNTED_CALLS:
        call(op, torch.bfloat16, **options)
    assert {name: min(x) for name, x in spare.items()} == dict.fromkeys(map(str, KERNELS), 0)
