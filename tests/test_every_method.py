"""Properties that every method has. One short run of each method serves all of the tests."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import rl_engine
from rl_engine import cli, runs
from rl_engine.errors import UserError
from rl_engine.loops import AgentPolicy
from rl_engine.recipes import registry

INPUTS = Path(__file__).parent / "public/format-1"  # Only read: its datasets and its tiny model.

_NETWORK = "--no-preset --hidden-sizes 8"
_ONLINE = "--steps 96 --checkpoint-every 48 --num-envs 2"
_ON_POLICY = f"{_ONLINE} {_NETWORK} --rollout-steps 8 --normalize-observations"
_PPO = f"{_ON_POLICY} --minibatch-size 8 --epochs 2"
_REPLAY = f"{_ONLINE} --learning-starts 20 --batch-size 4 --buffer-size 64"  # It wraps round.
_REPLAY += " --log-every 16"
_OFF_POLICY = f"{_REPLAY} {_NETWORK} --updates-per-step 0.25"
_PENDULUM = f"--data {INPUTS}/pendulum-v0"
_OFFLINE = f"{_PENDULUM} {_NETWORK} --steps 6 --checkpoint-every 3 --log-every 1 --batch-size 8"
_OFFLINE += " --eval-every 0"
_DREAMER = "--no-preset --size tiny --hidden-size 8 --memory-size 8 --latents 2 --classes 2"
_DREAMER += " --blocks 1 --sequence-length 3 --imagination-steps 2 --updates-per-step 0.1"
_SPREAD = "--env mpe2.simple_spread_v4"
_TEAM_VALUES = f"{_SPREAD} {_OFF_POLICY} --memory-size 8 --sequence-length 3"
_MODEL = f"--model {INPUTS}/base --steps 4 --checkpoint-every 2 --prompts-per-step 2 --lr 0.01"
_SAMPLING = f"{_MODEL} --data {INPUTS}/prompts.jsonl --reward length(target=3) --max-new-tokens 6"

# Each run saves a checkpoint halfway and one at its end, in an env that can save its episodes.
FLAGS = {
    "ppo": f"--env CartPole-v1 {_PPO}",
    "a2c": f"--env Pendulum-v1 {_ON_POLICY}",
    "reinforce": f"--env CartPole-v1 {_ON_POLICY}",
    "impala": f"--env CartPole-v1 {_ON_POLICY}",
    "dqn": f"--env CartPole-v1 {_OFF_POLICY}",
    "ddpg": f"--env Pendulum-v1 {_OFF_POLICY}",
    "td3": f"--env Pendulum-v1 {_OFF_POLICY}",
    "sac": f"--env Pendulum-v1 {_OFF_POLICY}",
    "bc": _OFFLINE,
    "iql": _OFFLINE,
    "cql": f"{_OFFLINE} --action-samples 2",
    "td3-bc": _OFFLINE,
    "gail": f"{_PENDULUM} {_PPO} --discriminator-sizes 8",
    "dreamer": f"--env CartPole-v1 {_REPLAY} {_DREAMER}",
    "ippo": f"{_SPREAD} {_PPO}",
    "mappo": f"{_SPREAD} {_PPO}",
    "mat": f"{_SPREAD} {_ONLINE} --no-preset --rollout-steps 8 --epochs 1 --embedding-size 8",
    "vdn": _TEAM_VALUES,
    "qmix": _TEAM_VALUES,
    "self-play": f"--env pettingzoo.classic.tictactoe_v3 {_PPO} --snapshot-every 16",
    "grpo": f"{_SAMPLING} --group-size 3 --kl-coef 0.1",
    "llm-ppo": _SAMPLING,
    "dpo": f"{_MODEL} --data {INPUTS}/pairs.jsonl",
    "sft": f"{_MODEL} --data {INPUTS}/chats.jsonl",
}


class Outcome(NamedTuple):
    metrics: list[dict]
    """All that was logged, but for the times."""
    weights: bytes


def outcome(run):
    metrics = [
        {name: x for name, x in line.items() if "second" not in name and name != "elapsed"}
        for line in runs.read_metrics(run)
    ]
    (weights,) = [*run.glob("policy.safetensors"), *run.glob("model/*.safetensors")]
    return Outcome(metrics, weights.read_bytes())


def train(method, out, seed=1):
    flags = [*FLAGS[method].split(), "--device", "cpu", "--seed", str(seed), "--out", str(out)]
    assert cli.main(["train", method, *flags]) == 0
    return out


def is_language_model(run):
    return (run / "model").exists()


def evaluate(run, capsys):
    short = [] if is_language_model(run) else ["--episodes", "2", "--max-steps", "10"]
    capsys.readouterr()
    assert cli.main(["eval", str(run), "--json", *short]) == 0
    report = json.loads(capsys.readouterr().out)
    return {name: x for name, x in report.items() if "second" not in name}


@pytest.fixture(scope="module", params=registry.METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="module")
def run(method, tmp_path_factory):
    """The method's finished run, which no test changes."""
    return train(method, tmp_path_factory.mktemp(method) / "run")


def test_the_same_seed_gives_the_same_numbers(method, run, tmp_path):
    torch.rand(3), np.random.rand(3)  # The state of the global generators must not matter.
    assert outcome(train(method, tmp_path / "again")) == outcome(run)


def test_another_seed_gives_other_weights(method, run, tmp_path):
    assert outcome(train(method, tmp_path / "other", seed=2)).weights != outcome(run).weights


def test_resuming_from_halfway_is_exact(run, tmp_path):
    killed = shutil.copytree(run, tmp_path / "killed")
    _halfway, last = sorted(killed.glob("checkpoints/step-*"))
    for folder in (last, *killed.glob("model")):
        shutil.rmtree(folder)
    (killed / "policy.safetensors").unlink(missing_ok=True)
    assert cli.main(["resume", str(killed), "--trust"]) == 0
    assert outcome(killed) == outcome(run)
    # These hold the optimisers and the other networks too.
    resumed, whole = (
        sorted(x.glob(f"checkpoints/{last.name}/*.safetensors")) for x in (killed, run)
    )
    assert [x.read_bytes() for x in resumed] == [x.read_bytes() for x in whole]


def test_eval_scores_the_last_step_and_repeats(run, capsys):
    report = evaluate(run, capsys)
    assert report["step"] == runs.read_metrics(run)[-1]["step"]
    (score, *_) = (report[x] for x in ("episode_return", "reward", "loss") if x in report)
    assert math.isfinite(score)
    assert evaluate(run, capsys) == report


def test_load_gives_the_trained_weights(run):
    if is_language_model(run):
        with pytest.raises(UserError, match="with transformers"):
            rl_engine.load(run)
        return
    saved = safetensors.torch.load_file(run / "policy.safetensors").values()
    for name, weight in rl_engine.load(run).actor.named_parameters():
        assert any(torch.equal(weight, x) for x in saved), name


@pytest.mark.slow
def test_export(run, tmp_path, capsys):
    if is_language_model(run):
        assert cli.main(["export", str(run), str(tmp_path / "model")]) == 0
        exported, trained = (
            AutoModelForCausalLM.from_pretrained(x / "model").state_dict() for x in (tmp_path, run)
        )
        torch.testing.assert_close(exported, trained, rtol=0, atol=0)
    elif isinstance(rl_engine.load(run), AgentPolicy):
        assert cli.main(["export", str(run), str(tmp_path / "policy.onnx")]) == 2
        assert "single agent" in capsys.readouterr().err
    else:
        # The command writes the file only if onnxruntime agrees with the policy.
        assert cli.main(["export", str(run), str(tmp_path / "policy.onnx")]) == 0
        assert (tmp_path / "policy.onnx").exists()


def test_it_derives_directly_from_the_public_class(method):
    found = registry.find(method)
    base = rl_engine.Objective if found.for_language_models else rl_engine.Algorithm
    assert found.cls.__bases__ == (base,)


def test_help_lists_its_flags(method, capsys):
    assert cli.main(["train", method, "--help"]) == 0
    listed = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert {x for x in FLAGS[method].split() if x.startswith("--")} <= listed
