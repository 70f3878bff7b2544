import pytest
import torch


@pytest.fixture
def backward_passes(monkeypatch):
    """A list that gains an entry whenever autograd computes gradients. A chain never does."""
    passes, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: passes.append(1) or grad(*a, **k))
    return passes
