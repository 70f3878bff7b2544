"""Every case of every op, on every back end, against the fp64 oracles."""

import pytest
import torch

from rl_engine import backends, ops, verify

KERNEL_CASES = [case for case in verify.cases() if not case.torch_only]
TORCH_CASES = [case for case in verify.cases() if case.torch_only]


def expected_backend(case, target):
    if target == ("native", "cuda") and not verify.TABLES[case.op].native_on_gpu:
        pytest.skip("it has no native kernel for a GPU")
    return target.backend if target.device in verify.TABLES[case.op].kernels_on else "torch"


def marked(case):
    """`make test` has every case in fp32, and the quick ones in every dtype."""
    fast = case.name != "two_chunks" and (case.dtype == torch.float32 or "quick" in case.tags)
    return pytest.param(case, marks=[] if fast else [pytest.mark.slow])


@pytest.mark.parametrize("case", [marked(case) for case in KERNEL_CASES], ids=str)
def test_case(case, target):
    if case.name == "two_chunks" and target.backend == "torch":
        pytest.skip("slow, and every back end is chunked by the same code")
    if target.backend == "triton" and case.op.endswith("attention"):
        inputs = case.inputs(target.device)
        with backends.use("torch"):
            refusals = backends.explain(getattr(ops, case.op), **inputs).rejected
        if "heads of" in refusals.get("triton", ""):
            pytest.skip(refusals["triton"])
    result = verify.check(case, *target)
    assert result.passed, str(result)
    assert result.ran == {expected_backend(case, target)}


@pytest.mark.parametrize("case", TORCH_CASES, ids=str)
def test_case_that_no_kernel_takes(case):
    result = verify.check(case, "torch")
    assert result.passed, str(result)
    assert result.ran == {"torch"}
    assert backends.explain(getattr(ops, case.op), **case.inputs()).backend == "torch"


@pytest.mark.parametrize("case", [c for c in KERNEL_CASES if "quick" in c.tags], ids=str)
def test_the_selected_back_end_does_the_work(case, target, spy):
    inputs = case.inputs(target.device)
    with spy:
        getattr(ops, case.op)(**inputs)
    assert bool(spy.kernels) == (expected_backend(case, target) == "native")


def test_every_op_has_a_table_with_quick_cases():
    public = {name for name in ops.__all__ if name.islower()}
    assert {case.op for case in verify.cases() if "quick" in case.tags} == public


def test_case_names_are_unique():
    names = [str(case) for case in verify.cases()]
    assert len(set(names)) == len(names)
