"""The stand-in's count of kernel launches, on cases worked out by hand."""

import pytest
import torch

from rl_engine import ops
from tests.gpu import standin

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests the stand-in")


@pytest.fixture(autouse=True)
def _on_the_stand_in():
    with standin.cuda():
        yield


def launched(call, *args):
    with standin.launches() as names:
        call(*args)
    return names


def product_under_autocast(x):
    with torch.autocast("cuda", torch.bfloat16):
        return x @ x


CALLS = {
    "views": (lambda x: x.T[1:, None].detach().unbind(), []),
    "allocation": (torch.empty_like, []),
    "no_elements": (lambda x: x[:0] + 1, []),
    "on_the_host": (lambda x: torch.ones(2) * 2, []),
    "there_and_back": (lambda x: x.copy_(x.cpu()).cpu().cuda(), []),
    "read": (lambda x: x.sum().item(), ["sum"]),
    "in_place": (lambda x: x.mul_(2).zero_(), ["mul", "zero"]),
    "cast": (lambda x: x.float().half(), ["_to_copy"]),
    "hidden_copy": (lambda x: x.T.reshape(-1), ["clone"]),
    "autocast": (product_under_autocast, ["_to_copy"] * 2 + ["mm"]),
    "bias": (lambda x: torch.addmm(x[0], x, x), ["addmm"]),
    "added_matrix": (lambda x: torch.addmm(x, x, x), ["copy", "addmm"]),
    "added_in_place": (lambda x: torch.empty_like(x).addmm_(x, x), ["addmm"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_torchs_operators(name):
    call, expected = CALLS[name]
    assert launched(call, torch.ones(3, 3, device="cuda")) == expected


def test_a_backward_pass_counts():
    x, upstream = torch.ones(2, 3, device="cuda")
    y = x.requires_grad_().sin()
    assert launched(torch.autograd.grad, y, x, upstream) == ["cos", "mul"]


def test_our_kernels_count_in_the_place_of_their_references():
    logits = torch.ones(2, 5, device="cuda", requires_grad=True)
    tokens = torch.zeros(2, dtype=torch.int64, device="cuda")
    with standin.launches() as names:
        ops.logprob_entropy(logits, tokens).logprobs.sum().backward()
    assert [x for x in names if "." in x] == ["logprob.forward", "logprob.backward"]
    assert not {"exp", "log", "amax", "gather"} & set(names)
    assert launched(ops.logprob_entropy, logits.cpu(), tokens.cpu()) == []


def test_a_graph_counts_at_each_replay_and_not_at_its_capture():
    logits, graph = torch.ones(2, 5, device="cuda"), torch.cuda.CUDAGraph()
    tokens = torch.zeros(2, dtype=torch.int64, device="cuda")
    with standin.launches() as outer:
        with torch.cuda.graph(graph):
            ops.logprob_entropy(logits * 2, tokens)
        assert outer == []
        assert launched(graph.replay) == ["mul", "logprob.forward"]
        graph.replay()
    assert outer == ["mul", "logprob.forward"] * 2


def test_a_layers_op_is_one_kernel_with_no_temporaries_in_a_graph_too():
    x, weight = torch.ones(4, 128, device="cuda"), torch.ones(128, device="cuda")
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph):
        y = ops.rms_norm(x, weight, eps=0.0)
    assert torch.cuda.max_memory_allocated() - before == y.nbytes
    x.fill_(-3)
    assert launched(graph.replay) == ["norm.forward"]
    assert y.eq(-1).all()
