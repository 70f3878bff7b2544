"""Each way to train a language model, through `train`, `resume`, `eval` and `export`."""

import json
import os
import shutil
import signal
from pathlib import Path

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_engine import llm
from rl_engine.cli import main
from rl_engine.llm.model import loading
from rl_engine.runs import read_checkpoint, read_config
from tests.llm import naive, tiny

OWN = '''
def letters(completion_ids):
    return [sum(ids) % 11 / 7 for ids in completion_ids]

def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

class Game:
    def reset(self):
        return ""

    def step(self, action):
        return "again", len(action) / 7, False
'''
ROWS = {
    "questions": [{"question": f"say {word}"} for word in "cdefg"],
    "pairs": [{"prompt": f"say {w}:", "chosen": w * 2, "rejected": "xyz"} for w in "cdefg"],
    "answers": [{"prompt": f"say {w}:", "completion": w * 2} for w in "cdefg"],
}
SAMPLING = "--data questions.jsonl --prompt-column question --system-prompt hi --max-new-tokens"
COMMANDS = {
    "grpo": f"grpo {SAMPLING} 4 --reward own.py:letters --preset rloo --group-size 3",
    "llm-ppo": f"llm-ppo {SAMPLING} 30 --environment own.py:Game --max-turns 2 --stop-strings a e",
    "dpo": "dpo --data pairs.jsonl",
    "sft": "sft --data answers.jsonl",
}
SHARED = "--model base --prompts-per-step 2 --lr 0.01 --device cpu"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save("base", "qwen2")
    Path("own.py").write_text(OWN)
    for name, rows in ROWS.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run(capsys):
    def command(line, code=0):
        actual = main(line.split())
        output = capsys.readouterr()
        assert actual == code, output.err
        return output.err if code else output.out

    return command


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["", "--lora-rank 2 --lora-targets v_proj lm_head"], ids=bool)
@pytest.mark.parametrize("method", COMMANDS)
def test_train_resume_eval_and_export(method, lora, run, tmp_path, monkeypatch):
    train = f"train {COMMANDS[method]} {SHARED} {lora}"
    run(f"{train} --out whole --steps 3")
    run(f"{train} --out run --steps 1")
    monkeypatch.chdir("run")
    assert ("adapter" in run("resume . --steps 3")) == bool(lora)
    monkeypatch.chdir(tmp_path)
    weights = [read_checkpoint(folder)[1]["model"] for folder in ("run", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_config("run")["algorithm"] == method

    report = json.loads(run("eval run --json"))
    assert report["step"] == 3
    assert "at step 3" in run("eval run")
    shutil.rmtree("whole/checkpoints")
    alone = json.loads(run("eval whole --json"))
    assert alone.items() <= report.items()
    assert len(report) - len(alone) == (5 if method == "dpo" else 0)  # those need the reference

    shutil.rmtree("run/model")  # as when a run was killed
    assert ("merged" in run("export run out/final")) == bool(lora)
    if lora:
        trained = peft.AutoPeftModelForCausalLM.from_pretrained("whole/model")
    else:
        trained = AutoModelForCausalLM.from_pretrained("whole/model")
    shutil.rmtree("base")
    exported = AutoModelForCausalLM.from_pretrained("out/final")
    assert AutoTokenizer.from_pretrained("out/final").chat_template
    ours, theirs, start = (
        naive.logprobs(model, [4, 9], [30, 7])[0]
        for model in (exported, trained, tiny.model("qwen2"))
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    assert (ours - start).abs().max() > 1e-3


@pytest.mark.parametrize("options", ["", "--lora-rank 2", "--ref-sync-every 2"])
def test_eval_gives_dpos_figures_against_the_runs_reference(options, run):
    run(f"train {COMMANDS['dpo']} {SHARED} {options} --eval-data pairs.jsonl --out run --steps 3")
    report, last = (
        json.loads(run("eval run --json")),
        naive.read_lines(Path("run/metrics.jsonl"))[-1],
    )
    assert report["margin"] > 0.01
    for name in ("loss", "accuracy", "margin", "reward_chosen", "reward_rejected"):
        assert report[name] == pytest.approx(last[f"eval/{name}"], abs=1e-5)


def test_a_folder_of_held_out_data_is_found_again_from_elsewhere(run, monkeypatch):
    splits = {"train": ROWS["answers"][:3], "test": ROWS["answers"][3:]}
    saved = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    datasets.DatasetDict(saved).save_to_disk("rows")
    run(f"train sft {SHARED} --data rows --eval-data rows --out run --steps 1")
    as_path = llm.SFTTrainer("base", "rows", out="other", eval_data=Path("rows"))
    as_text = llm.SFTTrainer("base", "rows", out="other", eval_data="rows@test")
    assert as_path.evaluate() == as_text.evaluate()
    monkeypatch.chdir("run")
    run("resume . --steps 2")
    assert json.loads(run("eval . --json"))["data"].endswith("rows@test")


def test_resume_evaluates_as_the_script_did_or_says_why_not(run):
    config = llm.GRPOConfig(steps=1, max_new_tokens=2, eval_every=1, eval_prompts=2)
    for out, data, held_out in (
        ("named", "answers.jsonl", "arithmetic"),
        ("implied", "arithmetic", None),
        ("unnamed", "answers.jsonl", tiny.PROMPTS),
    ):
        llm.GRPOTrainer("base", data, ["length"], config, out=out, eval_data=held_out).train()
    for out in ("named", "implied"):
        run(f"resume {out} --steps 2")
        assert "eval/reward" in naive.read_lines(Path(out, "metrics.jsonl"))[-1]
    assert "eval_data lived only in the memory" in run("resume unnamed --steps 2", 2)


def test_a_runs_folder_given_as_the_model(run):
    run(f"train {COMMANDS['sft']} {SHARED} --out run --steps 1")
    assert "its model is run/model" in run(f"train {COMMANDS['dpo']} --model run --out next", 2)


def test_tools_are_found_again_on_resuming(run, tmp_path, monkeypatch):
    template = Path("base/chat_template.jinja")
    template.write_text(
        "{% for t in tools %}{{ t.function.name }}{% endfor %}" + template.read_text()
    )
    run(f"train {COMMANDS['grpo']} {SHARED} --tool own.py:add --out run --steps 1")
    monkeypatch.chdir("run")
    run("resume . --steps 2")
    assert naive.read_lines(Path("samples.jsonl"))[-1]["prompt"].startswith("add<s>s:hi")
    assert "add<s>" in run("eval .")


def test_export_overwrites_nothing_and_notices_another_base(run):
    run(f"train {COMMANDS['sft']} {SHARED} --lora-rank 2 --out run --steps 1")
    before = sorted(Path().rglob("*"))
    assert "not empty" in run("export run base", 2)
    assert "is a file" in run("export run own.py", 2)
    assert "as a folder" in run("export run model.onnx", 2)
    assert "has no best model" in run("export run out --best", 2)
    tiny.save("base", "qwen2", seed=1)
    for line in ("export run out", "eval run", "resume run --steps 2"):
        assert "another base" in run(line, 2)
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_model_loads(number, run, monkeypatch):
    monkeypatch.setattr(loading, "_read_model", lambda *_: signal.raise_signal(number))
    handler = signal.getsignal(number)
    message = run(f"train {COMMANDS['sft']} {SHARED} --out run", 128 + number)
    assert f"stopped by {number.name} while loading" in message
    assert not os.path.exists("run")
    assert signal.getsignal(number) == handler
