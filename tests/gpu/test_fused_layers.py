"""Fused layers on a GPU: their launches, their merged weights, and their results in 16 bits."""

import copy
import gc
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_engine.llm import GRPOConfig
from rl_engine.llm.model import loading
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.model.restore import restored_after
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.samples import Sample, Segment
from tests.gpu import standin
from tests.llm import naive, tiny
from tests.llm.model.test_fused import PROMPTS, SAMPLING, adapted, with_random_vectors

on_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="counts the stand-in's")


def on_the_gpu(model, **settings):
    config = GRPOConfig(temperature=0.7, **settings)
    return LanguagePolicy(loading.load_model(model, torch.device("cuda"), config), config)


def qwen2(layers, lora):
    """Like Qwen2-0.5B but for its widths, which change no count."""
    return on_the_gpu(tiny.model("qwen2", num_hidden_layers=layers).bfloat16(), lora_rank=lora)


def launches_of(work):
    with standin.launches() as names:
        work()
    return Counter(names)


@on_the_stand_in
@pytest.mark.parametrize(("lora", "most", "products"), [(None, 11, 4), (4, 19, 12)])
def test_the_launches_of_a_decoding_step(lora, most, products):
    def one_step(layers):
        rollout = PackedRollout(qwen2(layers, lora))

        def generate(tokens):
            return lambda: rollout.generate(PROMPTS, replace(SAMPLING, max_new_tokens=tokens), 0)

        generate(4)()
        return launches_of(generate(4)) - launches_of(generate(3))

    with standin.cuda():
        two, three = one_step(2), one_step(3)
    layer = three - two
    assert layer.total() <= most
    assert sum(count for name, count in layer.items() if "mm" in name) == products
    assert two.total() + 22 * layer.total() <= 24 * most + 6  # with all of its 24 layers


@on_the_stand_in
@pytest.mark.parametrize(("lora", "most"), [(None, 138 // 2), (4, 191 // 2)])
def test_the_launches_of_a_layer_in_the_update(lora, most):
    """The model's own layer takes 138, or 191 with LoRA, and that with no earlier gradient."""
    samples = [Sample(Segment([5, 6], PROMPTS[0], [0.0] * 2), "stop", 0)]

    def later_pass(layers):
        """A pass that also adds to the gradients of an earlier one."""
        policy = qwen2(layers, lora)
        (batch,) = policy.micro_batches(token_places(samples))

        def run():
            policy.logprobs(batch)[0].sum().backward()

        run()
        return launches_of(run).total()

    with standin.cuda():
        assert 12 < later_pass(3) - later_pass(2) <= most


@pytest.mark.parametrize("lora", [None, 4])
def test_merged_weights_are_views_and_the_model_still_saves(lora, gpu, tmp_path):
    start = tiny.model("qwen2", hidden_size=256, intermediate_size=1024, head_dim=64).bfloat16()
    held = sum(p.numel() for p in start.parameters()) * (2 if lora else 4 + 2)
    with gpu():
        before = torch.cuda.memory_allocated()
        policy = on_the_gpu(copy.deepcopy(start), lora_rank=lora)
        with torch.no_grad(), policy.in_precision():
            mlp = next(iter(policy.fused.mlps))
            gate, up = mlp.gate_proj.weight, mlp.up_proj.weight
            assert gate.data_ptr() + gate.nbytes == up.data_ptr()
        if gpu is standin.cuda:  # A real one has BLAS workspaces too.
            gc.collect()
            assert torch.cuda.memory_allocated() - before < 1.15 * held  # A copy would add 0.6.
        (policy.model.unload() if lora else policy.model).save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(saved.state_dict(), start.state_dict(), rtol=0, atol=0)


def test_weights_that_a_caller_still_holds_are_not_copied(gpu):
    start = tiny.model()
    with gpu():
        model = copy.deepcopy(start).bfloat16().requires_grad_(False).to("cuda")
        addresses = [p.data_ptr() for p in model.parameters()]
        with restored_after(model):
            policy = LanguagePolicy(model, GRPOConfig(temperature=0.7))
            samples = PackedRollout(policy).generate(PROMPTS, SAMPLING, 0)
            assert [p.data_ptr() for p in model.parameters()] == addresses
    naive.assert_sampler_matches(start.bfloat16().float(), samples, 0.1)


@pytest.mark.parametrize("change", ["patched", "train_mode", "rescaled", "attribute"])
def test_a_graph_is_not_replayed_after_a_layer_has_changed(change, gpu):
    exact = with_random_vectors(adapted(tiny.model())).eval()

    def edit(model):
        attention = model.get_base_model().model.layers[0].self_attn
        attention.q_proj.lora_B.default.weight.data *= -2
        if change == "patched":
            attention.k_proj.forward = attention.k_proj.forward
        elif change == "train_mode":
            attention.train()
        elif change == "rescaled":
            attention.o_proj.scale_layer(3)
        else:
            attention.scaling = 0.9

    with gpu():
        policy = on_the_gpu(copy.deepcopy(exact), precision="fp32")
        rollout = PackedRollout(policy)
        rollout.generate(PROMPTS, SAMPLING, 0)
        edit(policy.model)
        samples = rollout.generate(PROMPTS, SAMPLING, 1)
    edit(exact)
    naive.assert_sampler_matches(exact, samples, 5e-3)


def test_weights_do_not_move_from_under_a_graph(gpu):
    with gpu():
        model = tiny.model().bfloat16().requires_grad_(False).to("cuda")
        held = model.state_dict()
        rollout = PackedRollout(LanguagePolicy(model, GRPOConfig()))
        first = rollout.generate(PROMPTS, SAMPLING, 0)
        del held
        second = rollout.generate(PROMPTS, SAMPLING, 0)
    assert [sample.logprobs for sample in first] == [sample.logprobs for sample in second]


@pytest.mark.parametrize(
    ("family", "lora", "precision", "tolerance"),
    [
        ("qwen2", False, "bf16", 0.15),
        ("qwen3", True, "bf16", 0.15),
        ("gemma2", True, "fp16", 0.02),
        ("phi3", False, "fp16", 0.02),
        ("qwen2", True, "fp32", 5e-3),
    ],
)
def test_graphs_and_gradients_follow_the_weights(family, lora, precision, tolerance, gpu):
    exact = with_random_vectors(adapted(tiny.model(family)) if lora else tiny.model(family)).eval()
    for p in exact.parameters():
        p.data = p.data.bfloat16().float()

    def train(model):
        for p in model.parameters():
            p.data *= 1 - p.requires_grad / 4

    with gpu():
        model = copy.deepcopy(exact)
        for p in model.parameters():
            p.data = p.data if p.requires_grad else p.data.bfloat16()
        policy = on_the_gpu(model, precision=precision)
        rollout = PackedRollout(policy)
        rollout.generate(PROMPTS, SAMPLING, 0)
        train(policy.model)
        samples = rollout.generate(PROMPTS, SAMPLING, 1)
        (batch,) = policy.micro_batches(token_places(samples))
        policy.logprobs(batch)[0].sum().backward()
        found = [p.grad.flatten().cpu() for p in policy.model.parameters() if p.requires_grad]
    assert len(policy.fused.layers) == 2
    train(exact)
    naive.assert_sampler_matches(exact, samples, tolerance)
    for sample in samples:
        naive.logprobs(exact, sample.prompt_ids, sample.completion_ids, 0.7)[0].sum().backward()
    want = torch.cat([x.flatten() for x in naive.gradients(exact).values()])
    assert (torch.cat(found) - want).norm() < tolerance / 2 * want.norm()
