"""The rules that the stand-in device enforces. On a real GPU, these check that they are CUDA's."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.gpu.checks import refusing_to_wait


@pytest.fixture(autouse=True)
def _with_a_gpu(gpu):
    with gpu():
        yield


def pair():
    """The same values on the device and on the host."""
    return torch.arange(3.0, device="cuda"), torch.arange(3.0)


def cases(**functions):
    return pytest.mark.parametrize("call", functions.values(), ids=list(functions))


@cases(
    view=lambda d, h: d[1:],
    deep_copy=lambda d, h: copy.deepcopy(d),
    moved=lambda d, h: h.to(d),
    like=lambda d, h: torch.ones_like(d),
    like_the_host=lambda d, h: torch.ones_like(h, device=d.device),
    new=lambda d, h: d.new_tensor([1.0]),
    from_numpy=lambda d, h: torch.as_tensor(np.ones(2), device="cuda"),
    times_a_host_number=lambda d, h: d * h[1],
    host_indices=lambda d, h: d[h.long()],
    copied_into=lambda d, h: d.copy_(h),
    drawn=lambda d, h: torch.rand(2, device="cuda", generator=torch.Generator("cuda")),
)
def test_a_result_is_on_the_device(call):
    result = call(*pair())
    assert (result.device, result.is_cuda, result.is_cpu) == (torch.device("cuda:0"), True, False)


@cases(
    moved=lambda d, h: d.cpu(),
    like=lambda d, h: torch.ones_like(d, device="cpu"),
    copied_into=lambda d, h: h.copy_(d),
    after_its_upload=lambda d, h: (h.cuda(), h)[1],
)
def test_a_result_is_on_the_host(call):
    assert call(*pair()).device == torch.device("cpu")


@cases(
    sum=lambda d, h: d + h,
    joined=lambda d, h: torch.cat([d, h]),
    stacked_numbers=lambda d, h: torch.stack([d[0], h[0]]),
    layer=lambda d, h: torch.nn.Linear(3, 2).cuda()(h[None]),
    device_indices=lambda d, h: h[d.long()],
    selected=lambda d, h: d.index_select(0, h.long()),
    host_mask=lambda d, h: d.masked_fill(h > 0, 0.0),
    into_a_host_number=lambda d, h: h[0].add_(d[0]),
)
def test_mixed_devices_are_refused(call):
    with pytest.raises(RuntimeError, match="device"):
        call(*pair())


def test_mixed_devices_are_refused_in_a_backward_pass():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * torch.full(gradient.shape, 2.0)

    loss = Scaled.apply(pair()[0].requires_grad_()).sum()
    with pytest.raises(RuntimeError, match="same device"):
        loss.backward()


def test_gradients_are_where_their_tensors_are():
    d, h = (x.requires_grad_() for x in pair())
    product = checkpoint(
        lambda x: x * torch.ones(3, device=x.device) * d, h.cuda(), use_reentrant=False
    )
    product[1:].sum().backward()
    assert (d.grad.device.type, d.grad.tolist()) == ("cuda", [0, 1, 2])
    assert (h.grad.device.type, h.grad.tolist()) == ("cpu", [0, 1, 2])


@cases(
    host_generator=lambda d, h: torch.rand(2, device="cuda", generator=torch.Generator()),
    device_generator=lambda d, h: torch.randperm(2, generator=torch.Generator("cuda")),
    in_place=lambda d, h: d.normal_(generator=torch.Generator()),
)
def test_a_generator_of_the_other_device_is_refused(call):
    with pytest.raises(RuntimeError, match="device type for generator"):
        call(*pair())


def test_a_generator_resumes_from_a_state_of_its_own_kind():
    generator = torch.Generator("cuda").manual_seed(1)
    state = generator.get_state()
    first, second = (torch.rand(4, device="cuda", generator=generator) for _ in range(2))
    generator.set_state(state)
    assert torch.equal(torch.rand(4, device="cuda", generator=generator), first)
    assert not torch.equal(first, second)
    with pytest.raises(RuntimeError, match="wrong size"):
        generator.set_state(torch.Generator().get_state())


def test_the_device_has_a_default_generator_of_its_own():
    on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
    drawn = torch.rand(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), on_host)
    assert not torch.equal(torch.rand(4, device="cuda"), drawn)
    torch.cuda.set_rng_state(on_device)
    assert torch.equal(torch.rand(4, device="cuda"), drawn)


@cases(method=lambda d, h: d.numpy(), array=lambda d, h: np.asarray(d))
def test_numpy_cannot_read_the_device(call):
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        call(*pair())


def test_integers_have_no_matrix_product():
    x = pair()[0].long()[None]
    with pytest.raises(RuntimeError, match="not implemented"):
        x.T @ x


@cases(
    item=lambda d, h: d.sum().item(),
    branch=lambda d, h: 1 if d.any() else 0,
    tolist=lambda d, h: d.tolist(),
    forced_numpy=lambda d, h: d.numpy(force=True),
    mask=lambda d, h: d[d > 0],
    nonzero=lambda d, h: d.nonzero(),
    repeats=lambda d, h: d.repeat_interleave(d.long()),
    upload=lambda d, h: h.cuda(),
    literal=lambda d, h: torch.tensor([1.0], device="cuda"),
    host_indices=lambda d, h: d[[0, 2]],
)
def test_a_hidden_wait_is_caught(call):
    given = pair()
    call(*given)
    with refusing_to_wait(), pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        call(*given)


@cases(
    where=lambda d, h: d.where(d > 0, 0.0),
    masked_assignment=lambda d, h: d.__setitem__(d > 0, 1.0),
    device_indices=lambda d, h: d[d.long()],
    pinned_upload=lambda d, h: h.pin_memory().to("cuda", non_blocking=True),
)
def test_these_do_not_wait(call):
    given = pair()
    with refusing_to_wait():
        call(*given)


def test_a_graph_reads_the_addresses_that_it_captured():
    d, graph = pair()[0], torch.cuda.CUDAGraph()
    original = d.detach()
    with torch.cuda.graph(graph):
        doubled = d * 2
    d += 1
    graph.replay()
    assert doubled.tolist() == [2, 4, 6]
    d.data = torch.zeros_like(original)
    graph.replay()
    assert doubled.tolist() == [2, 4, 6]


@cases(
    power=lambda x: x**2,
    rsqrt=torch.rsqrt,
    softmax=lambda x: torch.nn.functional.softmax(x, -1),
    sum=lambda x: x.sum(-1),
    layer_norm=lambda x: torch.nn.functional.layer_norm(x, (3,), x),
)
def test_autocast_runs_these_in_fp32(call):
    x = pair()[0].half()
    assert call(x).dtype == torch.float16
    with torch.autocast("cuda", torch.float16):
        assert (call(x).dtype, x.mean().dtype) == (torch.float32, torch.float16)
