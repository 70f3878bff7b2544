"""What sinks and values of another size cost on the stand-in device."""

import pytest
import torch

from rl_engine import ops
from rl_engine.verify import Maker, attention, decoding
from tests.gpu import standin

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the stand-in")

OPTIONS = attention.SINKS | {"dim": 24, "v_dim": 16, "sink_dtype": torch.float32}


def on_the_device(inputs, *names):
    moved = {x: inputs[x].detach().cuda().requires_grad_(inputs[x].requires_grad) for x in names}
    return inputs | moved


def test_a_decoding_step_launches_nothing_more_and_a_graph_reads_the_sinks_anew():
    on_the_host = decoding.build(Maker(dtype=torch.bfloat16), **OPTIONS)
    with standin.cuda(), torch.no_grad():
        inputs = on_the_device(on_the_host, "q", "k", "v", "sinks", "spans")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = ops.decode_attention(**inputs)
        inputs["sinks"].add_(2)
        with standin.launches() as names:
            graph.replay()
        got = out.cpu()
    assert names == ["tree_attention.decode"] * 2
    want = ops.decode_attention(**on_the_host | {"sinks": on_the_host["sinks"] + 2})
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(("frozen", "more"), [("", ["sum"]), ("s", [])])
def test_training_launches_only_a_sum_more_and_never_waits(frozen, more):
    on_the_host = attention.build(Maker(dtype=torch.bfloat16), frozen=frozen, **OPTIONS)
    with standin.cuda():
        inputs = on_the_device(on_the_host, "q", "k", "v", "sinks")
        leaves = [inputs[x] for x in ("q", "sinks") if inputs[x].requires_grad]
        torch.cuda.set_sync_debug_mode("error")
        with standin.launches() as names:
            out = ops.attention(**inputs)
            torch.autograd.grad(out, leaves, out.detach())
    assert names == ["tree_attention.forward", *["tree_attention.backward"] * 3, *more]
