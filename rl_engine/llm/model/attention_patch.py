"""Runs a transformers model's attention through a function of ours, with no code for any one model.

A model asks transformers for a mask, hands it down to its layers, and gives it to the attention
function that its config names. Ours makes no mask. It returns a `_Mask` that holds the layer's
window and the function to call, so both travel with the layer's arguments and are still there when
a checkpointed layer runs again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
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


class UnpackableError(RuntimeError):
    """The model asks for something that tree attention does not do."""


@dataclass(frozen=True)
class _Mask:
    attend: Attend
    dtype: torch.dtype
    window: int | None
    plain: bool
    """Causal, with the window and nothing else. A model may make masks that no layer uses."""

    def __getitem__(self, index: tuple[Any, ...]) -> "_Mask":
        """Gemma 4 cuts its masks down to the queries that it needs, which here are all of them."""
        if all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in index):
            return self
        raise UnpackableError("it edits its attention mask")


def configs_of(model: nn.Module) -> list[Any]:
    """Every config from which a part of the model reads the name of its attention."""
    configs = (vars(module).get("config") for module in model.modules())
    return list({id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values())


@contextmanager
def use_implementation(configs: Sequence[Any], name: str) -> Iterator[None]:
    """Name another attention function in these configs, for the length of the block."""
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
    """The masks that a model makes in the block lead to `attend`, which gets inputs of `dtype`."""
    token = _current.set((attend, dtype))
    try:
        yield
    finally:
        _current.reset(token)


def _mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _Mask:
    """The window is read here, since the mask is all that a model's eager attention obeys."""
    plain = sliding_window_causal_mask_function(local_size) if local_size else causal_mask_function
    return _Mask(*_current.get(), window=local_size or None, plain=_same(mask_function, plain))


def _same(a: Any, b: Any) -> bool:
    """Whether two closures are the same code around the same values."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = [tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b)]
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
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
    """Takes `[1, heads, N, D]` and returns `[1, N, heads, D]`."""
    if not isinstance(attention_mask, _Mask):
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
    out = attention_mask.attend(
        q, k, v, scale=scaling, window=attention_mask.window, softcap=softcap
    )
    return out.unsqueeze(0), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}

# A prompt, two equal branches around a third that has a child, and a second root.
_SEGMENTS = [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9], [10, 11], [5, 6, 7], [12, 13, 14]]
_PARENTS = [-1, 0, 0, 2, 0, -1]
_POSITIONS = [0, 1, 2, 3, 4, 5, 6, 7, 5, 6, 7, 8, 5, 6, 7, 0, 1, 2]
_OFFSETS = [0, 5, 8, 10, 12, 15, 18]
_TWINS = slice(5, 8), slice(12, 15)
_PATHS = [[0, 1, 2, 3, 4, 8, 9, 10, 11], [0, 1, 2, 3, 4, 12, 13, 14], [15, 16, 17]]
PROBE_TOKENS = 15


def key_shapes(model: Any, logits: Callable[..., Tensor], tokens: Tensor) -> list[torch.Size]:
    """`[Hkv, D]` for each attention call of a forward pass. Raises `UnpackableError` with why not.

    `logits` is `Policy.logits`, and `tokens` are `PROBE_TOKENS` ids for the experiment.
    """
    _check_structure(model)
    ids = tokens[[token for segment in _SEGMENTS for token in segment]]
    shapes: list[torch.Size] = []

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        # Positions show here in full, however little they move the logits of an untrained model.
        if not all(agree(x[_TWINS[0]], x[_TWINS[1]]) for x in (q, k, v)):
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
    """The length past which the model's rotary embedding depends on the longest sequence."""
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


def _check_structure(model: Any) -> None:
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
        raise UnpackableError("it scales far queries by their place in the batch")
    adapters = getattr(model, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        raise UnpackableError("its adapter is switched on by tokens earlier in the sequence")
