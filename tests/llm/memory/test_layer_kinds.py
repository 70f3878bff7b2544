"""The memory plan of models with recurrent layers, latents, shared keys, longrope or images."""

import re
from collections import Counter

import pytest
import torch
import transformers

import rl_engine
from benchmarks import what_fits
from rl_engine import llm
from rl_engine.errors import UserError
from rl_engine.llm.data.prompts import Prompt
from rl_engine.llm.memory import trace
from rl_engine.llm.memory.job import Images
from rl_engine.llm.memory.run_plan import RunPlan
from rl_engine.llm.memory.sizes import parse_size
from rl_engine.llm.memory.skeleton import skeleton_of
from rl_engine.llm.model import loading
from rl_engine.llm.objectives.grpo import GRPO
from rl_engine.llm.rollout import packed
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Segment
from tests.llm import families, tiny, tiny_vision


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A folder for each real model's shape, which holds nothing but its config.json."""
    root = tmp_path_factory.mktemp("real")
    for name in what_fits.FAMILIES:
        what_fits.write_family(root / name, name)
    return root


def planned(model, device=None, **settings):
    return RunPlan(GRPO(llm.GRPOConfig(**settings)), model, device)


def footprint(model, dtype=torch.bfloat16, **settings):
    return skeleton_of(model).footprint(llm.GRPOConfig(**settings), dtype, on_gpu=True)


@pytest.mark.parametrize("name", families.PACKED)
def test_the_cache_has_the_bytes_that_were_planned_from_the_config(name, tmp_path, monkeypatch):
    model, caches, make = families.model(name), [], packed.KVCache
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
    model.config.save_pretrained(tmp_path)
    sizes = {"prompts_per_step": 7, "group_size": 4, "max_prompt_tokens": 3, "max_new_tokens": 2}
    run = planned(tmp_path, torch.device("cpu"), rollout_batch_size=6, **sizes)
    policy = tiny.policy(model)
    policy.plan = run.plan
    monkeypatch.setattr(packed, "KVCache", lambda *args: caches.append(make(*args)) or caches[-1])
    prompts = [Segment([3 + i, 4, 5]) for i in range(7)]
    sampling = SamplingParams(completions=4, max_new_tokens=2, stop_ids=frozenset())
    packed.PackedRollout(policy).generate(prompts, sampling, 0)

    (cache,) = caches
    storages = {x.untyped_storage() for part in (*cache.layers, cache.states) for x in part}
    assert run._estimate.cache(run.plan) == sum(x.nbytes() for x in storages)
    assert "roughly" not in str(run)


@pytest.mark.parametrize(
    ("name", "keys", "states"),
    [
        ("Qwen3.5-9B", 8 * 2 * 4 * 256, 24 * (32 * 128 * 128 + 3 * (16 + 16 + 32) * 128)),
        ("LFM2-1.2B", 6 * 2 * 8 * 64, 10 * 2 * 2048),
        ("Granite-4.0-H-Tiny", 4 * 2 * 4 * 128, 36 * (48 * 64 * 128 + 3 * (3072 + 2 * 128))),
        ("DeepSeek-V2-Lite", 27 * 16 * (192 + 128), 0),
        ("Gemma 4 E4B", 2 * 2 * (20 * 256 + 4 * 512), 0),
    ],
)
def test_the_cache_of_a_real_shape(name, keys, states, real):
    counted = footprint(real / name, lora_rank=16)
    assert (counted.keys, counted.states) == (2 * keys, 4 * states)


def test_layers_may_differ_in_their_number_of_key_heads():
    settings = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    settings |= {"num_kv_shared_layers": 0, "enable_moe_block": True, "num_experts": 4}
    counted = footprint(tiny.model("gemma4", **settings, top_k_experts=2, moe_intermediate_size=16))
    assert not counted.is_rough
    assert counted.keys == 2 * 2 * 2 * (2 * 8 + 1 * 16)


def test_rows_give_way_to_their_states(real):
    step = {"lora_rank": 16, "prompts_per_step": 32, "max_new_tokens": 64}
    small, large = (planned(real / "Qwen3.5-9B", memory=x, **step) for x in ("24GB", "80GB"))
    assert 8 < small.plan.rollout_rows < 80
    assert large.plan.rollout_rows == 256
    assert small.plan.peak < parse_size("24GB")
    assert "289 recurrent states (15.2 GB)" in str(large)


def test_the_cache_of_a_model_with_no_attention_does_not_grow_with_its_tokens():
    model = families.model("mamba2")
    runs = [planned(model, memory="1GB", max_new_tokens=n) for n in (4, 4000)]
    (cache,) = {re.search(r"a cache of (.*) that", str(run))[1] for run in runs}
    assert cache.startswith("73 recurrent states")
    assert runs[1].plan.cache_tokens is None


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "deepseek_v3"])
def test_a_token_keeps_what_autograd_saves_in_the_loaded_model(name, lora_rank):
    counted = footprint(families.model(name), torch.float32, lora_rank=lora_rank)
    config = llm.GRPOConfig(lora_rank=lora_rank)
    loaded = loading.load_model(families.model(name), torch.device("cpu"), config)
    policy = tiny.policy(loaded)

    def saved(tokens):
        storages, offsets = set(), torch.tensor([0, tokens])
        attend = lambda *heads, **how: rl_engine.ops.attention(*heads, offsets, **how)  # noqa: E731
        keep = lambda x: storages.add(x.untyped_storage())  # noqa: E731
        ids, positions = torch.full((1, tokens), 5), torch.arange(tokens)[None]
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            policy.logits(ids, positions, attend, lambda call: call.over_tree(offsets)[0])
        return sum(x.nbytes() for x in storages)

    ends = 2 * 4 * counted.width
    kept = sum(layer.kept * n for layer, n in counted.layers.items()) + counted.stem.kept + ends
    assert kept == pytest.approx((saved(40) - saved(20)) / 20, rel=0.06)


def test_tracing_leaves_a_loaded_model_as_it_was_and_calls_none_of_its_hooks(monkeypatch):
    monkeypatch.setattr(trace, "_traces", {})
    model, calls = families.model("granitemoehybrid").train(), Counter()
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: calls.update([module]))
    before = [dict(vars(module)) for module in model.modules()]
    assert not footprint(model).is_rough
    assert not calls
    assert [vars(module) for module in model.modules()] == before
    assert all(p.is_cpu and p.grad is None for p in model.parameters())


def test_layers_that_cannot_be_traced_get_a_guess(monkeypatch):
    monkeypatch.setattr(trace, "_traces", {})
    model = families.model("lfm2")
    mixer = type(model.model.layers[0].conv)
    monkeypatch.setattr(mixer, "forward", lambda _, hidden_states, **__: hidden_states.nonzero())
    assert str(planned(model, memory="1GB")).startswith("memory plan, roughly")


def test_a_padded_hybrid_has_a_state_for_each_row():
    assert " 64 recurrent states" in str(
        planned(families.model("lfm2"), memory="1GB", packing=False)
    )


def test_samples_past_the_rotary_threshold_are_planned_as_they_run(tmp_path):
    def run(rope, new_tokens):
        settings = {"num_hidden_layers": 2, "max_position_embeddings": 4096, "dtype": "bfloat16"}
        transformers.LlamaConfig(rope_parameters=rope, **settings).save_pretrained(tmp_path)
        sizes = {"max_new_tokens": new_tokens, "micro_batch_tokens": 512, "lora_rank": 2}
        return planned(tmp_path, memory="80GB", **sizes)

    def update(run):
        return run._estimate.update(run.plan) - run._estimate.cache(run.plan) * run.plan.keeps_cache

    factors = dict.fromkeys(["short_factor", "long_factor"], [1.0] * 64)
    long = families.LONGROPE | factors | {"original_max_position_embeddings": 4096, "factor": 1.0}
    for rope in (long, families.DYNAMIC):
        assert run(dict(rope), 3584).plan == run(None, 3584).plan
    # A completion that crosses the threshold runs twice. With `dynamic`, nothing is packed.
    crossing = run(dict(long), 3585)
    assert "samples over 4,096 tokens may run padded" in str(crossing)
    assert update(crossing) > 1.5 * update(run(None, 3585))
    assert "groups" in str(crossing)
    assert "groups" not in str(run(dict(families.DYNAMIC), 3585))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "idefics3", "gemma4", "mistral3"])
def test_the_patches_and_the_features_are_those_of_the_models_own_encoder(family):
    model, root = (
        tiny_vision.model(family),
        tiny_vision.prompt(family, "a", [tiny_vision.picture()]),
    )
    images, tower = Images.of([Prompt({}, "", root)], model.config), footprint(model).tower
    inputs = []
    for name, module in model.named_modules():
        if re.search(r"vis.*\.(layers|blocks)\.\d+$", name):
            module.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    with torch.no_grad():
        model(torch.tensor([root.ids]), **root.media.inputs)
    assert (images.pixels // tower.patch, tower.width) == inputs[0].flatten(0, -2).shape
    assert tower.layers.total() == len(inputs)

    policy = tiny.policy(tiny_vision.model(family))
    sampling = SamplingParams(completions=1, max_new_tokens=1, stop_ids=frozenset())
    packed.PackedRollout(policy).generate([root], sampling, 0)
    (encoding,) = policy.images._encodings.values()
    assert [len(x) for x in encoding.features] == tower.features * [images.tokens]


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_trained_encoder_is_counted_as_it_is_loaded(lora_rank):
    settings = {"lora_rank": lora_rank, "train_vision": True}
    frozen = footprint(tiny_vision.model("gemma3"), lora_rank=lora_rank)
    trained = footprint(tiny_vision.model("gemma3"), **settings)
    config, cpu = llm.GRPOConfig(**settings), torch.device("cpu")
    loaded = loading.load_model(tiny_vision.model("gemma3"), cpu, config)
    assert trained.trained_count == sum(p.numel() for p in loaded.parameters() if p.requires_grad)
    assert (frozen.tower.learns, trained.tower.learns) == (False, True)


def test_a_dry_run_reads_the_images_and_says_when_training_their_encoder_cannot_fit(
    tmp_path, capsys
):
    folder = tiny_vision.save(tmp_path, "qwen3_vl")
    rows = [{"prompt": [{"role": "user", "content": "a"}], "image": tiny_vision.picture()}] * 8
    settings = {"model": folder, "data": rows, "max_new_tokens": 2, "dry_run": True}
    frozen = rl_engine.train("grpo", memory="1GB", **settings)
    assert "up to 6 tokens in a prompt, from 24 patches" in capsys.readouterr().out
    assert rl_engine.train("grpo", memory="1GB", train_vision=True, **settings).peak > frozen.peak
    with pytest.raises(UserError, match="no --train-vision"):
        rl_engine.train("grpo", memory="0.7MB", train_vision=True, **settings)
