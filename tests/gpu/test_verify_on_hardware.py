"""On a real GPU: every kernel keeps to its stream, never waits, can be captured, and repeats."""

from contextlib import contextmanager

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.backends import selection
from rl_engine.verify import Maker, attention, losses, survey
from rl_engine.verify.compare import named_outputs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LIBRARIES = ("flash_attn", "sdpa", "fla")
OPTIONS = {
    "attention": attention.tree((300, 70, 9, 40, 33, 5), (-1, 0, 0, -1, 3, 4)) | {"dim": 64},
    "sample": {"shape": (48, 4099), "top_p": 0.9},
    "policy_loss": losses.OPTIONS["gspo_packed"],
}
KERNELS = [
    (op, backend, dtype)
    for op in verify.TABLES
    for backend in survey.backends_of(op, "cuda")
    for dtype in ("bfloat16", "float32")[: 2 if backend == "sdpa" else 1]
    if backend != "torch"
]


class Call:
    def __init__(self, op, backend, dtype):
        self.op, self.backend = getattr(ops, op), backend
        make = Maker("cuda", getattr(torch, dtype))
        self.inputs = verify.TABLES[op].build(make, **OPTIONS.get(op, {}))
        self.inputs.pop("generator", None)  # A graph follows the default generator by itself.
        self.writes = verify.TABLES[op].writes
        self.first = next(iter(self.inputs.values())).detach()

    def __call__(self):
        """The outputs and gradients. Fresh leaves tie autograd to the current stream alone."""
        trained = [name for name, x in self.inputs.items() if getattr(x, "requires_grad", False)]
        leaves = {name: self.inputs[name].detach().requires_grad_() for name in trained}
        written = {name: self.inputs[name].clone() for name in self.writes}
        outputs = named_outputs(self.op(**self.inputs | leaves | written))
        results = [*outputs.values(), *written.values()]
        if outputs := [x for x in results if x.requires_grad]:
            upstream = [x.detach().cos() for x in outputs]
            results += torch.autograd.grad(outputs, list(leaves.values()), upstream)
        return [x.detach() for x in results]

    def seeded(self):
        torch.cuda.manual_seed(1)
        return self()

    def skip_if_it_waits(self):
        if self.op is ops.gated_linear_attention:
            pytest.skip("flash-linear-attention waits as it uploads a table for each new tree")

    def assert_same(self, got, want):
        slack = 0.02 if self.backend in LIBRARIES else 0  # Their backward adds with atomics.
        torch.testing.assert_close(got, want, rtol=slack, atol=slack)


@pytest.fixture(params=KERNELS, ids="-".join)
def call(request):
    call = Call(*request.param)
    with backends.use(call.backend), selection.unchecked():
        try:
            backends.explain(call.op, **call.inputs)
        except backends.BackendError as error:
            pytest.skip(str(error))
        call()
        yield call


@contextmanager
def side_stream():
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def test_it_runs_on_the_current_stream(call):
    want, values = call.seeded(), call.first.clone()
    call.first.zero_()
    with side_stream():
        call()  # What a stream sets up on first use may wait for the device.
        torch.cuda._sleep(100_000_000)  # A kernel on another stream would still find zeros.
        call.first.copy_(values)
        got = call.seeded()
    call.assert_same(got, want)


def test_it_never_waits_for_the_device(call):
    call.skip_if_it_waits()
    want = call.seeded()
    with side_stream():  # On a new stream, the host's tables are uploaded again.
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = call.seeded()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    call.assert_same(got, want)


def test_it_gives_the_same_bits_every_time(call):
    torch.use_deterministic_algorithms(call.backend in LIBRARIES)
    try:
        first, *others = (call.seeded() for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(others, [first] * 4, rtol=0, atol=0)


def test_a_graph_of_it_follows_its_inputs(call):
    call.skip_if_it_waits()
    with side_stream():
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = call()
    for _ in range(2):
        call.first.mul_(0.5)
        want = call.seeded()
        torch.cuda.manual_seed(1)
        graph.replay()
        call.assert_same(got, want)
