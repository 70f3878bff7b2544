"""A user's project through the command line: what its runs may replace, run and depend on."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import rl_engine
from rl_engine import cli, runs
from rl_engine.errors import UserError
from tests.llm import tiny

pytestmark = pytest.mark.slow

CODE = {
    "net.py": """import pathlib, torch
pathlib.Path(__file__).with_name("ran").touch()
def make(): return torch.nn.Linear(4, 8)
""",
    "game.py": """import gymnasium, limits
def make(api_key=None):
    assert api_key in (None, "sk-right"), f"the server refused {api_key}"
    return gymnasium.make("CartPole-v1", max_episode_steps=limits.STEPS)
""",
    "limits.py": "STEPS = 20\n",
    "judge.py": """def spread(completion_ids, api_key="sk-right"):
    assert api_key == "sk-right", f"the server refused {api_key}"
    return [sum(ids) % 11 / 7 for ids in completion_ids]
def typo(completions): return [len(c) for c in completoins]
def flat(completions): return [1.0] * len(completions)
def peaked(completion_ids, trainer_state, answer):
    held_out = {1: 0.67, 2: 0.92}.get(trainer_state.global_step, 0.33)
    return [held_out if a == "held" else s for a, s in zip(answer, spread(completion_ids))]
""",
}
PPO = "train ppo --out runs/a --num-envs 2 --rollout-steps 16 --steps 64 --no-preset"
GRPO = (
    "train grpo --model model --data train.jsonl --out runs/a --steps 2 --prompts-per-step 2 "
    "--group-size 3 --max-new-tokens 4 --lr 3e-3"
)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    tiny.save(folder / "model")
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.PROMPTS))
    (folder / "held.jsonl").write_text('{"prompt": "what is 9?", "answer": "held"}\n')
    for name, source in CODE.items():
        (folder / name).write_text(source)
    return folder


@pytest.fixture(autouse=True)
def project(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Path.cwd()
    for name in CODE:
        sys.modules.pop(name.removesuffix(".py"), None)


@pytest.fixture
def run(capsys, caplog):
    """Runs a command, checks its exit code, and returns all that it said."""

    def command(line, *more, code=0):
        caplog.clear()
        result = cli.main([*line.split(), *more])
        said = "".join(capsys.readouterr()) + caplog.text
        assert result == code, said
        return said

    return command


def contents(folder="runs/a"):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def edit_config(change):
    config = runs.read_config("runs/a")
    change(config)
    Path("runs/a/config.json").write_text(json.dumps(config))


def damage(file):
    data = bytearray(Path(file).read_bytes())
    data[-256:] = bytes(256)
    Path(file).unlink()
    Path(file).write_bytes(data)


@pytest.mark.parametrize(
    ("start", "way"),
    [
        (f"{PPO} --env CartPole-v1", "--init-from"),
        (f"{GRPO} --reward judge.py:spread", "--model"),
        (f"{GRPO} --reward judge.py:spread --lora-rank 2", "--model"),
    ],
)
def test_weights_without_checkpoints_are_not_overwritten(start, way, run):
    run(start)
    shutil.rmtree("runs/a/checkpoints")
    before = contents()
    assert f"start a new run with {way} " in run("resume runs/a --steps 128", code=2)
    run(start, code=2)
    assert contents() == before


@pytest.mark.parametrize(
    ("start", "unit", "weights"),
    [
        (f"{PPO} --env CartPole-v1", 32, "policy.safetensors"),
        (f"{GRPO} --reward judge.py:spread", 1, "model/model.safetensors"),
    ],
)
def test_an_older_checkpoint_does_not_replace_newer_weights(start, unit, weights, run):
    run(f"{start} --steps {3 * unit} --checkpoint-every {unit} --keep-checkpoints 3")
    for step in (2, 3):
        shutil.rmtree(f"runs/a/checkpoints/step-0000000{step}")
    before = Path("runs/a", weights).read_bytes()
    assert "trained for longer" in run(f"resume runs/a --steps {2 * unit}")
    assert Path("runs/a", weights).read_bytes() == before
    assert "at step 3" in run("eval runs/a" + " --episodes 1" * (unit > 1))
    run(f"resume runs/a --steps {4 * unit}")
    assert Path("runs/a", weights).read_bytes() != before


def test_a_model_without_a_manifest_is_not_replaced_by_an_older_one(run):
    run(f"{GRPO} --reward judge.py:spread --steps 3 --checkpoint-every 1")
    shutil.rmtree("runs/a/checkpoints/step-00000003")
    os.remove("runs/a/model/rl_engine.json")
    before = Path("runs/a/model/model.safetensors").read_bytes()
    assert "trained for longer" in run("resume runs/a --steps 2")
    assert Path("runs/a/model/model.safetensors").read_bytes() == before


def test_a_run_that_trained_nothing_does_not_block_its_folder(run):
    assert "completoins" in run(f"{GRPO} --reward judge.py:typo --lora-rank 2", code=2)
    run(f"{GRPO} --reward judge.py:spread")
    assert [line["step"] for line in runs.read_metrics("runs/a")] == [1, 2]
    assert "already holds a run" in run(f"{GRPO} --reward judge.py:spread", code=2)


def test_an_edited_config_runs_no_code(run, monkeypatch):
    run(f"{PPO} --env CartPole-v1")
    original = runs.read_config("runs/a")
    edit_config(lambda c: c["config"].update(module="net.py:make"))
    for line in (
        "eval runs/a",
        "export runs/a a.onnx",
        "record runs/a",
        "resume runs/a",
        "train bc --teacher runs/a --out runs/b --steps 1",
        "train ppo --env CartPole-v1 --init-from runs/a --out runs/b --steps 1",
    ):
        assert "--trust" in run(line, code=2)
    with pytest.raises(UserError, match="trust=True"):
        rl_engine.load("runs/a")
    with pytest.raises(UserError, match="trust=True"):
        rl_engine.train("ppo", "CartPole-v1", out="runs/a", resume=True)
    assert not Path("ran").exists()

    edit_config(lambda c: c.update(original, env="os:mkdir"))
    edit_config(lambda c: c["config"].update(env_kwargs='{"path": "made"}'))
    for line in (
        "eval runs/a",
        "record runs/a",
        "resume runs/a",
        "train bc --teacher runs/a --out runs/b --steps 1",
    ):
        assert "names the env os:mkdir" in run(line, code=2)
    rl_engine.load("runs/a")  # It needs no env.
    assert not Path("made").exists()
    run("eval runs/a --trust", code=2)
    assert Path("made").is_dir()


@pytest.mark.parametrize(
    "change",
    [
        {"rewards": ["net.py:make"]},
        {"rewards": {"net.py:make": 1}},
        {"tools": ["net.py:make"]},
        {"environment": {"spec": "net.py:make"}},
        {"workers": {"ray_address": "head.invalid:1"}},
    ],
    ids=str,
)
def test_a_language_models_config_runs_no_code(change, run):
    names = {"algorithm": "grpo", "model": "model", "tokenizer": None, "data": "train.jsonl"}
    rest = {"eval_data": None, "rewards": ["length"], "custom": {}, "config": {}}
    runs.RunFolder.create("runs/a", names | rest | change).close()
    for command in ["resume"] + ["eval"] * ("workers" not in change):
        assert "--trust" in run(f"{command} runs/a", code=2)
    assert not Path("ran").exists()


def test_another_users_run_needs_trust_or_its_code_named_again(run, monkeypatch, tmp_path):
    run(f"{PPO} --env game.py:make --module net.py:make")
    run("eval runs/a --episodes 1")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    run("eval runs/a --episodes 1", code=2)
    run("eval runs/a --episodes 1 --trust")
    assert "names the module" in run("eval runs/a --env game.py:make", code=2)
    rl_engine.load("runs/a", module="net.py:make")
    rl_engine.load("runs/a", trust=True)
    with monkeypatch.context() as patch:
        patch.setenv("RL_ENGINE_TRUST", "1")
        rl_engine.load("runs/a")

    # An env in memory does not vouch for the one that the folder names.
    env = sys.modules["game"].make
    rl_engine.train("ppo", env, out="runs/a", resume=True, module="net.py:make", quiet=True)
    assert "names the env" in run("eval runs/a", code=2)
    run("resume runs/a --trust")
    run("eval runs/a --episodes 1")


def test_changed_arguments_of_trusted_code_need_trust(run):
    run(f"{PPO} --env game.py:make")
    edit_config(lambda c: c["config"].update(env_kwargs='{"api_key": "other"}'))
    assert "--trust" in run("eval runs/a", code=2)


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        (f"{PPO} --env game.py:make --module net.py:make", 32),
        (f"{GRPO} --reward judge.py:spread --eval-data held.jsonl", 1),
        (f"{GRPO} --reward judge:spread --lora-rank 2", 1),
    ],
)
def test_a_project_can_be_copied_and_moved(start, unit, run, project, monkeypatch):
    run(start)
    copy = shutil.copytree(project, project.parent / "deeper/copy")
    monkeypatch.chdir("/")
    assert "has changed" not in run(f"resume {copy}/runs/a --steps {3 * unit}")
    assert f"{project}/" not in json.dumps(runs.read_config(copy / "runs/a"))

    shutil.rmtree(project)
    moved = copy.rename(project.parent / "moved")
    run(f"eval {moved}/runs/a" + " --episodes 1" * (unit > 1))
    run(f"resume {moved}/runs/a --steps {4 * unit}")
    assert len(runs.read_metrics(moved / "runs/a")) == 4


def test_code_that_came_back_changed_needs_trust(run, project):
    run(f"{PPO} --env game.py:make")
    copy = shutil.copytree(project, project.parent / "copy")
    edit(copy / "limits.py", "20", "21")
    assert "both moved and changed" in run(f"eval {copy}/runs/a", code=2)


def test_new_paths_can_be_given_as_flags(run):
    run(f"{GRPO} --reward judge.py:spread --eval-data held.jsonl")
    os.mkdir("new")
    for name in ("model", "train.jsonl", "held.jsonl", "judge.py"):
        os.rename(name, f"new/{name}")
    run("resume runs/a --steps 3", code=2)
    run(
        "resume runs/a --steps 3 --model new/model --data new/train.jsonl "
        "--eval-data new/held.jsonl --reward new/judge.py:spread"
    )
    assert "has changed" not in run("resume runs/a --steps 4")


def test_a_changed_reward_or_held_out_file_is_named(run):
    run(f"{GRPO} --reward judge.py:spread --eval-data held.jsonl")
    edit("judge.py", "[sum(ids)", "[-sum(ids)")
    assert "judge.py, or a module beside it that it imports, has changed" in run("eval runs/a")
    said = run("resume runs/a --steps 3")
    assert "judge.py, or a module" in said
    assert "held.jsonl" not in said
    assert Path("runs/a/best-step-2/model.safetensors").exists()
    edit("held.jsonl", "9", "8")
    said = run("resume runs/a --steps 4")
    assert "held.jsonl) has changed" in said
    assert "judge.py" not in said


def test_a_changed_reward_model_or_chat_template_is_named(run):
    def save_judge(seed):
        torch.manual_seed(seed)
        kind = transformers.LlamaForSequenceClassification
        kind(tiny.model(num_labels=1).config).save_pretrained("scorer")
        tiny.tokenizer().save_pretrained("scorer")

    save_judge(0)
    run(f"{GRPO} --reward scorer")
    assert "has changed" not in run("resume runs/a")
    save_judge(1)
    edit("model/chat_template.jinja", "a:", "b:")
    said = run("resume runs/a --steps 3")
    assert "scorer has changed" in said
    assert "chat template of" in said


def test_a_changed_function_in_memory_is_named(tmp_path, caplog):
    def signed(sign):
        return lambda completion_ids: [sign * sum(ids) for ids in completion_ids]

    for steps, sign in ((1, 1), (2, 1), (3, -1)):
        assert "have changed" not in caplog.text
        tiny.trainer(tmp_path / "run", rewards=[signed(sign)], steps=steps, resume=True).train()
    assert "the rewards in memory have changed" in caplog.text


def test_an_adapter_outlives_its_base(run):
    start = f"{GRPO} --reward judge.py:spread"
    run(start)
    run(f"{start} --model runs/a/model --lora-rank 2 --out runs/b")
    run(f"{start} --model runs/a/model --lora-rank 2 --out runs/whole --steps 3")
    run("export runs/whole wanted")
    for steps in (3, 4):
        run(f"resume runs/a --steps {steps}")
    run("resume runs/b --steps 3")
    run(f"{start} --model runs/b/model --out runs/c")
    shutil.rmtree("runs/a")
    run("export runs/b found")
    found, wanted = (load_file(f"{x}/model.safetensors") for x in ("found", "wanted"))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    shutil.rmtree("runs/b")
    run("resume runs/c --steps 3")


@pytest.mark.parametrize("file", ["game.py", "limits.py"])
def test_a_changed_env_file_is_named(file, run):
    run(f"{PPO} --env game.py:make --eval-every 64 --eval-episodes 1")
    best = Path("runs/a/best.safetensors").read_bytes()
    edit(file, "STEPS", "STEPS ")
    assert "game.py, or a module" in run("resume runs/a --steps 96")
    assert Path("runs/a/best-step-2.safetensors").read_bytes() == best


def test_a_language_models_best_stays(run):
    def scores(flags):
        return json.loads(run(f"eval runs/a --json {flags}").partition("\n")[0])

    start = f"{GRPO} --reward judge.py:peaked --eval-data held.jsonl --eval-every 1"
    run(f"{start} --out runs/short")
    assert "step 2 scored best" in run(f"{start} --steps 5 --checkpoint-every 1")
    wanted = load_file("runs/short/model/model.safetensors")
    for flags in ("--best", "--step 2"):
        result = scores(flags)
        assert (result["step"], result["reward"]) == (2, 0.92)
        run(f"export runs/a out{len(flags)} {flags}")
        torch.testing.assert_close(
            load_file(f"out{len(flags)}/model.safetensors"), wanted, rtol=0, atol=0
        )
    assert scores("--step 4")["step"] == 4
    assert "It has: 2, 4, 5" in run("eval runs/a --step 3", code=2)
    run("resume runs/a --steps 6")
    assert scores("--best")["step"] == 2


def test_damaged_weights_are_noticed(run):
    run(f"{PPO} --env CartPole-v1 --eval-every 64 --eval-episodes 1")
    for name, flag in (("policy", ""), ("best", "--best")):
        damage(f"runs/a/{name}.safetensors")
        assert "checksum" in run(f"eval runs/a {flag}", code=2)
    run("resume runs/a")
    run("eval runs/a --best --episodes 1")

    run(f"{GRPO} --reward judge.py:spread --out runs/b")
    shutil.rmtree("runs/b/checkpoints")
    damage("runs/b/model/model.safetensors")
    for line in (
        "eval runs/b",
        "export runs/b out",
        f"{GRPO} --reward length --model runs/b/model --out c",
    ):
        assert "checksum" in run(line, code=2)


@pytest.mark.parametrize(
    ("start", "flag", "value", "unit"),
    [
        (GRPO, "--reward", "judge.py:spread(api_key=KEY)", 1),
        (f"{PPO} --env game.py:make", "--env-kwargs", '{"api_key": "KEY"}', 32),
    ],
)
def test_a_secret_is_neither_stored_nor_printed(start, flag, value, unit, run, monkeypatch):
    said = run(start, flag, value.replace("KEY", "sk-wrong"), code=2)
    said += run(start, "--no-such-flag", value.replace("KEY", "sk-wrong"), code=2)
    assert "the server refused ***" in said
    said += run(start, flag, value.replace("KEY", "sk-right"))
    assert "RL_ENGINE_SECRET_API_KEY" in run(f"resume runs/a --steps {3 * unit}", code=2)
    said += run(f"resume runs/a --steps {3 * unit}", flag, value.replace("KEY", "sk-right"))
    monkeypatch.setenv("RL_ENGINE_SECRET_API_KEY", "sk-right")
    said += run(f"resume runs/a --steps {4 * unit}")
    monkeypatch.setenv("MY_KEY", "sk-right")
    said += run(f"{start} --out runs/b", flag, value.replace("KEY", "${MY_KEY}"))
    said += run(f"resume runs/b --steps {3 * unit}")
    if unit > 1:
        said += run("record runs/a --episodes 1")
    assert "sk-" not in said
    assert [file for file, data in contents("runs").items() if b"sk-right" in data] == []


def test_resume_takes_what_frees_a_stuck_run(run):
    with open("train.jsonl", "a") as file:
        file.write('{"prompt": "a?"}\n' * 2000 + json.dumps({"prompt": "what " * 40}) + "\n")
    start = f"{GRPO} --reward judge.py:spread --no-shuffle --prompts-per-step 1001 --group-size 2"
    assert "--long-prompts skip" in run(f"{start} --max-new-tokens 1 --steps 3", code=2)
    edit_config(lambda c: c["config"].update(device="cuda:7"))
    assert "--device" in run("resume runs/a --long-prompts skip", code=2)
    run("resume runs/a --long-prompts skip --device cpu --lr 1e-4")
    assert [line["lr"] for line in runs.read_metrics("runs/a")] == [3e-3, 3e-3, 1e-4]
    assert "does not apply" in run("resume runs/a --eval-episodes 1", code=2)


@pytest.mark.parametrize(
    ("start", "unit"), [(f"{PPO} --env CartPole-v1", 32), (f"{GRPO} --reward judge.py:spread", 1)]
)
def test_steps_past_the_end_of_a_decay_need_a_schedule(start, unit, run):
    run(f"{start} --schedule linear --lr 0.004")
    before = runs.read_metrics("runs/a"), runs.read_config("runs/a")
    assert f"--schedule-steps {4 * unit}" in run(f"resume runs/a --steps {4 * unit}", code=2)
    assert (runs.read_metrics("runs/a"), runs.read_config("runs/a")) == before
    run(f"resume runs/a --steps {4 * unit} --schedule-steps {4 * unit}")
    run(f"resume runs/a --steps {5 * unit} --schedule constant --lr 0.01")
    rates = [line["lr"] for line in runs.read_metrics("runs/a")]
    assert rates == pytest.approx([0.004, 0.002, 0.002, 0.001, 0.01])


@pytest.mark.parametrize("flags", ["", "--kl-coef 0.1"])
def test_flat_groups_are_logged_and_reported(flags, run):
    said = run(f"{GRPO} --reward judge.py:flat --steps 4 {flags}")
    assert [line["flat_groups"] for line in runs.read_metrics("runs/a")] == [1] * 4
    assert said.count("the last 3 steps learnt nothing, since the groups were all flat") == 1
    assert "nothing was learnt" in said
    assert "the trained model" not in said


def test_a_run_that_made_no_update_says_so(run):
    start = "train dqn --env CartPole-v1 --out runs/a --no-preset --learning-starts 64 --steps 32"
    assert "nothing was learnt" in run(start)
    assert "learnt" not in run("resume runs/a --steps 80")
    assert "nothing was learnt" in run(f"{PPO} --env CartPole-v1 --lr 0 --out runs/b")


def test_the_share_of_flat_groups_is_that_of_the_samples(run):
    assert "learnt" not in run(
        f"{GRPO} --reward length(min=4,unit=characters) --prompts-per-step 16"
    )
    samples = [json.loads(x) for x in Path("runs/a/samples.jsonl").read_text().splitlines()]
    rewards = np.reshape([sample["reward"] for sample in samples], (2, 16, 3))
    shares = (np.ptp(rewards, axis=2) == 0).mean(1)
    assert 0 < shares[0] < 1
    assert [line["flat_groups"] for line in runs.read_metrics("runs/a")] == pytest.approx(shares)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{GRPO} --reward judge.py:spread --group-size 1e9", "group_size is 2,000,000,000"),
        (f"{GRPO} --reward judge.py:spread --lora-rank 1e15", "GB of memory (weights"),
        (f"{PPO} --env CartPole-v1 --num-envs 1e19", "num_envs must be below"),
        (f"{PPO} --env game.py:make --num-envs 1e12", "num_envs is 1,000,000,000,000"),
        (f"{PPO} --env CartPole-v1 --rollout-steps 1e15", "rollout_steps is"),
        (f"{PPO} --env CartPole-v1 --hidden-sizes {2**62}", "out of memory"),
    ],
)
def test_a_size_that_cannot_fit_is_named(line, cause, run):
    assert cause in run(line, code=2)
    assert not Path("runs").exists()


def test_a_lack_of_memory_in_a_step_names_the_remedies(tmp_path):
    model = tiny.model()
    trainer = tiny.trainer(tmp_path / "run", model)
    model.get_input_embeddings().register_forward_hook(lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match=r"out of memory\. Lower --micro-batch-tokens"):
        trainer.train()


def test_export_does_not_overwrite(run):
    run(f"{PPO} --env CartPole-v1")
    Path("a.onnx").write_text("mine")
    assert "already exists" in run("export runs/a a.onnx", code=2)
    assert Path("a.onnx").read_text() == "mine"


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def test_the_callers_generators_are_left_alone(tmp_path):
    model = tiny.model()
    runs.seed_everything(7)
    wanted = [draws() for _ in range(6)]
    runs.seed_everything(7)
    rl_engine.train("ppo", "CartPole-v1", out="runs/a", steps=1, rollout_steps=4, quiet=True)
    found = [draws()]
    rl_engine.load("runs/a")
    found.append(draws())
    trainer = tiny.trainer(tmp_path / "run", model, lora_rank=2)
    found += [draws(), *(draws() for _ in trainer.steps()), draws()]
    assert found == wanted
