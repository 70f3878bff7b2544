"""Seeds torch's global generator for a block."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
