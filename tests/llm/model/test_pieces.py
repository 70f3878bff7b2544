"""MLPs and norms that run in pieces give what plain transformers and peft give."""

import copy
import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import torch
from torch import nn

from rl_engine import llm
from rl_engine.backends.selection import forced
from rl_engine.errors import UserError
from rl_engine.llm.model import loading
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.model.fused import projection
from rl_engine.llm.model.fused.layers import FusedMlp
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.samples import Sample, Segment
from tests.llm import naive, tiny

WIDE = 48  # the width inside a tiny model's MLP


def samples_of(*lengths, seed=0):
    """One group, with a prompt of three tokens."""
    rng, prompt = random.Random(seed), Segment([4, 5, 6])
    rows = [[rng.randrange(3, 40) for _ in range(length)] for length in lengths]
    return [Sample(Segment(ids, prompt, [0.0] * len(ids)), "stop", 0) for ids in rows]


SAMPLES = samples_of(9, 4, 13)


def adapted(model, alpha=6):
    settings = {"target_modules": "all-linear", "init_lora_weights": False}
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=alpha, **settings))


def replan(policy, **changes):
    policy.plan = dataclasses.replace(policy.plan, **changes)
    return policy


def in_pieces(model, mlp_tokens=4, **settings):
    return replan(tiny.policy(model, **settings), checkpointing=True, mlp_tokens=mlp_tokens)


def total(policy, samples=SAMPLES):
    batches = policy.micro_batches(token_places(samples))
    return sum(policy.logprobs(batch)[0].sum() for batch in batches)


def gradients(policy, samples=SAMPLES):
    total(policy, samples).backward()
    return naive.gradients(policy.model)


def plain_gradients(model, samples=SAMPLES, dtype=None):
    with torch.autocast("cpu", dtype, enabled=dtype is not None, cache_enabled=False):
        chosen = [naive.logprobs(model, s.prompt_ids, s.completion_ids, 0.7)[0] for s in samples]
    torch.cat(chosen).sum().backward()
    return naive.gradients(model)


def distance(actual, expected):
    a, b = (torch.cat([x.flatten() for x in each.values()]) for each in (actual, expected))
    return float((a - b).norm() / b.norm())


def watch_rows(monkeypatch, module):
    """The number of tokens in each call of an MLP from now on, seen without a hook."""
    seen = []

    def watch(owner, name, is_its):
        own = getattr(owner, name)

        def call(self, x, *args, **kwargs):
            if is_its(self) and forced() != "torch":  # Patching makes the policy prove it again.
                seen.append(x.numel() // x.shape[-1])
            return own(self, x, *args, **kwargs)

        monkeypatch.setattr(owner, name, call)

    watch(type(module), "forward", lambda self: self is module)
    watch(FusedMlp, "run", lambda self: self.module is module)
    return seen


def first_mlp(model):
    return next(m for name, m in model.named_modules() if name.endswith((".mlp", ".feed_forward")))


def slow(*values):
    return [pytest.param(*x, marks=pytest.mark.slow) for x in values]


# Fused gate and up, a shared expert, a norm after the MLP, no gate, and a residual argument.
QUICK = ["phi3", "qwen2_moe", "gemma2", "gpt2", "bloom"]
OTHERS = ["llama", "qwen3", "qwen3_moe", "granite", "cohere", "phi", "lfm2", "olmo2"]


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, i % 2 == 0) for i, family in enumerate(QUICK)),
        *slow(*((family, i % 2 == 1) for i, family in enumerate(QUICK))),
        *slow(*((family, lora) for family in OTHERS for lora in (False, True))),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_each_family_runs_its_mlp_in_pieces_with_the_plain_gradients(family, lora, monkeypatch):
    model = adapted(tiny.model(family)) if lora else tiny.model(family)
    policy = in_pieces(model, mlp_tokens=6)
    expected = plain_gradients(policy.model)
    rows = watch_rows(monkeypatch, first_mlp(policy.model))
    naive.assert_same_gradients(gradients(policy), expected)
    assert max(rows) == 6
    assert not any("forward" in vars(module) for module in policy.model.modules())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phimoe", "opt", "mamba", "rwkv", "gemma3", "gemma4", "llama4"])
def test_unusual_layers_keep_their_gradients(family):
    naive.assert_trainer_matches(in_pieces(tiny.model(family)), SAMPLES)


@pytest.mark.parametrize("seed", range(6))
def test_any_layout_and_size_of_piece_gives_the_same_gradients(seed):
    rng = random.Random(seed)
    samples = samples_of(*(rng.randint(1, 14) for _ in range(rng.randint(1, 4))), seed=seed)
    model = tiny.model("qwen3")
    for parameter in model.parameters():
        parameter.requires_grad_(rng.random() < 0.4)
    policy = in_pieces(model, rng.randint(1, 6), packing=seed % 2 == 0)
    expected = plain_gradients(model, samples)
    naive.assert_same_gradients(gradients(policy, samples), expected)


@pytest.mark.parametrize(
    ("family", "lora"), [("qwen3", False), ("qwen3", True), *slow(("gemma2", True), ("phi", False))]
)
def test_in_bf16_pieces_are_as_near_to_fp32_as_plain_autocast_is(family, lora):
    model = adapted(tiny.model(family), alpha=2) if lora else tiny.model(family)
    policy = in_pieces(model, precision="bf16")
    exact, rounded = (plain_gradients(model, dtype=x) for x in (None, torch.bfloat16))
    loss = total(policy)
    with ThreadPoolExecutor(1) as thread:  # as on a GPU
        thread.submit(loss.backward).result()
    assert 1e-4 < distance(naive.gradients(model), exact) < 1.5 * distance(rounded, exact)


def test_the_gradients_of_many_pieces_add_up_in_fp32():
    samples = samples_of(125)
    policy = in_pieces(tiny.model(num_hidden_layers=1), 2, precision="bf16")
    name = "model.layers.0.mlp.down_proj.weight"
    pieces, whole = (gradients(replan(policy, mlp_tokens=n), samples)[name] for n in (2, 128))
    assert distance({name: pieces}, {name: whole}) < 4e-3  # A sum in bf16 is further off.


@pytest.mark.slow
def test_a_4_bit_base_runs_in_pieces(monkeypatch):
    config = llm.GRPOConfig(temperature=0.7, lora_rank=2, quantize="nf4")
    model = loading.load_model(tiny.model("qwen3"), torch.device("cpu"), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.05, generator=torch.Generator().manual_seed(1))
    policy = LanguagePolicy(model, config)
    expected = plain_gradients(model)
    naive.assert_same_gradients(gradients(policy), expected)
    rows = watch_rows(monkeypatch, first_mlp(model))
    naive.assert_same_gradients(
        gradients(replan(policy, checkpointing=True, mlp_tokens=4)), expected
    )
    assert max(rows) == 4


@pytest.mark.parametrize("lora", [False, True])
def test_the_mlp_runs_twice_and_its_last_product_once(lora):
    def multiplications(width):
        model = tiny.model(intermediate_size=width)
        policy = in_pieces(adapted(model) if lora else model, precision="bf16")
        with mock.patch.object(projection, "product", wraps=projection.product) as product:
            total(policy, samples_of(22)).backward()
        return sum(x.args[0].numel() * x.args[1].shape[1] for x in product.call_args_list)

    # For each unit of the MLP's width: 2 layers, 24 tokens, and a hidden size of 32.
    products = (multiplications(2 * WIDE) - multiplications(WIDE)) / (WIDE * 2 * 24 * 32)
    forward, again = 3, 2
    adapters = 3 * 4 * 3 / 32  # each of the three has 4 products of rank 3 with a wide side
    assert products == forward + again + (3 + adapters if lora else 6)


def test_the_plan_is_read_at_each_pass_and_a_backward_pass_keeps_its_own(monkeypatch):
    policy = tiny.policy(tiny.model())
    expected = plain_gradients(policy.model)
    rows = watch_rows(monkeypatch, first_mlp(policy.model))
    loss = total(replan(policy, mlp_tokens=4))
    assert rows == [26]
    loss = loss + total(replan(policy, checkpointing=True, mlp_tokens=12))
    loss = loss + total(replan(policy, mlp_tokens=13))
    assert rows == [26, 12, 12, 2, 26]
    replan(policy, checkpointing=False, mlp_tokens=3)
    (loss / 3).backward()
    naive.assert_same_gradients(naive.gradients(policy.model), expected)


def test_the_prompt_of_a_split_group_runs_in_pieces_too(monkeypatch):
    prompt = Segment([3 + i * i % 37 for i in range(30)])
    samples = [Sample(Segment([i] * 10, prompt, [0.0] * 10), "stop", 0) for i in (7, 8, 9)]
    policy = in_pieces(tiny.model("qwen3"), micro_batch_tokens=40)
    expected = plain_gradients(policy.model, samples)
    shapes, rows = tiny.watch_shapes(policy.model), watch_rows(monkeypatch, first_mlp(policy.model))
    policy.for_each_batch(
        token_places(samples), lambda batch: policy.logprobs(batch)[0].sum().backward()
    )
    naive.assert_same_gradients(naive.gradients(policy.model), expected)
    assert shapes == [(1, 29), (1, 10), (1, 10), (1, 10)]
    assert max(rows) == 4


def test_a_graph_in_pieces_can_be_run_backward_twice():
    policy = in_pieces(tiny.model())
    expected, loss = plain_gradients(policy.model), total(policy) / 2
    loss.backward(retain_graph=True)
    loss.backward()
    naive.assert_same_gradients(naive.gradients(policy.model), expected)


def test_a_pass_with_no_gradient_is_divided_unless_an_update_would_run_it_whole(monkeypatch):
    policy = replan(tiny.policy(tiny.model()), mlp_tokens=4)
    ids = torch.arange(3, 23)[None]
    expected = policy.model(input_ids=ids).logits
    rows = watch_rows(monkeypatch, first_mlp(policy.model))

    @torch.no_grad()
    def widest():
        rows.clear()
        torch.testing.assert_close(policy.logits(ids), expected)
        return max(rows)

    assert widest() == 20
    with policy.in_precision():  # a rollout
        assert widest() == 4
    replan(policy, budget=19)
    assert widest() == 4
    replan(policy, budget=20, checkpointing=True)
    assert widest() == 4


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_reference_is_rounded_as_the_policy_is(precision, checkpointing):
    policy = in_pieces(adapted(tiny.model(), alpha=2), precision=precision)
    (batch,) = replan(policy, checkpointing=checkpointing).micro_batches(token_places(SAMPLES))
    assert torch.equal(policy.score(SAMPLES)[batch.index], policy.logprobs(batch)[0])


def _mixing(mlp, x):
    return x + 0.01 * x.cumsum(1)


def _by_position(mlp, x):
    return x * (1 + 0.01 * torch.arange(x.shape[1]))[:, None]


def _in_place(mlp, x):
    return x.mul_(2)


def _with_a_capacity(mlp, x):
    return x * (torch.arange(x.shape[1]) < mlp.expert_capacity)[:, None]


@pytest.mark.parametrize("change", [_mixing, _by_position, _in_place, _with_a_capacity])
def test_an_mlp_that_is_not_the_same_in_pieces_runs_whole(change, monkeypatch):
    model = tiny.model()
    plain, odd = (layer.mlp for layer in model.model.layers)

    class Odd(type(plain)):
        def forward(self, x):
            return super().forward(change(self, x))

    odd.__class__ = Odd
    if change is _with_a_capacity:
        odd.expert_capacity = 8
    policy = in_pieces(model, packing=False)
    samples = samples_of(20)
    expected = plain_gradients(model, samples)
    rows = [watch_rows(monkeypatch, mlp) for mlp in (plain, odd)]
    naive.assert_same_gradients(gradients(policy, samples), expected)
    assert [*map(max, rows)] == [4, 22]


@pytest.mark.parametrize("early", [False, True])
def test_a_hook_never_sees_a_piece(early):
    model, seen = tiny.model(), []
    policy = None if early else in_pieces(model)
    first, second = (layer.mlp for layer in model.model.layers)
    for module in (first.up_proj, second):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    policy = policy or in_pieces(model)
    seen.clear()
    gradients(policy)
    assert seen == [26] * 4


def test_a_model_with_no_layers_to_checkpoint_is_refused_only_if_the_user_asked():
    model = tiny.model("openai-gpt", n_embd=32, n_layer=1, n_head=4)
    for setting in ("gradient_checkpointing", "offload_activations"):
        with pytest.raises(UserError, match=f"does not support --{setting.replace('_', '-')}"):
            tiny.policy(copy.deepcopy(model), **{setting: True})
    policy = in_pieces(model)
    assert not policy.can_checkpoint
    naive.assert_same_gradients(gradients(policy), plain_gradients(model))


def test_offloading_does_nothing_on_the_cpu():
    policy = in_pieces(tiny.model(), offload_activations=True)
    naive.assert_same_gradients(gradients(policy), plain_gradients(policy.model))
