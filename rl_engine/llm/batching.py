"""Split samples into padded micro-batches under a token budget."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from rl_engine.llm.samples import Sample


@dataclass(frozen=True)
class MicroBatch:
    """B samples with N trained tokens in all.

    Only the policy reads `input_ids` and `predictors`. A loss sees the trained tokens alone, laid
    end to end as `[N]`, so it does not depend on how the samples are arranged for the model.
    """

    input_ids: Tensor
    """`[B, T]`, padded on the right, where a causal model cannot see the padding."""
    predictors: Tensor
    """`[N]`: the place in the flattened `input_ids` that predicts each trained token."""
    tokens: Tensor
    """`[N]`: the trained tokens."""
    offsets: Tensor
    """`[B + 1]`, on the host: where each sample's tokens begin among the N."""
    index: Tensor
    """`[N]`: each token's place among the trained tokens of all the samples, in their order."""


def micro_batches(
    samples: Sequence[Sample], budget: int, device: torch.device
) -> Iterator[MicroBatch]:
    """Each sample once, longest first. One that is over the budget by itself runs alone."""
    starts = [0, *accumulate(len(sample.logprobs) for sample in samples)]
    order = sorted(range(len(samples)), key=lambda i: -len(samples[i].ids))
    while order:
        width = len(samples[order[0]].ids) - 1  # the last token predicts nothing
        rows = max(budget // width, 1)
        taken, order = order[:rows], order[rows:]

        input_ids, predictors, tokens, offsets = [], [], [], [0]
        for row, i in enumerate(taken):
            ids = samples[i].ids
            trained = [t for t, chosen in enumerate(samples[i].loss_mask) if chosen]
            input_ids.append(ids[:-1] + ids[-1:] * (width + 1 - len(ids)))
            predictors.extend([row * width + t - 1 for t in trained])
            tokens.extend([ids[t] for t in trained])
            offsets.append(len(tokens))
        index = [place for i in taken for place in range(starts[i], starts[i + 1])]
        yield MicroBatch(
            input_ids=torch.tensor(input_ids, device=device),
            predictors=torch.tensor(predictors, device=device),
            tokens=torch.tensor(tokens, device=device),
            offsets=torch.tensor(offsets),
            index=torch.tensor(index, device=device),
        )
