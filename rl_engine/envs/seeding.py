"""Seeds the envs whose episodes cannot be saved, or that use the global generators."""

import numbers
import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rl_engine.errors import UserError


def checked(seed: Any) -> int | None:
    """Return `seed` as an int or None, or raise `UserError`."""
    if seed is not None and (not isinstance(seed, numbers.Integral) or int(seed) < 0):
        raise UserError(f"an env's seed must be an integer of at least 0, got {seed!r}")
    return None if seed is None else int(seed)


def seed_globals(seed: int | None) -> None:
    """Seed the host's global generators, for envs that draw from them."""
    word = int(np.random.SeedSequence(seed).generate_state(1)[0])
    random.seed(word)
    np.random.seed(word)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(word)


def to_resume(seed: int | None, progress: int) -> dict[str, Any]:
    """Return a state whose seed starts repeatable episodes after a resume, unlike those before."""
    if seed is None:
        return {"seed": None}
    return {"seed": int(np.random.SeedSequence([seed, progress]).generate_state(1)[0]) >> 1}


def resumed(state: Mapping[str, Any], name: str) -> int | None:
    """Return the seed in a state from `to_resume`."""
    if "seed" not in state:
        raise UserError(f"the saved state, with {list(state)}, is not that of env {name}")
    return state["seed"]


def pcg_words(generators: Iterable[Any]) -> np.ndarray:
    """Return `[N, 4]` uint64: the high and low words of each PCG64's state and increment."""
    states = [each.state["state"] for each in generators]
    words = [(*divmod(x["state"], 2**64), *divmod(x["inc"], 2**64)) for x in states]
    return np.array(words, np.uint64)
