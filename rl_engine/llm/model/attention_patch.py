"""Replace a transformers model's attention with ours.

No code here is specific to one model. A model asks transformers for a mask, passes it down to its
layers, and gives it to the attention function that its config names. Our mask function makes no
tensor. It returns a `Mask` that holds the layer's window and the function to call, so both travel
with the layer's arguments and are still there when a checkpointed layer runs again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from rl_engine.errors import UserError

NAME = "rl_engine"

Attend = Callable[..., Tensor]
"""`(q, k, v, *, scale, window, softcap, sinks) -> out`, with the shapes of `ops.attention`."""

_POSITION_INPUTS = ("position_ids", "cache_position")
_SINKS = ("s_aux", "sinks")


class Block(NamedTuple):
    """Queries that also see later keys, as the tokens of an image do in some models."""

    queries: Tensor
    keys: Tensor
    """Both are indices of tokens, `[Q]` and `[K]`."""
    sees: Tensor
    """`[Q, K]`: which of those keys each of those queries attends to."""


Blocks = Mapping[int | None, Sequence[Block]]
"""The blocks of the layers with each window."""

_current: ContextVar[tuple[Attend, torch.dtype, Blocks]] = ContextVar("attend")


class LayerAttend(partial[Tensor]):
    """An `Attend` that also takes the module that calls it, as `layer`.

    The order of the calls would not identify a layer, since checkpointing repeats them in reverse.
    """


@dataclass(frozen=True)
class CachedAttend:
    """An `Attend` for one pass, which stores each layer's keys and values and attends to its cache.

    A fused layer uses the parts itself, since it stores the keys as it rotates them.
    """

    layers: Iterator[Sequence[Tensor]]
    """The cache's keys and values, each `[S, Hkv, ...]`, for each of the calls to come."""
    slots: Tensor
    """Where in those the pass's tokens go, `[T]`."""
    attention: Attend
    """Takes the whole of a layer's keys and values."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        return self.attention(q, *store(next(self.layers), self.slots, k, v), **scoring)


def store(layer: Sequence[Tensor], slots: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Write `k` and `v` to these slots of one layer, and return all of its keys and values."""
    return layer[0].index_copy_(0, slots, k), layer[1].index_copy_(0, slots, v)


class UnpackableError(RuntimeError):
    """The model needs something that our ops over a tree do not support."""


@dataclass(frozen=True)
class Mask:
    """Passed to a model's layers in place of an attention mask."""

    attend: Attend
    dtype: torch.dtype
    window: int | None
    plain: bool
    """Whether it is causal, with at most a window. A model may make masks that no layer uses."""
    sees: Callable[..., Any] = causal_mask_function
    """The model's own rule, `(batch, head, query, key) -> bool`."""
    blocks: Sequence[Block] = ()

    def apply(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        """Call `attend` on behalf of the attention module `layer`."""
        extra = {"layer": layer} if isinstance(self.attend, LayerAttend) else {}
        out = self.attend(q, k, v, **scoring, **extra)
        if not self.blocks:
            return out
        if scoring["softcap"] or "sinks" in scoring:
            raise UserError("images that attend both ways cannot be packed. Pass --no-packing")
        own = [_attend_in_block(block, q, k, v, scoring["scale"]) for block in self.blocks]
        return out.index_copy(0, torch.cat([x.queries for x in self.blocks]), torch.cat(own))

    def __getitem__(self, index: tuple[Any, ...]) -> "Mask":
        """Allow slices that keep everything. Gemma 4 slices its masks to the queries it needs."""
        if all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in index):
            return self
        raise UnpackableError("it edits its attention mask")


def _attend_in_block(block: Block, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    # The query heads of one key head become rows, so that no key is repeated.
    heads, group = k.shape[1], q.shape[1] // k.shape[1]
    asking = q.index_select(0, block.queries).unflatten(1, (heads, group)).transpose(0, 1)
    keys, values = (x.index_select(0, block.keys).transpose(0, 1)[None] for x in (k, v))
    sees = block.sees.repeat_interleave(group, 0)
    out = nn.functional.scaled_dot_product_attention(
        asking.flatten(1, 2)[None], keys, values, sees, scale=scale
    )
    return out[0].unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)


def refuse_other_tensors(what: str, others: Mapping[str, Any]) -> None:
    """Raise `UnpackableError` if the keywords that a replacement ignores could matter."""
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _POSITION_INPUTS:
            raise UnpackableError(f"its {what} has the extra input {name}")


def configs_of(model: nn.Module) -> list[Any]:
    """Return every config from which a part of the model reads its attention's name."""
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values())


@contextmanager
def use_implementation(configs: Sequence[Any], name: str) -> Iterator[None]:
    """Make these configs name another attention function during the block."""
    # The public setter also overwrites sub-configs, which could then not be put back.
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = name
        yield
    finally:
        for config, own in zip(configs, before, strict=True):
            config._attn_implementation_internal = own


@contextmanager
def attention_function(attend: Attend, dtype: torch.dtype, blocks: Blocks) -> Iterator[None]:
    """Send the attention of passes that start in the block to `attend`, with inputs of `dtype`."""
    token = _current.set((attend, dtype, blocks))
    try:
        yield
    finally:
        _current.reset(token)


def _mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Mask:
    """Make the `Mask` of a layer.

    The window is read from here and not from the config, since eager attention obeys only the mask.
    """
    plain = sliding_window_causal_mask_function(local_size) if local_size else causal_mask_function
    (attend, dtype, blocks), window = _current.get(), local_size or None
    is_plain = _same_closure(mask_function, plain)
    return Mask(attend, dtype, window, is_plain, mask_function, blocks.get(window, ()))


def _same_closure(a: Any, b: Any) -> bool:
    """Return whether two closures have the same code and capture the same values."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = [tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b)]
        return a.__code__ is b.__code__ and _same_closure(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same_closure, a, b))
    return type(a) is type(b) and a == b


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention function for transformers: `[1, heads, N, D]` in, `[1, N, heads, D]` out."""
    if not isinstance(attention_mask, Mask):
        raise UnpackableError("it builds its own attention mask or bias")
    if not attention_mask.plain:
        raise UnpackableError("its attention is chunked, or masked in some other way of its own")
    sinks = [x for name in _SINKS if (x := others.pop(name, None)) is not None]
    refuse_other_tensors("attention", others)
    if len(query) != 1 or key.shape[2] != query.shape[2] or key.shape[:3] != value.shape[:3]:
        raise UnpackableError("its attention does not have one key for each token")
    # Under autocast, a rotation or a norm leaves some of the three in fp32.
    q, k, v = (x.squeeze(0).transpose(0, 1).to(attention_mask.dtype) for x in (query, key, value))
    scoring: dict[str, Any] = {
        "scale": scaling,
        "window": attention_mask.window,
        "softcap": softcap,
    }
    if sinks:
        (scoring["sinks"],) = sinks
    return attention_mask.apply(module, q, k, v, **scoring).unsqueeze(0), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)
