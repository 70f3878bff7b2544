"""Draws tokens from logits, with top-k, top-p and min-p and without sorting."""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.dispatch import load, opaque
from rl_engine.ops.logprob import too_deep
from rl_engine.ops.logprob.rows import bounded
from rl_engine.ops.sampling import reference
from rl_engine.ops.sampling.reference import Filters

BACKENDS = ("native", "triton", "torch")


class Sampled(NamedTuple):
    tokens: Tensor
    logprobs: Tensor


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    generator: torch.Generator | None = None,
    uniforms: Tensor | None = None,
) -> Sampled:
    """Draws one token per row of `logits` `[..., V]`; temperature 0 takes the first maximum.

    Filters apply in the order top-k, top-p, min-p, and each keeps every token tied with the last
    one it keeps. The log-probs are those of `logprob_entropy` at this temperature (1 when
    greedy), before filtering, so an unchanged policy has ratio 1.

    A row's token is where its cumulative probability passes one random number in `[0, 1)`. Those
    come from `generator`, unless they are given as `uniforms` `[...]`.
    """
    check.logits(logits)
    filters = _filters(logits, temperature, top_k, top_p, min_p)
    if generator is not None:
        _check_generator(generator, logits.device)
    if uniforms is not None:
        _check_uniforms(uniforms, logits, generator)
    backend = select("sample", BACKENDS, logits.device, logits.dtype, too_deep(logits))

    dtype = uniform_dtype(logits.device)
    count = logits.shape[:-1].numel()
    if filters.greedy:
        uniforms = torch.zeros(count, dtype=dtype, device=logits.device)
    elif uniforms is not None:
        uniforms = uniforms.detach().to(dtype).flatten().contiguous()
    elif generator is None:
        uniforms = torch.rand(count, dtype=dtype, device=logits.device)
    else:
        uniforms = torch.rand(count, dtype=dtype, device=logits.device, generator=generator)
    tokens, logprobs = _sample(backend, logits.detach(), uniforms, filters)
    if check.readable(logprobs) and logprobs.isnan().any():
        row = int(logprobs.isnan().nonzero()[0])
        raise ValueError(f"logits must allow a token and hold no NaN or +inf; row {row} does not")
    return Sampled(tokens.view(logits.shape[:-1]), logprobs.view(logits.shape[:-1]))


def sample_into(
    tokens: Tensor, logprobs: Tensor, logits: Tensor, uniforms: Tensor, **filters: Any
) -> None:
    """Do what `sample` does, in place and with no look at any value.

    The results and `uniforms` are contiguous `[R]`, and `filters` are all four of `sample`'s. A row
    that allows no token, or holds NaN or +inf, gets a NaN log-prob.
    """
    check.logits(logits)
    backend = select("sample", BACKENDS, logits.device, logits.dtype, too_deep(logits))
    _kernels(backend).sample(logits, uniforms, _filters(logits, **filters), tokens, logprobs)


def uniform_dtype(device: torch.device) -> torch.dtype:
    """53 random bits a row: with 24, tokens rarer than 6e-8 could never be drawn."""
    return torch.float32 if device.type == "mps" else torch.float64


def _filters(
    logits: Tensor, temperature: float, top_k: int | None, top_p: float, min_p: float
) -> Filters:
    temperature = check.number("temperature", temperature, 0.0)
    top_k = 0 if top_k is None else check.integer("top_k", top_k, 1)
    return Filters(
        gain=bounded(1.0 / temperature) if temperature else 1.0,
        greedy=temperature == 0,
        top_k=top_k if top_k < logits.shape[-1] else 0,
        top_p=check.number("top_p", top_p, 0.0, 1.0, above=True),
        min_p=check.number("min_p", min_p, 0.0, 1.0),
    )


def _kernels(backend: str) -> ModuleType:
    return reference if backend == "torch" else load(__name__, backend)


def _check_generator(generator: object, device: torch.device) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator; got {type(generator).__name__}")
    if generator.device.type != device.type:
        raise ValueError(f"generator must be on {device}, like logits; got {generator.device}")


def _check_uniforms(uniforms: Tensor, logits: Tensor, generator: object) -> None:
    if generator is not None:
        raise ValueError("uniforms must be None if a generator is given")
    check.floating("uniforms", uniforms, logits.shape[:-1], logits.device)
    if check.readable(uniforms) and uniforms.numel():
        low, high = map(float, uniforms.detach().aminmax())
        if not 0 <= low <= high < 1:
            raise ValueError(f"uniforms must be in [0, 1); got values from {low} to {high}")


def _allocate(logits: Tensor, uniforms: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens = torch.empty_like(uniforms, dtype=torch.int64)
    return tokens, torch.empty_like(uniforms, dtype=check.result_dtype(logits))


@opaque("sample", _allocate)
def _sample(
    backend: str, logits: Tensor, uniforms: Tensor, filters: Filters
) -> tuple[Tensor, Tensor]:
    out = _allocate(logits, uniforms)
    _kernels(backend).sample(logits, uniforms, filters, *out)
    return out
