"""Experts on the grouped product, against transformers' own loop and peft's merged weights."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.nn.utils import parametrize
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from rl_engine import backends
from rl_engine.llm.model.experts import Experts
from rl_engine.llm.rollout.packed import PackedRollout
from tests.llm import mixtures, naive, tiny
from tests.llm.model.test_fused import PROMPTS, SAMPLING
from tests.llm.model.test_shared_prompt import alone, group

# Biases and transposed weights, no gate, and experts that run in pieces by themselves.
CASES = [("gpt_oss", 2), ("gpt_oss", None), ("nemotron_h", 2), ("gemma4_text", 2)]
SAMPLES = group(6, 2, 5)


@pytest.mark.parametrize(("family", "rank"), CASES)
def test_the_update_and_the_rollout(family, rank):
    policy = mixtures.policy(family, lora_rank=rank, lora_alpha=rank and 3)
    policy.model.set_experts_implementation("eager")
    policy.plan = dataclasses.replace(policy.plan, checkpointing=bool(rank), mlp_tokens=4)
    naive.assert_trainer_matches(policy, SAMPLES)
    with (
        backends.record() as used,
        mock.patch.object(parametrize, "register_parametrization", side_effect=AssertionError),
    ):
        policy.score(SAMPLES)
        samples = PackedRollout(policy).generate(PROMPTS, SAMPLING, 0)
    assert used["grouped_linear"] == {"native"}
    naive.assert_sampler_matches(policy.model, samples, 5e-5)


def test_adapters_that_are_off_merged_or_several():
    policy = mixtures.policy("qwen3_moe", lora_rank=2)
    model, seen = policy.model, []

    def check():
        seen.append(policy.score(SAMPLES))
        torch.testing.assert_close(seen[-1], alone(model, SAMPLES), rtol=0, atol=2e-5)

    check()
    with model.disable_adapter():
        check()
    model.merge_adapter()
    check()
    model.unmerge_adapter()
    second = dataclasses.replace(model.peft_config["default"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.add_adapter("second", second)
    model.eval().base_model.set_adapter(["default", "second"])
    check()
    assert min((seen[0] - seen[i]).abs().max() for i in (1, 3)) > 1e-2


def test_an_implementation_of_the_users_is_kept():
    own = mock.Mock(wraps=ExpertsInterface._global_mapping["batched_mm"])
    with mock.patch.dict(ExpertsInterface._global_mapping, own=own):
        policy = mixtures.policy("qwen3_moe")
        policy.model.config._experts_implementation = "own"
        policy.score(SAMPLES)
    assert own.call_count == 2


def test_experts_that_compute_something_else_run_their_own_code(caplog):
    model = tiny.model("qwen3_moe")
    base = type(model.model.layers[0].mlp.experts)

    @use_experts_implementation
    class Doubled(base):
        def forward(self, *args):
            return 2 * base.forward.__wrapped__(self, *args)

    assert len(Experts(model).for_pass(torch.float32)) == 2
    for layer in model.model.layers:
        layer.mlp.experts.__class__ = Doubled
    assert not Experts(model).for_pass(torch.float32)
    assert "run their own code" in caplog.text
