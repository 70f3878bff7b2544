"""Checkpoints that also take images are trained on text, and saved whole."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rl_engine import cli, llm
from rl_engine.errors import UserError
from rl_engine.llm.model import loading, tokenizer_loading
from rl_engine.runs import read_checkpoint, read_config, read_metrics
from tests.llm import naive, tiny

CPU = torch.device("cpu")
IDS = torch.tensor([[4, 9, 30, 7, 12]])
PROCESSOR = {"preprocessor_config.json": '{"size": 8}', "processor_config.json": '{"seq": 4}'}
PADDED = {"llama4"}  # for its chunked attention
ROWS = [{"prompt": f"{i} + 1 =", "chosen": f" {i + 1}", "rejected": " no"} for i in range(4)]


def stored(folder):
    return {k: x for f in Path(folder).glob("*.safetensors") for k, x in load_file(f).items()}


def is_text(name):
    return any(part in name for part in ("language_model", "text_model", "lm_head"))


def checkpoint(folder, family):
    """With a processor's files, and a multi-token prediction head that transformers drops."""
    tiny.save(folder, family)
    weights = {name: x.clone() for name, x in stored(folder).items()}
    weights["mtp.fc.weight"] = torch.arange(6, dtype=torch.bfloat16).view(2, 3)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    for name, text in PROCESSOR.items():
        (folder / name).write_text(text)
    return str(folder)


def assert_whole(folder, before, kind):
    """Returns the model, which has every weight of `before` and has changed only in its text."""
    after = stored(folder)
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert all(map(is_text, changed))
    assert {name: (folder / name).read_text() for name in PROCESSOR} == PROCESSOR
    assert json.loads((folder / "config.json").read_text())["architectures"] == [kind.__name__]
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def assert_same_logits(one, other):
    with torch.no_grad():
        logits = [model.eval()(input_ids=IDS).logits for model in (one, other)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_grpo_trains_the_language_model_and_saves_everything(family, tmp_path):
    source, run = checkpoint(tmp_path / "source", family), tmp_path / "run"
    start, before = tiny.model(family).eval(), {k: x.clone() for k, x in stored(source).items()}
    trainer = tiny.trainer(run, source, kl_coef=0.1, weight_decay=0.5)
    shutil.rmtree(source)
    trainer.train()

    assert type(trainer.model) is type(start)
    assert ("attention" in read_config(run)["backends"]) == (family not in PADDED)
    assert all(line["logprob_gap"] < 1e-4 for line in read_metrics(run))
    for row in naive.read_lines(run / "samples.jsonl")[:6]:
        expected = naive.logprobs(start, row["prompt_ids"], row["completion_ids"], 0.7)[0]
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    state = read_checkpoint(run)[1]
    text = {name for name, _ in start.named_parameters() if is_text(name)}
    assert state["objective"]["reference"].keys() == text
    assert state["optimizer"]["moments"].keys() <= text
    assert_same_logits(assert_whole(run / "model", before, type(start)), trainer.model)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.MULTIMODAL)
def test_an_adapter_leaves_the_towers_alone_and_merges_into_the_same_class(family, tmp_path):
    source, run = checkpoint(tmp_path / "source", family), tmp_path / "run"
    targets = ("q_proj", "down_proj") if family in ("gemma3", "mistral3") else ()
    config = llm.DPOConfig(steps=1, lr=0.01, lora_rank=2, lora_targets=targets, device="cpu")
    trainer = llm.DPOTrainer(source, ROWS, config, out=run)
    trainer.train()

    assert all(map(is_text, stored(run / "model")))
    assert_same_logits(peft.AutoPeftModel.from_pretrained(run / "model"), trainer.model)
    assert cli.main(["export", str(run), str(tmp_path / "merged")]) == 0
    merged = assert_whole(tmp_path / "merged", stored(source), type(trainer.model.get_base_model()))
    assert_same_logits(merged, trainer.model)


@pytest.mark.parametrize(
    ("method", "family", "flags"),
    [
        ("sft", "qwen3_5", ["--gradient-checkpointing"]),
        ("llm-ppo", "gemma4", ["--reward", "exact_match", "--critic", "copy", "--lora-rank", "2"]),
    ],
)
@pytest.mark.slow
def test_resuming_is_exact_and_eval_works(method, family, flags, tmp_path):
    source, data = checkpoint(tmp_path / "source", family), tmp_path / "data.jsonl"
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "answer": "a"} for row in ROWS]
    data.write_text("\n".join(map(json.dumps, rows)))
    if method == "llm-ppo":
        flags = [*flags, "--max-new-tokens", "4", "--group-size", "2", "--entropy-coef", "0.1"]
    train = ["train", method, "--model", source, "--data", str(data), "--lr", "0.01", *flags]
    train += ["--prompts-per-step", "2"]
    assert cli.main([*train, "--steps", "2", "--out", str(tmp_path / "whole")]) == 0
    assert cli.main([*train, "--steps", "1", "--out", str(tmp_path / "run")]) == 0
    first = {name: x.clone() for name, x in stored(tmp_path / "run" / "model").items()}
    assert cli.main(["resume", str(tmp_path / "run"), "--steps", "2"]) == 0

    resumed, whole = (stored(tmp_path / name / "model") for name in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert any(not torch.equal(first[name], resumed[name]) for name in first)
    assert cli.main(["eval", str(tmp_path / "run")]) == 0


def test_a_loaded_model_is_saved_with_what_its_checkpoint_held(tmp_path):
    source = checkpoint(tmp_path / "source", "qwen3_5")
    model = transformers.AutoModelForImageTextToText.from_pretrained(source)
    tiny.trainer(tmp_path / "run", model, steps=1).train()
    assert_whole(tmp_path / "run" / "model", stored(source), type(model))

    text_only = loading.load_model(
        transformers.AutoModelForCausalLM.from_pretrained(source), CPU, llm.SFTConfig()
    )
    loading.save_model(text_only, tiny.tokenizer(), tmp_path / "text")
    assert all(map(is_text, stored(tmp_path / "text")))


def test_an_adapter_that_was_made_on_the_language_model_alone_loads_onto_that(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save(tmp_path / "base", "qwen3_5")
    )
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(loading.load_model(tmp_path / "adapter", CPU), model)


def test_a_sharded_text_model_keeps_the_weights_that_transformers_drops(tmp_path):
    """Its experts are fused on loading, and those of its extra layer have names like theirs."""
    source = tmp_path / "source"
    model = tiny.model("qwen3_moe", num_hidden_layers=3, tie_word_embeddings=True)
    model.config.num_hidden_layers = 2
    model.save_pretrained(source, max_shard_size="20KB")
    loading.save_model(loading.load_model(source, CPU), tiny.tokenizer(), tmp_path / "saved")
    torch.testing.assert_close(stored(tmp_path / "saved"), stored(source), rtol=0, atol=0)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_tokenizer_takes_a_template_that_only_the_processor_has(file, tmp_path):
    tokenizer = tiny.tokenizer()
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps({"chat_template": template}))
    given = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for source in (tmp_path, given):
        assert tokenizer_loading.load_tokenizer(source, None).chat_template == template
    assert given.chat_template is None


def test_weights_that_the_files_lack_are_not_made_up(tmp_path):
    tiny.model().model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"lack lm_head\.weight, which would be drawn at random"):
        loading.load_model(tmp_path, CPU)
