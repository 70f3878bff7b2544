from dataclasses import replace

import torch

from rl_engine.llm import samples
from rl_engine.llm.model.batching import padded_batches, token_places
from rl_engine.llm.samples import Sample, Segment

PROMPT = Segment([10, 11])
SHORT = Sample(Segment([2], PROMPT, [-0.1]), "stop", 3)
# A turn, text that the policy was given, and another turn.
LONG = Sample(
    Segment([5, 6], Segment([4], Segment([3], PROMPT, [-0.2])), [-0.3, -0.4]), "length", 3
)


def test_a_micro_batch_holds_the_chosen_tokens_and_where_they_are_predicted():
    (batch,) = padded_batches(token_places([SHORT, LONG]), 10, torch.device("cpu"))
    assert batch.input_ids[0].tolist() == [10, 11, 3, 4, 5]
    assert batch.input_ids[1, :2].tolist() == [10, 11]
    assert batch.tokens.tolist() == [3, 5, 6, 2]
    assert batch.predictors.tolist() == [1, 3, 4, 6]
    assert batch.offsets.tolist() == [0, 3, 4]
    assert batch.index.tolist() == [1, 2, 3, 0]


def test_the_budget_counts_padding_and_a_sample_over_it_runs_alone():
    places = token_places([SHORT, LONG, replace(SHORT), replace(SHORT)])
    batches = padded_batches(places, 4, torch.device("cpu"))
    assert [tuple(batch.input_ids.shape) for batch in batches] == [(1, 5), (2, 2), (1, 2)]


def test_saved_samples_still_share_their_prompt():
    short, long = samples.from_state(samples.to_state([SHORT, LONG]))
    assert short.segments[0] is long.segments[0]
    assert long.ids == [10, 11, 3, 4, 5, 6]
    assert long.loss_mask == [False, False, True, False, True, True]
    assert (long.logprobs, long.finish_reason, long.weight_version) == (
        [-0.2, -0.3, -0.4],
        "length",
        3,
    )
