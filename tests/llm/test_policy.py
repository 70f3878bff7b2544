import peft
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig, loading
from rl_engine.llm.batching import micro_batches
from rl_engine.llm.policy import Policy
from rl_engine.llm.samples import Sample, Segment
from tests.llm import naive, tiny

CPU = torch.device("cpu")
PAIRS = [([4, 5, 6, 7, 8, 9], [3, 4, tiny.EOS]), ([9], [7, 7, 12, 30, 4]), ([11, 2, 5], [tiny.EOS])]
SAMPLES = [Sample(Segment(c, Segment(p), [0.0] * len(c)), "stop", 0) for p, c in PAIRS]


def make_policy(model, **settings):
    return Policy(loading.load_model(model, CPU), GRPOConfig(temperature=0.7, **settings))


def assert_matches_the_model(policy):
    """Log-probs, entropies, the fused loss and every gradient, against each sequence alone."""
    upstream = torch.linspace(-1.0, 2.0, sum(len(c) for _, c in PAIRS))
    alone = [naive.logprobs(policy.model, p, c, 0.7) for p, c in PAIRS]
    logprobs, entropy = (torch.cat(column).float() for column in zip(*alone, strict=True))
    (-upstream * logprobs - 0.3 * entropy).sum().backward()
    expected = naive.gradients(policy.model)

    (batch,) = micro_batches(SAMPLES, 1000, CPU)
    ours = policy.logprobs(batch)
    torch.testing.assert_close(ours[0], logprobs[batch.index], rtol=0, atol=2e-5)
    torch.testing.assert_close(ours[1], entropy[batch.index], rtol=0, atol=2e-5)
    (-upstream[batch.index] * ours[0] - 0.3 * ours[1]).sum().backward()
    naive.assert_same_gradients(naive.gradients(policy.model), expected)

    policy.loss(batch, None, upstream[batch.index], entropy_coef=0.3, normalizer=1)[0].backward()
    naive.assert_same_gradients(naive.gradients(policy.model), expected)
    return expected


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_takes_the_fused_head_and_matches_its_own_logits(family):
    policy = make_policy(tiny.model(family))
    head = policy.linear_head
    assert head.scale == pytest.approx({"granite": 1 / 3, "cohere": 0.35}.get(family, 1), rel=1e-6)
    assert head.softcap == {"gemma2": 1.5}.get(family)
    assert_matches_the_model(policy)


def test_a_bias_on_the_head_gets_its_gradient():
    model = tiny.model("phi")
    torch.nn.init.normal_(model.lm_head.bias)
    assert assert_matches_the_model(make_policy(model))["lm_head.bias"].any()


def test_a_new_lora_on_the_head_is_trained_although_it_adds_nothing_yet():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], lora_dropout=0.5)
    policy = make_policy(
        peft.get_peft_model(tiny.model("gemma2", tie_word_embeddings=False), config)
    )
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
    policy = make_policy(with_logits(edit))
    assert policy.linear_head is None
    assert_matches_the_model(policy)


def test_a_learned_scale_that_starts_at_one_gets_its_gradient():
    model = with_logits(lambda module, x: x * module.gain)
    model.gain = torch.nn.Parameter(torch.ones(()))
    assert assert_matches_the_model(make_policy(model))["gain"] != 0


def test_a_transform_before_the_head_keeps_the_fused_path():
    model = tiny.model()
    model.lm_head.register_forward_pre_hook(lambda _, args: (args[0].tanh() * 0.3,))
    policy = make_policy(model)
    assert policy.linear_head is not None
    assert_matches_the_model(policy)


@pytest.mark.parametrize(
    ("family", "dropout"),
    [("gpt2", "resid_pdrop"), ("opt", "dropout"), ("llama", "attention_dropout")],
)
def test_gradient_checkpointing_recomputes_layers_with_dropout_off(family, dropout):
    policy = make_policy(tiny.model(family, **{dropout: 0.5}).train(), gradient_checkpointing=True)
    assert_matches_the_model(policy)

    calls = []
    inner = next(m for name, m in policy.model.named_modules() if name.endswith("attn"))
    inner.register_forward_pre_hook(lambda *_: calls.append(1))
    policy.logprobs(next(micro_batches(SAMPLES, 1000, CPU)))[0].sum().backward()
    assert len(calls) == 2
    assert not any("forward" in vars(module) for module in policy.model.modules())


def test_a_snapshot_stands_in_for_the_weights_and_gives_them_back():
    policy = make_policy(tiny.model("qwen2"))
    (batch,) = micro_batches(SAMPLES, 1000, CPU)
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
            make_policy(model)
