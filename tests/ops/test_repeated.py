"""A kernel's call that is repeated without the dispatcher must act as a fresh one does."""

import weakref

import pytest
import torch

from rl_engine.ops.native import repeated

TANH = 0


@pytest.fixture
def layer():
    """A call that is already bound, its input, its weight and bias, and its output."""
    torch.manual_seed(0)
    x, parameters, out = torch.randn(5, 3), [torch.randn(7, 3), torch.randn(7)], torch.empty(5, 7)
    kernel = repeated("mlp_forward_kernel")

    def call(x=x):
        kernel(x, parameters, TANH, False, None, out)
        return out

    call(), call()
    return call, x, parameters


def test_it_follows_changes_in_place_and_replaced_data(layer):
    call, x, (weight, bias) = layer
    x.mul_(0.35)
    weight.data = torch.randn(7, 3)
    torch.testing.assert_close(call(), x @ weight.T + bias)


def test_other_arguments_are_used_at_once_and_from_then_on(layer):
    call, x, (weight, bias) = layer
    other = torch.randn(5, 3)
    for given in (other, other, other, x, other, x, x):
        torch.testing.assert_close(call(given), given @ weight.T + bias)


@pytest.mark.parametrize("data", [torch.zeros(2, 3), torch.zeros(7, 3).double()])
def test_a_tensor_that_no_longer_fits_is_refused(layer, data):
    call, _, (weight, _) = layer
    weight.data = data
    with pytest.raises(RuntimeError, match=r"expected 21 contiguous|wrong dtype"):
        call()


def test_only_the_last_arguments_are_kept_alive(layer):
    call, other = layer[0], torch.randn(5, 3)
    call(other), call(other)
    watched = weakref.ref(other)
    del other
    assert watched() is not None
    call()
    assert watched() is None
