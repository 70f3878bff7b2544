import random

import pytest
import torch

from rl_engine.llm.model.batching import token_places
from rl_engine.llm.model.packing import packed_batches
from rl_engine.llm.samples import Sample, Segment
from tests.llm import naive, tiny


def chosen(ids, parent):
    return Segment(ids, parent, [0.0] * len(ids))


def group(prompt, *completions):
    root = Segment(prompt)
    return [Sample(chosen(ids, root), "stop", 0) for ids in completions]


def pack(samples, budget):
    return list(packed_batches(token_places(samples), budget, torch.device("cpu")))


def sizes(batches):
    return [batch.input_ids.numel() for batch in batches]


def test_the_layout_of_a_group():
    (batch,) = pack(group([1, 2], [3, 4, 9], [5, 6, 9], [7]), 100)
    assert batch.input_ids.tolist() == [[1, 2, 3, 4, 5, 6]]
    assert batch.tree.positions.tolist() == [[0, 1, 2, 3, 2, 3]]
    assert batch.tree.offsets.tolist() == [0, 2, 4, 6]
    assert batch.tree.parents.tolist() == [-1, 0, 0]
    assert batch.tokens.tolist() == [3, 4, 9, 5, 6, 9, 7]
    assert batch.predictors.tolist() == [1, 2, 3, 1, 4, 5, 1]
    assert batch.offsets.tolist() == [0, 3, 6, 7]


def test_common_openings_of_prompts_and_of_completions_run_once():
    samples = group([3, 4, 5], [7, 8, 9, 10], [7, 8, 11, 12], [7, 8, 9, 10], [7, 8])
    samples += group([3, 4, 6], [7, 8])
    (batch,) = pack(samples, 100)
    assert batch.input_ids.tolist() == [[3, 4, 5, 7, 8, 9, 11, 6, 7]]
    assert batch.tree.positions.tolist() == [[0, 1, 2, 3, 4, 5, 5, 2, 3]]
    assert batch.tree.offsets.tolist() == [0, 2, 4, 5, 6, 7, 9]
    assert batch.tree.parents.tolist() == [-1, 0, 1, 2, 2, 0]
    naive.assert_trainer_matches(tiny.policy(tiny.model()), samples)


@pytest.mark.parametrize("seed", range(3))
def test_samples_from_few_tokens_branch_everywhere_and_still_match(seed):
    draw = random.Random(seed)
    words = [draw.choices([3, 4], k=draw.randint(1, 6)) for _ in range(24)]
    samples = [s for i in range(0, 24, 6) for s in group(*words[i : i + 6])]
    naive.assert_trainer_matches(tiny.policy(tiny.model("mistral")), samples)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_nothing_leaks_between_packed_samples(family, target):
    policy = tiny.policy(tiny.model(family))
    samples = group([1, 2], [3, 4], [5, 6])
    naive.assert_trainer_matches(policy, samples)

    (batch,) = pack(samples, 100)
    policy.logprobs(batch)[0][2:].sum().backward()
    second = naive.gradients(policy.model)
    naive.logprobs(policy.model, [1, 2], [5, 6], 0.7)[0].sum().backward()
    naive.assert_same_gradients(second, naive.gradients(policy.model))


def test_groups_stay_whole_and_share_micro_batches():
    samples = [s for n in (10, 3, 9, 2) for s in group([n] * n, [6, 7, 8], [11, 9, 9])]
    assert sizes(pack(samples, 20)) == [14 + 6, 13 + 7]


def test_a_group_over_the_budget_is_split_evenly_and_a_sample_over_it_runs_alone():
    samples = group([5] * 10, *[[i] * 6 for i in range(8)])
    assert sizes(pack(samples, 50)) == [50]
    assert sizes(pack(samples, 49)) == [30, 30]
    assert sizes(pack(samples, 1)) == [15] * 8


@pytest.mark.parametrize("budget", [1, 14, 1000])
@pytest.mark.parametrize("seed", range(2))
def test_trees_of_any_depth(seed, budget):
    """With shared turns, given and empty segments, and samples that end inside other samples."""
    draw = random.Random(seed)
    segments, samples = [Segment([4, 5, 6]), Segment([7])], []
    for _ in range(20):
        ids = draw.choices(range(3, tiny.VOCAB_SIZE), k=draw.randrange(4))
        parent = draw.choice(segments[-6:])
        segments.append(chosen(ids, parent) if draw.random() < 0.6 else Segment(ids, parent))
        if (sample := Sample(segments[-1], "stop", 0)).logprobs:
            samples.append(sample)
    draw.shuffle(samples)
    assert max(len(sample.segments) for sample in samples) > 4

    policy = tiny.policy(tiny.model("gemma2"), micro_batch_tokens=budget)
    naive.assert_trainer_matches(policy, samples)
    batches = pack(samples, budget)
    assert all(b.input_ids.numel() <= budget or len(b.offsets) == 2 for b in batches)
    if budget == 1000:
        assert sizes(batches)[0] < sum(len(segment.ids) for segment in segments)
