"""The commands for a run in an env."""

import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import rl_engine
from rl_engine.cli import main
from rl_engine.cli.train import parse
from rl_engine.recipes import registry
from rl_engine.recipes.presets import PRESETS
from rl_engine.recipes.training import recipe_for
from rl_engine.runs import read_checkpoint, read_config, read_metrics
from tests.loops import tasks
from tests.recipes.test_training import outcome

CARTPOLE = ["train", "ppo", "--env", "CartPole-v1", "--out", "run"]
SMALL = ["--no-preset", "--num-envs", "3", "--rollout-steps", "16", "--steps", "96"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(rl_engine.__file__).parents[1]))
    shutil.copy(tasks.__file__, "my_tasks.py")


@pytest.mark.parametrize(
    "algorithm", ["ppo", "a2c", "reinforce", "impala", "dqn", "ddpg", "td3", "sac"]
)
def test_every_setting_is_one_flag(algorithm, capsys):
    assert main(["train", algorithm, "--help"]) == 0
    recipe, output = recipe_for(registry.find(algorithm)), capsys.readouterr().out
    kinds = [recipe.Inputs, *recipe.sections.values()]
    names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    assert len(set(names)) == len(names)
    assert all(f"--{name.replace('_', '-')}" in output for name in names)


def test_flags_win_over_the_file_and_that_over_the_preset(monkeypatch):
    preset = {"lr": 0.1, "epochs": 7, "gamma": 0.35, "seed": 4, "normalize_rewards": True}
    monkeypatch.setitem(PRESETS["ppo"], "CartPole-v1", preset)
    Path("a.toml").write_text(
        'env = "CartPole-v1"\nlr = 0.2\nepochs = 8\nenv_kwargs = {a = 1}\nsteps = 1e6'
    )
    flags = [
        "--out",
        "o",
        "--config",
        "a.toml",
        "--lr=0.3",
        "--seed",
        "0",
        "--no-normalize_rewards",
    ]
    flat = parse("ppo", flags)[1].flat
    assert [flat[name] for name in preset] == [0.3, 8, 0.35, 0, False]
    assert json.loads(flat["env_kwargs"]) == {"a": 1}
    assert flat["steps"] == 1_000_000
    assert parse("ppo", [*flags, "--no-preset"])[1].algorithm.gamma == 0.99


def test_a_flag_may_rule_out_a_part_of_the_preset(monkeypatch):
    monkeypatch.setitem(PRESETS["ppo"], "CartPole-v1", {"num_envs": 2, "epochs": 7})
    assert parse("ppo", [*CARTPOLE[2:], "--workers", "4"])[1].preset == {"epochs": 7}


@pytest.mark.parametrize("native", [True, False])
def test_a_run_says_when_it_uses_a_native_env(native, capsys):
    assert main([*CARTPOLE, *SMALL, *([] if native else ["--no-native-env"])]) == 0
    assert (
        ("using the native env" in capsys.readouterr().out)
        == read_config("run")["native_env"]
        == native
    )


def test_a_run_says_when_it_keeps_to_masks(capsys):
    for flag, told in (("--action-masks", True), ("--no-action-masks", False)):
        assert main([*CARTPOLE, *SMALL, "--env", "GridWorld-v0", "--out", flag[2:], flag]) == 0
        assert ("keeping to its action masks" in capsys.readouterr().out) == told


def test_a_short_run_under_a_preset_is_the_start_of_a_longer_one():
    assert main([*CARTPOLE, "--steps", "4096"]) == 0
    assert main(["resume", "run", "--steps", "8192"]) == 0
    assert main([*CARTPOLE, "--steps", "8192", "--out", "whole"]) == 0
    assert outcome(Path("run")) == outcome(Path("whole"))
    assert read_metrics("run")[-1]["lr"] == pytest.approx(2e-3 * (1 - 6144 / 100_000))


@pytest.mark.parametrize("flags", [["--steps", "100001"], ["--steps", "9", "--schedule", "linear"]])
def test_a_longer_run_or_a_schedule_of_ones_own_spans_its_steps(flags):
    assert parse("ppo", [*CARTPOLE[2:], *flags])[1].run.schedule_steps is None


def test_a_resumed_run_can_stretch_its_schedule(caplog):
    assert main([*CARTPOLE, *SMALL, "--schedule", "linear", "--lr", "0.01"]) == 0
    assert main(["resume", "run", "--steps", "144", "--schedule-steps", "192"]) == 0
    assert main(["resume", "run", "--steps", "192"]) == 0
    assert [m["lr"] for m in read_metrics("run")] == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    assert "schedule ends" not in caplog.text


@pytest.mark.slow
def test_every_command_on_a_users_env_from_another_folder(monkeypatch, capsys):
    flags = ["--env", "my_tasks.py:Drift", "--env-kwargs", '{"longest": 7}', "--eval-every", "48"]
    assert main(["train", "a2c", "--out", "run", "--normalize-observations", *flags, *SMALL]) == 0
    monkeypatch.chdir("run")
    assert main(["resume", ".", "--steps", "200"]) == 0
    lines = read_metrics(".")
    assert [line["env_steps"] for line in lines] == [48, 96, 144, 192, 240]

    capsys.readouterr()
    assert main(["eval", ".", "--episodes", "10", "--best", "--json", "--gif", "a.gif"]) == 0
    report, best = (
        json.loads(capsys.readouterr().out),
        max(lines, key=lambda m: m["eval/episode_return"]),
    )
    for name in ("episode_return", "episode_return_std", "episode_length"):
        assert report[name] == pytest.approx(best[f"eval/{name}"])
    assert (report["step"], report["env_steps"]) == (best["step"], best["env_steps"])

    env = tasks.Drift(longest=7)
    env.reset(seed=1_000_000)
    with Image.open("a.gif") as film:
        assert (film.n_frames, film.info["duration"]) == (env.left, 100)
        assert np.array_equal(film.convert("RGB"), env.render())

    assert main(["export", ".", "a.onnx"]) == 0
    assert "observations: float32 [batch, 3]" in capsys.readouterr().out
    observations = env.observe()[None]
    (actions,) = onnxruntime.InferenceSession("a.onnx").run(None, {"observations": observations})
    assert actions == pytest.approx(rl_engine.load(".").act(observations), abs=1e-4)


@pytest.mark.slow
def test_a_film_of_gymnasiums_own_env(capsys):
    assert main([*CARTPOLE, *SMALL]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--episodes", "1", "--max-steps", "4", "--gif", "a.gif"]) == 0
    assert "seeds 1000000 to 1000000" in capsys.readouterr().out
    with Image.open("a.gif") as film:
        assert film.size == (600, 400)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--env", "CartPol-v1"], "CartPol"),
        (["--env", "absent.py:make"], "there is no file"),
        (["--env", "my_tasks.py:Absent"], "has no 'Absent'"),
        (["--env", ""], "--env is empty"),
        (["--out", "my_tasks.py"], "is a file"),
        (["--steps", "0"], "steps must be at least 1"),
        (["--stop-at-return", "nan"], "finite"),
        (["--rollout-steps", "-1"], "rollout_steps"),
        (["--device", "gpu"], "cannot use device 'gpu'"),
        (["--module", "absent.py:net"], "there is no file"),
        (["--num-envs", str(10**15)], "needs more than this machine"),
        (["--rollout-steps", str(10**15)], "needs more than this machine"),
        (["--env-kwargs", '{"nope": 1}'], "nope"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(flags, cause, capsys):
    assert main([*CARTPOLE, *flags]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resume", "run"], "rl_engine.train(..., resume=True)"),
        (["eval", "run"], "--env file.py:factory"),
        (["eval", "run", "--data", "a.jsonl"], "--data does not apply to a run of ppo"),
        (["eval", "run", "--env", "my_tasks.py:Pixels", "--episodes", "0"], "at least 1"),
        (["eval", "run", "--env", "my_tasks.py:Pixels", "--gif", "a.png"], "end in .gif"),
        (["eval", "run", "--env", "my_tasks.py:Pixels", "--gif", "a.gif"], "render"),
        (["eval", "run", "--env", "CartPole-v1"], "observation space"),
        (["export", "run", "run/config.json"], "end in .onnx"),
        (["export", "run", "a.onnx", "--best"], "--eval-every"),
        (["export", "run", "a.onnx", "--dtype", "bf16"], "only to a language model"),
    ],
)
def test_mistakes_with_a_finished_run(arguments, cause, capsys):
    rl_engine.train("ppo", tasks.Pixels, out="run", steps=1, num_envs=1, rollout_steps=4, epochs=1)
    assert main(arguments) == 2
    assert cause in capsys.readouterr().err


def start(arguments, *options):
    command = [sys.executable, *options, "-m", "rl_engine", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["train", "--help"], {"torch", "gymnasium"}),
        (
            [*CARTPOLE, *SMALL],
            {"torch._dynamo", "tensorboard", "matplotlib", "transformers", "onnx"},
        ),
    ],
)
def test_only_what_is_needed_is_loaded(words, unwanted):
    process = start(words, "-X", "importtime")
    output = process.communicate()[0]
    loaded = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert process.returncode == 0
    assert "tyro" in loaded
    assert not loaded & unwanted


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_run_that_is_ended_from_outside_goes_on_bit_for_bit(number, code, capsys):
    flags = [*SMALL, "--checkpoint-every", "480", "--epochs", "1"]
    process = start([*CARTPOLE, *flags, "--steps", "100000000"])
    try:
        while not list(Path("run").glob("checkpoints/step-*")):
            assert process.poll() is None, process.communicate()[0]
            time.sleep(0.005)
        assert main(["resume", "run"]) == 2
        assert "another process" in capsys.readouterr().err
        process.send_signal(number)
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == code
    if number == signal.SIGTERM:
        assert "rl-engine resume run" in output
        assert read_checkpoint("run")[0] == len(read_metrics("run"))
    total = ["--steps", str(read_metrics("run")[-1]["env_steps"] + 100)]
    assert main(["resume", "run", *total]) == 0
    assert main([*CARTPOLE, *flags, *total, "--out", "whole"]) == 0
    assert outcome(Path("run")) == outcome(Path("whole"))
