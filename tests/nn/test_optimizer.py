import copy

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.nn import NonFiniteGradientError, Optimizer, Schedule


def network():
    torch.manual_seed(0)
    net = torch.nn.Linear(5, 3)
    net.weight = torch.nn.Parameter(torch.randn(5, 3).T)  # not contiguous
    return net


def backward(net, step):
    net(torch.linspace(-step, 2, 10).view(2, 5)).square().sum().backward()


def optimizer(net):
    schedule = Schedule(peak=0.1, horizon=4, decay="linear")
    return Optimizer(
        net.named_parameters(), schedule, betas=(0.8, 0.9), weight_decay=0.3, max_grad_norm=10.0
    )


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("constant", [1, 2, 2, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.625, 1.25, 0.875, 0.5, 0.5]),
        ("cosine", [1, 2, 2, 1.78033, 1.25, 0.71967, 0.5, 0.5]),
    ],
)
def test_schedules(decay, expected):
    schedule = Schedule(peak=2.0, horizon=6, warmup_steps=2, decay=decay, final_fraction=0.25)
    assert [schedule(step) for step in range(1, 9)] == pytest.approx(expected, abs=1e-5)


def test_steps_match_adamw_written_out():
    net, plain = network(), network().double()
    ours, clipped = optimizer(net), []
    moments = {p: (0.0, 0.0) for p in plain.parameters()}
    for step, lr in enumerate([0.1, 0.075, 0.05, 0.025], 1):
        backward(net, step)
        plain.zero_grad()
        plain(torch.linspace(-step, 2, 10).view(2, 5).double()).square().sum().backward()
        norm = sum(float(p.grad.square().sum()) for p in plain.parameters()) ** 0.5
        clipped.append(norm > 10)
        for p, (m, v) in moments.items():
            g = p.grad * min(10 / norm, 1)
            m, v = moments[p] = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
            p.data *= 1 - lr * 0.3 * (p.ndim == 2)
            p.data -= lr * m / (1 - 0.8**step) / ((v / (1 - 0.9**step)).sqrt() + 1e-8)
        assert ours.step() == pytest.approx({"grad_norm": norm, "lr": lr}, rel=1e-5)
        assert net.weight.grad is None
    assert set(clipped) == {True, False}
    torch.testing.assert_close(net.state_dict(), plain.float().state_dict())


def test_the_norm_of_a_large_gradient_is_accurate():
    weight = torch.nn.Parameter(torch.zeros(8192, 1024))
    ours = Optimizer([("weight", weight)], Schedule(peak=0.1, horizon=1))
    weight.grad = torch.full_like(weight, 0.35)
    assert ours.step()["grad_norm"] == pytest.approx(0.35 * weight.numel() ** 0.5, rel=1e-5)


def test_a_restored_optimizer_goes_on_bit_for_bit():
    net = network()
    first = optimizer(net)
    backward(net, 1)
    first.step()
    twin, state = copy.deepcopy(net), copy.deepcopy(first.state_dict())
    for moments in state["moments"].values():  # as they come back from a file
        moments.update({key: value.contiguous() for key, value in moments.items()})
    second = optimizer(twin)
    second.load_state_dict(state)
    backward(net, 2)
    backward(twin, 2)
    assert first.step() == second.step()
    torch.testing.assert_close(twin.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_gradient_is_named_and_changes_nothing(value):
    net = network()
    ours = optimizer(net)
    backward(net, 1)
    net.bias.grad[1] = value
    with pytest.raises(NonFiniteGradientError, match=r"step 1 .*in bias"):
        ours.step()
    torch.testing.assert_close(net.state_dict(), network().state_dict(), rtol=0, atol=0)
    assert ours.state_dict() == {"steps": 0, "moments": {}}
    assert net.bias.grad is None


def test_a_frozen_model_is_refused():
    with pytest.raises(UserError, match="nothing to train"):
        optimizer(network().requires_grad_(False))


def test_a_parameter_that_takes_no_part_is_left_alone():
    used, unused = (torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2))
    named = {"used": used, "unused": unused}.items()
    optimizer = Optimizer(named, Schedule(peak=0.1, horizon=1), weight_decay=0.5)
    with optimizer._accumulating(several=True):
        for _ in range(2):
            used.sum().backward()
    assert used.grad.tolist() == [[2, 2], [2, 2]]
    optimizer.step()
    assert unused.tolist() == [[1, 1], [1, 1]]
    assert list(optimizer.state_dict()["moments"]) == ["used"]


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_biases_and_norm_scales_do_not_decay_and_keep_their_moments(transposed):
    names = ["experts.down_proj_bias", "experts.down_proj", "q_norm.weight", "bias_net.weight"]
    start = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0))
    start = start.mT if transposed else start
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    groups = [{"params": theirs[::2], "weight_decay": 0.0}, {"params": theirs[1::2]}]
    plain = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.5)
    state = {"steps": 0, "moments": {}}
    for step in range(3):
        named = zip(names, ours, strict=True)
        resumed = Optimizer(named, Schedule(peak=0.1, horizon=3), weight_decay=0.5)
        resumed.load_state_dict(state)
        for p in ours + theirs:
            p.grad = (p.detach() + step).sin().contiguous()
        resumed.step()
        plain.step()
        torch.testing.assert_close(ours, theirs)
        state = resumed.state_dict()
        moments = {name: plain.state[p] for name, p in zip(names, theirs, strict=True)}
        torch.testing.assert_close(state["moments"], moments)
