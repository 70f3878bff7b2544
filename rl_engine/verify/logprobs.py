"""`logprob_entropy`: its oracle, inputs and cases."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import Against
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import Table


def log_softmax(
    logits: Tensor, temperature: float = 1.0, scale: float = 1.0, softcap: float | None = None
) -> Tensor:
    forbidden = logits == -math.inf
    z = scale * logits.masked_fill(forbidden, 0)
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return (z / temperature).masked_fill(forbidden, -math.inf).log_softmax(-1)


def oracle(
    logits: Tensor, tokens: Tensor, mask: Tensor | None = None, **transform: Any
) -> dict[str, Tensor]:
    keep = torch.ones(tokens.shape, dtype=torch.bool) if mask is None else mask.bool()
    log_p = log_softmax(logits[keep], **transform)
    p = log_p.exp()
    logprobs = log_p.gather(1, tokens[keep].long()[:, None])[:, 0]
    entropy = -(p * log_p.masked_fill(p == 0, 0)).sum(1)
    zeros = logits.new_zeros(tokens.shape)
    return {
        "logprobs": zeros.masked_scatter(keep, logprobs),
        "entropy": zeros.masked_scatter(keep, entropy),
    }


def build(
    make: Maker,
    shape: Sequence[int] = (2, 3, 67),
    *,
    std: float = 2.0,
    shift: float = 0.0,
    ramp: float = 0.0,
    banned: str | None = None,
    banned_prefix: int = 0,
    kept: float | None = None,
    mask_dtype: torch.dtype = torch.bool,
    token_dtype: torch.dtype = torch.int64,
    **options: Any,
) -> Inputs:
    """Builds logits of `shape` that rise by `ramp` along a row. A mask keeps the share `kept`.

    `banned` is "inf" or "min": the value of half of the logits and of the first `banned_prefix`.
    """
    *rows, vocab = shape
    tokens = banned_prefix + make.integers(rows, vocab - banned_prefix)
    tokens.view(-1)[-1:] = vocab - 1  # The last column is the one that a tail loop loses.
    logits = make.normal(shape, std).add_(torch.linspace(shift, shift + ramp, vocab))
    logits = logits.to(make.dtype)
    if banned:
        ban = make.flags(shape, 0.5).scatter(-1, tokens[..., None], False)
        ban[..., :banned_prefix] = True
        logits[ban] = {"inf": -math.inf, "min": torch.finfo(make.dtype).min}[banned]
    keep = None if kept is None else make.flags(rows, kept)
    return {
        "logits": make.floats(logits, keep).requires_grad_(),
        "tokens": make.tokens(tokens, keep, token_dtype),
        "mask": make.mask(keep, mask_dtype),
        **options,
    }


EVERY_TRANSFORM: dict[str, Any] = {"temperature": 0.7, "scale": 1.3, "softcap": 5.0}
MASK_DTYPES = (torch.uint8, torch.int64, torch.float32, torch.bfloat16)

LOGPROB_ENTROPY = Table("logprob_entropy", build, Against(oracle))
add = LOGPROB_ENTROPY.add

add("defaults")
add("temperature", tag="quick", shape=(3, 1031), temperature=0.7)
add("hot", temperature=2.5)
add("scale", scale=0.3)
add("softcap", softcap=3.0)
add("softcap_far_above_the_logits", softcap=1000.0)
add("every_option", tag="quick", shape=(2, 5, 67), kept=0.6, banned="inf", **EVERY_TRANSFORM)
add("logprobs_alone", unused=("entropy",), temperature=0.7)
add("entropy_alone", unused=("logprobs",), temperature=0.7)
add("int32_tokens", token_dtype=torch.int32, kept=0.6)

add("vocab_1", shape=(3, 1), exact_zeros=False, temperature=0.7)
for vocab in (2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 1023, 1024, 1025, 2047, 2048, 2049):
    add(f"vocab_{vocab}", shape=(5, vocab), temperature=0.7)
for vocab in (7, 33, 2049):
    add(f"vocab_{vocab}_capped", shape=(5, vocab), **EVERY_TRANSFORM)
add("real_vocab", tag="heavy", shape=(3, 151_936), temperature=0.7)
add("several_chunks", tag="heavy", shape=(3, 7, 32_771), kept=0.9, layout="sliced")
add("many_rows", tag="heavy", shape=(2051, 33), kept=0.8, temperature=0.7)
add("one_row", shape=(67,), temperature=0.7)
add("four_dims", shape=(2, 3, 2, 19), kept=0.7, layout="sliced")
add("no_rows", shape=(0, 7))
add("no_steps", shape=(3, 0, 7), kept=0.5)

add("far_above_zero", shift=1e4, temperature=0.7)
add("peaked", std=30.0, exact_zeros=False)
add("saturated_cap", std=100.0, softcap=30.0, exact_zeros=False)
add("far_below_zero", shape=(3, 1025), shift=-100.0)
add("rising_maximum", shape=(3, 4099), ramp=40.0, shift=-40.0, temperature=0.7)
add("falling_maximum", shape=(3, 4099), ramp=-300.0, temperature=0.7)
for banned in ("inf", "min"):
    add(f"{banned}_logits", banned=banned, temperature=0.7)
    add(f"{banned}_logits_capped", banned=banned, **EVERY_TRANSFORM)
    add(f"{banned}_prefix", shape=(3, 2101), banned=banned, banned_prefix=2060, temperature=0.7)

add("nothing_unmasked", kept=0.0)
for mask_dtype in MASK_DTYPES:
    add(f"mask_{str(mask_dtype)[6:]}", [torch.float32], kept=0.5, mask_dtype=mask_dtype)
for layout in (*LAYOUTS, "expanded", "mixed"):
    add(layout, shape=(3, 4, 67), layout=layout, kept=0.7, temperature=0.7)
    add(f"{layout}_wide", shape=(3, 2051), layout=layout, **EVERY_TRANSFORM)
