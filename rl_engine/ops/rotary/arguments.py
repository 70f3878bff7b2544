"""The arguments that every back end's rotary kernels take.

Each tensor is dense in its last dimension and has any other strides, but for the outputs, which are
contiguous. Heads, their gradients and the cache share one dtype, and `cos` and `sin` share another.
Each weight has its own, which is its gradient's too. No tensor is empty, except perhaps the cache.
"""

from typing import NamedTuple

from torch import Tensor


class Rotation(NamedTuple):
    """What is done to each head: its norm if it has a weight, and then its rotation."""

    cos: Tensor | None  # [T, R]
    sin: Tensor | None  # [T, R]
    q_weight: Tensor | None  # [D]
    k_weight: Tensor | None  # [D]
    eps: float
    offset: float


class Cache(NamedTuple):
    """Where each token's key and value go. A token whose slot is not in `[0, S)` is left out."""

    keys: Tensor  # [S, Hkv, D]
    values: Tensor  # [S, Hkv, D]
    slots: Tensor  # [T], int64


class Gradients(NamedTuple):
    """The backward pass of the queries, or of the keys. All are None if it is to be skipped."""

    x: Tensor | None  # [T, H, D]: the forward pass's input, if it has a weight
    d_out: Tensor | None  # [T, H, D]
    d_x: Tensor | None  # an output, if it is wanted
    d_weight: Tensor | None  # an output, if it is wanted
