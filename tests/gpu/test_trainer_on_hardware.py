"""The trainer on a real GPU, against itself on the CPU, which tests/llm holds to transformers."""

import pytest
import torch

from rl_engine.llm import GRPOConfig
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.samples import Sample, Segment
from tests.llm import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FAMILIES = ["llama", "qwen3_moe", "mistral", "gemma2", "gpt2"]


def gradient(family, device, **settings):
    model = tiny.model(family).to(device)
    policy = LanguagePolicy(model, GRPOConfig(temperature=0.7, **settings))
    prompts = [Segment([3 + (i * step) % 11 for i in range(40)]) for step in (1, 5)]
    leaves = [Segment([4 + n] * n, p, [0.0] * n) for p in prompts for n in (1, 6, 9)]
    for batch in policy.micro_batches(token_places([Sample(x, "stop", 0) for x in leaves])):
        policy.loss(batch, None, batch.index.float().cos(), normalizer=32)[0].backward()
    return torch.cat([p.grad.flatten().cpu() for p in model.parameters()])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.1)])
def test_gradients_match_the_hosts(family, precision, tolerance):
    want = gradient(family, "cpu")
    for recompute in (False, True):
        got = gradient(family, "cuda", precision=precision, gradient_checkpointing=recompute)
        assert (got - want).norm() < tolerance * want.norm()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "gap"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_the_sampler_follows_the_weights(tmp_path, family, precision, gap):
    settings = {"steps": 4, "kl_coef": 0.1, "lr": 1e-2, "max_new_tokens": 20, "group_size": 5}
    settings |= {"device": "cuda", "precision": precision, "rollout_batch_size": 8}
    steps = list(tiny.trainer(tmp_path / "run", tiny.model(family), **settings).steps())
    assert max(step["logprob_gap"] for step in steps) < gap
    assert steps[-1]["kl"] > 1e-3


def test_a_run_resumes(tmp_path):
    whole = tiny.trainer(tmp_path / "whole", steps=4, device="cuda").train()
    tiny.trainer(tmp_path / "parts", steps=2, device="cuda").train()
    resumed = tiny.trainer(tmp_path / "parts", steps=4, device="cuda", resume=True).train()
    assert resumed["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-3)
