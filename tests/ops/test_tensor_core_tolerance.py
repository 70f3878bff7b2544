"""On a GPU, 16-bit attention may round what its tensor cores multiply, and nothing else."""

from dataclasses import replace

import pytest
import torch

from rl_engine import verify
from rl_engine.verify import attention

CASES = {str(case): case for case in verify.cases("attention") if case.dtype.itemsize == 2}
NAMES = ["defaults", "every_option", "chain", "dim_1", "dim_128", "long", "large_scores"]
PARTS = ("weights", "d_scores")


class Emulated(torch.autograd.Function):
    """FlashAttention's arithmetic on `[H, N, D]` in fp32, with the parts in `rounded` narrowed."""

    @staticmethod
    def forward(ctx, q, k, v, seen, scale, softcap, dtype, rounded):
        ctx.narrow = lambda part, x: x.to(dtype).float() if part in rounded else x
        scores, slope = ctx.narrow("scores", scale * q @ k.mT), scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
            slope = scale * (1 - (scores / softcap) ** 2)
        scores = scores.masked_fill(seen == 0, -torch.inf)
        terms = (scores - scores.amax(2, keepdim=True)).exp()
        out = (ctx.narrow("weights", terms) @ v / terms.sum(2, keepdim=True)).to(dtype)
        ctx.kept = q, k, v, out.float(), scores.softmax(2), slope
        return out

    @staticmethod
    def backward(ctx, d_out):
        (q, k, v, out, weights, slope), d_out = ctx.kept, d_out.float()
        d_scores = slope * weights * (d_out @ v.mT - (d_out * out).sum(2, keepdim=True))
        d_scores, weights = ctx.narrow("d_scores", d_scores), ctx.narrow("weights", weights)
        return d_scores @ k, d_scores.mT @ q, weights.mT @ d_out, *[None] * 5


def errors(case, rounded, device):
    """The emulation's errors under the tolerance of `device`."""

    def op(q, k, v, scale=None, softcap=None, **tree):
        heads = [x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v)]
        settings = scale or q.shape[2] ** -0.5, softcap, q.dtype, rounded
        seen = attention.visibility(**tree)
        return Emulated.apply(*(x.transpose(0, 1) for x in heads), seen, *settings).transpose(0, 1)

    def slack(inputs, *rest):
        return attention.slack({"q": inputs["q"].to(device)}, *rest)

    return replace(case.judge, slack=slack)(case, op, case.inputs())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_tensor_cores_pass_and_use_much_of_the_tolerance(name, dtype):
    each = errors(CASES[f"attention-{name}-{dtype}"], PARTS, "meta")
    assert len(each) == 4
    assert all(0.2 < error <= 1 for error in each.values()), each


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounded_scores_fail_on_a_gpu(dtype):
    each = errors(CASES[f"attention-large_scores-{dtype}"], (*PARTS, "scores"), "meta")
    assert min(each.values()) > 1, each


@pytest.mark.parametrize(("part", "symptom"), [("weights", "out"), ("d_scores", "q.grad")])
def test_the_cpu_gets_no_such_allowance(part, symptom):
    case = CASES["attention-defaults-bfloat16"]
    assert max(errors(case, (), "cpu").values()) <= 1
    assert errors(case, (part,), "cpu")[symptom] > 1
