"""`sample`: its oracle, inputs and cases."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.compare import PRECISION, error, in_fp64, result_dtype
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.logprobs import log_softmax
from rl_engine.verify.table import DTYPES, Case, Table

SURPRISE = 25.0
"""A fair sampler fails the frequency test on a token with probability under 2 exp(-SURPRISE)."""


def oracle(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """The probability of drawing each token of one row. Ties at a boundary are all kept."""
    if temperature == 0:
        first = (logits == logits.max()).nonzero()[0]
        return torch.zeros_like(logits).index_fill(0, first, 1.0)
    p = log_softmax(logits, temperature).exp()
    if top_k is not None:
        p = p * (p >= p.sort(descending=True).values[:top_k][-1])
    if top_p < 1:
        ranked = (p / p.sum()).sort(descending=True)
        needed = int((ranked.values.cumsum(0) < top_p).sum()) + 1
        p = p * (p >= p[ranked.indices[:needed][-1]])
    p = p * (p >= min_p * p.max())
    return p / p.sum()


def judge(case: Case, op: Callable[..., Any], inputs: Inputs) -> dict[str, float]:
    """Checks the support, the log-probs, the frequencies, and each row against its own draw."""
    options = in_fp64(inputs)
    logits, generator = options.pop("logits"), options.pop("generator")
    rows = logits.reshape(-1, logits.shape[-1])
    replay = torch.Generator(generator.device).set_state(generator.get_state())
    draws = torch.rand(len(rows), dtype=torch.float64, device=replay.device, generator=replay).cpu()

    got = op(**inputs)
    if (got.tokens.dtype, got.logprobs.dtype) != (torch.int64, result_dtype(case)):
        return {f"the outputs are {got.tokens.dtype} and {got.logprobs.dtype}": math.inf}
    if got.tokens.shape != logits.shape[:-1]:
        return {f"tokens has shape {tuple(got.tokens.shape)}": math.inf}
    tokens = got.tokens.cpu().reshape(-1, 1)
    if ((tokens < 0) | (tokens >= rows.shape[1])).any():
        return {"a token is out of range": math.inf}

    log_p = log_softmax(rows, options.get("temperature") or 1.0).gather(1, tokens)
    precision = PRECISION[result_dtype(case)]
    want = log_p.view(got.tokens.shape)
    errors = {"logprobs": error(got.logprobs, want, precision, exact_zeros=False)}
    if len(rows) == 0:
        return errors

    distinct = rows[:1] if (rows == rows[0]).all() else rows
    p = torch.stack([oracle(row, **options) for row in distinct]).expand_as(rows)
    mass, upper = p.gather(1, tokens)[:, 0], p.cumsum(1).gather(1, tokens)[:, 0]
    # The op inverts the CDF in token order, so a token kept or dropped in error moves the others.
    miss = torch.maximum(draws - upper, upper - mass - draws).clamp(min=0)
    return errors | {
        "support": 0.0 if (mass > 0).all() else math.inf,
        "frequencies": _frequency_error(tokens[:, 0], p),
        "inverse CDF": miss.max().item() / PRECISION[torch.float32],
    }


def _frequency_error(tokens: Tensor, p: Tensor) -> float:
    """The worst token's distance from its expected count, over Bernstein's bound."""
    counts = torch.bincount(tokens, minlength=p.shape[1])
    variance = (p * (1 - p)).sum(0)
    bound = SURPRISE / 3 + ((SURPRISE / 3) ** 2 + 2 * SURPRISE * variance).sqrt()
    return ((counts - p.sum(0)).abs() / bound).max().item()


def build(
    make: Maker,
    shape: Sequence[int] = (48, 67),
    *,
    std: float = 2.0,
    shift: float = 0.0,
    ties: bool = False,
    banned: str | None = None,
    banned_share: float = 0.5,
    **options: Any,
) -> Inputs:
    """Builds logits. `ties` rounds them to integers, and `banned` sets a share to "inf" or
    "min"."""
    logits = make.normal(shape, std).add_(shift)
    logits = (logits.round() if ties else logits).to(make.dtype)
    if banned:
        spared = make.integers((*shape[:-1], 1), shape[-1])
        ban = make.flags(shape, banned_share).scatter(-1, spared, False)
        logits[ban] = {"inf": -math.inf, "min": torch.finfo(make.dtype).min}[banned]
    generator = torch.Generator(make.device).manual_seed(int(make.integers((), 2**31)))
    return {"logits": make.floats(logits), "generator": generator, **options}


EVERY_FILTER: Inputs = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.03}
FILTERS: dict[str, Inputs] = {
    "defaults": {},
    "greedy": {"temperature": 0.0},
    "greedy_filtered": EVERY_FILTER | {"temperature": 0.0},
    "cold": {"temperature": 0.5},
    "hot": {"temperature": 1.8},
    "top_k": {"top_k": 7, "temperature": 1.3},
    "top_k_1": {"top_k": 1},
    "top_k_past_the_vocab": {"top_k": 5000},
    "top_p": {"top_p": 0.83, "temperature": 0.7},
    "top_p_tiny": {"top_p": 1e-6},
    "min_p": {"min_p": 0.1, "temperature": 1.3},
    "min_p_1": {"min_p": 1.0},
    "top_k_then_top_p": {"top_k": 6, "top_p": 0.71, "temperature": 1.8},
    "top_p_then_min_p": {"top_p": 0.71, "min_p": 0.2, "temperature": 1.8},
    "every_filter": EVERY_FILTER,
}
# Enough draws that even the last token kept must turn up.
ONE_ROW_MANY_DRAWS: Inputs = {"shape": (20_000, 19), "std": 1.0, "layout": "expanded"}

SAMPLE = Table("sample", build, judge)
add = SAMPLE.add

for name, filters in FILTERS.items():
    add(name, tag="quick" if name in ("greedy", "cold", "every_filter") else None, **filters)
    add(f"{name}_ties", DTYPES[:2], ties=True, **filters)
    add(f"{name}_wide", DTYPES[:2], shape=(48, 4099), **filters)
    add(f"{name}_inf_logits", DTYPES[:2], banned="inf", **filters)
    add(f"{name}_frequencies", DTYPES[:1], tag="heavy", **ONE_ROW_MANY_DRAWS, **filters)
for vocab in (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 1023, 1024, 1025, 2047, 2048, 2049):
    add(f"vocab_{vocab}", DTYPES[:3], shape=(12, vocab), temperature=0.7)
    add(f"vocab_{vocab}_filtered", DTYPES[:2], shape=(12, vocab), **EVERY_FILTER)
add("real_vocab_top_p", tag="heavy", shape=(5, 151_936), std=3.0, top_p=0.9)
add("real_vocab_top_k", DTYPES[:2], tag="heavy", shape=(3, 151_936), top_k=50)
add("flat_top_p", shape=(12, 4099), std=0.01, top_p=0.6)
add("flat_top_k", shape=(12, 4099), std=0.01, top_k=1500)
add("all_equal", std=0.0, **EVERY_FILTER)
add("wide_spread", shape=(12, 1031), std=60.0, top_k=500, top_p=0.95, temperature=20.0)
add("far_below_zero", shift=-100.0, top_k=20, top_p=0.9, min_p=0.03)
add("almost_greedy", temperature=1e-6)
add("subnormal_temperature", DTYPES[::3], temperature=1e-40)
add("almost_equal_top_p", DTYPES[::3], std=1e-6, top_p=0.5)
add("min_logits", banned="min", **EVERY_FILTER)
add("fewer_allowed_than_top_k", shape=(12, 2101), banned="inf", banned_share=0.998, top_k=50)
add("one_row", shape=(67,), **EVERY_FILTER)
add("three_dims", shape=(3, 5, 67), layout="sliced", **EVERY_FILTER)
add("no_rows", shape=(0, 7), **EVERY_FILTER)
for layout in (*LAYOUTS, "expanded"):
    add(layout, layout=layout, **EVERY_FILTER)
    add(f"{layout}_wide", DTYPES[:2], shape=(12, 2051), layout=layout, temperature=0.7)
