"""Flags, config files and mistakes: everything that comes before a model is loaded."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

import rl_engine
from rl_engine.cli import main
from rl_engine.cli.train import parse
from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.runs import RunFolder

FLAGS = ["--model", "m", "--data", "train.jsonl", "--reward", "arithmetic", "--out", "run"]
TRAIN = ["train", "grpo", *FLAGS]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.jsonl").write_text('{"prompt": "a", "answer": 1}\n')
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"\\u001b[2J": "b"}\n')
    Path("unanswered.jsonl").write_text('{"prompt": "a"}\n')


def test_every_setting_is_a_flag(capsys):
    assert main(["train", "grpo", "--help"]) == 0
    output = capsys.readouterr().out
    for field in dataclasses.fields(GRPOConfig):
        assert f"--{field.name.replace('_', '-')}" in output


@pytest.mark.parametrize("command", [[], ["train"], ["resume"], ["eval"], ["plot"]])
def test_help(command, capsys):
    assert main([*command, "--help"]) == 0
    assert " ".join(["rl-engine", *command]) in capsys.readouterr().out


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"rl-engine {rl_engine.__version__}\n"


def test_rewards_may_be_repeated_or_listed():
    more = ["--reward-weights", "1", "-0.5", "--reward", "a:b", "c d.py:e", "--reward=f:g"]
    inputs, config = parse("grpo", [*FLAGS, *more, "--no-shuffle"])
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
    inputs, config = parse("grpo", ["--data", "d", "--out", "o", "--config", name])
    assert (inputs.model, inputs.reward) == ("x", ("a:b",))
    assert config == GRPOConfig(lr=1e-5, top_k=3, shuffle=False)
    inputs, config = parse("grpo", [*FLAGS, "--top-k", "None", f"--config={name}", "--shuffle"])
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
        (["resume", "absent"], "no such folder"),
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


def test_a_missing_extra_names_its_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(TRAIN) == 2
    assert "pip install --no-build-isolation -e '.[llm]'" in capsys.readouterr().err


def test_the_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("RL_ENGINE_TRACEBACK", "1")
    with pytest.raises(UserError, match="holds no run"):
        main(["resume", "absent"])


@pytest.mark.parametrize(
    ("flags", "code"),
    [(["--help"], 0), (["--data", "{}/bad.jsonl"], 2), (["--model", "{}/absent"], 2)],
)
def test_help_and_early_mistakes_load_no_torch(flags, code, tmp_path):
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
    assert not loaded & {"torch", "transformers", "matplotlib"}
    assert "Traceback" not in result.stderr
