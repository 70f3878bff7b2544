"""The memory plan: what fits on which card, what is refused, and what a dry run prints."""

import json
import random
import re
import shlex

import peft
import pytest
import torch
import transformers

import rl_engine
from rl_engine import cli, llm
from rl_engine.errors import UserError
from rl_engine.llm.memory.sizes import parse_size
from rl_engine.llm.memory.skeleton import skeleton_of
from rl_engine.llm.model import loading
from tests.llm import tiny


def shape(family, width, mlp, layers, heads, keys, vocab, **others):
    return transformers.AutoConfig.for_model(
        family,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=keys,
        vocab_size=vocab,
        **{"dtype": "bfloat16", "max_position_embeddings": 1 << 18, **others},
    )


SHAPES = {
    "135M": shape("llama", 576, 1536, 30, 9, 3, 49_152, tie_word_embeddings=True),
    "0.5B": shape("qwen2", 896, 4864, 24, 14, 2, 151_936, tie_word_embeddings=True),
    "7B": shape("qwen2", 3584, 18944, 28, 28, 4, 152_064),
    "8B": shape("qwen3", 4096, 12288, 36, 32, 8, 151_936),
    "30B-A3B": shape("qwen3_moe", 2048, 6144, 48, 32, 4, 151_936, head_dim=128),
    "32B": shape("qwen3", 5120, 25600, 64, 64, 8, 151_936),
}
H100_STEP = {"max_prompt_tokens": 1024, "max_new_tokens": 256}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """A folder for each shape, which holds nothing but its config.json."""
    root = tmp_path_factory.mktemp("configs")
    for name, config in SHAPES.items():
        config.save_pretrained(root / name)
    return root


def plan_of(model, memory, method="grpo", **settings):
    return rl_engine.train(method, model=model, memory=memory, dry_run=True, quiet=True, **settings)


def dry_run(capsys, model, flags):
    code = cli.main(["train", "grpo", "--model", str(model), "--dry-run", *shlex.split(flags)])
    return code, *capsys.readouterr()


@pytest.mark.parametrize(("size", "memory"), [("8B", "24GB"), ("32B", "80GB")])
def test_grpo_with_lora_fits_in_bf16(size, memory, configs):
    plan = plan_of(configs / size, memory, lora_rank=16, **H100_STEP)
    weights = {"8B": 8.19e9, "32B": 32.76e9}[size]
    assert 2 * weights < plan.peak < parse_size(memory)
    assert plan.checkpointing


def test_groups_of_a_7b_model_stay_whole_on_80_gb(configs):
    plan = plan_of(configs / "7B", "80GB", lora_rank=16, **H100_STEP)
    assert plan.budget % (1024 + 8 * 255) == 0
    assert not plan.checkpointing


def test_a_cpu_takes_small_passes_that_are_worth_their_prompt(configs):
    def budget(prompt=64, **settings):
        settings |= {"device": "cpu", "max_prompt_tokens": prompt}
        return plan_of(configs / "135M", "100GB", **settings).budget

    assert 700 < budget() < 800
    assert budget(prompt=1000) == 2000
    assert budget(gradient_checkpointing=True) == 2048


def test_a_cpu_keeps_a_quantised_run_small(configs):
    settings = {"device": "cpu", "lora_rank": 16, **H100_STEP}
    assert not plan_of(configs / "7B", "100GB", **settings).checkpointing
    assert plan_of(configs / "7B", "100GB", quantize="nf4", **settings).checkpointing


def test_retries_end_with_everything_at_its_smallest(configs):
    plan = plan_of(configs / "7B", "80GB", lora_rank=16, **H100_STEP)
    assert plan.keeps_cache
    assert plan.mlp_tokens > 1024
    while smaller := plan.smaller(1279, on_gpu=True):
        plan = smaller
    assert (plan.budget, plan.mlp_tokens) == (1279, 1024)
    assert (plan.offload, plan.shares_prompts, plan.keeps_cache) == (True, False, False)


def test_the_cache_takes_what_is_free_and_no_more(configs):
    plan = plan_of(configs / "8B", "24GB", lora_rank=16, max_new_tokens=8192)
    cache = plan.cache_tokens * 36 * 2 * 8 * 128 * 2
    assert 3e9 < cache < 24e9 - 2 * 8.19e9
    assert not plan.keeps_cache


def test_a_sample_of_128k_tokens_fits_in_4_bits_on_80_gb(configs):
    plan = plan_of(configs / "8B", "80GB", lora_rank=16, quantize="nf4", max_new_tokens=1 << 17)
    assert plan.cache_tokens > 1 << 17
    assert plan.peak > (1 << 17) * 36 * 4096 * 2 * (not plan.offload)


def test_the_step_that_an_h100_measured_fits_in_18_gb_with_whole_groups(configs):
    plan = plan_of(configs / "0.5B", "85GB", **H100_STEP)
    assert plan.peak < 18e9
    assert plan.budget >= 2 * (1024 + 8 * 255)
    assert not plan.checkpointing


def test_the_plan_agrees_with_what_an_h100_measured_with_no_fused_layer(configs, monkeypatch):
    monkeypatch.setattr("rl_engine.llm.model.fused.would_fuse", lambda *_, **__: set())
    plan = plan_of(configs / "0.5B", "85GB", micro_batch_tokens=21_000, **H100_STEP)
    assert plan.peak == pytest.approx(41.3e9, rel=0.1)


@pytest.mark.parametrize(("optimizer", "each"), [("adamw", 18), ("adamw-8bit", 12)])
def test_the_bytes_of_a_trained_weight(optimizer, each, configs):
    short = {"max_tokens": 2, "micro_batch_tokens": 2, "optimizer": optimizer}
    plan = plan_of(configs / "32B", "2TB", "sft", **short)
    assert plan.peak / 32.76e9 == pytest.approx(each, rel=0.02)


def test_a_prompt_whose_keys_do_not_fit_is_repeated(configs):
    assert plan_of(configs / "8B", "24GB", lora_rank=16, max_prompt_tokens=4000).shares_prompts
    assert not plan_of(
        configs / "8B", "24GB", lora_rank=16, max_prompt_tokens=20_000
    ).shares_prompts


def test_a_pair_counts_both_of_its_sides(configs):
    settings = {"lora_rank": 16, "prompts_per_step": 1, "gradient_checkpointing": True}
    pair = plan_of(configs / "0.5B", "80GB", "dpo", max_tokens=10_000, **settings)
    row = plan_of(configs / "0.5B", "80GB", "sft", max_tokens=20_000, **settings)
    assert pair.peak == pytest.approx(row.peak, rel=0.02)


def test_a_cache_that_cannot_hold_a_prompt_is_refused_by_the_plan(configs):
    data = {"data": [{"prompt": "x" * 40}], "tokenizer": tiny.tokenizer()}
    with pytest.raises(UserError, match=r"a prompt has 40 tokens\. Raise it to 296"):
        plan_of(configs / "135M", "24GB", cache_tokens=30, **data)


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        ("8B", "--memory 24GB"),
        ("8B", "--memory 16GB --lora-rank 16"),
        ("8B", "--memory 24GB --lora-rank 16 --max-new-tokens 100000"),
        ("8B", "--memory 24GB --lora-rank 16 --micro-batch-tokens 200000 --max-new-tokens 9000"),
        ("8B", "--memory 80GB --lora-rank 16 --rollout vllm --vllm-memory 0.1"),
        ("30B-A3B", "--memory 72GB --lora-rank 16"),
    ],
)
def test_a_refusal_has_the_numbers_and_flags_that_do_fit(size, flags, configs, capsys):
    code, out, error = dry_run(capsys, configs / size, flags)
    assert (code, out) == (2, "")
    assert re.search(r"needs (at least )?\d+\.\d GB", error)
    for way in error.split("It would fit with ")[1].strip().split(", or with "):
        kept = flags
        for flag in re.findall(r"no (--\S+)", way):
            kept = re.sub(rf"{flag} \S+", "", kept)
        added = re.sub(r"(and )?no --\S+", "", way)
        assert dry_run(capsys, configs / size, f"{kept} {added}")[0] == 0, way


def test_a_dry_run_prints_a_few_lines_and_writes_nothing(configs, capsys, tmp_path):
    flags = f"--memory 24GB --lora-rank 16 --data arithmetic --out {tmp_path / 'run'}"
    code, out, _ = dry_run(capsys, configs / "8B", flags)
    assert code == 0
    assert out.startswith("memory plan: a peak of ")
    assert len(out.splitlines()) == 5
    assert not [*tmp_path.iterdir()]


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(configs, tmp_path):
    """The folder has no weights, so reading them would give another error."""
    settings = {"tokenizer": tiny.tokenizer(), "data": tiny.PROMPTS, "rewards": tiny.spread}
    with pytest.raises(UserError, match=r"needs at least .* --lora-rank 16"):
        rl_engine.train("grpo", model=configs / "7B", memory="20GB", out=tmp_path / "a", **settings)
    assert not (tmp_path / "a").exists()


def test_a_run_prints_and_follows_the_plan_of_its_dry_run(tmp_path, capsys):
    tiny.model().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    settings = {"model": tmp_path / "base", "data": tiny.PROMPTS, "rewards": tiny.spread}
    settings |= {"steps": 1, "max_new_tokens": 4, "lora_rank": 2, "device": "cpu"}
    planned = rl_engine.train("grpo", dry_run=True, **settings)
    printed = capsys.readouterr().out.splitlines()
    followed = rl_engine.train("grpo", out=tmp_path / "run", **settings).plan
    assert printed[2] in capsys.readouterr().err
    assert (followed.budget, followed.rollout_rows) == (planned.budget, planned.rollout_rows)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gpt2", "mamba", "gemma3"])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_skeleton_counts_the_weights_that_loading_gives(family, lora_rank, tmp_path):
    tiny.model(family).bfloat16().save_pretrained(tmp_path / "base")
    config = llm.SFTConfig(lora_rank=lora_rank)
    model = loading.load_model(tmp_path / "base", torch.device("cpu"), config)
    frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    sources = [tmp_path / "base", model]
    if isinstance(model, peft.PeftModel):
        loading.save_model(model, tiny.tokenizer(), tmp_path / "adapter")
        sources.append(tmp_path / "adapter")
    for source in sources:
        counted = skeleton_of(source).footprint(config, torch.float32, on_gpu=False)
        assert (counted.frozen, counted.trained_count) == (frozen, trained)


def test_more_memory_never_gives_a_slower_plan_and_every_plan_fits(configs):
    draw = random.Random(0)
    for _ in range(6):
        settings = {"max_new_tokens": draw.choice([16, 700, 9000]), "lora_rank": 8}
        settings |= {"group_size": draw.choice([2, 16]), "max_prompt_tokens": draw.randint(1, 3000)}
        plans = []
        for memory in (3, 5, 12, 48):
            try:
                plans.append(plan_of(configs / "0.5B", f"{memory}GB", **settings))
            except UserError:
                assert not plans
                continue
            assert plans[-1].peak < memory * 1e9
            assert (
                plans[-1].cache_tokens >= settings["max_prompt_tokens"] + settings["max_new_tokens"]
            )
        assert plans
        levels = [plan.checkpointing + plan.offload for plan in plans]
        assert levels == sorted(levels, reverse=True), json.dumps(settings)


@pytest.mark.parametrize("memory", ["16GB", "80GB"])
def test_whatever_is_shorter_than_a_run_that_fits_fits_too(memory, configs):
    for power in range(17, 7, -2):
        plan = plan_of(configs / "0.5B", memory, lora_rank=16, max_new_tokens=1 << power)
        assert plan.peak < parse_size(memory)


@pytest.mark.parametrize(
    ("text", "size"), [("24GB", 24e9), ("24 gb", 24e9), ("22.5GiB", 22.5 * 2**30), ("800M", 8e8)]
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["24", "", "0GB", "-1GB", "24,5GB", "nanGB", "GB"])
def test_other_sizes_are_refused(text):
    with pytest.raises(UserError, match="such as 24GB"):
        llm.SFTConfig(memory=text)
