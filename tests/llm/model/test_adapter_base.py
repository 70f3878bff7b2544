"""An adapter keeps its base, finds it after a move, and never loads onto another."""

import json
import os
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_engine import cli, llm
from rl_engine.errors import UserError
from rl_engine.llm.model import loading
from rl_engine.runs import read_checkpoint
from tests.llm import tiny
from tests.llm.model.test_lora import CPU, logits


def command(*words):
    assert cli.main(list(map(str, words))) == 0


def assert_same(one, other):
    torch.testing.assert_close(logits(one), logits(other), rtol=0, atol=1e-4)


@pytest.fixture
def train(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"text": "one two"}))

    def make(model, name, steps=1, resume=False, **settings):
        config = llm.SFTConfig(steps=steps, lr=0.03, prompts_per_step=1, device="cpu", **settings)
        tokenizer = tiny.tokenizer() if isinstance(model, torch.nn.Module) else None
        return llm.SFTTrainer(
            model, str(data), config, out=tmp_path / name, tokenizer=tokenizer, resume=resume
        )

    def run(*arguments, **settings):
        trainer = make(*arguments, **settings)
        trainer.train()
        return trainer.model

    run.make = make
    return run


@pytest.fixture
def start(tmp_path):
    return tiny.save(tmp_path / "start")


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.slow
def test_runs_outlive_the_run_that_they_began_from(links, train, start, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("no hard links here")

    a, b, c = (tmp_path / name for name in "abc")
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    train(start, "a")
    whole_b = train(a / "model", "whole-b", steps=2, lora_rank=2)
    first_b = train(a / "model", "b", lora_rank=2)
    whole_c = train(b / "model", "whole-c", steps=2)
    train(b / "model", "c")
    assert (c / "base/model.safetensors").samefile(a / "model/model.safetensors") == links

    command("resume", a, "--steps", 2)
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(b / "model"), first_b)
    assert_same(train(a / "model", "b", steps=2, lora_rank=2, resume=True), whole_b)
    for run in (a, b):
        shutil.rmtree(run)
    command("resume", c, "--steps", 2)
    command("export", c, tmp_path / "merged")
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), whole_c)


@pytest.mark.slow
def test_a_critic_outlives_the_run_that_it_began_from(train, start, tmp_path):
    train(start, "a")
    flags = ["--model", start, "--critic", tmp_path / "a/model", "--lora-rank", 2, "--lr", 0.01]
    flags += ["--data", "arithmetic", "--reward", "arithmetic", "--max-new-tokens", 2]
    flags += ["--prompts-per-step", 1, "--group-size", 2]
    for name, steps in (("whole", 2), ("b", 1)):
        command("train", "llm-ppo", *flags, "--steps", steps, "--out", tmp_path / name)
    shutil.rmtree(tmp_path / "a")
    command("resume", tmp_path / "b", "--steps", 2)
    critics = [
        read_checkpoint(tmp_path / name)[1]["objective"]["critic"] for name in ("b", "whole")
    ]
    torch.testing.assert_close(*critics, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["trained", "made", "replaced meanwhile", "unchanged"])
def test_a_base_that_no_files_hold_is_written_from_memory(how, train, start, tmp_path):
    model = tiny.model("qwen3_moe", tie_word_embeddings=True)
    if how == "unchanged":
        model.bfloat16().save_pretrained(start)
        model = AutoModelForCausalLM.from_pretrained(start)
    elif how != "made":
        model = train(start, "a")
    trainer = train.make(tmp_path / "a/model" if "replaced" in how else model, "b", lora_rank=2)
    if "replaced" in how:
        train(start, "a", steps=2, resume=True)
    trainer.train()

    assert (tmp_path / "b/base").exists() == (how != "unchanged")
    plain = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "b/model", dtype=torch.float32)
    assert_same(loading.load_model(tmp_path / "b/model", CPU).float(), plain)
    held = trainer.model.state_dict()  # A bf16 base stays in bf16.
    torch.testing.assert_close(plain.state_dict(), held, rtol=0, atol=0, check_dtype=False)


def test_a_base_that_starting_the_adapter_has_rewritten_is_not_rewritten_again(
    train, start, tmp_path
):
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights="pissa")
    model = train(peft.get_peft_model(AutoModelForCausalLM.from_pretrained(start), settings), "b")
    assert_same(loading.load_model(tmp_path / "b/model", CPU), model)


@pytest.mark.parametrize("format_1", [False, True])
def test_an_adapter_is_refused_on_other_weights(format_1, train, start, tmp_path):
    trained, folder = train(start, "b", lora_rank=2), tmp_path / "b/model"
    if format_1:
        (folder / "adapter_base.json").unlink()
    else:
        folder = shutil.copytree(folder, tmp_path / "taken-out")
    assert_same(loading.load_model(folder, CPU), trained)
    tiny.save(start, seed=1)
    with pytest.raises(UserError, match=f"another base: the weights of {start} are not"):
        train(folder, "c")


def test_an_adapter_finds_the_base_that_fits_after_a_copy_or_a_move(train, tmp_path):
    trained = train(tiny.save(tmp_path / "one/start"), "one/runs/b", lora_rank=2)

    def base_of(project):
        loaded = loading.load_model(tmp_path / project / "runs/b/model", CPU)
        assert_same(loaded, trained)
        return loaded.active_peft_config.base_model_name_or_path

    shutil.copytree(tmp_path / "one", tmp_path / "two")
    assert base_of("two") == str(tmp_path / "two/start")
    tiny.save(tmp_path / "two/start", seed=1)
    assert base_of("two") == str(tmp_path / "one/start")
    (tmp_path / "one").rename(tmp_path / "three")
    assert base_of("three") == str(tmp_path / "three/start")
