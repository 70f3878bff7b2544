"""A native row's result is the same, bit for bit, in any batch, layout and number of threads."""

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.verify import Maker, logprobs, scans
from rl_engine.verify.inputs import LAYOUTS, lay_out_all

ROWS = 37
WORKLOADS = {
    "logprobs": ("logprob_entropy", {"shape": (ROWS, 4099), "temperature": 0.7, "kept": 0.9}),
    "capped": ("logprob_entropy", {"shape": (ROWS, 1031), **logprobs.EVERY_TRANSFORM}),
    "real_vocab": ("logprob_entropy", {"shape": (ROWS, 50_257)}),
    "gae": ("gae", {"shape": (ROWS, 2051)}),
    "gae_every_option": ("gae", {"shape": (ROWS, 2051), **scans.EVERY_OPTION}),
    "vtrace": ("vtrace", {"shape": (ROWS, 2051), "kept": 0.9}),
    "vtrace_every_option": ("vtrace", {"shape": (ROWS, 2051), **scans.EVERY_OPTION}),
}

pytestmark = [
    pytest.mark.parametrize("workload", WORKLOADS),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str),
]


@pytest.fixture
def inputs(workload, dtype):
    op, options = WORKLOADS[workload]
    return verify.TABLES[op].build(Maker(dtype=dtype), **options)


@pytest.fixture
def run(workload):
    """The op's outputs, then the gradient of its logits if it has any."""

    def run(inputs):
        with backends.use("native"):
            outputs = getattr(ops, WORKLOADS[workload][0])(**inputs)
        if "logits" not in inputs:
            return list(outputs)
        loss = (0.3 * outputs.logprobs - 1.7 * outputs.entropy).sum()
        return [*outputs, *torch.autograd.grad(loss, inputs["logits"])]

    return run


def each_tensor(inputs, function):
    return {name: function(x) if torch.is_tensor(x) else x for name, x in inputs.items()}


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_the_batch_does_not_matter(inputs, run):
    whole = run(inputs)
    for rows in (slice(0, 1), slice(ROWS - 1, ROWS), slice(3, 6), slice(5, 22), slice(1, None, 2)):
        part = run(each_tensor(inputs, lambda x, rows=rows: x[rows].contiguous()))
        assert_identical(part, [output[rows] for output in whole])


def test_the_layout_does_not_matter(inputs, run):
    want = run(inputs)
    for layout in (*LAYOUTS, "mixed"):
        assert_identical(run(lay_out_all(inputs, layout)), want)
    if "dim" in inputs:
        time_major = each_tensor(inputs, lambda x: x.T.contiguous()) | {"dim": 0}
        assert_identical([output.T for output in run(time_major)], want)


def test_the_threads_do_not_matter(inputs, run, set_threads):
    one_row = each_tensor(inputs, lambda x: x[:1])
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(run(inputs) + run(one_row))
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])
