"""The PyTorch path of the recurrences on a GPU: its waits, launches and memory."""

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.ops.delta_rule import reference
from rl_engine.verify import Maker, attention, delta_rule

stand_in_only = pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the stand-in")


def train(inputs):
    with backends.use("torch"):
        outputs = ops.gated_delta_rule(**inputs)
    leaves = [x for x in inputs.values() if getattr(x, "requires_grad", False)]
    return torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])


def test_it_is_right_under_autocast_and_never_waits(gpu):
    case = delta_rule.GATED_DELTA_RULE.case("forks", **delta_rule.EVERY_OPTION)
    with gpu():
        inputs = case.inputs("cuda")
        plain = train(inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.autocast("cuda", torch.bfloat16):
                found = train(inputs)
                train(inputs | {"finals": (1, 1)})  # Its tables are not on the device yet.
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(map(torch.equal, found, plain))
        result = verify.check(case, "torch", "cuda")
    assert result.passed, str(result)


@stand_in_only
def test_launches_grow_with_the_depth_alone():
    from tests.gpu import standin

    def launches(*lengths):
        inputs = delta_rule.build(Maker("cuda"), **attention.group(*lengths), dims=(2, 2))
        with standin.launches() as names:
            train(inputs)
        return len(names)

    with standin.cuda():
        few, many, deeper = launches(64, 1, 3), launches(64, *[1, 3] * 40), launches(128, 1, 3)
    assert few == many
    assert deeper <= few + 12


@stand_in_only
@pytest.mark.parametrize("shape", ["wide", "deep"])
def test_tiny_segments_do_not_each_hold_a_state(gpu, monkeypatch, shape):
    count, state = 120, 4 * 128 * 128
    monkeypatch.setattr(reference, "GPU_STAGE", 3 << 17)  # ten chunks
    parents = [-1, *(0 if shape == "wide" else (i - 1) // 2 * 2 for i in range(1, count))]
    with gpu():
        inputs = delta_rule.build(
            Maker("cuda"), (1,) * count, parents, heads=(1, 1), dims=(128, 128)
        )
        torch.cuda.reset_peak_memory_stats()
        train(inputs)
        assert torch.cuda.max_memory_allocated() < 2 / 3 * count * state
