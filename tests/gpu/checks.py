"""Checks on what a block of code does with a GPU, whether real or the stand-in."""

from contextlib import contextmanager
from unittest import mock

import torch

from rl_engine.nn import Optimizer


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
    found, prepare = set(), Optimizer._prepare

    def noting(optimizer, names, **options):
        step = prepare(optimizer, names, **options)
        for name in names:
            moments = [x for x in optimizer._states[name] if x.ndim]
            found.update(x.device.type for x in (optimizer._parameters[name], *moments))
        return step

    with mock.patch.object(Optimizer, "_prepare", noting):
        yield
    assert found == {device}
