import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rl_engine.backends import bnb
from rl_engine.nn import Optimizer, Schedule, adam_8bit
from rl_engine.nn.optimizer import NonFiniteGradientError
from rl_engine.runs import serialization

bnb.preload()
bitsandbytes = pytest.importorskip("bitsandbytes")
SHAPES = {"matrix": (70, 99), "experts": (3, 40, 41), "long bias": (5000,), "small": (9, 7)}
RATES = {"betas": (0.8, 0.95), "eps": 1e-6}


def weights(shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return {k: torch.nn.Parameter(torch.randn(x, generator=generator)) for k, x in shapes.items()}


def ours(named, bits=8):
    schedule = Schedule(peak=0.01, horizon=9, warmup_steps=2, decay="linear")
    options = {"weight_decay": 0.3, "max_grad_norm": 150.0, "moment_bits": bits, **RATES}
    return Optimizer(named.items(), schedule, **options)


def give_gradients(named, step):
    """Those of odd steps are clipped."""
    generator = torch.Generator().manual_seed(step + 1)
    for p in named.values():
        p.grad = (torch.randn(p.shape, generator=generator) * (1 + 3 * (step % 2))).to(p.device)


def train(optimizer, named, steps):
    rates = []
    for step in steps:
        give_gradients(named, step)
        rates.append(optimizer.step()["lr"])
    return rates


def movement(named):
    return {name: named[name].detach().cpu() - p.detach() for name, p in weights().items()}


def assert_moved_alike(actual, expected, tolerance):
    for name, moved in movement(expected).items():
        assert (movement(actual)[name] - moved).norm() < tolerance * moved.norm(), name


@pytest.mark.parametrize(("oracle", "tolerance"), [("bitsandbytes", 1e-3), ("torch", 0.03)])
def test_it_follows_other_adamws(oracle, tolerance, monkeypatch):
    monkeypatch.setattr(adam_8bit, "_CPU_PIECE", 2048)
    own, theirs = weights(), weights()
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim > 1)} for p in theirs.values()]
    other = (torch.optim.AdamW if oracle == "torch" else bitsandbytes.optim.AdamW8bit)(
        groups, **RATES
    )
    for step, lr in enumerate(train(ours(own), own, range(8))):
        give_gradients(theirs, step)
        torch.nn.utils.clip_grad_norm_(theirs.values(), 150.0)
        for group in other.param_groups:
            group["lr"] = lr
        other.step()
    assert_moved_alike(own, theirs, tolerance)
    torch.testing.assert_close(own["small"], theirs["small"])


def test_moments_take_two_bytes_and_temporaries_stay_small():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "bitsandbytes":
                self.largest = max(self.largest, args[1].numel())
            return function(*args, **kwargs or {})

    named = weights({"embedding": (2000, 500)})
    optimizer = ours(named)
    with Sizes() as sizes:
        train(optimizer, named, [0])
    moments = optimizer.state_dict()["moments"]["embedding"].values()
    assert 2.0e6 < sum(x.nbytes for x in moments) < 2.04e6
    assert 0 < sizes.largest <= 2**18


def test_a_gradient_that_is_not_finite_changes_nothing():
    named, plain = weights(), weights()
    optimizer = ours(named)
    train(optimizer, named, [0])
    give_gradients(named, 7)
    named["experts"].grad[0, 0, 0] = torch.inf
    with pytest.raises(NonFiniteGradientError, match=r"step 2 .*in experts"):
        optimizer.step()
    train(optimizer, named, [1])
    train(ours(plain), plain, [0, 1])
    torch.testing.assert_close(named, plain, rtol=0, atol=0)


@pytest.mark.parametrize(("before", "after"), [(8, 8), (32, 8), (8, 32)])
def test_a_saved_state_goes_on(before, after, tmp_path):
    whole, parts = weights(), weights()
    train(ours(whole, before), whole, range(6))
    train(first := ours(parts, before), parts, range(3))
    serialization.write(tmp_path, first.state_dict())
    second = ours(parts, after)
    second.load_state_dict(serialization.read(tmp_path, copy=True))
    train(second, parts, range(3, 6))
    assert ("exp_avg" in second.state_dict()["moments"]["matrix"]) == (after == 32)
    if before == after:
        torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert_moved_alike(parts, whole, 0.02)


def test_a_weight_whose_gradient_stops_does_not_jump(monkeypatch):
    """A GPU rounds to the nearest code, which may be 0. The CPU's kernel never gives that one."""

    def nearest(x, table, scales, codes, size):
        scales.copy_(x.view(-1, size).abs().amax(1))
        fractions = (x.view(-1, size) / scales[:, None]).view(-1, 1)
        codes.copy_((fractions - table).abs().argmin(1).view(codes.shape))

    def last_move(kind):
        p = torch.nn.Parameter(torch.zeros(64, 64))
        optimizer = kind(p)
        for rare in (3e-4, 0.0):
            before, p.grad = p.detach().clone(), torch.ones_like(p)
            p.grad[1] = rare
            optimizer.step()
        return float((p.detach() - before).abs().max())

    kernels = sys.modules["bitsandbytes.backends.cpu.ops"]
    monkeypatch.setattr(kernels, "_quant_blockwise_fp32_direct", nearest)
    schedule = Schedule(peak=1.0, horizon=2)
    assert last_move(lambda p: bitsandbytes.optim.AdamW8bit([p], lr=1.0)) > 1000
    assert last_move(lambda p: Optimizer([("p", p)], schedule, moment_bits=8)) < 1.01


def test_a_step_invalidates_a_graph_that_saved_the_weights():
    named = weights()
    loss = named["matrix"].square().sum()
    train(ours(named), named, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
