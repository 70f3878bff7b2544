"""Derives seeds, and seeds, saves and restores the global random generators."""

import hashlib
import json
import operator
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def derive_seed(seed: int, *labels: str | int) -> int:
    """Return an independent 63-bit seed for `(seed, *labels)`, the same in every process."""
    key = json.dumps([seed, *labels], default=operator.index)
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "big") >> 1


def restore_generator(generator: Any, state: Any) -> None:
    """Restore a `torch.Generator`. A state from another kind of device only seeds it."""
    if state.numel() == generator.get_state().numel():
        generator.set_state(state.cpu())
    else:
        generator.manual_seed(derive_seed(0, *state.tolist()))


def seed_everything(seed: int) -> None:
    """Seed Python, NumPy and torch (on every device) with any integer."""
    import numpy as np
    import torch

    seed = operator.index(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)


@contextmanager
def own_generators() -> Iterator[None]:
    """Restore the global generators after the block."""
    state = rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def rng_state() -> dict[str, Any]:
    """Return the state of the generators that `seed_everything` seeds. It never starts CUDA."""
    import numpy as np
    import torch

    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def set_rng_state(state: dict[str, Any]) -> None:
    """Restore `rng_state()`, leaving out any GPU that this machine lacks."""
    import numpy as np
    import torch

    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] and torch.cuda.is_available():
        torch.cuda.init()  # before this, torch would apply a pending seed after our state
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
