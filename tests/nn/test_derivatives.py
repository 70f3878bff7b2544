"""The networks' own autograd functions and shortcuts, in forward mode and under a penalty."""

import pytest
import torch
from torch.autograd import forward_ad

from rl_engine.nn import world
from rl_engine.nn.agent_values import GRU
from rl_engine.nn.values import quantile_loss

FIRST_ORDER = {
    "quantile_loss": lambda x: quantile_loss(x, torch.zeros(2, 1, 4)),
    "GRU": lambda x: GRU(2)(x, torch.zeros(1, 2), torch.zeros(2, 1, dtype=torch.bool)),
}


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_a_hand_written_backward_pass_refuses_higher_derivatives(name):
    f, x = FIRST_ORDER[name], torch.ones(2, 1, 6, requires_grad=True)
    with pytest.raises(NotImplementedError, match=f"{name} has no second derivatives"):
        torch.autograd.grad(f(x.tanh()).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{name} has first derivatives"):
        torch.func.jvp(f, (x,), (x,))


def test_a_tangent_passes_straight_through_a_one_hot_draw():
    probs, tangent = torch.tensor([0.2, 0.8]), torch.tensor([1.0, -1.0])
    with forward_ad.dual_level():
        drawn = world.sample_one_hot(forward_ad.make_dual(probs, tangent), torch.tensor([0.5]))
        assert [x.tolist() for x in forward_ad.unpack_dual(drawn)] == [[0, 1], [1, -1]]
