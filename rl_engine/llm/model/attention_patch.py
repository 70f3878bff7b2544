"""Replace a transformers model's attention with ours, and test whether that is exact.

No code here is specific to one model. A model asks transformers for a mask, passes it down to its
layers, and gives it to the attention function that its config names. Our mask function makes no
tensor. It returns a `Mask` that holds the layer's window and the function to call, so both travel
with the layer's arguments and are still there when a checkpointed layer runs again.

A model can be packed if its tokens interact only through attention that `ops.attention` supports,
and know their position only from `position_ids`. `key_shapes` tests that with a short forward pass.
It also reads the model's structure for what such a pass would miss: features that begin at some
length, or that have no effect until they are trained.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

from rl_engine import ops
from rl_engine.llm.model.head import PROBE_FAILURES, agree

NAME = "rl_engine"

Attend = Callable[..., Tensor]
"""`(q, k, v, *, scale, window, softcap) -> out`, with the shapes of `ops.attention`."""

_POSITION_INPUTS = ("position_ids", "cache_position")
_SINKS = ("s_aux", "sinks")
_current: ContextVar[tuple[Attend, torch.dtype]] = ContextVar("attend")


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
    """The cache's keys and values, each `[S, Hkv, D]`, for each of the calls to come."""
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
    """The model needs something that tree attention does not support."""


@dataclass(frozen=True)
class Mask:
    """Passed to a model's layers in place of an attention mask."""

    attend: Attend
    dtype: torch.dtype
    window: int | None
    plain: bool
    """Whether it is causal, with at most a window. A model may make masks that no layer uses."""

    def apply(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        """Call `attend` on behalf of the attention module `layer`."""
        extra = {"layer": layer} if isinstance(self.attend, LayerAttend) else {}
        return self.attend(q, k, v, **scoring, **extra)

    def __getitem__(self, index: tuple[Any, ...]) -> "Mask":
        """Allow slices that keep everything. Gemma 4 slices its masks to the queries it needs."""
        if all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in index):
            return self
        raise UnpackableError("it edits its attention mask")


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
def attention_function(attend: Attend, dtype: torch.dtype) -> Iterator[None]:
    """Send the attention of passes that start in the block to `attend`, with inputs of `dtype`."""
    token = _current.set((attend, dtype))
    try:
        yield
    finally:
        _current.reset(token)


def _mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Mask:
    """Make the `Mask` of a layer.

    The window is read from here and not from the config, since eager attention obeys only the mask.
    """
    plain = sliding_window_causal_mask_function(local_size) if local_size else causal_mask_function
    return Mask(
        *_current.get(), window=local_size or None, plain=_same_closure(mask_function, plain)
    )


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
    for name, other in others.items():
        if isinstance(other, Tensor) and name not in _POSITION_INPUTS:
            what = "sinks" if name in _SINKS else f"the extra input {name}"
            raise UnpackableError(f"its attention has {what}")
    if value.shape != key.shape:
        raise UnpackableError("its value heads differ in size from its key heads")
    if len(query) != 1 or key.shape[2] != query.shape[2]:
        raise UnpackableError("its attention does not have one key for each token")
    # Under autocast, a rotation or a norm leaves some of the three in fp32.
    q, k, v = (x.squeeze(0).transpose(0, 1).to(attention_mask.dtype) for x in (query, key, value))
    scoring = {"scale": scaling, "window": attention_mask.window, "softcap": softcap}
    return attention_mask.apply(module, q, k, v, **scoring).unsqueeze(0), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}

# The tree for the test: a prompt, two equal branches around a third that has a child, and a second
# root.
_SEGMENTS = [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9], [10, 11], [5, 6, 7], [12, 13, 14]]
_PARENTS = [-1, 0, 0, 2, 0, -1]
_POSITIONS = [0, 1, 2, 3, 4, 5, 6, 7, 5, 6, 7, 8, 5, 6, 7, 0, 1, 2]
_OFFSETS = [0, 5, 8, 10, 12, 15, 18]
_EQUAL_BRANCHES = slice(5, 8), slice(12, 15)
_PATHS = [[0, 1, 2, 3, 4, 8, 9, 10, 11], [0, 1, 2, 3, 4, 12, 13, 14], [15, 16, 17]]
PROBE_TOKENS = 15


def key_shapes(model: Any, logits: Callable[..., Tensor], tokens: Tensor) -> list[torch.Size]:
    """Test that the model can be packed, and return `[Hkv, D]` for each attention call in a pass.

    `logits` is the policy's method, and `tokens` are `PROBE_TOKENS` ids for the test. Raises
    `UnpackableError` with the reason if the model cannot be packed.
    """
    _check_structure(model)
    ids = tokens[[token for segment in _SEGMENTS for token in segment]]
    shapes: list[torch.Size] = []

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        # A wrong position shows clearly here, however little it moves an untrained model's logits.
        if not all(agree(x[_EQUAL_BRANCHES[0]], x[_EQUAL_BRANCHES[1]]) for x in (q, k, v)):
            raise UnpackableError("it ignores position_ids, or mixes tokens outside attention")
        shapes.append(k.shape[1:])
        offsets, parents = torch.tensor(_OFFSETS), torch.tensor(_PARENTS)
        return ops.attention(q, k, v, offsets, parents=parents, **scoring)

    try:
        packed = logits(ids[None], torch.tensor([_POSITIONS], device=ids.device), attend)[0]
    except UnpackableError:
        raise
    except (*PROBE_FAILURES, KeyError, AssertionError) as error:
        raise UnpackableError(
            "its attention needs a mask or bias of its own, as with ALiBi "
            f"({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        ) from error
    if not shapes:
        raise UnpackableError("it does not use transformers' attention interface")

    # Some versions of transformers drop the soft cap under SDPA.
    configs = [c for c in configs_of(model) if c._attn_implementation == "sdpa"]
    with use_implementation(configs, "eager"):
        if not all(agree(packed[path], logits(ids[None, path])[0]) for path in _PATHS):
            raise UnpackableError("packed sequences do not get the logits that they get alone")
    return shapes


def rope_threshold(model: Any) -> int | None:
    """Return the length past which the rotary embedding depends on the longest sequence, if any."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    thresholds = [
        config.max_position_embeddings
        if "dynamic" in part["rope_type"]
        else part["original_max_position_embeddings"]
        for part in (rope, *rope.values())  # one set of parameters, or one for each kind of layer
        if isinstance(part, dict) and "rope_type" in part
        if "dynamic" in part["rope_type"] or {"long_factor", "long_mscale"} & part.keys()
    ]
    return min(thresholds, default=None)


def may_pack(model: Any) -> bool:
    """Return whether the model's structure allows packing. This reads none of its weights."""
    try:
        _check_structure(model)
    except UnpackableError:
        return False
    return True


def _check_structure(model: Any) -> None:
    """Raise `UnpackableError` for features that a short forward pass would not reveal."""
    config = model.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise UnpackableError(f"it has layers of the kind {', '.join(sorted(kinds))}")
    if getattr(model, "_is_stateful", False):
        raise UnpackableError("it has recurrent layers")
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in model.get_decoder().modules()):
        raise UnpackableError("it has convolutional or recurrent layers")
    if rope_threshold(model) is not None:
        raise UnpackableError("its rotary embedding depends on the length of the sequence")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnpackableError("it scales far queries by their position in the batch")
    adapters = getattr(model, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        raise UnpackableError("its adapter is switched on by tokens earlier in the sequence")
