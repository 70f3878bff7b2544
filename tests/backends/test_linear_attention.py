"""The recurrences through flash-linear-attention, on a CPU stand-in for that package."""

import sys
from dataclasses import replace

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.backends import selection, self_check, support, verdicts
from rl_engine.cli import doctor
from rl_engine.ops import trials
from rl_engine.ops.delta_rule import limits
from rl_engine.verify import Maker, attention, compare, delta_rule, survey
from tests.backends import linear_attention

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu has the real kernels")

OPS = ("gated_delta_rule", "gated_linear_attention")
CPU, GPU, BF16 = torch.device("cpu"), torch.device("cuda", 0), torch.bfloat16
NAMES = {"defaults", "every_option", "interleaved_forest", "no_tokens", "mixed", "resets"}
NAMES |= {"rare_strong_decay", "narrow_gates"}
CASES = [c for op in OPS for c in verify.cases(op) if c.dtype == BF16 and c.name in NAMES]
CASES += [
    verify.TABLES[op].case(name, torch.float16, **delta_rule.STATES, **options)
    for op in OPS
    for name, options in {
        "empty_everywhere": attention.TREES["empty_everywhere"],
        "binary_tree": attention.TREES["binary_tree"],
        "out_unused": {"unused": ("out",)},
        "g_alone": {"frozen": ("q", "k", "v", "beta", "initial")},
    }.items()
]


@pytest.fixture
def install(monkeypatch):
    """`install(version)` puts the stand-in in the package's place. None takes the package away."""

    def forget():
        support.fla_failure.cache_clear()
        support._fla_lacks_hopper_gradients.cache_clear()

    def install(version="0.6.2"):
        forget()
        for name, module in linear_attention.modules(version).items():
            monkeypatch.setitem(sys.modules, name, module if version else None)

    yield install
    forget()


@pytest.fixture
def _on_the_cpu(install, monkeypatch):
    """Lets the back end take CPU tensors, with the tolerance that a GPU's 16-bit products get."""
    install()
    monkeypatch.setattr(support, "refusal", lambda *_: None)
    monkeypatch.setattr(compare.Against, "precision", lambda _, c, __: 4 * torch.finfo(c.dtype).eps)


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case):
    result = verify.check(case, "fla")
    assert result.passed, str(result)
    assert result.ran == {"fla"}


@pytest.mark.usefixtures("_on_the_cpu")
def test_a_level_of_too_many_states_is_split(monkeypatch):
    from rl_engine.ops.delta_rule import fla

    monkeypatch.setattr(fla, "STATE_ELEMENTS", 3 * 4 * 10 * 22)
    options = attention.TREES["binary_tree"] | delta_rule.STATES
    result = verify.check(delta_rule.GATED_DELTA_RULE.case("split", BF16, **options), "fla")
    assert result.passed, str(result)


@pytest.mark.slow
@pytest.mark.usefixtures("_on_the_cpu")
def test_compiled(monkeypatch):
    compiled = torch.compile(ops.gated_delta_rule, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(ops, "gated_delta_rule", compiled)
    result = verify.check(replace(CASES[1], name="compiled"), "fla")
    assert result.passed, str(result)


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize("op", OPS)
def test_the_self_check_would_pass(op):
    got, want = (trials.run(op, backend, CPU, BF16) for backend in ("fla", "torch"))
    assert {"states", "g.grad", "initial.grad"} <= set(want)
    assert not any(self_check._differs(name, got[name], want[name], 0.03) for name in want)


@pytest.mark.usefixtures("_on_the_cpu")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"types": {"v": torch.float16}}, "in one dtype"),
        ({"dims": (258, 2)}, "at most 256"),
        ({"dims": (4, 3)}, "even number"),
        (attention.tree((1,) * 33, range(-1, 32)) | {"finals": None}, "at most 32 levels"),
    ],
)
def test_calls_that_it_is_not_given(options, reason):
    choice = backends.explain(
        ops.gated_delta_rule, **delta_rule.build(Maker(dtype=BF16), **options)
    )
    assert choice.backend == "native"
    assert reason in choice.rejected["fla"]


@pytest.mark.usefixtures("_on_the_cpu")
def test_a_chain_of_segments_is_one_level():
    count = 2 * limits.MOST_LEVELS
    inputs = delta_rule.build(Maker(dtype=BF16), (1,) * count, range(-1, count - 1))
    assert backends.explain(ops.gated_delta_rule, **inputs).backend == "fla"


@pytest.mark.parametrize(
    ("version", "card", "triton", "dtype", "reason"),
    [
        ("0.6.2", (9, 0), "3.7.1", BF16, None),
        ("0.10.0", (8, 0), "3.6.0", torch.float16, None),
        ("0.6.2", (9, 0), "3.6.0", BF16, "needs Triton 3.7.1"),
        ("0.6.2", (7, 5), "3.8.0", torch.float16, "from Ampere on"),
        ("0.6.2", (9, 0), "3.8.0", torch.float32, "float16 only"),
        ("0.4.1", (9, 0), "3.8.0", BF16, "0.6 or later; found 0.4.1"),
        (None, (9, 0), "3.8.0", BF16, "needs the flash-linear-attention package"),
    ],
)
def test_machines(machine, install, monkeypatch, version, card, triton, dtype, reason):
    machine(capability=card)
    install(version)
    monkeypatch.setattr(support, "_installed", lambda package: package == "triton")
    monkeypatch.setattr(verdicts, "triton_version", lambda: triton)
    with selection.unchecked():
        chosen = selection.select(OPS[0], ops.delta_rule.GPU_BACKENDS, GPU, dtype)
    assert chosen == ("torch" if reason else "fla")
    assert reason is None or reason in support.refusal("fla", GPU, dtype, False)


def test_the_commands_know_of_it(install):
    install(None)
    assert "pip install 'flash-linear-attention" in "".join(doctor._libraries())
    assert survey.backends_of(OPS[1], "cuda") == ["fla", "torch"]
