"""The built-in engines over several turns, against each whole sequence run alone."""

import random

import pytest
import torch

from rl_engine.llm.rollout import chunked_prefill
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Segment
from tests.llm import naive, tiny
from tests.llm.rollout.test_packed import prompts, with_graphs

SAMPLING = SamplingParams(
    completions=3, max_new_tokens=20, stop_ids=frozenset(range(2, 14)), temperature=0.7
)


def converse(rollout, asked):
    """Replies of every length from 0 up; checks that each turn is handed over exactly once."""
    handed = {}

    def answer(place, sample):
        handed.setdefault(place, []).append(sample.leaf.ids)
        draw = random.Random(sum(sample.ids))
        given = draw.choices(range(tiny.VOCAB_SIZE), k=draw.randrange(6))
        fits = len(sample.completion_ids) + len(given) < SAMPLING.max_new_tokens
        return given if fits and draw.random() < 0.85 else None

    samples = rollout.generate(
        asked, SAMPLING, 0, lambda turns: [answer(*x) for x in turns.items()]
    )
    assert [sample.segments[0] for sample in samples] == [p for p in asked for _ in range(3)]
    assert handed == {i: [s.ids for s in x.segments[1::2]] for i, x in enumerate(samples)}
    assert max(map(len, handed.values())) > 3
    assert max(len(sample.completion_ids) for sample in samples) == SAMPLING.max_new_tokens
    return samples


def assert_sampler_matches(model, samples):
    for sample in samples:
        whole = naive.logprobs(model, sample.ids[:1], sample.ids[1:], 0.7)[0]
        expected = whole[torch.tensor(sample.loss_mask[1:])]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
@pytest.mark.parametrize("tiled", [0, 1000])
def test_the_cache_is_kept_so_that_every_token_runs_once(family, tiled, monkeypatch):
    monkeypatch.setattr(chunked_prefill, "_CPU_TILED", tiled)
    model, asked = tiny.model(family), prompts(5)
    rollout = PackedRollout(tiny.policy(model, micro_batch_tokens=14), 7)
    shapes = tiny.watch_shapes(model)
    samples = converse(rollout, asked)
    tokens = sum(len(p.ids) for p in asked) + sum(len(s.completion_ids) - 1 for s in samples)
    assert sum(width for _, width in shapes) == tokens
    assert max(width for _, width in shapes) <= 14
    assert_sampler_matches(model, samples)


def test_rows_that_run_past_their_turn_under_a_graph_do_no_harm(monkeypatch):
    model = tiny.model()
    rollout, captures = with_graphs(tiny.policy(model), 7, monkeypatch)
    assert_sampler_matches(model, converse(rollout, prompts(5)))
    assert captures


@pytest.mark.parametrize(("family", "packing"), [("qwen2", True), ("gpt2", False), ("lfm2", False)])
def test_log_probs_and_gradients_are_those_of_each_sample_alone(family, packing):
    model = tiny.model(family)
    policy = tiny.policy(model, packing=packing, micro_batch_tokens=60)
    samples = converse((PackedRollout if packing else PaddedRollout)(policy, 7), prompts(3))
    assert_sampler_matches(model, samples)
    naive.assert_trainer_matches(policy, samples)


@pytest.mark.parametrize("engine", [PackedRollout, PaddedRollout])
def test_a_prompt_stands_for_its_whole_path(engine):
    model = tiny.model()
    asked = [Segment([7] * n, Segment([5, 6])) for n in (17, 3)]
    sampling = SamplingParams(
        completions=2, max_new_tokens=20, stop_ids=frozenset(), temperature=0.7
    )
    samples = engine(tiny.policy(model), 4).generate(asked, sampling, 0)
    assert [len(sample.logprobs) for sample in samples] == [3, 3, 17, 17]
    assert_sampler_matches(model, samples)
