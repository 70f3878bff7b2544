"""Tree attention through the library back ends, on CPU stand-ins for their GPU kernels."""

import sys
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from rl_engine import backends, ops, verify
from rl_engine.backends import selection, support
from rl_engine.ops.tree_attention import decomposition, sdpa
from rl_engine.ops.tree_attention.tree import Heads, Scoring, tree_of
from rl_engine.verify import Maker, attention, survey
from tests.backends import libraries
from tests.ops.test_attention_prefix import assert_matches as assert_matches_after_prefix

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the real kernels")

ONE_LEVEL = attention.tree((20, 7, 9, 33, 5, 5), (-1, 0, 0, -1, 3, 3))
DTYPES = {
    "flash_attn": [torch.bfloat16],
    "sdpa-flash": [torch.bfloat16, torch.float16],
    "sdpa-efficient": [torch.float32],
    "sdpa-rocm": [torch.float16],
}
CASES = verify.cases("attention") + [
    attention.ATTENTION.case(name, torch.bfloat16, dim=16, **options)
    for name, options in {
        "two_groups": ONE_LEVEL,
        "two_groups_head_major": ONE_LEVEL | {"head_major": True},
        "only_single_tokens": attention.tree((1,) * 4, (-1, 0, -1, 2)),
        "packed_window": attention.TREES["packed"] | {"window": 6, "softcap": 2.5},
        "packed_window_1": attention.TREES["packed"] | {"window": 1},
        "packed_window_not_causal": attention.TREES["packed"] | {"window": 6, "causal": False},
        "window_binds_a_lone_root": attention.tree((4, 3, 30), (-1, 0, -1)) | {"window": 7},
        **{
            f"{x}_served": ONE_LEVEL | {"layout": x} for x in ("sliced", "misaligned", "transposed")
        },
    }.items()
]


@pytest.fixture
def library(request, monkeypatch):
    """Forces a back end, and lets it take CPU tensors. "sdpa-flash" is sdpa with that kernel."""
    backend, _, kernel = request.param.partition("-")
    if backend == "flash_attn":
        for name, module in libraries.flash_attn_modules().items():
            monkeypatch.setitem(sys.modules, name, module)

    def has_flash(device, dtype):
        return kernel == "flash"

    monkeypatch.setattr(support, "torch_has_flash", has_flash)
    monkeypatch.setattr(support, "refusal", lambda *_: None)
    monkeypatch.setattr(torch.version, "hip", "6.4" if kernel == "rocm" else None)
    with torch.library._scoped_library("aten", "IMPL") as aten, backends.use(backend):
        for name, function in libraries.ATEN.items():
            aten.impl(name, function, "CPU")
        yield request.param


def on(*names):
    return pytest.mark.parametrize("library", names, indirect=True)


def error(case):
    """Under a GPU's tolerance, since the stand-ins round as tensor cores do."""

    def slack(inputs, *rest):
        return attention.slack({"q": inputs["q"].to("meta")}, *rest)

    errors = replace(case.judge, slack=slack)(case, ops.attention, case.inputs())
    return max(errors.values()) / survey.allowance(selection.forced(), case.dtype)


@pytest.mark.slow
@on(*DTYPES)
def test_the_case_table(library):
    errors = {}
    for case in (case for case in CASES if case.dtype in DTYPES[library]):
        try:
            errors[str(case)] = error(case)
        except backends.BackendError:
            assert {"window", "softcap", "scale"} & case.inputs().keys() or "512" in case.name, case
    assert {name: x for name, x in errors.items() if x > 1} == {}
    assert len(errors) > 25
    assert ("attention-packed_window_1-bfloat16" in errors) == ("flash" in library)
    assert any("heads_of_512" in name for name in errors) == (
        library in ("sdpa-flash", "sdpa-efficient")
    )
    assert ("attention-softcap-bfloat16" in errors) == (library == "flash_attn")


@on("sdpa-flash")
def test_a_calls_own_log_sum_in_backward_would_be_caught(library, monkeypatch):
    def naive(heads, call, _out, _log_sum, d_out):
        return sdpa._flash_backward(heads, call, *sdpa._flash(heads, call), d_out)

    monkeypatch.setattr(sdpa, "FLASH", sdpa.FLASH._replace(differentiate=naive))
    assert error(attention.ATTENTION.case("naive", torch.bfloat16)) > 10


@pytest.mark.slow
@on("flash_attn", "sdpa-efficient")
def test_one_trace_serves_every_tree(library, monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager", dynamic=True)
    monkeypatch.setattr(ops, "attention", compiled)
    for shape in (ONE_LEVEL, attention.TREES["interleaved_forest"]):
        shape = shape | attention.SINKS | {"v_dim": 8}
        assert error(attention.ATTENTION.case("traced", torch.bfloat16, **shape)) <= 1


@on("sdpa-flash")
def test_a_shared_prompt_is_two_calls_on_views(library, spy):
    inputs = attention.build(Maker(dtype=torch.bfloat16), **attention.group(40, 7, 9, 8), dim=16)
    with spy:
        ops.attention(**inputs)
    calls = [args for op, args, *_ in spy.calls if "flash" in op.name()]
    assert [(args[3].tolist(), args[4].tolist()) for args in calls] == [
        ([0, 40, 47, 56, 64], [0, 40, 47, 56, 64]),
        ([0, 24], [0, 40]),
    ]
    shared = inputs["q"][40:], inputs["k"], inputs["v"]
    assert [x.data_ptr() for x in calls[1][:3]] == [x.data_ptr() for x in shared]


@pytest.mark.parametrize(
    ("library", "sizes"),
    [("sdpa-flash", [24, 24, 24]), ("sdpa-rocm", [24, 24, 24]), ("sdpa-efficient", [24, 24, 16])],
    indirect=["library"],
)
def test_values_are_padded_only_for_a_kernel_that_needs_it(library, sizes, spy):
    inputs = attention.build(Maker(dtype=DTYPES[library][0]), (9,), None, dim=24, v_dim=16)
    with spy:
        ops.attention(**inputs)
    (args,) = [args for op, args, *_ in spy.calls if "attention_forward" in op.name()]
    assert [x.shape[-1] for x in args[:3]] == sizes


@on("flash_attn")
@pytest.mark.parametrize("wanted", [False, True])
def test_flash_attn_follows_torchs_deterministic_mode(library, wanted, spy, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: wanted)
    out = ops.attention(**attention.build(Maker(dtype=torch.bfloat16)))
    with spy:
        out.sum().backward()
    op, args, *_ = next(call for call in spy.calls if call[0].namespace == "flash_attn")
    assert args[[a.name for a in op._schema.arguments].index("deterministic")] is wanted


@pytest.mark.parametrize("kernel", [sdpa.FLASH, sdpa.EFFICIENT], ids=["flash", "efficient"])
def test_torchs_schemas_and_shapes_with_fake_cuda_tensors(kernel):
    """Fake tensors have no values, so this also shows that none is read."""
    tree = tree_of(torch.tensor([0, 40, 47, 54, 64]), torch.tensor([-1, 0, 0, 0]), 64)
    calls = decomposition.calls(tree, True, Scoring(0.37, 0, 0.0), torch.device("cpu"))
    for call, (queries, keys) in zip(calls, [(64, 64), (24, 40)], strict=True):
        with FakeTensorMode(), torch.device("cuda"):
            shapes = (queries, 6, 16), (keys, 2, 16), (keys, 2, 16)
            heads = Heads(*[torch.empty(shape, dtype=torch.bfloat16) for shape in shapes])
            call = call._replace(bounds=[torch.empty(len(x), dtype=x.dtype) for x in call.bounds])
            out, log_sum = kernel.attend(heads, call)
            # torch's shape function for the other backward lacks an argument of its own schema.
            if kernel is sdpa.FLASH:
                gradients = kernel.differentiate(heads, call, out, log_sum, out)
                assert [x.shape for x in gradients[:3]] == [x.shape for x in heads[:3]]
        assert (out.shape, out.device.type) == (heads.q.shape, "cuda")
        assert (log_sum.shape, log_sum.dtype) == ((6, queries), torch.float32)


def test_the_stand_in_has_the_causal_masks_of_flash_attns_documentation():
    for rows in (["11110", "11111"], ["00", "00", "00", "10", "11"]):
        m, n = len(rows), len(rows[0])
        q, k, v = torch.zeros(m, 1, n), torch.zeros(n, 1, n), torch.eye(n)[:, None]
        out, _ = libraries.attend(q, k, v, (1.0, True, -1, -1, 0.0))
        assert ["".join(str(int(x > 0)) for x in row) for row in out[:, 0]] == rows


@on(*DTYPES)
def test_attention_after_a_prefix(library):
    for seed, length in enumerate([9, 129, 397]):
        assert_matches_after_prefix(seed, length, dtype=DTYPES[library][0])
        assert_matches_after_prefix(seed, length, dtype=DTYPES[library][0], sinks=4.0, v_dim=9)
