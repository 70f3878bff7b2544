"""A frozen base stays as it is stored, and a pass computes as if it had been converted."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from rl_engine import llm
from rl_engine.llm.model import loading, lora
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Segment
from rl_engine.ops import frozen_linear
from tests.llm import methods, naive, tiny

CPU = torch.device("cpu")
SAMPLING = SamplingParams(completions=2, max_new_tokens=5, stop_ids=frozenset(), temperature=0.7)


def stored(tmp_path, family="qwen2", dtype=torch.bfloat16):
    tiny.model(family).to(dtype).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def policy_of(source, **settings):
    config = llm.GRPOConfig(temperature=0.7, **settings)
    model = loading.load_model(source, CPU, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05, generator=torch.Generator().manual_seed(1))
    return LanguagePolicy(model, config)


def draw(policy):
    engine = (PackedRollout if policy.packs else PaddedRollout)(policy, 8)
    return engine.generate([Segment([1, 5, 9, 4]), Segment([1, 7])], SAMPLING, seed=0)


def our_gradients(policy, samples):
    for batch in policy.micro_batches(token_places(samples)):
        policy.logprobs(batch)[0].sum().backward()
    return naive.gradients(policy.model)


def plain_gradients(model, samples):
    for sample in samples:
        naive.logprobs(model, sample.prompt_ids, sample.completion_ids, 0.7)[0].sum().backward()
    return naive.gradients(model)


def in_fp32(source, adapted):
    """The same adapter under plain peft, on the base as transformers loads it in fp32."""
    base = type(adapted.get_base_model()).from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    base.config.rescale_every = 0
    model = peft.get_peft_model(base, copy.deepcopy(adapted.active_peft_config))
    model.load_state_dict({k: x for k, x in adapted.state_dict().items() if "lora_" in k}, False)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "dtype", "checkpointing"),
    [
        *((family, torch.bfloat16, False) for family in tiny.FAMILIES),
        ("llama", torch.float16, False),
        ("qwen2", torch.bfloat16, True),
        ("qwen3_moe", torch.bfloat16, True),
    ],
    ids=str,
)
def test_an_adapter_on_a_16_bit_base_matches_plain_peft(family, dtype, checkpointing, tmp_path):
    source = stored(tmp_path, family, dtype)
    policy = policy_of(source, lora_rank=2, gradient_checkpointing=checkpointing)
    assert policy.packs == (family in tiny.PACKABLE | tiny.HYBRID)
    plain, samples = in_fp32(source, policy.model), draw(policy)
    naive.assert_sampler_matches(plain, samples)
    naive.assert_same_gradients(our_gradients(policy, samples), plain_gradients(plain, samples))
    held = {(p.requires_grad, p.dtype, type(p)) for p in policy.model.parameters()}
    assert held == {(False, dtype, torch.nn.Parameter), (True, torch.float32, torch.nn.Parameter)}
    assert lora.checksum(lora.state(policy.model)) == lora.checksum(lora.state(plain))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_the_backward_pass_keeps_no_converted_weight(family, tmp_path):
    targets = {"qwen3_moe": ("q_proj",)}.get(family, ())
    policy = policy_of(stored(tmp_path, family), lora_rank=2, lora_targets=targets)
    frozen = [p for p in policy.model.parameters() if not p.requires_grad]
    shapes = {p.shape for p in frozen if p.numel() > 128}  # A router is small enough to copy.
    samples, saved = draw(policy), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        our_gradients(policy, samples)
    wide = [x for x in saved if x.dtype == torch.float32 and x.ndim > 1]
    assert wide
    assert not [x.shape for x in wide if {x.shape, x.mT.shape} & shapes]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gpt2"])
def test_products_in_16_bits_are_near_those_in_fp32(family, lora_rank, precision, tmp_path):
    source = stored(tmp_path, family)
    exact = policy_of(source, lora_rank=lora_rank)
    policy = policy_of(source, lora_rank=lora_rank, precision=precision)
    policy.model.load_state_dict(exact.model.state_dict())
    samples = draw(policy)
    ours, expected = (
        torch.cat([x.flatten() for x in our_gradients(own, samples).values()])
        for own in (policy, exact)
    )
    assert ours.dtype == torch.float32
    assert 0 < (ours - expected).norm() < (0.3 if "moe" in family else 0.1) * expected.norm()


def test_the_rollout_and_the_update_share_one_copy_and_experts_use_it(tmp_path):
    policy = policy_of(stored(tmp_path, "qwen3_moe"), precision="bf16")
    experts, seen = policy.model.model.layers[0].mlp.experts, set()
    experts.register_forward_pre_hook(
        lambda m, _: seen.add((m.down_proj.dtype, m.down_proj.data_ptr()))
    )
    for _ in range(2):
        our_gradients(policy, draw(policy))
    assert [dtype for dtype, _ in seen] == [torch.bfloat16]


def test_a_reference_pass_before_the_backward_pass_changes_no_gradient(tmp_path):
    policy = policy_of(stored(tmp_path), precision="bf16")
    samples = draw(policy)
    expected = our_gradients(policy, samples)
    (batch,) = policy.micro_batches(token_places(samples))
    total = policy.logprobs(batch)[0].sum()
    with policy.frozen_as({name: 2 * x for name, x in policy.snapshot().items()}):
        policy.score(samples)
    total.backward()
    torch.testing.assert_close(naive.gradients(policy.model), expected, rtol=0, atol=0)


def test_each_tensor_of_a_mixed_checkpoint_stays_as_it_is_stored(tmp_path):
    file = stored(tmp_path, "llama") / "model.safetensors"
    weights = {name: x.clone() for name, x in load_file(file).items()}
    weights["model.norm.weight"] = torch.linspace(0.9, 1.1, 32)
    save_file(weights, file, metadata={"format": "pt"})
    model = loading.load_model(file.parent, CPU, trains=False)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_partly_frozen_model_is_saved_so_that_transformers_rounds_nothing(tmp_path):
    model = tiny.model("llama").bfloat16()
    model.model.embed_tokens.requires_grad_(False)
    policy = policy_of(model)
    assert model.model.embed_tokens.weight.dtype == torch.bfloat16
    with torch.no_grad():
        model.lm_head.weight += 1e-5
    loading.save_model(policy.model, tiny.tokenizer(), tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


def test_an_adapters_own_copy_of_a_layer_loads_unrounded(tmp_path):
    base = type(tiny.model("llama")).from_pretrained(stored(tmp_path, "llama"), dtype=torch.float32)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(base, settings)
    with torch.no_grad():
        model.lm_head.weight.add_(1e-5)
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(
        loading.load_model(tmp_path / "adapter", CPU).lm_head.weight, model.lm_head.weight
    )


@pytest.mark.parametrize("slab", [1, 50, 1000])
def test_slabs_of_any_size_give_the_product_and_its_gradient(slab, monkeypatch):
    monkeypatch.setattr(frozen_linear, "CPU_SLAB_ELEMENTS", slab)
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 7, requires_grad=True), torch.randn(19, 7).bfloat16()
    bias, upstream = torch.randn(19, requires_grad=True), torch.randn(2, 3, 19)
    ours, plain = frozen_linear.frozen_linear(x, weight, bias), x @ weight.float().T + bias
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, bias), upstream) for y in (ours, plain))
    )


def _freezing_a_layer(model):
    model.model.layers[0].requires_grad_(False)
    return model


def _with(settings):
    return lambda model: peft.get_peft_model(model, copy.deepcopy(settings))


MIXED = {
    "frozen layer": ("llama", _freezing_a_layer),
    "biases": ("gpt2", _with(peft.LoraConfig(r=2, bias="all", fan_in_fan_out=True))),
    "own embedding": (
        "gpt2",
        _with(peft.LoraConfig(r=2, modules_to_save=["wpe"], fan_in_fan_out=True)),
    ),
    "norms": ("llama", _with(peft.LNTuningConfig(target_modules=["input_layernorm"]))),
    "dora": ("llama", _with(peft.LoraConfig(use_dora=True, target_modules=["embed_tokens"]))),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", MIXED)
def test_a_model_of_mixed_dtypes_trains_reloads_and_can_be_called(kind, precision, tmp_path):
    family, prepare = MIXED[kind]
    model = prepare(type(tiny.model(family)).from_pretrained(stored(tmp_path, family)))
    config = llm.SFTConfig(steps=2, lr=1e-4, prompts_per_step=2, precision=precision)
    trainer = llm.SFTTrainer(model, methods.COMPLETIONS, config, out=tmp_path / "run")
    list(trainer.steps())

    ids = torch.tensor([[1, 5, 9, 4]])
    expected = copy.deepcopy(trainer.model).float()(ids).logits
    again = loading.load_model(tmp_path / "run" / "model", CPU).float().eval()
    torch.testing.assert_close(again(ids).logits, expected, rtol=0, atol=1e-5)
    if kind != "dora":  # peft casts for that itself, and computes in bf16.
        torch.testing.assert_close(trainer.model(ids).logits, expected, rtol=0, atol=1e-5)
    assert trainer.model.generate(input_ids=ids, max_new_tokens=2).shape[1] > 4
    assert {type(p) for p in trainer.model.parameters()} == {torch.nn.Parameter}
