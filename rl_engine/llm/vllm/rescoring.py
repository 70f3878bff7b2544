"""Compute the trainer's log-probs for vLLM's samples, and the probability that its filters keep."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.llm.model.batching import MicroBatch, token_places
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Sample

_LOGITS_AT_ONCE = 1 << 24
_LIKELIEST = 256  # most rows reach top_p within these, which spares sorting the vocabulary


def filters(sampling: SamplingParams) -> bool:
    """Return whether top-k, top-p or min-p is in effect."""
    cuts = sampling.top_k is not None or sampling.top_p < 1 or sampling.min_p > 0
    return cuts and sampling.temperature > 0


def rescore(
    policy: LanguagePolicy, samples: Sequence[Sample], sampling: SamplingParams
) -> dict[Sample, list[tuple[float, float]]]:
    """Return the trainer's log-prob of each sampled token, and the log of the kept mass there."""
    places, temperature = token_places(samples), sampling.temperature or 1.0
    result = torch.zeros(sum(map(len, places.values())), 2, device=policy.device)

    def fill(batch: MicroBatch) -> None:
        for rows, logits in _logits(policy, batch):
            index, tokens = batch.index[rows], batch.tokens[rows]
            result[index, 0] = ops.logprob_entropy(logits, tokens, temperature=temperature)[0]
            if filters(sampling):
                result[index, 1] = kept_mass(logits, sampling).log()

    with torch.no_grad():
        policy.for_each_batch(places, fill)
    pairs = [(logprob, mass) for logprob, mass in result.tolist()]
    return {sample: pairs[own.start : own.stop] for sample, own in places.items()}


def kept_mass(logits: Tensor, sampling: SamplingParams) -> Tensor:
    """Return the probability `[N]`, at the temperature, of the tokens that vLLM's filters keep."""
    probs = (logits.float() / sampling.temperature).softmax(-1)
    size = probs.shape[-1]
    if sampling.min_p:
        probs = probs * (probs >= sampling.min_p * probs.amax(-1, keepdim=True))
    if sampling.top_k and sampling.top_k < size:
        probs = probs * (probs >= probs.topk(sampling.top_k).values[:, -1:])  # ties stay
    mass = probs.sum(-1)
    if sampling.top_p == 1:
        return mass
    wanted = sampling.top_p * mass
    mass = _first_sum_from(probs.topk(min(_LIKELIEST, size)).values, wanted)
    if (short := mass < wanted).any():
        mass[short] = _first_sum_from(probs[short].sort(descending=True).values, wanted[short])
    return mass


def _first_sum_from(descending: Tensor, wanted: Tensor) -> Tensor:
    """Return the first cumulative sum of each row that reaches `wanted`."""
    sums = descending.cumsum(-1)
    place = (sums < wanted[:, None]).sum(-1, keepdim=True).clamp(max=sums.shape[-1] - 1)
    return sums.gather(-1, place)[:, 0]


def _logits(policy: LanguagePolicy, batch: MicroBatch) -> Iterator[tuple[slice, Tensor]]:
    """Yield the logits that predict the batch's sampled tokens, a few rows at a time."""
    if (head := policy.linear_head) is None:
        logits = policy.chosen_logits(batch)
        yield from ((rows, logits[rows]) for rows in _chunks(*logits.shape))
        return
    hidden, weight, bias = policy.hidden_states(batch), head.layer.weight.float(), head.layer.bias
    for rows in _chunks(len(hidden), len(weight)):
        products = hidden[rows].float() @ weight.T
        yield rows, head.logits(products if bias is None else products + bias)


def _chunks(rows: int, columns: int) -> Iterator[slice]:
    step = max(_LOGITS_AT_ONCE // columns, 1)
    return (slice(start, start + step) for start in range(0, rows, step))
