"""`linear_logprob_entropy` and `linear_policy_loss`: their oracles, inputs and cases."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify import logprobs, losses
from rl_engine.verify.compare import Against, in_fp64
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.logprobs import EVERY_TRANSFORM, MASK_DTYPES
from rl_engine.verify.table import DTYPES, Table

HEAD = ("hidden", "weight", "tokens", "bias", "mask", "temperature", "scale", "softcap")


def logprob_oracle(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    **transform: Any,
) -> dict[str, Tensor]:
    if mask is not None:
        hidden = torch.where(mask.bool()[..., None], hidden, 0)
    logits = hidden @ weight.T + (0 if bias is None else bias)
    return logprobs.oracle(logits, tokens, mask, **transform)


def loss_oracle(**inputs: Any) -> dict[str, Tensor]:
    per_token = logprob_oracle(**{name: inputs[name] for name in HEAD if name in inputs})
    rest = {name: value for name, value in inputs.items() if name not in HEAD}
    stats = {f"stats.{name}": value.detach() for name, value in per_token.items()}
    rest.update(per_token, mask=inputs.get("mask"))
    return losses.oracle(**rest) | stats


def build_head(
    make: Maker,
    shape: Sequence[int] = (5, 7),
    *,
    width: int = 19,
    vocab: int = 67,
    bias: bool = False,
    banned: bool = False,
    frozen: Sequence[str] = (),
    weight_dtype: torch.dtype | None = None,
    kept: float | None = None,
    mask_dtype: torch.dtype = torch.bool,
    **options: Any,
) -> Inputs:
    """Builds `shape` tokens and a `[vocab, width]` head. `banned` puts -inf in the bias."""
    tokens = make.integers(shape, vocab)
    tokens.view(-1)[-1:] = vocab - 1
    keep = None if kept is None else make.flags(shape, kept)
    inputs: Inputs = {
        "hidden": make.floats(make.normal((*shape, width)), keep),
        "weight": make.floats(make.normal((vocab, width), 1.5 / width**0.5), dtype=weight_dtype),
    }
    if bias or banned:
        ban = make.flags([vocab], 0.7 * banned).index_fill(0, tokens.flatten(), False)
        values = make.normal([vocab]).masked_fill(ban, -math.inf)
        inputs["bias"] = make.floats(values, dtype=weight_dtype)
    for name, tensor in inputs.items():
        tensor.requires_grad_(name not in frozen)
    inputs |= {"tokens": make.tokens(tokens, keep), "mask": make.mask(keep, mask_dtype)}
    return inputs | options


def build_loss(
    make: Maker, shape: Sequence[int] = (5, 7), *, loss: Inputs | None = None, **head: Any
) -> Inputs:
    """Builds a loss's inputs. It takes the options of `build_head`, and in `loss` those of
    `losses.build_around`."""
    inputs = build_head(make, shape, **head)
    exact = in_fp64(inputs)
    keep = None if exact["mask"] is None else exact["mask"].bool()
    with torch.no_grad():
        current = _logprobs_in_pieces(exact)
    # Old log-probs and advantages come from these ops, so they are fp32 whatever the model is.
    rest = losses.build_around(make, current, keep, input_dtype=torch.float32, **(loss or {}))
    return inputs | rest


def _logprobs_in_pieces(head: Inputs) -> Tensor:
    """The oracle's log-probs, without ever holding all the logits of a benchmark's size."""
    tokens, hidden = head["tokens"], head["hidden"]
    rows = {"hidden": hidden.reshape(-1, hidden.shape[-1]), "tokens": tokens.reshape(-1)}
    if head["mask"] is not None:
        rows["mask"] = head["mask"].reshape(-1)
    result = torch.empty(tokens.numel())
    for start in range(0, tokens.numel(), 256):
        piece = {name: x[start : start + 256] for name, x in rows.items()}
        result[start : start + 256] = logprob_oracle(**head | piece)["logprobs"]
    return result.view(tokens.shape)


LINEAR_LOGPROB_ENTROPY = Table(
    "linear_logprob_entropy", build_head, Against(logprob_oracle, multiplies="hidden")
)
LINEAR_POLICY_LOSS = Table(
    "linear_policy_loss", build_loss, Against(loss_oracle, multiplies="hidden")
)


def add(name: str, dtypes: Sequence[torch.dtype] = DTYPES, **head: Any) -> None:
    """Adds a case of the head to both ops."""
    loss = {"reference": True, "kl_coef": 0.1, "entropy_coef": 0.05}
    LINEAR_LOGPROB_ENTROPY.add(name, dtypes, **head)
    LINEAR_POLICY_LOSS.add(name, dtypes, loss=loss, **head)


add("plain")
add("temperature", temperature=0.7)
add("scale", scale=0.3, bias=True)
add("softcap", softcap=2.0, bias=True)
add("every_head_option", tag="quick", bias=True, kept=0.7, **EVERY_TRANSFORM)
add("banned_by_bias", banned=True, temperature=0.7)
add("banned_by_bias_capped", banned=True, **EVERY_TRANSFORM)
add("frozen_head", frozen=("weight", "bias"), bias=True, kept=0.7)
add("frozen_hidden", frozen=("hidden",), bias=True, kept=0.7)
add("bias_alone_trains", frozen=("hidden", "weight"), bias=True)
add("all_frozen", frozen=("hidden", "weight"), kept=0.7)
add("fp32_head", (torch.bfloat16, torch.float16), weight_dtype=torch.float32, bias=True, kept=0.7)
add("bf16_head", (torch.float32, torch.float16), weight_dtype=torch.bfloat16, bias=True)
for width, vocab in ((1, 2), (3, 9), (8, 16), (17, 33), (33, 1025), (64, 2048), (5, 2049)):
    add(f"head_{vocab}x{width}", width=width, vocab=vocab, temperature=0.7)
add("many_rows", tag="heavy", shape=(7, 601), kept=0.8, bias=True, temperature=0.7)
add("real_vocab", [torch.bfloat16], tag="heavy", shape=(2, 9), width=16, vocab=49_152, kept=0.8)
add("no_rows", shape=(0, 4), bias=True)
add("no_steps", shape=(3, 0), kept=0.5)
add("nothing_unmasked", kept=0.0, bias=True)
for mask_dtype in MASK_DTYPES:
    add(f"mask_{str(mask_dtype)[6:]}", [torch.float32], kept=0.5, mask_dtype=mask_dtype)
for layout in (*LAYOUTS, "mixed"):
    add(layout, layout=layout, bias=True, kept=0.7)
    add(f"{layout}_unmasked", [torch.float32], layout=layout, bias=True)

LINEAR_LOGPROB_ENTROPY.add("expanded", layout={"hidden": "expanded", "tokens": "expanded"})
LINEAR_LOGPROB_ENTROPY.add("one_row", shape=(), bias=True)
LINEAR_LOGPROB_ENTROPY.add("four_dims", shape=(2, 3, 2), kept=0.7, layout="sliced")
LINEAR_LOGPROB_ENTROPY.add("logprobs_alone", unused=("entropy",), bias=True)
LINEAR_LOGPROB_ENTROPY.add("entropy_alone", unused=("logprobs",), bias=True)

for name, loss in losses.OPTIONS.items():
    shape = (sum(loss["lengths"]),) if "lengths" in loss else (6, 7)
    LINEAR_POLICY_LOSS.add(name, DTYPES[:2], shape=shape, kept=0.8, temperature=0.7, loss=loss)
LINEAR_POLICY_LOSS.add("packed_without_rows", shape=(23,), kept=0.8)

# More logits than one chunk holds on the CPU, and a 16-bit weight too large to widen at once.
CHUNKS: Inputs = {"tag": "heavy", "shape": (3, 113), "vocab": 65_537, "width": 33, "kept": 0.97}
LINEAR_LOGPROB_ENTROPY.add("two_chunks", [torch.bfloat16], bias=True, **CHUNKS)
LINEAR_POLICY_LOSS.add(
    "two_chunks",
    [torch.float32],
    loss=losses.EVERY_OPTION | {"correction": "token_truncate", "row_advantages": True},
    **CHUNKS,
)
