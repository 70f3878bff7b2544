"""Models that cannot be packed are found out, say why, and are right on the padded path."""

import copy
from functools import partial

import peft
import pytest
import torch
from transformers import masking_utils
from transformers.models.llama import modeling_llama

from rl_engine import llm
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Sample, Segment
from tests.llm import families, naive, tiny
from tests.llm.families import LONGROPE

PROMPTS = [Segment([4, 5, 6, 7, 8, 9, 10]), Segment([11, 12])]
REASONS = {
    "mamba": "recurrent",
    "rwkv": "attention interface",
    "bloom": "ALiBi",
    "llama4_text": "chunked",
}


def deaf_to_positions(**overrides):
    model = tiny.model(**overrides)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    return model


def with_running_sum():
    model = tiny.model()
    model.model.norm.register_forward_hook(lambda _, args, out: out + 0.01 * out.cumsum(1))
    return model


def with_idle_convolution():
    model = tiny.model()
    model.model.layers[0].mixer = torch.nn.Conv1d(32, 32, 2)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        *((partial(families.model, name), REASONS[name]) for name in families.PADDED),
        (deaf_to_positions, "position_ids"),
        (lambda: deaf_to_positions(initializer_range=1e-3), "position_ids"),
        (with_running_sum, "alone"),
        (with_idle_convolution, "convolutional"),
    ],
)
def test_it_is_detected_and_right(make, reason, caplog):
    policy = tiny.policy(make())
    (line,) = [r.getMessage() for r in caplog.records if r.name.startswith("rl_engine")]
    assert not policy.packs
    assert "cannot be packed" in line
    assert "\n" not in line
    assert reason in line

    sampling = SamplingParams(
        completions=2, max_new_tokens=4, stop_ids=frozenset(), temperature=0.7
    )
    samples = PaddedRollout(policy, 64).generate(PROMPTS, sampling, seed=0)
    naive.assert_sampler_matches(policy.model, samples)
    naive.assert_trainer_matches(policy, samples)


def test_chunks_that_only_the_mask_knows_of_are_not_taken_for_a_window(monkeypatch, caplog):
    chunked = masking_utils.create_chunked_causal_mask
    monkeypatch.setattr(modeling_llama, "create_causal_mask", chunked)
    assert not tiny.policy(tiny.model(attention_chunk_size=64)).packs
    assert "chunked" in caplog.text


def test_a_long_sequence_does_not_change_the_rotary_embedding_of_a_short_one():
    policy = tiny.policy(tiny.model(rope_parameters=dict(LONGROPE)), packing=False)
    prompts = [Segment(list(range(3, 3 + n))) for n in (20, 13, 2)]
    samples = [Sample(Segment([5, 6, 7], p, [0.0] * 3), "stop", 0) for p in prompts]
    naive.assert_trainer_matches(policy, samples)

    sampling = SamplingParams(
        completions=2, max_new_tokens=3, stop_ids=frozenset(), temperature=0.7
    )
    sampled = PaddedRollout(policy, 64).generate(prompts, sampling, seed=0)
    naive.assert_sampler_matches(policy.model, sampled)


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_completion_may_cross_to_the_long_rotation(method, tmp_path):
    """Each token is drawn and trained as the model predicts it from the text before it alone."""
    start = tiny.model(rope_parameters=dict(LONGROPE))
    sizes = {"steps": 1, "prompts_per_step": 2, "group_size": 2, "max_new_tokens": 8}
    trainer, config = llm.GRPOTrainer, llm.GRPOConfig(**sizes, gradient_checkpointing=True)
    if method == "ppo":
        trainer, config = llm.PPOTrainer, llm.PPOConfig(**sizes, critic="shared")
    rows, options = [{"prompt": "x" * n} for n in (12, 16)], {"tokenizer": tiny.tokenizer()}
    run = trainer(copy.deepcopy(start), rows, [tiny.spread], config, out=tmp_path, **options)
    assert run.train()["logprob_gap"] < 1e-5

    samples = naive.read_lines(tmp_path / "samples.jsonl")
    assert any(len(row["prompt_ids"]) == 12 and len(row["logprobs"]) > 5 for row in samples)
    for row in samples:
        prompt, ids = row["prompt_ids"], row["completion_ids"]
        for t, token in enumerate(ids):
            logits = start(input_ids=torch.tensor([prompt + ids[:t]])).logits[0, -1]
            assert row["logprobs"][t] == pytest.approx(
                logits.log_softmax(0)[token].item(), abs=2e-5
            )


def test_an_adapter_that_waits_for_certain_tokens_is_not_packed():
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, alora_invocation_tokens=[40, 41])
    assert not tiny.policy(peft.get_peft_model(tiny.model(), lora)).packs


def test_a_fixed_rope_scaling_is_packed_and_the_switch_is_silent(caplog):
    linear = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
    assert tiny.policy(tiny.model(rope_parameters=linear)).packs
    assert not tiny.policy(tiny.model(), packing=False).packs
    assert "packed" not in caplog.text
