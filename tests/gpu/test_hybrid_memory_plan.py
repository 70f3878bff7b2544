"""The memory plan of recurrent layers and images, beside the stand-in device's peaks."""

import math

import pytest
import torch

from benchmarks import memory_plan
from rl_engine import ops
from rl_engine.llm.memory.scan import Scan
from tests.gpu import standin


@pytest.mark.parametrize("is_delta_rule", [False, True])
@pytest.mark.parametrize("lengths", [[256, 64, 64], [16] * 6])
def test_the_workspace_of_a_recurrence(lengths, is_delta_rule):
    scan, tokens = Scan(2, 128, 128, is_delta_rule), sum(lengths)
    offsets, parents = (
        torch.tensor([0, *lengths]).cumsum(0),
        torch.tensor([-1] + [0] * len(lengths)),
    )
    op = ops.gated_delta_rule if is_delta_rule else ops.gated_linear_attention

    def passing():
        held = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return held

    with standin.cuda():
        shapes = 3 * [(tokens, 2, 128)] + (1 + is_delta_rule) * [(tokens, 2)]
        inputs = [torch.zeros(x, device="cuda").bfloat16().requires_grad_() for x in shapes]
        passing()
        out, _ = op(*inputs, offsets, parents=parents[:-1])
        forward, upstream = passing(), torch.zeros_like(out)
        out.backward(upstream)
        backward = passing()
    sizes = sum(math.ceil(n / 64) for n in lengths), max(lengths)
    planned = [scan.workspace(*sizes, backward=x, fla=False) for x in (False, True)]
    assert planned == pytest.approx([forward, backward], rel=0.2)


@pytest.mark.slow
def test_the_planned_peak_of_training_an_encoder_is_the_measured_one(monkeypatch):
    monkeypatch.setattr(memory_plan, "in_fresh_process", lambda function, *args: function(*args))
    measured = memory_plan.measure(memory_plan.CASES["gpu-train-vision"], on_gpu=True)
    assert measured.planned == pytest.approx(max(measured.peaks.values()), rel=0.1)
