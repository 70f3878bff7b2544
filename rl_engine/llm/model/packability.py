"""Test whether a model gives the same result packed, and find what its layers cache.

A model can be packed if its tokens interact only through the attention, the convolutions and the
recurrences that we replace, and know their position only from `position_ids`. `cache_layout` tests
that with a few short passes. It also reads the model's structure for what such a pass would miss:
features that begin at some length, or that have no effect until they are trained.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.llm.model import recurrence_patch
from rl_engine.llm.model.attention_patch import UnpackableError, configs_of, use_implementation
from rl_engine.llm.model.head import PROBE_FAILURES, agree
from rl_engine.llm.model.recurrence_patch import Recurrence

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_HYBRID_LAYERS = {"linear_attention", "conv", "mamba", "hybrid", "attention", "mlp", "moe"}

# The tree for the test: a prompt, two equal branches around a third that has a child, and a second
# root.
_SEGMENTS = [[0, 1, 2, 3, 4], [5, 6, 7], [8, 9], [10, 11], [5, 6, 7], [12, 13, 14]]
_PARENTS = [-1, 0, 0, 2, 0, -1]
_POSITIONS = [0, 1, 2, 3, 4, 5, 6, 7, 5, 6, 7, 8, 5, 6, 7, 0, 1, 2]
_OFFSETS = [0, 5, 8, 10, 12, 15, 18]
_EQUAL_BRANCHES = slice(5, 8), slice(12, 15)
_PATHS = [[0, 1, 2, 3, 4, 8, 9, 10, 11], [0, 1, 2, 3, 4, 12, 13, 14], [15, 16, 17]]
PROBE_TOKENS = 15
_UNKNOWN_MIXER = "it has convolutional or recurrent layers of a kind of its own"


class CacheLayout(NamedTuple):
    """What a rollout keeps of the layers of a pass."""

    heads: list[tuple[torch.Size, torch.Size]]
    """`[Hkv, D]` of the keys and `[Hkv, Dv]` of the values that are kept for each token."""
    calls: list[int]
    """For each call of attention, its entry of `heads`. Layers that share keys have the same."""
    states: list[tuple[int, ...]]
    """For each convolution and recurrence, the fp32 state that is kept for each sequence."""


def cache_layout(model: Any, logits: Callable[..., Tensor], tokens: Tensor) -> CacheLayout:
    """Test that the model can be packed, or raise `UnpackableError` with the reason.

    `logits` is the policy's method, and `tokens` are `PROBE_TOKENS` ids for the test.
    """
    _check_structure(model)
    ids = tokens[[token for segment in _SEGMENTS for token in segment]]
    offsets, parents = torch.tensor(_OFFSETS), torch.tensor(_PARENTS)
    layout = CacheLayout([], [], [])
    kept: list[tuple[Tensor, Tensor]] = []

    def check(inputs: Sequence[Tensor]) -> None:
        # A wrong position shows clearly here, however little it moves an untrained model's logits.
        if not all(agree(x[_EQUAL_BRANCHES[0]], x[_EQUAL_BRANCHES[1]]) for x in inputs):
            raise UnpackableError("it ignores position_ids, or mixes tokens in a way of its own")

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        check((q, k, v))
        same = (i for i, pair in enumerate(kept) if all(map(_is_same_view, pair, (k, v))))
        layout.calls.append(next(same, len(kept)))
        if layout.calls[-1] == len(kept):
            kept.append((k, v))
            layout.heads.append((k.shape[1:], v.shape[1:]))
        return ops.attention(q, k, v, offsets, parents=parents, **scoring)

    def recur(call: Recurrence) -> Tensor:
        check(call.inputs)
        layout.states.append(call.state_shape)
        return call.over_tree(offsets, parents=parents)[0]

    try:
        packed = logits(ids[None], torch.tensor([_POSITIONS], device=ids.device), attend, recur)[0]
        if recurrence_patch.mixers_of(model):
            _check_isolation(model, logits, tokens[None, :5])
    except UnpackableError:
        raise
    except (*PROBE_FAILURES, KeyError, AssertionError) as error:
        raise UnpackableError(
            "its attention needs a mask or bias of its own, as with ALiBi "
            f"({type(error).__name__}: {str(error).partition(chr(10))[0]})"
        ) from error
    if not (layout.calls or layout.states):
        raise UnpackableError("it does not use transformers' attention interface")

    # Some versions of transformers drop the soft cap under SDPA.
    configs = [c for c in configs_of(model) if c._attn_implementation == "sdpa"]
    with use_implementation(configs, "eager"):
        if not all(agree(packed[path], logits(ids[None, path])[0]) for path in _PATHS):
            raise UnpackableError("packed sequences do not get the logits that they get alone")
    return layout


def may_pack(model: Any) -> bool:
    """Return whether the model's structure allows packing. This reads none of its weights."""
    try:
        _check_structure(model)
    except UnpackableError:
        return False
    return True


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def _check_isolation(model: Any, logits: Callable[..., Tensor], ids: Tensor) -> None:
    """Raise `UnpackableError` if one token can reach another by a way that we do not replace.

    A mixer's memory may be too short, or its weights too small, to move the logits today. But a NaN
    passes through any weight, so the second token is made one, and must be the only one.
    """
    positions = torch.arange(ids.shape[1], device=ids.device)
    poison = torch.where(positions == 1, math.nan, 0.0)

    def check(inputs: Sequence[Tensor]) -> None:
        if any(x[positions != 1].isnan().any() for x in inputs):
            raise UnpackableError(_UNKNOWN_MIXER)

    def attend(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        check((q, k, v))
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1)

    def recur(call: Recurrence) -> Tensor:
        check(call.inputs)
        return call.inputs[0].clone()

    with model.get_input_embeddings().register_forward_hook(lambda *x: x[2] + poison[:, None]):
        check(logits(ids, positions[None], attend, recur).unbind())


def _check_structure(model: Any) -> None:
    """Raise `UnpackableError` for features that a short forward pass would not reveal."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    mixers = recurrence_patch.mixers_of(decoder)
    known = _ATTENTION_LAYERS | _HYBRID_LAYERS if mixers else _ATTENTION_LAYERS
    replaced = {inner for mixer in mixers for inner in mixer.modules()}
    sequential = {m for m in decoder.modules() if isinstance(m, nn.Conv1d | nn.RNNBase)}
    if sequential - replaced:
        raise UnpackableError(_UNKNOWN_MIXER)
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - known:
        raise UnpackableError(f"it has layers of the kind {', '.join(sorted(kinds - known))}")
    if getattr(model, "_is_stateful", False) and not (mixers or kinds):
        raise UnpackableError("it has recurrent layers")
    if any("Indexer" in type(module).__name__ for module in decoder.modules()):
        raise UnpackableError("its attention is sparse in long sequences")
    if getattr(config, "attn_temperature_tuning", False):
        raise UnpackableError("it scales far queries by their position in the batch")
    adapters = getattr(model, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        raise UnpackableError("its adapter is switched on by tokens earlier in the sequence")
