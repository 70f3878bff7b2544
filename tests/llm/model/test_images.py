"""Prompts with images are encoded once and packed, and match plain transformers."""

from dataclasses import replace

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.samples import Sample
from tests.llm import naive, tiny, tiny_vision
from tests.llm.model import test_shared_prompt as trees
from tests.llm.model.test_families import SAMPLING, reply

# No placeholder is sampled, since plain transformers could not run such a sample.
PLAIN_TOKENS = tiny.VOCAB_SIZE


def model_of(family, **overrides):
    model = tiny_vision.model(family, **overrides).eval()
    forbidden = torch.where(torch.arange(tiny_vision.VOCAB_SIZE) < PLAIN_TOKENS, 0.0, -60.0)
    model.lm_head.bias = torch.nn.Parameter(forbidden)
    if getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        model.config.get_text_config().final_logit_softcapping = 30.0
    return model


def prompts_of(family):
    """Two with the same tokens, one that repeats an image, one with two, and one with none."""
    first, second, tall = (tiny_vision.picture(*x) for x in ((0,), (1,), (2, (16, 24))))
    asked = [("what?", [first]), ("what?", [second]), ("why?", [first]), ("ab", [tall, second])]
    return [tiny_vision.prompt(family, *x) for x in (*asked, ("what?", []))]


def alone(model, samples):
    """The trained tokens' log-probs, from the model's own pass over each sample and its pixels."""
    parts = []
    for sample in samples:
        ids, inputs = torch.tensor([sample.ids]), dict(sample.media.inputs if sample.media else {})
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(sample.completion_ids)))
        logits = model(input_ids=ids, **inputs, use_cache=False).logits[0, :-1]
        chosen = (logits / 0.7).log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]
        parts.append(chosen[torch.tensor(sample.loss_mask[1:])])
    return torch.cat(parts)


def watch_encoder(model):
    calls = []
    model.get_encoder("image").register_forward_hook(lambda *_: calls.append(1))
    return calls


def sampled_logprobs(samples):
    return torch.tensor([x for sample in samples for x in sample.logprobs])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in tiny_vision.FAMILIES if family != "idefics3"),
        ("gemma3", {"layer_types": ["sliding_attention"] * 2}),
        ("gemma4", {"use_bidirectional_attention": "vision"}),
    ],
)
def test_each_image_is_encoded_once_for_the_rollout_and_the_update(family, settings):
    model = model_of(family, **settings)
    policy, asked = tiny.policy(model), prompts_of(family)
    assert policy.packs
    encoded, shapes = watch_encoder(model), tiny.watch_shapes(model)
    sampling = replace(SAMPLING, completions=2)
    samples = PackedRollout(policy).generate(asked, sampling, 0, reply)
    whole = trees.update(policy, samples)
    policy.plan = replace(policy.plan, budget=len(asked[0].ids) + 4, checkpointing=True)
    shapes.clear()
    split = trees.update(policy, samples)
    assert (1, len(asked[0].ids) - 1) in shapes
    assert len(encoded) == 4

    expected = alone(model, samples)
    torch.testing.assert_close(sampled_logprobs(samples), expected.detach(), rtol=0, atol=3e-5)
    trees.weighted(expected).backward()
    expected = naive.gradients(model)
    naive.assert_same_gradients(whole, expected)
    naive.assert_same_gradients(split, expected)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_padded_path_takes_images_too(family):
    model = model_of(family)
    policy = tiny.policy(model, packing=False)
    encoded, sampling = watch_encoder(model), replace(SAMPLING, completions=2)
    samples = PaddedRollout(policy).generate(prompts_of(family), sampling, 0, reply)
    found = trees.update(policy, samples)
    assert len(encoded) == 4
    expected = alone(model, samples)
    torch.testing.assert_close(sampled_logprobs(samples), expected.detach(), rtol=0, atol=3e-5)
    trees.weighted(expected).backward()
    naive.assert_same_gradients(found, naive.gradients(model))


def answered(asked):
    return [Sample(trees.chosen([4 + i, 9, 12], x), "stop", 0) for x in asked for i in range(2)]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm"])
def test_a_trained_encoder_gets_its_gradient_and_is_never_stale(family):
    model, asked = model_of(family), prompts_of(family)
    policy, samples = tiny.policy(model, train_vision=True), answered(asked)
    for budget, checkpointing in ((1000, False), (len(asked[0].ids) + 2, True)):
        policy.plan = replace(policy.plan, budget=budget, checkpointing=checkpointing)
        trees.weighted(alone(model, samples)).backward()
        expected = naive.gradients(model)
        assert any(x.any() for name, x in expected.items() if "patch_embed" in name)
        naive.assert_same_gradients(trees.update(policy, samples), expected)
        policy.score(samples)
        for weight in model.get_encoder("image").parameters():
            weight.data.mul_(1.1)


def test_only_prompts_with_the_same_images_share_tokens():
    first, other, again, *_ = asked = prompts_of("smolvlm")
    assert first.ids == other.ids
    policy = tiny.policy(model_of("smolvlm"))

    def tokens(*own):
        (batch,) = policy.micro_batches(token_places(answered(own)))
        return batch.input_ids.numel()

    assert tokens(first, other) == 2 * tokens(first)
    assert tokens(first, again) < tokens(first) + tokens(again) - 10
    scores = policy.score(answered(asked[:2])).view(2, -1)
    assert (scores[0] - scores[1]).abs().max() > 1e-3


def test_one_media_may_serve_prompts_that_hold_it_in_other_places():
    model, first = model_of("smolvlm"), prompts_of("smolvlm")[0]
    samples = answered([first, replace(first, ids=[7, 8, *first.ids])])
    found = tiny.policy(model).score(samples)
    torch.testing.assert_close(found, alone(model, samples).detach(), rtol=0, atol=3e-5)


def test_pixels_in_16_bits_are_widened_for_a_model_that_would_not_cast_them():
    model, prompt = model_of("qwen3_vl"), prompts_of("qwen3_vl")[0]
    seen, inputs = [], prompt.media.inputs
    inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    policy = tiny.policy(model)
    model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(kwargs.get("pixel_values")), with_kwargs=True
    )
    policy.score(answered([prompt]))
    assert seen[0].dtype == torch.float32


def test_a_sampled_placeholder_is_a_token_like_any_other():
    model = tiny_vision.model("qwen3_vl")
    policy, placeholder = tiny.policy(model), model.config.image_token_id
    sampling = replace(SAMPLING, completions=16, stop_ids=frozenset())
    samples = PackedRollout(policy).generate(prompts_of("qwen3_vl")[:2], sampling, 0)
    assert any(placeholder in sample.completion_ids[:-1] for sample in samples)
    torch.testing.assert_close(policy.score(samples), sampled_logprobs(samples), rtol=0, atol=3e-5)


def test_a_frozen_encoder_that_changes_is_run_again():
    model, samples = model_of("smolvlm"), answered(prompts_of("smolvlm")[:1])
    policy = tiny.policy(model)
    policy.score(samples)
    with torch.no_grad():
        for weight in model.model.connector.parameters():
            weight.mul_(2)
        torch.testing.assert_close(policy.score(samples), alone(model, samples), rtol=0, atol=3e-5)


def test_a_model_that_takes_images_in_another_way_is_refused():
    model = model_of("smolvlm")
    policy, pixels = tiny.policy(model), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: pixels.append(kwargs.get("pixel_values")), with_kwargs=True
    )
    model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"side": pixels[-1]}), with_kwargs=True
    )
    with pytest.raises(UserError, match="not on images: its decoder also takes them as side"):
        policy.score(answered(prompts_of("smolvlm")[:1]))


def test_pixels_that_the_encoder_cannot_take_are_blamed_on_the_processor():
    prompt = prompts_of("gemma3")[0]
    prompt.media.inputs["pixel_values"] = torch.zeros(1, 3, 32, 32)
    with pytest.raises(UserError, match="Check --processor-kwargs"):
        tiny.policy(model_of("gemma3")).score(answered([prompt]))


def test_the_model_remembers_nothing_of_a_prompt():
    model = model_of("qwen3_vl")
    tiny.policy(model).score(answered(prompts_of("qwen3_vl")))
    assert model.model.rope_deltas is None
    assert model.config.vision_config._attn_implementation == "sdpa"
    assert not any(m._forward_pre_hooks for m in model.modules())
