"""The settings that the sampling kernels of every back end take."""

from typing import NamedTuple


class Filters(NamedTuple):
    gain: float  # 1 / temperature, or 1 when greedy
    greedy: bool
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
