"""Hybrid, sink and latent models run each prompt once, and match plain transformers."""

import random
import threading
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from transformers.models.lfm2 import modeling_lfm2

from rl_engine.llm.model import packability
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.rollout.kv_cache import KVCache
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Segment
from tests.llm import families, naive, tiny
from tests.llm.model import test_shared_prompt as trees
from tests.llm.model.test_fused import with_random_vectors
from tests.llm.rollout.test_packed import prompts, with_graphs

SAMPLING = SamplingParams(
    completions=3, max_new_tokens=14, stop_ids=frozenset(range(2, 10)), temperature=0.7
)


def reply(turns):
    """Go on for up to three turns, with tokens that depend on the turn alone."""
    return [
        [12 + sum(x.leaf.ids) % 20, 11][: 1 + len(x.ids) % 2]
        if len(x.segments) < 6 and len(x.completion_ids) < 11
        else None
        for x in turns.values()
    ]


def assert_sampled_exactly(model, samples, tolerance=3e-5):
    with torch.no_grad():
        expected = trees.alone(model, samples)
    found = torch.tensor([x for sample in samples for x in sample.logprobs])
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def distinct_prefixes(samples):
    return len({tuple(s.ids[:n]) for s in samples for n in range(1, len(s.ids))})


@pytest.mark.parametrize("name", families.PACKED)
def test_a_family_runs_each_token_once_over_several_turns(name, caplog):
    model = families.model(name)
    assert packability.may_pack(model)
    policy = tiny.policy(model)
    assert policy.packs, caplog.text

    asked, shapes = [Segment([4, 5, 6, 7, 8, 9, 10]), Segment([11])], tiny.watch_shapes(model)
    samples = PackedRollout(policy, 4).generate(asked, SAMPLING, 0, reply)
    assert trees.tokens_in(shapes) == 8 + sum(len(s.completion_ids) - 1 for s in samples)
    assert max(len(s.segments) for s in samples) == 6
    assert_sampled_exactly(model, samples)
    expected = trees.expected_gradients(model, samples)

    shapes.clear()
    naive.assert_same_gradients(trees.update(policy, samples), expected)
    assert shapes == [(1, distinct_prefixes(samples))]

    # The groups are split over micro-batches, which run their layers twice.
    policy.plan = replace(policy.plan, budget=20, checkpointing=True)
    shapes.clear()
    naive.assert_same_gradients(trees.update(policy, samples), expected)
    assert shapes[0] == (1, 6)


@pytest.mark.parametrize("name", ["qwen3_next", "lfm2", "nemotron_h", "gpt_oss", "deepseek_v3"])
def test_random_trees_under_lora(name):
    targets = "all-linear" if name != "nemotron_h" else ["in_proj", "q_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(families.model(name), config)
    policy = tiny.policy(model, micro_batch_tokens=24)
    trees.assert_matches(policy, trees.forest(0) + trees.group(18, 4, 5))


@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid", "gpt_oss", "gemma4", "mamba2"])
def test_a_small_cache_preempts_and_long_prompts_run_in_chunks(name):
    model = families.model(name)
    policy = tiny.policy(model, micro_batch_tokens=5, cache_tokens=36)
    sampling = replace(SAMPLING, completions=2, stop_ids=frozenset([2, 3]))
    samples = PackedRollout(policy, 4).generate(prompts(5), sampling, 0, reply)
    assert_sampled_exactly(model, samples)


def test_prompts_that_begin_alike_each_get_their_own_state():
    model, stem = families.model("qwen3_5"), [4, 5, 6, 7, 8, 9]
    asked = [Segment(ids) for ids in (stem, stem[:2], [*stem, 20], stem, [4, 21, 22], stem[:1])]
    sampling = replace(SAMPLING, completions=1, max_new_tokens=3)
    assert_sampled_exactly(model, PackedRollout(tiny.policy(model)).generate(asked, sampling, 0))


def test_groups_wait_for_a_free_state():
    model = families.model("lfm2")
    sampling = replace(SAMPLING, completions=8, max_new_tokens=5, stop_ids=frozenset(range(36)))
    asked = [Segment([5] * 30), *(Segment([6 + i]) for i in range(14))]
    assert_sampled_exactly(model, PackedRollout(tiny.policy(model), 8).generate(asked, sampling, 0))


@pytest.mark.parametrize("stops", ["ids", "strings"])
def test_rows_that_run_past_their_turn_under_graphs_keep_the_right_state(stops, monkeypatch):
    model = families.model("qwen3_5")
    rollout, captures = with_graphs(tiny.policy(model), 6, monkeypatch)
    sampling = SAMPLING
    if stops == "strings":
        strings = StopStrings(list("abcdefgh"), tiny.tokenizer().decode)
        sampling = replace(SAMPLING, stop_ids=frozenset([2]), stop_strings=strings)
    for count in (2, 4):  # With two prompts no row waits, so bursts follow each other unseen.
        assert_sampled_exactly(model, rollout.generate(prompts(count), sampling, 0, reply))
    assert captures
    assert rollout._graphs.enabled


@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid", "deepseek_v3", "gpt_oss"])
def test_layers_that_run_their_own_code_have_fused_norms(name):
    model = with_random_vectors(families.model(name, mamba_n_groups=1))
    policy = tiny.policy(model)
    norms = [m for m in model.get_decoder().modules() if "RMSNorm" in type(m).__name__]
    assert set(norms) == set(policy.fused.norms)
    naive.assert_trainer_matches(policy, trees.group(5, 2, 3))


def test_layers_that_share_keys_share_their_cache():
    policy = tiny.policy(families.model("gemma4"))
    assert policy.cache_layout.calls == [0, 1, 0, 1]
    assert len({keys.data_ptr() for keys, _ in KVCache(policy, 4).layers}) == 2


@pytest.mark.parametrize("name", ["qwen3_next", "granitemoehybrid", "gpt_oss", "deepseek_v3"])
def test_bf16_stays_near_fp32(name):
    model = families.model(name)
    policy = tiny.policy(model, precision="bf16")
    samples = PackedRollout(policy).generate(prompts(3), SAMPLING, 0)
    sampled = torch.tensor([x for sample in samples for x in sample.logprobs])
    for found in (sampled, policy.score(samples)):
        assert 1e-4 < (found - trees.alone(model, samples)).abs().median() < 0.05


def test_a_recurrence_that_we_do_not_replace_is_found_however_faint(caplog):
    model = families.model("lfm2")
    projection = model.model.layers[0].conv.in_proj
    projection.register_forward_hook(lambda _, args, out: out + 1e-12 * out.cumsum(1))
    assert not tiny.policy(model).packs
    assert "recurrent layers" in caplog.text


def test_another_thread_runs_the_models_own_convolution_meanwhile():
    policy, other = tiny.policy(families.model("lfm2")), families.model("lfm2")
    ids = torch.tensor([[4, 5, 6], [7, 8, 9]])
    expected, found = other(ids).logits, []

    def meanwhile(*_):
        thread = threading.Thread(target=lambda: found.append(other(ids).logits))
        thread.start()
        thread.join()

    policy.model.model.layers[0].register_forward_hook(meanwhile)
    policy.score(trees.group(3, 2, 2))
    assert torch.equal(found[0], expected)


def test_a_function_that_was_replaced_since_is_reached_too(monkeypatch):
    policy, samples = tiny.policy(families.model("lfm2")), trees.group(3, 2, 3)
    expected = trees.alone(policy.model, samples)
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", lambda x, *_, **__: x)
    torch.testing.assert_close(policy.score(samples), expected.detach(), rtol=0, atol=2e-5)


def predicted_one_by_one(model, sample):
    """Each trained token's log-prob from the text before it alone, with that text's rotation."""
    places = [t for t, chosen in enumerate(sample.loss_mask) if chosen]
    rows = (model(input_ids=torch.tensor([sample.ids[:t]])).logits[0, -1] / 0.7 for t in places)
    return torch.stack([x.log_softmax(0)[sample.ids[t]] for x, t in zip(rows, places, strict=True)])


@pytest.mark.parametrize("budget", [200, 22])
def test_longrope_packs_on_both_sides_of_its_threshold(budget):
    model = tiny.model(rope_parameters=dict(families.LONGROPE)).eval()
    policy, draw = tiny.policy(model, micro_batch_tokens=budget), random.Random(0)
    asked = [Segment(trees.words(draw, n)) for n in (1, 9, 15, 16, 17, 25)]
    sampling = replace(SAMPLING, completions=2)
    shapes = tiny.watch_shapes(model)
    samples = PackedRollout(policy).generate(asked, sampling, 0, reply)
    assert all(rows == 1 for rows, _ in shapes)
    expected = torch.cat([predicted_one_by_one(model, sample) for sample in samples])
    sampled = torch.tensor([x for sample in samples for x in sample.logprobs])
    torch.testing.assert_close(sampled, expected.detach(), rtol=0, atol=2e-5)

    trees.weighted(expected).backward()
    expected = naive.gradients(model)
    naive.assert_same_gradients(trees.update(policy, samples), expected)
    for batch in policy.micro_batches(token_places(samples)):
        for sample in batch.samples:
            assert (batch.tree is None) == (len(sample.prompt_ids) <= 16 < len(sample.ids))


def test_a_dynamic_rotation_is_not_left_stretched_by_a_long_sample():
    model = families.model("dynamic", max_position_embeddings=16)
    policy, samples = tiny.policy(model), trees.group(6, 2, 10)
    expected = trees.alone(model, samples).detach()
    long = PackedRollout(policy).generate([Segment([5] * 30)], SAMPLING, 0)
    assert len(long) == 3
    torch.testing.assert_close(policy.score(samples), expected, rtol=0, atol=2e-5)


def test_the_manual_has_the_table_of_these_families():
    assert families.table() in (Path(__file__).parents[3] / "docs/models.md").read_text()
