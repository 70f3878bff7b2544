"""Fused layers give what the model's own give, and whatever differs from them is left alone."""

import copy
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.models.llama import modeling_llama

from rl_engine import ops
from rl_engine.llm.model.fused import layers, projection
from rl_engine.llm.model.fused.merged import MergedProjection
from rl_engine.llm.model.fused.projection import Projection
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Segment
from rl_engine.ops import unchecked
from tests.llm import naive, tiny

PROMPTS = [Segment([4, 5, 6, 7, 8, 9, 10]), Segment([11, 12])]
SAMPLING = SamplingParams(completions=2, max_new_tokens=4, stop_ids=frozenset(), temperature=0.7)
SHORT_RANGE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 64,
    "llama_4_scaling_beta": 0.1,
}
# Each family's settings, and how many of its layers and its MLPs run fused.
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, 2, 2),
    "qwen2": ({}, 2, 2),
    "qwen3": ({}, 2, 2),
    "mistral": ({}, 2, 2),
    "gemma": ({}, 2, 2),
    "gemma2": ({}, 2, 2),
    "gemma3": ({}, 2, 2),
    "granite": ({"residual_multiplier": 0.3}, 2, 2),
    "smollm3": ({"no_rope_layers": [1, 0]}, 2, 2),
    "phi3": ({"partial_rotary_factor": 0.5}, 2, 2),
    "olmo2": ({}, 2, 2),
    "mistral3": ({}, 2, 2),
    "idefics3": ({}, 2, 2),
    "qwen3_vl": ({}, 2, 2),
    "qwen2_moe": ({}, 2, 2),  # Experts run their own code. These MLPs are the shared ones.
    "qwen3_moe": ({}, 2, 0),
    "gemma4": ({"initializer_range": 0.03}, 0, 4),  # It scales its result, and norms its values.
    "cohere": ({}, 0, 2),  # Attention and the MLP run side by side.
    "phimoe": ({}, 0, 0),  # LayerNorm
    "glm4": ({}, 0, 2),  # It rotates neighbouring pairs.
    "ministral3": ({"rope_parameters": SHORT_RANGE}, 0, 2),  # It scales queries from position 64.
    "phi": ({}, 0, 0),
    "gpt2": ({}, 0, 0),
    "opt": ({}, 0, 0),
    "lfm2": ({}, 0, 2),
}


def with_random_vectors(model):
    """Norms start at 1 and biases at 0, where a slip would not show."""
    generator = torch.Generator().manual_seed(1)
    for name, p in model.named_parameters():
        if p.ndim == 1 or "lora_" in name:
            p.data += 0.2 * torch.randn(p.shape, generator=generator)
    return model


def adapted(model, targets=r"(?!.*vision).*\.(\w+_proj|c_attn|fc1)", **options):
    torch.manual_seed(0)
    options = {"r": 2, "lora_alpha": 5, "target_modules": targets, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


@contextmanager
def counting():
    """Count the calls of the model's own layers and of ours, and the kinds of projection."""
    counts = Counter()

    def counted(owner, name, label):
        function = getattr(owner, name)

        def call(*args, **kwargs):
            counts[label] += 1
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    with (
        counted(layers.FusedAttention, "__call__", "layers"),
        counted(layers.FusedMlp, "run", "mlps"),
        counted(unchecked, "rotary_embedding_to_cache", "to_cache"),
        counted(ops, "rms_norm", "lone_norms"),
        counted(MergedProjection, "__call__", "merged"),
    ):
        yield counts


def assert_right(policy, fused_layers, fused_mlps):
    """Sampling and the update match plain transformers, with this much of each pass fused."""
    policy.logits(torch.tensor([[4]]))  # It proves again whatever has changed.
    passes = tiny.watch_shapes(policy.model)
    rollout = (PackedRollout if policy.packs else PaddedRollout)(policy)
    passes.clear()
    with counting() as counts:
        samples = rollout.generate(PROMPTS, SAMPLING, seed=0)
    assert counts["layers"] == fused_layers * len(passes)
    assert counts["to_cache"] == fused_layers * (len(passes) - 1)
    assert counts["mlps"] == fused_mlps * len(passes)
    naive.assert_sampler_matches(policy.model, samples)
    with counting() as counts:
        naive.assert_trainer_matches(policy, samples)
    assert (counts["layers"], counts["mlps"]) == (2 * fused_layers, 2 * fused_mlps)
    assert not any("forward" in vars(module) for module in policy.model.modules())


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_each_family_matches_transformers_with_these_layers_fused(family, lora):
    options, fused_layers, fused_mlps = FAMILIES[family]
    model = tiny.model(family, **copy.deepcopy(options))
    model = adapted(model) if lora else model
    assert_right(tiny.policy(with_random_vectors(model)), fused_layers, fused_mlps)


@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["q_proj", "v_proj", "up_proj"]},
        {"rank_pattern": {"k_proj": 5}, "alpha_pattern": {"v_proj": 11}, "use_rslora": True},
        {"use_dora": True},
        {"lora_bias": True},
        {"lora_dropout": 0.5, "bias": "all"},
        {"targets": ["k_proj", "lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_adapters_of_every_kind_run_in_fused_layers(options):
    model = with_random_vectors(adapted(tiny.model(attention_bias=True), **options))
    policy = tiny.policy(model)
    assert_right(policy, 2, 2)

    ids = torch.tensor([PROMPTS[0].ids])
    attend = lambda *qkv, **scoring: ops.attention(*qkv, torch.tensor([0, 7]), **scoring)  # noqa: E731
    with torch.no_grad(), model.disable_adapter():
        torch.testing.assert_close(policy.logits(ids, None, attend), model(ids).logits)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3", "olmo2"])
def test_unchecked_ops_decode_with_the_bits_of_the_public_ones(family, precision, monkeypatch):
    policy = tiny.policy(with_random_vectors(tiny.model(family)), precision=precision)
    fast = PackedRollout(policy).generate(PROMPTS, SAMPLING, seed=0)
    for name in unchecked._OPS:
        monkeypatch.setattr(unchecked, name, getattr(ops, name))
    checked = PackedRollout(policy).generate(PROMPTS, SAMPLING, seed=0)
    assert [sample.logprobs for sample in fast] == [sample.logprobs for sample in checked]


def test_each_layer_computes_the_next_norm_along_with_its_last_sum():
    policy = tiny.policy(tiny.model(num_hidden_layers=5))
    with counting() as counts:
        PackedRollout(policy).generate(PROMPTS, SAMPLING, seed=0)
    assert (counts["lone_norms"], counts["merged"]) == (4, 4 * (4 * 5 + 1))


class Clamped(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=500)) * self.up_proj(x))


class Limited(modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x) * (torch.arange(x.shape[1]) < 1000)[:, None]


class Detached(modeling_llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        out = super().forward(hidden_states, **kwargs)
        return out - hidden_states + hidden_states.detach()


class Gated(modeling_llama.LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        return super().forward(hidden_states, **kwargs) * self.gate


class Clipped(modeling_llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        out, weights = super().forward(*args, **kwargs)
        return out.clamp(-500, 500), weights


class OtherEpsilon(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)


@pytest.mark.parametrize(
    ("part", "kind", "fused"),
    [
        ("mlp", Clamped, (2, 1)),
        ("mlp", Limited, (2, 1)),
        ("", Detached, (1, 2)),
        ("", Gated, (1, 2)),
        ("self_attn", Clipped, (1, 2)),
        ("input_layernorm", OtherEpsilon, (1, 2)),
    ],
)
def test_a_difference_that_the_logits_do_not_show_yet_is_found(part, kind, fused):
    model = tiny.model()
    module = model.model.layers[1].get_submodule(part)
    module.__class__ = kind
    if kind is Gated:
        module.gate = nn.Parameter(torch.ones(1))
    assert_right(tiny.policy(model), *fused)


def test_a_change_between_layers_is_kept():
    class Model(modeling_llama.LlamaModel):
        def forward(self, *args, **kwargs):
            first = self.layers[0]
            with mock.patch.object(first, "_call_impl", lambda *a, **k: first.forward(*a, **k) * 2):
                return super().forward(*args, **kwargs)

    model = tiny.model(num_hidden_layers=3)
    policy = tiny.policy(model)
    model.model.__class__ = Model
    assert_right(policy, 3, 3)


@pytest.mark.parametrize("early", [True, False], ids=["before_start", "after_start"])
@pytest.mark.parametrize(
    ("place", "fused"),
    [
        ("layers.1", (1, 2)),
        ("layers.1.input_layernorm", (1, 2)),
        ("layers.0.self_attn.k_proj", (1, 2)),
        ("layers.0.mlp.act_fn", (1, 1)),
        ("layers.1.mlp.down_proj", (1, 1)),
        ("norm", (2, 2)),
    ],
)
def test_a_layer_with_a_hook_runs_its_own_code(place, fused, early):
    model = tiny.model()
    policy = None if early else tiny.policy(model)
    model.model.get_submodule(place).register_forward_hook(lambda *call: 0.5 * call[-1])
    assert_right(policy or tiny.policy(model), *fused)


class Steered(modeling_llama.LlamaDecoderLayer):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) + self.strength


@pytest.mark.parametrize(
    ("place", "name", "value", "fused"),
    [
        ("self_attn", "scaling", 0.9, 2),
        ("input_layernorm", "variance_epsilon", 0.1, 2),
        ("", "strength", 0.5, 1),
        ("mlp", "__class__", Clamped, 2),
    ],
)
def test_a_setting_that_changes_later_is_followed(place, name, value, fused):
    model = tiny.model()
    layer = model.model.layers[1]
    layer.__class__, layer.strength = Steered, 0.0
    policy = tiny.policy(model)
    assert len(policy.fused.layers) == 2
    setattr(layer.get_submodule(place), name, value)
    assert_right(policy, fused, 1 if value is Clamped else 2)


def test_nothing_that_has_passed_keeps_a_layer_from_fusing():
    model = tiny.model()
    model(torch.tensor([[4, 5]]), output_hidden_states=True)
    with model.model.layers[0].mlp.register_forward_hook(lambda *_: None), torch.inference_mode():
        policy = tiny.policy(model)
    assert_right(policy, 2, 2)


def test_a_part_that_is_swapped_later_is_used():
    policy = tiny.policy(tiny.model())
    policy.model.model.layers[0].mlp.act_fn = nn.Tanh()
    assert_right(policy, 1, 1)


def test_a_fault_that_only_the_whole_model_shows_turns_fusing_off(caplog):
    def wrong(q, *args, **kwargs):
        return -right(q, *args, **kwargs)

    right = ops.rotary_embedding_to_cache
    with mock.patch.object(ops, "rotary_embedding_to_cache", wrong):
        policy = tiny.policy(tiny.model())
    assert "fused layers change this model's logits" in caplog.text
    assert_right(policy, 0, 0)


def test_a_hook_inside_an_mlp_runs_once_a_pass(tmp_path):
    trainer, calls = tiny.trainer(tmp_path / "run", steps=1), []
    trainer.model.model.layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda *_: calls.append(torch.is_grad_enabled())
    )
    trainer.train()
    assert sum(calls) == 1


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_layer_keeps_only_these_activations(lora):
    model = tiny.model(num_hidden_layers=1, intermediate_size=56, head_dim=10)
    policy, kept = tiny.policy(adapted(model) if lora else model), {}
    weights = {p.data_ptr() for p in model.parameters()}
    model.get_input_embeddings().register_forward_hook(lambda *call: call[-1].requires_grad_())

    def keep(x):
        if x.data_ptr() not in weights and x.is_floating_point() and 7 in x.shape:
            kept[x.data_ptr()] = x
        return x

    attend = lambda *qkv, **scoring: ops.attention(*qkv, torch.tensor([0, 7]), **scoring)  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        policy.logits(torch.tensor([PROMPTS[0].ids]), None, attend)
    widths = Counter(x.numel() // 7 for x in kept.values())
    # The layer's two sums, and the input and result of the last norm; queries and attention's
    # result; keys and values; the rotary tables; the softmax's denominators; gate and up.
    expected = Counter({32: 4 - lora, 40: 2, 20: 2, 10: 2, 4: 1, 56: 2})
    assert widths == expected + Counter({6: 1, 4: 1, 2: 2} if lora else {})


def test_recomputing_a_layer_stops_short_of_its_last_product():
    policy = tiny.policy(tiny.model(num_hidden_layers=1), gradient_checkpointing=True)
    attend = lambda *qkv, **scoring: ops.attention(*qkv, torch.tensor([0, 7]), **scoring)  # noqa: E731
    logits = policy.logits(torch.tensor([PROMPTS[0].ids]), None, attend)
    with mock.patch.object(projection, "product", wraps=projection.product) as product:
        logits.sum().backward()
    assert product.call_count == 6 + 2 * 7


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_padded_model_has_second_derivatives(lora):
    model = tiny.model(attn_implementation="eager", mlp_bias=True)
    policy = tiny.policy(with_random_vectors(adapted(model) if lora else model), packing=False)
    trained = [p for p in policy.model.parameters() if p.requires_grad]

    def penalty_gradients(forward):
        loss = forward(torch.tensor([PROMPTS[0].ids])).logsumexp(-1).sum()
        gradients = torch.autograd.grad(loss, trained, create_graph=True)
        sum(g.to_dense().square().sum() for g in gradients).backward()
        return naive.gradients(policy.model)

    with counting() as counts:
        actual = penalty_gradients(policy.logits)
    assert counts["mlps"] == 2
    naive.assert_same_gradients(actual, penalty_gradients(lambda ids: policy.model(ids).logits))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    widths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    rows=st.integers(0, 70),
    seed=st.integers(0, 1 << 16),
    data=st.data(),
)
def test_any_projection_matches_its_layers_in_fp64(widths, rows, seed, data):
    torch.manual_seed(seed)
    flag = lambda: data.draw(st.booleans())  # noqa: E731
    model = nn.Sequential(*(nn.Linear(19, width, bias=flag()) for width in widths))
    if targets := [str(i) for i in range(len(widths)) if flag()]:
        ranks = {name: data.draw(st.integers(1, 5)) for name in targets}
        config = peft.LoraConfig(
            target_modules=targets, rank_pattern=ranks, init_lora_weights=False
        )
        model = peft.inject_adapter_in_model(config, model)
    for p in model.eval().parameters():
        p.requires_grad_(flag())
    for layer in model:
        if flag() and flag():
            getattr(layer, "base_layer", layer).register_forward_hook(lambda *call: 2 * call[-1])
    x = torch.randn(1, rows, 19, requires_grad=flag())
    exact, exact_x = copy.deepcopy(model).double(), x.detach().double()
    expected = [layer(exact_x.requires_grad_(x.requires_grad)) for layer in exact]
    actual = Projection(model, torch.float32)(x)
    with torch.no_grad():
        merged = MergedProjection(model, torch.float32, {}, may_move=False)(x)
    close = {"check_dtype": False, "rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close([actual, list(merged)], [expected, expected], **close)

    upstream = [torch.randn(y.shape) for y in expected]
    for outputs in (actual, expected):
        total = sum((y * g).sum() for y, g in zip(outputs, upstream, strict=True))
        if total.requires_grad:
            total.backward()
    gradients = ([p.grad for p in (a, *m.parameters())] for a, m in ((x, model), (exact_x, exact)))
    torch.testing.assert_close(*gradients, **close)
