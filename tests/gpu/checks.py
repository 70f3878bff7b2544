"""Checks on what a block of code does with a GPU, whether real or the stand-in."""

from contextlib import contextmanager
from unittest import mock

import torch

from rl_engine.nn import optimizer


@contextmanager
def refusing_to_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(0)


@contextmanager
def stepping_on(device):
    """Asserts that some optimiser steps, and that all have their weights and moments there."""
    found, prepare = set(), optimizer.prepared_adam

    def noting(parameters, states, **options):
        moments = [x for state in states for x in state if x.ndim]
        found.update(x.device.type for x in (*parameters, *moments))
        return prepare(parameters, states, **options)

    with mock.patch.object(optimizer, "prepared_adam", noting):
        yield
    assert found == {device}
