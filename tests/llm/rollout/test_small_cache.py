"""Rollouts in little memory give the samples that they give in plenty, with the right log-probs."""

import dataclasses
import json
import random
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.llm.model import loading
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout import chunked_prefill, packed
from rl_engine.llm.rollout.kv_cache import KVCache, least_slots
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Segment
from tests.gpu import standin
from tests.llm import naive, tiny
from tests.llm.rollout.test_packed import prompts
from tests.llm.turns.test_sampling import assert_sampler_matches

SAMPLING = SamplingParams(completions=4, max_new_tokens=24, stop_ids={2}, temperature=0.7)
PROMPTS = prompts(6)
TENTH = (sum(len(prompt.ids) for prompt in PROMPTS) + 24 * 24) // 10


@pytest.fixture
def caches(monkeypatch):
    """Each cache that is made. It starts full of NaN, and counts how often it is compacted."""
    made = []

    class Watched(KVCache):
        moves = 0

        def __init__(self, policy, slots, pool):
            super().__init__(policy, slots, pool)
            made.append(self)
            for layer in self.layers:
                for part in layer:
                    part.fill_(torch.nan)

        def move(self, *runs):
            self.moves += 1
            super().move(*runs)

    monkeypatch.setattr(packed, "KVCache", Watched)
    return made


def planned(policy, **choices):
    policy.plan = dataclasses.replace(policy.plan, **choices)
    return policy


def on_the_gpu(family="llama", **overrides):
    model = loading.load_model(tiny.model(family, **overrides), torch.device("cuda"))
    return LanguagePolicy(model, GRPOConfig(precision="fp32"))


def converse(rollout, sampling=SAMPLING, asked=PROMPTS):
    """Sample with replies, and check that no turn is handed over twice."""
    handed = Counter()

    def answer(place, sample):
        handed[place, len(sample.ids)] += 1
        draw = random.Random(sum(sample.ids))
        given = draw.choices(range(tiny.VOCAB_SIZE), k=draw.randrange(6))
        return given if len(sample.completion_ids) + len(given) < sampling.max_new_tokens else None

    samples = rollout.generate(asked, sampling, 0, lambda x: [answer(*y) for y in x.items()])
    assert set(handed.values()) == {1}
    assert len(handed) == sum(len(sample.segments) // 2 for sample in samples) > len(samples)
    return samples


def tokens(samples):
    return [([s.ids for s in sample.segments], sample.finish_reason) for sample in samples]


def run_once(samples, asked=PROMPTS):
    return sum(len(p.ids) for p in asked) + sum(len(s.completion_ids) - 1 for s in samples)


@pytest.mark.parametrize("turns", [False, True], ids=["one-turn", "turns"])
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_tenth_of_the_cache_gives_the_same_samples(family, turns, caches):
    model = tiny.model(family)
    policy = tiny.policy(model, micro_batch_tokens=10)
    strings = StopStrings(["q", "7", "aa"], tiny.tokenizer().decode)
    sampling = dataclasses.replace(SAMPLING, stop_strings=strings)
    rollout, shapes = PackedRollout(policy), tiny.watch_shapes(model)

    def sample():
        return converse(rollout, sampling) if turns else rollout.generate(PROMPTS, sampling, 0)

    expected = sample()
    planned(policy, cache_tokens=TENTH, rollout_rows=9)
    shapes.clear()
    samples = sample()
    assert caches[-1].slots == TENTH
    assert max(width for _, width in shapes) <= 10
    assert run_once(samples) < sum(width for _, width in shapes) < 1.7 * run_once(samples)
    assert tokens(samples) == tokens(expected)
    assert_sampler_matches(model, samples)


def test_a_tenth_of_the_cache_under_graphs(caches, caplog):
    model = tiny.model("gemma2")
    expected = converse(PackedRollout(tiny.policy(model)))
    with standin.cuda():
        rollout = PackedRollout(planned(on_the_gpu("gemma2"), cache_tokens=TENTH, rollout_rows=8))
        samples = converse(rollout)
        assert [*map(list, rollout._graphs._captured.values())] == [[8]]
    assert not caplog.messages
    assert [(cache.slots, cache.moves > 0) for cache in caches[1:]] == [(TENTH, True)]
    assert tokens(samples) == tokens(expected)
    assert_sampler_matches(model, samples)


def test_both_engines_draw_the_same_in_any_batch():
    policy = tiny.policy(tiny.model())
    engines = PackedRollout(policy), PackedRollout(policy, 5), PaddedRollout(policy, 7)
    first, *others = (tokens(x.generate(PROMPTS[:3], SAMPLING, 3)) for x in engines)
    assert others == [first] * 2


def test_draws_are_independent_between_rows_positions_and_seeds():
    model = tiny.model()
    model.lm_head.weight.data.zero_()
    rollout = PackedRollout(tiny.policy(model))
    sampling = SamplingParams(completions=64, max_new_tokens=30, stop_ids=frozenset())
    drawn = torch.tensor(
        [[s.completion_ids for s in rollout.generate(PROMPTS[:1], sampling, i)] for i in (0, 1)]
    )
    counts = drawn.flatten().bincount().double()
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 90  # chi-squared, 47 degrees
    pairs = [drawn.diff(dim=axis) for axis in range(3)] + [drawn[:, 1:, :-1] - drawn[:, :-1, 1:]]
    for differences in pairs:
        assert (differences == 0).double().mean() == pytest.approx(1 / tiny.VOCAB_SIZE, abs=0.012)


def test_the_least_cache_is_enough_and_one_slot_less_is_refused():
    model = tiny.model()
    policy = tiny.policy(model, cache_tokens=least_slots(12, 6))
    sampling = dataclasses.replace(SAMPLING, max_new_tokens=6, stop_ids=frozenset())
    rollout = PackedRollout(policy)
    naive.assert_sampler_matches(model, rollout.generate(PROMPTS[:2], sampling, 0))
    planned(policy, cache_tokens=17)
    with pytest.raises(UserError, match=r"of 17 tokens .* of 12 .* 5 .*--cache-tokens to 18 "):
        rollout.generate(PROMPTS[:2], sampling, 0)


@pytest.mark.parametrize("family", ["gemma2", "llama"])
def test_long_prompts_and_rows_run_in_chunks(family, target, caches, monkeypatch):
    monkeypatch.setattr(chunked_prefill, "_LONG", 4)
    model = tiny.model(family, max_position_embeddings=256)
    asked = prompts(3, longest=170)
    policy = tiny.policy(model, micro_batch_tokens=16, cache_tokens=least_slots(170, 24) + 20)
    shapes = tiny.watch_shapes(model)
    samples = converse(
        PackedRollout(policy), dataclasses.replace(SAMPLING, stop_ids=range(2, 9)), asked
    )
    assert max(width for _, width in shapes) == 16
    assert_sampler_matches(model, samples)


def test_prefill_takes_no_more_memory_for_a_longer_prompt():
    def peak(length):
        with standin.cuda():
            sizes = {"num_key_value_heads": 8, "num_attention_heads": 8, "head_dim": 32}
            policy = on_the_gpu(num_hidden_layers=1, max_position_embeddings=4096, **sizes)
            rollout = PackedRollout(planned(policy, budget=128, keeps_cache=False))
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            one = dataclasses.replace(SAMPLING, max_new_tokens=1)
            rollout.generate([Segment([5] * length)], one, 0)
            return torch.cuda.max_memory_allocated() - before - length * 2 * 8 * 32 * 4

    assert peak(1024) < 1.2 * peak(512)


def test_a_gpu_keeps_the_cache_only_as_the_plan_says(caches):
    short = dataclasses.replace(SAMPLING, completions=2, max_new_tokens=2)
    with standin.cuda():
        policy = on_the_gpu(num_hidden_layers=1)
        rollout = PackedRollout(policy)

        def sample(**choices):
            planned(policy, **choices)
            rollout.generate(PROMPTS[:1], short, 0)
            made = [cache.slots for cache in caches]
            caches.clear()
            return made, torch.cuda.memory_allocated()

        made, without = sample(keeps_cache=False)
        assert made == [1 + 12 + 2]
        made, kept = sample(keeps_cache=True)
        assert (made, kept > without) == ([1 + 18 + 2], True)
        assert sample() == ([], kept)
        assert sample(cache_tokens=16)[0] == [16]
        assert sample(rollout_rows=1)[0] == [16]
        rollout.release()
        assert torch.cuda.memory_allocated() == without
        sample()
        assert sample(keeps_cache=False) == ([], without)


def test_a_cache_that_cannot_be_allocated_is_made_smaller(monkeypatch, caplog):
    model = tiny.model()
    policy, most = tiny.policy(model), 45
    rollout = PackedRollout(policy)
    expected = rollout.generate(PROMPTS[:2], SAMPLING, 0)

    def limited(policy, slots, pool):
        return KVCache(policy, slots if slots <= most else 1 << 50, pool)

    monkeypatch.setattr(packed, "KVCache", limited)
    assert tokens(rollout.generate(PROMPTS[:2], SAMPLING, 0)) == tokens(expected)
    assert policy.plan.cache_tokens == least_slots(12, 24)
    assert "while allocating. It goes on with --cache-tokens 36 " in caplog.messages[-1]

    most = 70  # A longer prompt is not held to the size that suited the shorter ones.
    naive.assert_sampler_matches(model, rollout.generate([Segment([5] * 40)], SAMPLING, 0))
    most = 30
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        rollout.generate([Segment([5] * 40)], SAMPLING, 0)


def test_a_gpu_that_cannot_hold_the_planned_cache_gives_the_same_samples(caplog):
    sampling = dataclasses.replace(SAMPLING, max_new_tokens=4000, stop_ids=range(12))
    expected = PackedRollout(tiny.policy(tiny.model())).generate(PROMPTS[:2], sampling, 0)
    with standin.cuda(memory=3 << 20):  # The rows could fill 8 MB.
        policy = planned(on_the_gpu(), cache_tokens=None, rollout_rows=8)
        samples = PackedRollout(policy).generate(PROMPTS[:2], sampling, 0)
    assert tokens(samples) == tokens(expected)
    assert f"--cache-tokens {policy.plan.cache_tokens} " in caplog.messages[-1]


@pytest.mark.parametrize("engine", [PackedRollout, PaddedRollout])
def test_passes_that_run_out_of_memory_go_on_with_the_same_samples(engine, caplog, monkeypatch):
    monkeypatch.setattr("rl_engine.llm.rollout.sampling._CPU_BURST", 4)
    model = tiny.model()
    policy = tiny.policy(model)
    rollout, sampling = engine(policy), dataclasses.replace(SAMPLING, stop_ids=range(2, 8))
    expected = converse(rollout, sampling, PROMPTS[:3])
    passes = iter(range(10**6))

    def fail_now_and_then(*_):
        if next(passes) in (0, 6, 20):
            raise torch.OutOfMemoryError("CUDA out of memory")

    with model.model.layers[1].register_forward_hook(fail_now_and_then):
        samples = converse(rollout, sampling, PROMPTS[:3])
    assert tokens(samples) == tokens(expected)
    assert ["ran out of memory" in line for line in caplog.messages] == [True] * 3
    assert policy.plan.rollout_rows <= 6
    assert_sampler_matches(model, samples)


@pytest.mark.parametrize("engine", [PackedRollout, PaddedRollout])
def test_a_lack_of_memory_that_nothing_cures_or_that_a_tool_meets_is_raised(engine):
    model, calls = tiny.model(), []
    rollout = engine(tiny.policy(model))

    def fail(*_):
        calls.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        rollout.generate(PROMPTS[:1], SAMPLING, 0, fail)
    assert len(calls) == 1
    with model.lm_head.register_forward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        rollout.generate(PROMPTS[:1], SAMPLING, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_slots_that_no_token_reaches_take_no_memory_on_the_cpu():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    model, seen = tiny.model(), []
    rollout = PackedRollout(tiny.policy(model))
    model.lm_head.register_forward_hook(lambda *_: seen.append(resident()))
    # The four rows could fill 1 GB.
    sampling = dataclasses.replace(SAMPLING, max_new_tokens=1 << 20, stop_ids=range(12))
    before = resident()
    rollout.generate(PROMPTS[:1], sampling, 0)
    assert max(seen) - before < 200e6


def test_a_run_draws_the_same_in_any_cache_and_a_resumed_one_keeps_its_draws(tmp_path):
    def train(name, steps, **options):
        trainer = tiny.trainer(tmp_path / name, steps=steps, resume=True, **options)
        return [line["reward"] for line in trainer.steps()]

    def draws(name):
        return json.loads((tmp_path / name / "config.json").read_text())["draws"]

    expected = train("ample", 3)
    assert train("small", 1, cache_tokens=45) + train("small", 3, rollout_batch_size=3) == expected
    assert draws("small") == "keyed"

    train("old", 1)
    described = json.loads((path := tmp_path / "old" / "config.json").read_text())
    del described["draws"]
    path.write_text(json.dumps(described))
    assert train("old", 2) != expected[1:2]
    assert draws("old") == "in batch order"
