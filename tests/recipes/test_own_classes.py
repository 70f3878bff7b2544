"""A user's class gets its flags, its run folder, resuming, evaluation and export."""

import importlib
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import rl_engine
from rl_engine import cli, runs
from rl_engine.algorithms import PPO, PPOConfig
from rl_engine.errors import UserError
from rl_engine.loops import OffPolicy, OnPolicy
from rl_engine.recipes import registry
from rl_engine.user_code import source_files

SOURCE = '''
from dataclasses import dataclass

import torch

import rl_engine
from rl_engine.loops import OffPolicy


@dataclass(frozen=True)
class MineConfig(rl_engine.AlgorithmConfig):
    width: int = 8
    """Units in the hidden layer."""
    batch_size: int = 16


class Mine(rl_engine.Algorithm):
    """Regresses actions on rewards."""

    Config, loop = MineConfig, OffPolicy

    def build(self):
        sizes = self.observation_space.shape[0], self.config.width
        self.actor = torch.nn.Sequential(torch.nn.Linear(*sizes), torch.nn.Linear(sizes[1], 1))
        self.optimizer = torch.optim.Adam(self.actor.parameters())
        self.rows = 0

    def act(self, step):
        return (self.actor(step.observations) + torch.randn(1)).clamp(-2, 2)

    def update(self, batch):
        loss = (self.actor(batch["observations"])[:, 0] - batch["rewards"]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.rows += len(batch["rewards"])
        return {"loss": loss, "rows": self.rows}
'''
TRAIN = 'rl_engine.train(Mine, "Pendulum-v1", out="run", steps=40, learning_starts=8, num_envs=2)'
FLAGS = ["--env", "Pendulum-v1", "--learning-starts", "8", "--num-envs", "2", "--log-every", "20"]
TIMES = ("elapsed", "steps_per_second")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(registry, "_given", {})
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield folder
    for name in ("mine", "pack", "pack.mine"):
        sys.modules.pop(name, None)


def train(out="run", steps="40", *more):
    return cli.main(["train", "mine.py:Mine", *FLAGS, "--out", out, "--steps", steps, *more])


def lines(run):
    return [{k: x for k, x in line.items() if k not in TIMES} for line in runs.read_metrics(run)]


@pytest.mark.slow
def test_it_resumes_exactly_and_is_scored_and_exported(capsys):
    assert train("whole", "80", "--width", "5") == train("run", "40", "--width", "5") == 0
    assert cli.main(["resume", "run", "--steps", "80"]) == 0
    assert lines("run") == lines("whole")
    assert cli.main(["eval", "run", "--episodes", "1"]) == 0
    assert cli.main(["export", "run", "policy.onnx"]) == 0

    weights = runs.read_checkpoint("run")[1]["algorithm"]
    policy, seen = rl_engine.load("run"), np.float32([[0.1, 0.2, 0.3]])
    w0, b0, w1, b1 = (x.detach().numpy() for x in policy.actor.parameters())
    assert w0.shape == (5, 3)
    assert weights["attributes"].keys() >= {"actor", "optimizer", "rows"}
    session = onnxruntime.InferenceSession("policy.onnx")
    exported = session.run(None, {session.get_inputs()[0].name: seen})[0]
    for actions in (policy.act(seen), exported):
        np.testing.assert_allclose(actions, ((seen @ w0.T + b0) @ w1.T + b1).clip(-2, 2), atol=1e-5)


def test_its_fields_are_flags_with_their_help(capsys):
    assert cli.main(["train", "mine.py:Mine", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(x in text for x in ("Regresses", "--width", "Units in the hidden", "--gamma"))
    assert "--init-from" not in text


@pytest.mark.parametrize(("flags", "size"), [([], 16), (["--batch-size", "4"], 4)])
def test_a_setting_that_the_loop_has_too_is_one_setting(flags, size):
    assert train("run", "10", *flags) == 0
    assert lines("run")[-1]["rows"] == (size + 2 * size) / 2  # the mean over two updates


def test_a_run_from_elsewhere_runs_the_file_only_with_trust(tmp_path, monkeypatch, capsys):
    assert train() == 0
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another-user"))
    with open("mine.py", "a") as file:
        file.write("open('imported', 'w').close()\n")
    commands = [["eval", "run"], ["export", "run", "x.onnx"], ["record", "run"], ["resume", "run"]]
    for command in commands:
        assert cli.main(command) == 2
        assert "--trust" in capsys.readouterr().err
    with pytest.raises(UserError, match="trust"):
        rl_engine.load("run")
    assert cli.main(["plot", "run", "--out", "curves.png", "--metrics", "loss"]) == 0
    assert not (tmp_path / "project/imported").exists()
    assert cli.main(["eval", "run", "--episodes", "1", "--trust"]) == 0
    assert cli.main(["resume", "run", "--algorithm", "mine.py:Mine", "--steps", "60"]) == 0


def test_the_file_may_move_with_the_run_or_alone(project, tmp_path, monkeypatch, capsys):
    assert train() == 0
    monkeypatch.chdir(shutil.move(project, tmp_path / "moved"))
    assert cli.main(["resume", "run", "--steps", "60"]) == 0
    shutil.move("mine.py", "other.py")
    assert cli.main(["eval", "run"]) == 2
    assert "--algorithm file.py:Mine" in capsys.readouterr().err
    assert cli.main(["resume", "run", "--algorithm", "other.py:Mine"]) == 0
    assert cli.main(["eval", "run", "--episodes", "1"]) == 0


def test_an_edit_is_reported(caplog):
    assert train() == 0
    with open("mine.py", "a") as file:
        file.write("# edited\n")
    rl_engine.load("run")
    assert "mine.py, or a module beside it that it imports, has changed" in caplog.text


@pytest.mark.parametrize("name", ["mine", "pack.mine"])
def test_an_imported_class_is_found_again_by_the_commands(name, project, tmp_path, monkeypatch):
    (project / "pack").mkdir()
    (project / "pack/__init__.py").touch()
    shutil.copy("mine.py", "pack")
    monkeypatch.syspath_prepend(project)
    eval(TRAIN, vars(importlib.import_module(name)))
    registry._given.clear()
    monkeypatch.chdir(tmp_path)
    assert cli.main(["resume", "project/run", "--steps", "60"]) == 0
    assert lines("project/run")[-1]["env_steps"] == 60


@pytest.mark.slow
def test_a_script_is_never_run_again_to_find_its_class(project, capsys):
    script = project / "script.py"
    script.write_text(f"{SOURCE}\n{TRAIN}\nrl_engine.load('run')\n")
    subprocess.run([sys.executable, script], check=True)
    assert cli.main(["eval", "run"]) == 2
    assert 'under `if __name__ == "__main__":`' in capsys.readouterr().err
    assert cli.main(["train", "script.py:Mine", *FLAGS, "--out", "second"]) == 2
    assert "starts or loads a run when it is imported" in capsys.readouterr().err
    script.write_text(f"{SOURCE}\nif __name__ == '__main__':\n    {TRAIN}\n")
    assert cli.main(["eval", "run", "--episodes", "1"]) == 0


def test_a_class_in_memory_is_given_again(capsys):
    class Local(PPO):
        pass

    small = {"rollout_steps": 8, "num_envs": 2, "quiet": True, "out": "run"}
    rl_engine.train(Local, "CartPole-v1", steps=16, **small)
    assert rl_engine.load("run").act(np.zeros((1, 4), np.float32)).shape == (1,)
    registry._given.clear()
    assert cli.main(["eval", "run"]) == 2
    assert "lived only in the memory" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot resume a run of Local as ppo"):
        rl_engine.train("ppo", resume=True, steps=32, **small)
    trained = rl_engine.train(Local, resume=True, steps=32, **small)
    loaded = rl_engine.load("run", algorithm=Local)
    torch.testing.assert_close(loaded.actor.state_dict(), trained.actor.state_dict())


def test_a_subclass_has_its_bases_preset_but_for_its_own_defaults():
    @dataclass(frozen=True, kw_only=True)
    class SlowConfig(PPOConfig):
        lr: float = 1e-5

    for out, algorithm in [
        ("ours", PPO),
        ("same", type("Same", (PPO,), {})),
        ("slow", type("Slow", (PPO,), {"Config": SlowConfig})),
    ]:
        rl_engine.train(algorithm, "CartPole-v1", out=out, steps=1, quiet=True)
    assert lines("same") == lines("ours")
    ours, slow = runs.read_config("ours"), runs.read_config("slow")
    assert (ours["algorithm"], "algorithm_class" in ours) == ("ppo", False)
    assert slow["config"] == ours["config"] | {"lr": 1e-5}
    rl_engine.train("ppo", "CartPole-v1", init_from="slow", steps=1, quiet=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width: int = 8", "width: int", "MineConfig.width needs a default"),
        ("width: int = 8", "width: dict = None", "MineConfig.width has the type"),
        ("batch_size: int = 16", "seed: int = 16", "MineConfig.seed has the name of one of"),
        ("MineConfig, OffPolicy", "MineConfig, None", "Mine.loop must be OnPolicy"),
        ("Mine(rl_engine.Algorithm)", "Mine", "Mine must be a subclass of rl_engine.Algorithm"),
        ("self.actor", "self.network", "Mine.build must set self.actor"),
        ('"rows": self', '"step": self', "the metric 'step', which the loop logs itself"),
        ("class Mine(", "class Yours(", "mine.py has no 'Mine'. It defines: MineConfig, Yours"),
    ],
)
def test_a_mistake_in_the_class_is_named(old, new, message, project, capsys):
    (project / "mine.py").write_text(SOURCE.replace(old, new))
    assert train() == 2
    assert message in capsys.readouterr().err


def test_a_default_that_a_dataclass_would_ignore_is_refused():
    ignored = type("Ignored", (PPOConfig,), {"lr": 1e-5})
    with pytest.raises(UserError, match=r"Ignored\.lr needs a type"):
        rl_engine.train(type("Slow", (PPO,), {"Config": ignored}), "CartPole-v1")


@pytest.mark.parametrize("loop", [OnPolicy, OffPolicy])
def test_a_class_needs_no_config_and_no_metrics(loop):
    class Bare(rl_engine.Algorithm):
        def build(self):
            self.actor = torch.nn.Linear(3, 1)

        def act(self, step):
            return self.actor(step.observations).clamp(-2, 2)

        def update(self, batch):
            pass

    Bare.loop = loop
    rl_engine.train(Bare, "Pendulum-v1", out="run", steps=1024, eval_every=1024, eval_episodes=1)
    assert lines("run")[-1]["eval/episode_return"] < 0


def test_a_store_is_refused(capsys):
    assert train("run", "40", "--store", "redis://127.0.0.1:1") == 2
    assert "run only rl-engine's own algorithms" in capsys.readouterr().err


def test_the_package_is_no_part_of_a_class_that_lies_beside_it():
    demo = Path(rl_engine.__file__).parents[1] / "examples/demo.py"
    assert "rl_engine" in demo.read_text()
    assert source_files(f"{demo.parents[1]}/examples.demo:main") == [demo]
