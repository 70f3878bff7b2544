"""What must stay true under torch.compile: checked offsets, lean memory and few compilations."""

import pytest
import torch

from rl_engine import ops
from rl_engine.ops.linear import head

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def traced(fn, backend="aot_eager", **options):
    return torch.compile(fn, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_bad_offsets_raise(target, reduction):
    x, loss = torch.zeros(4, device=target.device), traced(ops.policy_loss)
    for offsets in ([0, 2, 400_000_000], [0, 2, 3], [0, 5, 4]):
        with pytest.raises(RuntimeError, match="offsets must rise"):
            loss(x, None, x + 1, offsets=torch.tensor(offsets), reduction=reduction)


def test_the_logits_are_not_kept_for_backward(target, monkeypatch):
    for name in ("_CPU_MIN_ROWS", "_GPU_MIN_ROWS", "_CPU_CHUNK_BYTES", "_GPU_CHUNK_BYTES"):
        monkeypatch.setattr(head, name, 64)
    hidden, weight = (torch.randn(n, 8, device=target.device).requires_grad_() for n in (128, 1000))
    tokens = torch.zeros(128, dtype=torch.long, device=target.device)
    op, saved = traced(ops.linear_logprob_entropy, "aot_eager_decomp_partition"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        op(hidden, weight, tokens)
    assert 0 < sum(x.numel() for x in saved) < 128 * 1000 / 4


def test_the_token_count_may_vary(target):
    weight = torch.randn(11, 8, device=target.device).requires_grad_()
    op = traced(ops.linear_logprob_entropy, dynamic=True)
    for count in (5, 6, 13):
        args = torch.randn(count, 8).to(weight), weight, torch.arange(count).to(weight.device) % 11
        with torch.compiler.set_stance("default" if count == 5 else "fail_on_recompile"):
            got = op(*args)
        torch.testing.assert_close(tuple(got), tuple(ops.linear_logprob_entropy(*args)))


def test_a_coefficient_may_be_annealed(target):
    logprobs, ref = -torch.rand(2, 3, 4, device=target.device)
    logprobs.requires_grad_()

    def loss(coef):
        return ops.policy_loss(logprobs, None, ref, ref_logprobs=ref, kl_coef=coef).loss

    compiled = traced(loss)
    for index, coef in enumerate((0.1, 0.2, 0.3, 0.4)):
        with torch.compiler.set_stance("default" if index < 2 else "fail_on_recompile"):
            results = [(x, *torch.autograd.grad(x, logprobs)) for x in (compiled(coef), loss(coef))]
        torch.testing.assert_close(*results)


def test_a_bad_token_spoils_an_on_policy_loss(target):
    hidden, weight = torch.ones(1, 2, 3).to(target.device), torch.ones(7, 3).to(target.device)
    tokens = torch.tensor([[1, 99]], device=target.device)
    loss, _ = traced(ops.linear_policy_loss)(hidden, weight, tokens, None, weight[:1, 0])
    assert loss.isnan()
