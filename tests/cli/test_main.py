"""Flags, config files and mistakes: everything that comes before a model is loaded."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

import rl_engine
from rl_engine import llm
from rl_engine.cli import main
from rl_engine.cli.train import parse
from rl_engine.errors import UserError
from rl_engine.llm import DPOConfig, GRPOConfig, PPOConfig, SFTConfig
from rl_engine.llm.objectives.grpo import PRESETS
from rl_engine.llm.rewards import Classifier
from rl_engine.runs import RunFolder

FLAGS = ["--model", "m", "--data", "train.jsonl", "--reward", "arithmetic", "--out", "run"]
EXAMPLES = [*FLAGS[:4], *FLAGS[6:]]
TRAIN = ["train", "grpo", *FLAGS]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.jsonl").write_text('{"prompt": "a", "answer": 1}\n')
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"\\u001b[2J": "b"}\n')
    Path("unanswered.jsonl").write_text('{"prompt": "a"}\n')


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [("grpo", GRPOConfig), ("llm-ppo", PPOConfig), ("dpo", DPOConfig), ("sft", SFTConfig)],
)
def test_every_setting_is_a_flag(algorithm, kind, capsys):
    assert main(["train", algorithm, "--help"]) == 0
    output = capsys.readouterr().out
    for field in dataclasses.fields(kind):
        assert f"--{field.name.replace('_', '-')}" in output
    assert ("--tool " in output) == (algorithm in ("grpo", "llm-ppo"))
    if algorithm == "grpo":
        assert all(name in output for name in PRESETS)


def test_flags_win_over_a_file_and_that_over_a_preset():
    Path("a.toml").write_text('preset = "gspo"\nclip_low = 0.1\nclip_high = 0.1')
    config = parse("grpo", [*FLAGS, "--config", "a.toml", "--clip-high", "0.2"])[1].config
    assert (config.objective, config.clip_low, config.clip_high) == ("gspo", 0.1, 0.2)
    config = parse("grpo", [*FLAGS, "--config", "a.toml", "--preset", "Dr-GRPO"])[1].config
    assert (config.objective, config.reduction) == ("clip", "constant")


def test_counts_may_have_an_exponent():
    Path("a.yaml").write_text("checkpoint_every: 1e3")
    flags = ["--steps", "1e6", "--top_k=2.5E1", "--system-prompt", "1e2", "--config", "a.yaml"]
    expected = GRPOConfig(steps=10**6, top_k=25, system_prompt="1e2", checkpoint_every=1000)
    assert parse("grpo", [*FLAGS, *flags])[1].config == expected


def test_a_repeated_list_keeps_every_value():
    flags = ["--tool", "a:b", "--lora-targets", "q", "k", "--tool", "c:d", "--lora_targets=v"]
    inputs, (config, _) = parse("llm-ppo", [*FLAGS, *flags, "--lora-rank", "2"])
    assert (inputs.tool, config.lora_targets) == (("a:b", "c:d"), ("q", "k", "v"))


@pytest.mark.parametrize("command", [[], ["train"], ["resume"], ["eval"], ["plot"]])
def test_help(command, capsys):
    assert main([*command, "--help"]) == 0
    assert " ".join(["rl-engine", *command]) in capsys.readouterr().out


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"rl-engine {rl_engine.version.__version__}\n"


def test_rewards_may_be_repeated_or_listed():
    more = ["--reward-weights", "1", "-0.5", "--reward", "a:b", "c d.py:e", "--reward=f:g"]
    inputs, (config, _) = parse("grpo", [*FLAGS, *more, "--no-shuffle"])
    assert inputs.reward == ("arithmetic", "a:b", "c d.py:e", "f:g")
    assert config == GRPOConfig(reward_weights=(1, -0.5), shuffle=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"model": "x", "reward": ["a:b"], "lr": 1e-5, "top-k": 3, "shuffle": false}'),
        ("a.toml", 'model = "x"\r\nreward = "a:b"\r\nlr = 1e-5\r\ntop_k = 3\r\nshuffle = false'),
        ("a.YAML", "model: x\nreward: [a:b]\nlr: 1e-5\ntop-k: 3\nshuffle: false\neval_data:"),
    ],
)
def test_flags_win_over_a_config_file(name, text, encoding):
    Path(name).write_text(text, encoding)
    inputs, (config, _) = parse("grpo", ["--data", "d", "--out", "o", "--config", name])
    assert (inputs.model, inputs.reward) == ("x", ("a:b",))
    assert config == GRPOConfig(lr=1e-5, top_k=3, shuffle=False)
    inputs, (config, _) = parse(
        "grpo", [*FLAGS, "--top-k", "None", f"--config={name}", "--shuffle"]
    )
    assert (inputs.model, inputs.reward) == ("m", ("arithmetic",))
    assert config == GRPOConfig(lr=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"stpes": 1, "zzz": 2}', "'stpes' (did you mean 'steps'?), 'zzz'"),
        ("a.json", '{"steps": "many"}', "steps must be an integer"),
        ("a.json", '{"model": 3}', "model must be text"),
        ("a.json", "[1]", "names and their values"),
        ("a.json", "{\n,}", "line 2"),
        ("a.toml", "\nsteps = x", "line 2"),
        ("a.yaml", "steps: 1\n  lr: 2", "line 2"),
        ("a.yaml", "steps: !!python/object/apply:os.getpid []", "constructor"),
        ("a.ini", "", "must end in .json"),
    ],
)
def test_a_bad_config_file(name, text, cause, capsys):
    Path(name).write_text(text)
    assert main([*TRAIN, "--config", name]) == 2
    message = capsys.readouterr().err
    assert name in message
    assert cause in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name the command"),
        (["trian"], "did you mean 'train'"),
        (["train", "GRPO"], "did you mean 'grpo'"),
        (TRAIN[:-2], "--out"),
        ([*TRAIN, "--stpes", "3"], "--stpes"),
        ([*TRAIN, "--steps", "x"], "--steps"),
        ([*TRAIN, "--group-size", "1"], "group_size must be at least 2"),
        ([*TRAIN, "--config", "absent.toml"], "cannot read absent.toml"),
        ([*TRAIN, "--out", ""], "--out is empty"),
        ([*TRAIN, "--out", "train.jsonl"], "is a file"),
        ([*TRAIN, "--model", "./absent"], "no model folder ./absent"),
        ([*TRAIN, "--data", "absent.jsonl"], "no data file absent.jsonl"),
        ([*TRAIN, "--data", "bad.jsonl"], "bad.jsonl line 2"),
        ([*TRAIN, "--eval-data", "unanswered.jsonl"], "needs the argument 'answer'"),
        ([*TRAIN, "--reward", "absent.py:f"], "absent.py"),
        ([*TRAIN, "--reward-weights", "1", "2"], "reward_weights"),
        ([*TRAIN, "--steps", "1.55e1"], "--steps"),
        ([*TRAIN, "--preset", "dapoo"], "preset must be one of grpo, "),
        ([*TRAIN, "--tool", "absent.py:f"], "tool absent.py:f"),
        ([*TRAIN, "--environment", "absent.py:Game"], "environment absent.py:Game"),
        ([*TRAIN, "--prompt-column", "question"], "question"),
        ([*TRAIN, "--eval-every", "2"], "needs --eval-data"),
        ([*TRAIN, "--lora-alpha", "2"], "unset without lora_rank"),
        ([*TRAIN, "--report-to", "comet"], "wandb or mlflow"),
        (["train", "llm-ppo", *EXAMPLES], "--reward is required"),
        (["train", "llm-ppo", *FLAGS, "--preset", "dapo"], "--preset"),
        (["train", "sft", *FLAGS], "--reward"),
        (["train", "sft", *EXAMPLES], "completion"),
        (["train", "dpo", *EXAMPLES], "chosen"),
        (["resume", "absent"], "no such folder"),
        (["resume", "absent", "--steps", "1e3"], "repeat its `rl-engine train` command"),
        (["eval", "."], "holds no run"),
        (["plot", "train.jsonl"], "holds no run"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(arguments, cause, capsys):
    before = set(Path().iterdir())
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("algorithm", "cause"), [("future", "a run of 'future'"), ("grpo", "lacks")]
)
def test_a_run_that_this_version_cannot_read(algorithm, cause, capsys):
    RunFolder.create("run", {"algorithm": algorithm}).close()
    assert main(["resume", "run"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("library", "flags", "extra"),
    [
        ("transformers", [], "llm"),
        ("peft", ["--lora-rank", "4"], "llm"),
        ("wandb", ["--report-to", "wandb"], "wandb"),
        ("mlflow", ["--report-to", "mlflow"], "mlflow"),
    ],
)
def test_a_missing_extra_names_its_install_command(library, flags, extra, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, library, None)
    assert main([*TRAIN, *flags]) == 2
    assert f"pip install 'rl-engine[{extra}]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "use", [lambda: llm.__getattr__("GRPOTrainer"), lambda: Classifier("model").load()]
)
def test_a_missing_extra_is_named_in_python_too(use, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"pip install 'rl-engine\[llm\]'"):
        use()


def test_the_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("RL_ENGINE_TRACEBACK", "1")
    with pytest.raises(UserError, match="holds no run"):
        main(["resume", "absent"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--help"], 0),
        (["--data", "{}/bad.jsonl"], 2),
        (["--model", "{}/absent"], 2),
        (["--tool", "json:dumps", "{}/absent.py:f", "--lora-rank", "2"], 2),
    ],
)
def test_help_and_early_mistakes_load_no_transformers(flags, code, tmp_path):
    arguments = [*TRAIN, "--data", "arithmetic", *(flag.format(tmp_path) for flag in flags)]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rl_engine", *arguments],
        cwd=Path(rl_engine.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == code
    assert "tyro" in loaded
    assert not loaded & {"transformers", "matplotlib"}
    assert "Traceback" not in result.stderr
