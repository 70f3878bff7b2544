"""The convolution and the recurrent steps under CUDA's rules, on the stand-in device."""

import pytest
import torch

from rl_engine import ops, verify
from rl_engine.ops.causal_conv import reference as conv
from rl_engine.ops.delta_step import reference as delta
from rl_engine.verify import Maker
from rl_engine.verify.causal_conv import WITH_STATES
from tests.gpu import standin

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the stand-in's counts")

STEPS = ["gated_delta_step", "gated_linear_attention_step", "causal_conv_step"]


@pytest.fixture(autouse=True)
def _on_the_stand_in():
    with standin.cuda():
        yield


@pytest.fixture
def pytorch_paths(_on_the_stand_in):
    """The stand-in runs these as kernels, which no rule looks into. This shows their operators."""
    with pytest.MonkeyPatch.context() as patch:
        for module, name in [
            (delta, "step"),
            (conv, "step"),
            (conv, "forward"),
            (conv, "backward"),
        ]:
            patch.setattr(module, name, getattr(module, name).__wrapped__)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
        yield


@pytest.mark.parametrize("op", STEPS)
def test_a_step_is_one_launch(op):
    inputs = verify.TABLES[op].build(Maker("cuda", torch.bfloat16), merged=True)
    with standin.launches() as names:
        getattr(ops, op)(**inputs)
    assert len(names) == 1


@pytest.mark.parametrize("op", STEPS)
@pytest.mark.usefixtures("pytorch_paths")
def test_a_graph_of_the_pytorch_path_follows_its_slots(op):
    inputs, exact = (verify.TABLES[op].build(Maker(device)) for device in ("cuda", "cpu"))
    step, graph = getattr(ops, op), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step(**inputs)
    inputs["states"].copy_(exact["states"])  # Unlike a GPU, the stand-in runs what it captures.
    for slots in map(torch.tensor, ([4, 0, 2], [-1, 2, 5], [-1, -1, -1], [0, -1, 4])):
        inputs["slots"].copy_(slots)
        graph.replay()
        torch.testing.assert_close(out.cpu(), step(**exact | {"slots": slots}))
        torch.testing.assert_close(inputs["states"].cpu(), exact["states"])


@pytest.mark.usefixtures("pytorch_paths")
def test_the_convolutions_pytorch_path_never_waits():
    def run(inputs):
        outputs = ops.causal_conv(**inputs)
        leaves = [inputs[name] for name in ("x", "weight", "bias", "initial")]
        return [*outputs, *torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])]

    build = verify.TABLES["causal_conv"].build
    inputs, exact = (build(Maker(device), **WITH_STATES) for device in ("cuda", "cpu"))
    torch.cuda.set_sync_debug_mode("error")
    got = run(inputs)
    torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close([x.cpu() for x in got], run(exact), rtol=1e-5, atol=1e-4)
