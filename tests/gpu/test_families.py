"""Hybrid, sink, latent and multimodal models on a GPU: right, captured, and with no waiting."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from rl_engine.llm.model.experts import has_stacked_experts
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.samples import Segment
from tests.gpu.checks import refusing_to_wait
from tests.gpu.test_shared_prompt import on_the_gpu, update
from tests.llm import families, naive, tiny
from tests.llm.model import test_images as images
from tests.llm.model import test_shared_prompt as trees
from tests.llm.model.test_families import SAMPLING, assert_sampled_exactly, reply

PROMPTS = [Segment([4, 5, 6, 7, 8, 9, 10]), Segment([11, 12])]
TWO = replace(SAMPLING, completions=2)
# Their layers are all those of another family.
VARIANTS = {"qwen3_5_moe_text", "olmo_hybrid", "lfm2_moe", "falcon_h1", "zamba2", "deepseek_v2"}


def gradients(policy):
    return {name: x.cpu() for name, x in naive.gradients(policy.model).items()}


@pytest.mark.parametrize("name", [x for x in families.PACKED if x not in VARIANTS])
def test_a_family_decodes_in_a_graph_and_trains_without_waiting(name, gpu, caplog):
    with gpu():
        policy = on_the_gpu(
            families.model(name),
            precision="fp32",
            micro_batch_tokens=20,
            gradient_checkpointing=True,
        )
        shapes = tiny.watch_shapes(policy.model)
        rollout = PackedRollout(policy)
        samples = rollout.generate(PROMPTS, TWO, 0, reply)
        assert shapes[0] == (1, 9)
        assert rollout._graphs.enabled, caplog.text
        shapes.clear()
        # The stand-in has no Triton, and PyTorch's loop over the experts reads their sizes.
        has_experts = any(map(has_stacked_experts, policy.model.modules()))
        with nullcontext() if has_experts else refusing_to_wait():
            update(policy, samples)
        assert all(rows == 1 for rows, _ in shapes)
        found = gradients(policy)
    model = families.model(name)
    assert max(len(sample.segments) for sample in samples) > 2
    assert_sampled_exactly(model, samples, 1e-4)
    naive.assert_same_gradients(found, trees.expected_gradients(model, samples), 1e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_images(family, gpu):
    asked = images.prompts_of(family)
    with gpu():
        policy = on_the_gpu(images.model_of(family), precision="fp32")
        rollout = PackedRollout(policy)
        samples = rollout.generate(asked, replace(TWO, max_new_tokens=4), 0)
        assert rollout._graphs.enabled
        update(policy, samples)
        found = gradients(policy)
    model = images.model_of(family)
    expected = images.alone(model, samples)
    torch.testing.assert_close(
        images.sampled_logprobs(samples), expected.detach(), rtol=0, atol=1e-4
    )
    trees.weighted(expected).backward()
    naive.assert_same_gradients(found, naive.gradients(model))
