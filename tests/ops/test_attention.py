"""The attention ops against worked numbers and SDPA, and what must not change their results."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rl_engine import backends, ops, verify
from rl_engine.ops import unchecked
from rl_engine.verify import Maker, attention, decoding
from rl_engine.verify.inputs import lay_out

THREADED = [
    attention.ATTENTION.case("group", heads=(9, 3), dim=16, **attention.group(200, 70, 0, 33, 64)),
    attention.ATTENTION.case("one_head", heads=(1, 1), dim=16, **attention.group(450, 200, 9)),
    attention.ATTENTION.case("forest", torch.bfloat16, window=120, softcap=4.0, **attention.LONG),
    decoding.DECODE_ATTENTION.case("groups", spans=decoding.groups(*[(300, *range(1, 9))] * 3)),
    decoding.DECODE_ATTENTION.case("one_row", spans=decoding.groups((4000, 9)), heads=(3, 1)),
    attention.ATTENTION.case("sinks", v_dim=40, **attention.SINKS, **attention.LONG),
    decoding.DECODE_ATTENTION.case("sinks", heads=(12, 4), v_dim=8, **attention.SINKS),
]


def results(inputs, op="attention", upstream=None):
    """The output, then the gradients of q, k, v and any sinks, if there are any."""
    out = getattr(ops, op)(**inputs)
    if not out.requires_grad:
        return [out]
    upstream = Maker().normal(out.shape).to(out) if upstream is None else upstream
    leaves = [inputs[name] for name in ("q", "k", "v", "sinks") if name in inputs]
    return [out, *torch.autograd.grad(out, leaves, upstream)]


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({}, [1, 3 / 2, 7 / 3, 11 / 3, 27 / 4]),
        ({"window": 2}, [1, 3 / 2, 3, 5, 12]),
        ({"causal": False}, [3 / 2, 3 / 2, 7 / 3, 27 / 4, 27 / 4]),
        ({"causal": False, "window": 2}, [3 / 2, 3 / 2, 3, 26 / 3, 12]),
        ({"parents": None}, [1, 3 / 2, 4, 8, 12]),
    ],
    ids=str,
)
def test_equal_scores_average_the_values_in_sight(target, options, means):
    """A prompt with the values 1, 2, and its two completions 4 and 8, 16."""
    v = torch.tensor([1.0, 2, 4, 8, 16], device=target.device).view(5, 1, 1)
    tree = {"offsets": torch.tensor([0, 2, 3, 5]), "parents": torch.tensor([-1, 0, 0])}
    assert ops.attention(0 * v, v, v, **tree | options).flatten().tolist() == pytest.approx(means)


def test_a_group_is_sdpa_on_each_whole_sequence(target):
    inputs = attention.build(Maker(target.device), **attention.group(7, 4, 4, 4), scale=0.37)
    heads = [inputs[name] for name in "qkv"]
    rows = torch.tensor([[*range(7), *range(start, start + 4)] for start in (7, 11, 15)])
    whole = [x[rows].transpose(1, 2) for x in heads]
    want = scaled_dot_product_attention(*whole, is_causal=True, scale=0.37, enable_gqa=True)
    outputs = ops.attention(**inputs)[rows].transpose(1, 2), want
    torch.testing.assert_close(*outputs)
    gradients = [torch.autograd.grad(out.sin().sum(), heads) for out in outputs]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_sink_is_one_more_key_with_no_value_and_no_scale_or_cap(target):
    """Every score is 0, so a sink of log 3 weighs as much as three keys."""
    v = torch.tensor([4.0, 6.0], device=target.device).view(2, 1, 1)
    sinks = torch.tensor([math.log(3)], device=target.device, requires_grad=True)
    out = ops.attention(0 * v, v, v, torch.tensor([0, 2]), scale=0.1, softcap=0.5, sinks=sinks)
    assert out.flatten().tolist() == pytest.approx([4 / 4, 10 / 5])
    assert torch.autograd.grad(out.sum(), sinks)[0].item() == pytest.approx(-3 / 4 - 2 * 3 / 5)


@pytest.mark.slow
def test_sinks_are_those_of_transformers_gpt_oss(target):
    from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward

    inputs = attention.build(Maker(target.device), (13,), None, v_dim=7, window=5, sinks=(1.0,))
    layer = SimpleNamespace(sinks=inputs["sinks"], num_key_value_groups=3, training=False)
    mask = attention.visibility(inputs["offsets"], window=5).log().float().to(target.device)
    heads = [inputs[name].transpose(0, 1)[None] for name in "qkv"]
    want = eager_attention_forward(layer, *heads, mask, scaling=19**-0.5)[0][0]
    upstream = Maker().normal(want.shape).to(want)
    gradients = torch.autograd.grad(want, [inputs[x] for x in ("q", "k", "v", "sinks")], upstream)
    torch.testing.assert_close(results(inputs, upstream=upstream), [want, *gradients])


@pytest.mark.parametrize("op", ["attention", "decode_attention"])
def test_a_sink_changes_only_its_own_head_and_minus_infinity_is_none(target, op):
    inputs = verify.TABLES[op].build(Maker(target.device))
    want = getattr(ops, op)(**inputs)
    sinks = torch.tensor([-math.inf, math.nan, math.inf, *[-math.inf] * 3], device=target.device)
    got = getattr(ops, op)(**inputs, sinks=sinks)
    assert got[:, 1].isnan().all()
    assert not got[:, 2].any()
    torch.testing.assert_close(got[:, sinks.isneginf()], want[:, sinks.isneginf()])


@pytest.mark.parametrize("sink_dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_unchecked_decoding_has_the_bits_of_the_op(sink_dtype):
    options = decoding.EVERY_OPTION | attention.SINKS | {"v_dim": 7, "sink_dtype": sink_dtype}
    inputs = decoding.build(Maker(dtype=torch.bfloat16), **options)
    with backends.use("native"), torch.no_grad():
        assert_identical(unchecked.decode_attention(**inputs), ops.decode_attention(**inputs))


@pytest.mark.parametrize(
    "options", [{}, attention.EVERY_OPTION, attention.SINKS | {"v_dim": 7}], ids=str
)
def test_decoding_gives_the_last_row_of_each_completion(target, options):
    inputs = attention.build(Maker(target.device), **attention.group(11, 3, 1, 12), **options)
    options = {name: inputs[name] for name in options if name in inputs}
    spans = torch.tensor([[(0, 11), own] for own in ((11, 14), (14, 15), (15, 27))])
    last = spans[:, 1, 1] - 1
    q, k, v = (inputs[name] for name in "qkv")
    got = ops.decode_attention(q[last], k, v, spans.to(target.device), **options)
    torch.testing.assert_close(got, ops.attention(**inputs)[last])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"causal": False}, attention.EVERY_OPTION], ids=str)
@pytest.mark.parametrize("where", ["q", "k", "v", "upstream"])
def test_a_bad_value_stays_on_its_path(target, where, options, bad):
    """Rows 9 to 11 are one of three completions of rows 0 to 4; the last 6 are another tree."""
    shape = attention.tree((5, 4, 3, 7, 6), (-1, 0, 0, 0, -1))
    inputs = attention.build(Maker(target.device), **shape, **options)
    upstream = torch.ones_like(inputs["q"])
    want = results(inputs, upstream=upstream)
    (inputs | {"upstream": upstream})[where].detach()[9:12] = bad
    got = results(inputs, upstream=upstream)

    assert not got[1][9:12].isfinite().any()
    prompt, others = range(5), [*range(5, 9), *range(12, 25)]
    assert_identical([x[others] for x in got], [x[others] for x in want])
    assert_identical([x[prompt] for x in got[:2]], [x[prompt] for x in want[:2]])


@pytest.mark.parametrize("where", "qkv")
def test_a_nan_in_one_decoding_row_spares_its_group(target, where):
    inputs = decoding.build(Maker(target.device), decoding.groups((11, 3, 4, 2)))
    want = ops.decode_attention(**inputs)
    inputs[where][1 if where == "q" else inputs["spans"][1, 1, 0]] = math.nan
    got = ops.decode_attention(**inputs)
    assert got[1].isnan().all()
    assert_identical(got[::2], want[::2])


@pytest.mark.parametrize("where", "kv")
def test_a_nan_in_the_prompt_spares_a_row_whose_window_has_left_it(target, where):
    inputs = decoding.build(Maker(target.device), decoding.groups((11, 3, 4, 2)), window=8)
    want = ops.decode_attention(**inputs)
    inputs[where][inputs["spans"][0, 0, 1] - 5] = math.nan
    got = ops.decode_attention(**inputs)
    assert got[::2].isnan().all()
    assert_identical(got[1], want[1])


@pytest.mark.parametrize(
    "options", [{}, {"window": 90, "softcap": 2.5, "sinks": (4.0,), "v_dim": 40}], ids=str
)
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (torch.bfloat16, 19)], ids=str)
def test_on_the_cpu_a_decoding_rows_bits_are_its_own(dtype, dim, options, set_threads):
    spans = decoding.groups((150, *range(1, 80, 7)), (70, 5), (20, 66, 3, 3))
    inputs = decoding.build(Maker(dtype=dtype), spans, heads=(9, 3), dim=dim, **options)
    shuffled = torch.randperm(len(spans), generator=torch.Generator().manual_seed(0))
    with backends.use("native"):
        set_threads(1)
        whole = ops.decode_attention(**inputs)
        set_threads(8)
        for rows in (slice(None), slice(3, 14), shuffled, *([i] for i in range(len(spans)))):
            some = {name: inputs[name][rows] for name in ("q", "spans")}
            assert_identical(ops.decode_attention(**inputs | some), whole[rows])


@pytest.mark.parametrize("layout", ["sliced", "transposed", "misaligned", "expanded"])
def test_the_upstream_gradient_may_have_any_strides(target, layout):
    inputs = attention.build(Maker(target.device))
    upstream = lay_out(Maker().normal(inputs["q"].shape).to(target.device), layout)
    want = results(inputs, upstream=upstream.contiguous())
    torch.testing.assert_close(results(inputs, upstream=upstream), want)


@pytest.mark.parametrize("case", THREADED, ids=str)
@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_any_number_of_threads_is_right_and_repeats_exactly(case, threads, set_threads):
    set_threads(threads)
    result = verify.check(case, "native")
    assert result.passed, str(result)
    with backends.use("native"):
        first, second = (results(case.inputs(), case.op) for _ in range(2))
    assert_identical(second, first)


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_a_tree_that_is_edited_in_place_is_read_again(target, view):
    inputs = attention.build(Maker(target.device), **attention.group(4, 3, 2))
    before = ops.attention(**inputs)
    view(inputs["offsets"])[2], view(inputs["parents"])[2] = 5, 1
    edited = attention.build(Maker(target.device), **attention.tree((4, 1, 4), (-1, 0, 1)))
    assert_identical(ops.attention(**inputs), ops.attention(**edited))
    assert not torch.equal(ops.attention(**inputs), before)


def test_changing_the_output_in_place_is_caught_as_it_is_for_sdpa(target):
    out = ops.attention(**attention.build(Maker(target.device))).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()
