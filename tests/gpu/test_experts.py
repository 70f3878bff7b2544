"""Mixtures of experts on a GPU: decoding never waits for it, and so is captured."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from rl_engine import backends, ops, verify
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.samples import Segment
from rl_engine.ops.grouped import reference
from tests.gpu import standin
from tests.llm import families, mixtures, naive
from tests.llm.model.test_balancing import assert_matches_transformers
from tests.llm.model.test_fused import SAMPLING

BF16, slow = torch.bfloat16, pytest.mark.slow
PROMPTS = [Segment([4, 5, 6, 7, 8, 9, 10]), Segment([11, 12, 13])]
SHORT = replace(SAMPLING, max_new_tokens=4)
on_the_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the stand-in")


def assert_captured(rollout, caplog, tolerance, seed=0):
    policy, samples = rollout._policy, rollout.generate(PROMPTS, SHORT, seed)
    assert policy.packs
    assert "cannot use a CUDA graph" not in caplog.text
    assert rollout._graphs._captured
    sampled = torch.tensor([x for sample in samples for x in sample.logprobs])
    assert (policy.score(samples).cpu() - sampled).abs().median() < tolerance
    return samples


@pytest.mark.parametrize(
    "family",
    [
        x if x in ("qwen3_moe", "gpt_oss") else pytest.param(x, marks=slow)
        for x in mixtures.SETTINGS
    ],
)
def test_decoding_is_captured(family, gpu, caplog):
    with gpu():
        policy = mixtures.policy(family, "cuda", precision="fp32")
        samples = assert_captured(PackedRollout(policy), caplog, 1e-3)
        policy.model.cpu()
    naive.assert_sampler_matches(policy.model, samples, 1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"stored": BF16, "precision": "fp16", "lora_rank": 2}),
        pytest.param("qwen3_moe", {"precision": "bf16"}, marks=slow),
        pytest.param("nemotron_h", {"stored": BF16, "lora_rank": 2}, marks=slow),
        pytest.param("mixtral", {"lora_rank": 2, "lora_targets": ("gate", "w2")}, marks=slow),
    ],
    ids=str,
)
def test_a_graph_follows_the_working_weights_and_the_adapter(family, settings, gpu, caplog):
    with gpu():
        policy = mixtures.policy(family, "cuda", **settings)
        rollout = PackedRollout(policy)
        assert_captured(rollout, caplog, 0.04)
        with torch.no_grad():
            for name, weight in policy.model.named_parameters():
                if weight.requires_grad and "experts" in name and "lora_A" not in name:
                    weight.mul_(-4)
        with mock.patch.object(rollout._graphs, "_capture", side_effect=AssertionError):
            assert_captured(rollout, caplog, 0.04)


@slow
@pytest.mark.parametrize("threshold", [2, 64])
def test_phi_moe_is_captured_on_either_side_of_its_threshold(threshold, gpu, caplog):
    rope = families.LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3}
    sizes = {"rope_parameters": rope | {"original_max_position_embeddings": threshold}}
    with gpu():
        policy = mixtures.policy("phimoe", "cuda", precision="fp32", sizes=sizes)
        samples = assert_captured(PackedRollout(policy), caplog, 1e-3)
        policy.model.cpu()
    naive.assert_sampler_matches(policy.model, samples, 1e-3)


@on_the_stand_in
def test_transformers_own_grouped_product_is_seen_to_wait(caplog):
    with standin.cuda():
        policy = mixtures.policy("qwen3_moe", "cuda")
        policy.model.set_experts_implementation("grouped_mm")
        with mock.patch.object(policy.experts, "for_decoding", return_value={}):
            PackedRollout(policy).generate(PROMPTS, SHORT, 0)
    assert "synchronizing CUDA operation (_grouped_mm)" in caplog.text


@pytest.mark.parametrize("slab", [1, 1 << 25])
def test_the_padded_product_passes_the_table(slab, monkeypatch):
    def padded(x, weight, offsets, bias, max_rows, out):
        reference.padded(x, weight, offsets, bias, max_rows or len(x), out)

    monkeypatch.setattr(reference, "forward", padded)
    monkeypatch.setattr(reference, "GPU_SLAB_ELEMENTS", slab)
    cases = [x for x in verify.cases("grouped_linear") if "heavy" not in x.tags]
    results = [verify.check(case, "torch") for case in cases if case.dtype == torch.float32]
    assert not [str(result) for result in results if not result.passed]


def test_a_group_that_breaks_the_promised_size_gives_nan(gpu):
    with gpu(), backends.use("torch"):
        inputs = verify.TABLES["grouped_linear"].build(verify.Maker("cuda"), (2, 5), max_rows=4)
        lost = ops.grouped_linear(**inputs).isnan().any(1).tolist()
    assert lost == [False] * 6 + [True]


def test_torchs_kernel_is_given_what_it_needs(monkeypatch):
    """The CPU's `grouped_mm` takes the same arguments, and checks their strides alike."""
    suits, used = reference.has_kernel, mock.Mock(wraps=torch.nn.functional.grouped_mm)

    def as_on_hopper(*operands):
        return suits(*(mock.Mock(is_cuda=True, dtype=BF16, shape=x.shape) for x in operands))

    monkeypatch.setattr(reference, "_has_cutlass", lambda _: True)
    monkeypatch.setattr(reference, "has_kernel", as_on_hopper)
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", used)
    table = verify.TABLES["grouped_linear"]
    aligned = {"sizes": (5, 0, 9, 0), "inputs": 64, "outputs": 32, "biased": True}
    for options, calls in ((aligned, 4), (aligned | {"transposed": True}, 4), ({}, 0)):
        used.reset_mock()
        result = verify.check(table.case("on_hopper", **options), "torch")
        assert result.passed, str(result)
        assert used.call_count == calls


@pytest.mark.parametrize("budget", [pytest.param(1000, marks=slow), 12])
def test_the_balancing_loss(budget, gpu):
    with gpu():
        settings = {"precision": "fp32", "micro_batch_tokens": budget, "router_aux_loss_coef": 0.5}
        assert_matches_transformers(mixtures.policy("qwen3_moe", "cuda", **settings))
