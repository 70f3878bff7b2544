"""Whether a model gives the same result on a packed tree as on each of its sequences alone.

It does if its tokens meet only in attention that `ops.attention` can do, and know their place only
from `position_ids`. An experiment shows that. The model's structure is read for what a short one
would miss: whatever begins at some length, or adds nothing until it has been trained.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.llm import bridge
from rl_engine.llm.bridge import UnpackableError
from rl_engine.llm.head import PROBE_FAILURES, agree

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
    configs = [c for c in bridge.configs_of(model) if c._attn_implementation == "sdpa"]
    with bridge.implementation(configs, "eager"):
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
