from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

from rl_engine import backends
from rl_engine.errors import UserError
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.samples import Sample, Segment
from tests.llm import naive, tiny

GROUPS = {
    Segment([4, 5, 6, 7, 8, 9]): [[3, 4, tiny.EOS], [8], [12, 13, 14, 15, 16, 17]],
    Segment([9]): [[7, 7, 12, 30, 4], [7, 7]],
    Segment([11, 2, 5]): [[tiny.EOS]],
}
SAMPLES = [
    Sample(Segment(ids, prompt, [0.0] * len(ids)), "stop", 0)
    for prompt, completions in GROUPS.items()
    for ids in completions
]


def assert_matches_the_model(policy):
    return naive.assert_trainer_matches(policy, SAMPLES)


def one_batch(policy):
    (batch,) = policy.micro_batches(token_places(SAMPLES))
    return batch


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_takes_the_fused_head_and_matches_its_own_logits(family):
    policy = tiny.policy(tiny.model(family))
    assert policy.packs == (family in tiny.PACKABLE | tiny.HYBRID)
    head = policy.linear_head
    assert head.scale == pytest.approx({"granite": 1 / 3, "cohere": 0.35}.get(family, 1), rel=1e-6)
    assert head.softcap == {"gemma2": 1.5}.get(family)
    assert_matches_the_model(policy)


def test_a_bias_on_the_head_gets_its_gradient():
    model = tiny.model("phi")
    torch.nn.init.normal_(model.lm_head.bias)
    assert assert_matches_the_model(tiny.policy(model))["lm_head.bias"].any()


def test_a_new_lora_on_the_head_is_trained_although_it_adds_nothing_yet():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], lora_dropout=0.5)
    policy = tiny.policy(
        peft.get_peft_model(tiny.model("gemma2", tie_word_embeddings=False), config)
    )
    assert policy.packs
    assert policy.linear_head is None
    assert assert_matches_the_model(policy)["base_model.model.lm_head.lora_B.default.weight"].any()


def with_logits(edit):
    model = tiny.model()

    def hook(module, args, output):
        output.logits = edit(module, output.logits)

    model.register_forward_hook(hook)
    return model


@pytest.mark.parametrize(
    "edit",
    [
        lambda _, x: x.clamp(max=30.0),  # the identity on the logits that this model has today
        lambda _, x: x + torch.arange(x.shape[-1]) / 50,
        lambda _, x: x[..., :-3],
        lambda _, x: x.index_fill(-1, torch.tensor([20]), -1e9),
        lambda _, x: x * (1 + torch.arange(x.shape[1]) / 10)[:, None],
    ],
    ids=["clamp", "shift", "slice", "forbid", "by position"],
)
def test_other_transforms_after_the_head_fall_back_to_the_models_logits(edit):
    policy = tiny.policy(with_logits(edit))
    assert policy.linear_head is None
    assert_matches_the_model(policy)


def test_a_learned_scale_that_starts_at_one_gets_its_gradient():
    model = with_logits(lambda module, x: x * module.gain)
    model.gain = torch.nn.Parameter(torch.ones(()))
    assert assert_matches_the_model(tiny.policy(model))["gain"] != 0


def test_a_transform_before_the_head_keeps_the_fused_path():
    model = tiny.model()
    model.lm_head.register_forward_pre_hook(lambda _, args: (args[0].tanh() * 0.3,))
    policy = tiny.policy(model)
    assert policy.linear_head is not None
    assert_matches_the_model(policy)


@pytest.mark.parametrize(
    ("family", "dropout"),
    [("gpt2", "resid_pdrop"), ("opt", "dropout"), ("llama", "attention_dropout")],
)
@pytest.mark.parametrize("packing", [True, False])
def test_gradient_checkpointing_recomputes_layers_with_dropout_off(family, dropout, packing):
    model = tiny.model(family, **{dropout: 0.5}).train()
    policy = tiny.policy(model, gradient_checkpointing=True, packing=packing)
    assert policy.packs == packing
    assert_matches_the_model(policy)

    calls = []
    inner = next(m for name, m in policy.model.named_modules() if name.endswith("attn"))
    inner.register_forward_pre_hook(lambda *_: calls.append(1))
    policy.logprobs(one_batch(policy))[0].sum().backward()
    assert len(calls) == 2
    assert not any("forward" in vars(module) for module in policy.model.modules())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_recomputation_in_another_thread_keeps_its_layout_and_back_end(precision):
    def losses(policy):
        with backends.use("torch"):
            batches = policy.micro_batches(token_places(SAMPLES))
            return sum(policy.logprobs(batch)[0].sum() for batch in batches)

    def backward(loss):
        with backends.record() as used:
            loss.backward()
        return used

    settings = {"precision": precision, "micro_batch_tokens": 12}
    plain = tiny.policy(tiny.model("gemma2"), **settings)
    losses(plain).backward()
    policy = tiny.policy(tiny.model("gemma2"), gradient_checkpointing=True, **settings)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(backward, losses(policy)).result()["attention"] == {"torch"}
    naive.assert_same_gradients(naive.gradients(policy.model), naive.gradients(plain.model))
    assert policy.model.config._attn_implementation == "eager"


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "gpt2"])
def test_bf16_stays_near_fp32(family):
    exact, rounded = (tiny.policy(tiny.model(family), precision=p) for p in ("fp32", "bf16"))
    gap = (exact.logprobs(one_batch(exact))[0] - rounded.logprobs(one_batch(rounded))[0]).abs()
    assert rounded.packs
    assert 1e-4 < gap.median() < 0.05


def test_the_model_is_left_as_it_was_even_by_an_error():
    model = tiny.model()
    policy, config = tiny.policy(model, gradient_checkpointing=True), dict(vars(model.config))
    with (
        model.model.layers[1].mlp.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        policy.logprobs(one_batch(policy))
    assert vars(model.config) == config
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(m) or m._forward_pre_hooks for m in model.modules())


def test_a_snapshot_stands_in_for_the_weights_and_gives_them_back():
    policy = tiny.policy(tiny.model("qwen2"))
    batch = one_batch(policy)
    before, snapshot = policy.logprobs(batch)[0], policy.snapshot()
    with torch.no_grad():
        for parameter in policy.model.parameters():
            parameter.mul_(1.1)
    after = policy.logprobs(batch)[0]
    with policy.frozen_as(snapshot):
        assert torch.equal(policy.logprobs(batch)[0], before)
    assert torch.equal(policy.logprobs(batch)[0], after)
    assert not torch.allclose(before, after)


def test_models_without_one_row_of_logits_per_token_are_refused():
    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model in (tiny.model().model, peft.get_peft_model(tiny.model(), prompt_tuning)):
        with pytest.raises(UserError, match="causal language model"):
            tiny.policy(model)


@pytest.mark.parametrize("packing", [True, False])
def test_a_model_that_sees_later_tokens_is_refused(packing):
    tiny.policy(tiny.model("bert", is_decoder=True), packing=packing)
    with pytest.raises(UserError, match="depend on later tokens"):
        tiny.policy(tiny.model("bert"), packing=packing)


def test_a_model_whose_logits_depend_on_the_length_of_its_row_is_refused():
    sizes = {"hidden_size": 16, "decoder_ffn_dim": 16, "num_decoder_attention_heads": 2}
    config = transformers.ProphetNetConfig(
        vocab_size=50, num_decoder_layers=1, init_std=0.3, is_decoder=True, **sizes
    )
    with pytest.raises(UserError, match="depend on later tokens"):
        tiny.policy(transformers.ProphetNetForCausalLM(config))
