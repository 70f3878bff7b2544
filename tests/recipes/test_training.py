"""`rl_engine.train` and `rl_engine.load`: what a run leaves, and how it stops and goes on."""

import itertools
import json
import random
import shutil
import signal
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import rl_engine
from rl_engine import algorithms
from rl_engine.errors import UserError
from rl_engine.loops import evaluate, export_onnx, record
from rl_engine.recipes import registry
from rl_engine.recipes.presets import PRESETS
from rl_engine.recipes.settings import over_preset
from rl_engine.runs import RunFolder, read_checkpoint, read_config, read_metrics
from tests.loops import tasks

SMALL = {"num_envs": 3, "rollout_steps": 16, "hidden_sizes": (16,), "preset": False, "quiet": True}
ROLLOUT = 48


def train(env, out, algorithm="ppo", rollouts=4, **settings):
    settings = {**SMALL, "steps": rollouts * ROLLOUT, **settings}
    return rl_engine.train(algorithm, env, out=out, **settings)


def outcome(run):
    """Everything that a run makes, but for its timings."""
    timings = ("elapsed", "steps_per_second")
    lines = [{k: v for k, v in line.items() if k not in timings} for line in read_metrics(run)]
    files = {file.name: file.read_bytes() for file in run.glob("*.safetensors")}
    return lines, files


def during_update(monkeypatch, algorithm, number, event):
    kind = getattr(algorithms, algorithm.upper())
    update, calls = kind.update, itertools.count(1)

    def watched(self, batch):
        metrics = update(self, batch)
        if next(calls) == number:
            event(self)
        return metrics

    monkeypatch.setattr(kind, "update", watched)


def at_step(number, event):
    """A factory of envs in which, counted over them all, something happens at that step."""
    calls = itertools.count(1)
    return lambda: tasks.Drift(on_step=lambda: event() if next(calls) == number else 0)


def test_what_a_run_leaves(tmp_path):
    policy = train("Pendulum-v1", tmp_path, steps=5 * ROLLOUT + 1, max_episode_steps=20)
    lines, saved = read_metrics(tmp_path), read_config(tmp_path)
    assert [(m["step"], m["env_steps"]) for m in lines] == [(n, n * ROLLOUT) for n in range(1, 7)]
    assert [line["episode_return"] is None for line in lines] == [True] + [False] * 5
    assert all(a["elapsed"] < b["elapsed"] for a, b in itertools.pairwise(lines))
    assert (saved["env"], saved["native_env"], saved["config"]["num_envs"]) == (
        "Pendulum-v1",
        True,
        3,
    )
    assert saved["backends"]["gae"] == ["native"]
    assert {"torch", "gymnasium"} <= saved["versions"].keys()
    assert list(tmp_path.glob("events.out.tfevents.*"))

    shutil.rmtree(tmp_path / "checkpoints")
    observations = np.random.default_rng(0).normal(size=(9, 3))
    assert np.array_equal(rl_engine.load(tmp_path).act(observations), policy.act(observations))
    with pytest.raises(UserError, match="already holds a run"):
        train("Pendulum-v1", tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "CartPole-v1", {"eval_every": 2 * ROLLOUT, "eval_episodes": 2}),
        ("ppo", "Pendulum-v1", {"normalize_observations": True, "normalize_rewards": True}),
        ("ppo", "Acrobot-v1", {"recurrent": "lstm", "max_episode_steps": 21, "frame_stack": 2}),
        ("a2c", "MountainCar-v0", {"frame_skip": 3}),
    ],
)
def test_a_stopped_run_goes_on_bit_for_bit(algorithm, env, settings, tmp_path, monkeypatch):
    train(env, tmp_path / "whole", algorithm, 6, seed=5, **settings)
    during_update(monkeypatch, algorithm, 3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(env, tmp_path / "parts", algorithm, 6, seed=5, **settings)
    assert read_checkpoint(tmp_path / "parts")[0] == 3
    rl_engine.train(algorithm, env, out=tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_steps_after_the_last_checkpoint_are_redone_and_logged_once(tmp_path):
    train("CartPole-v1", tmp_path, rollouts=7, checkpoint_every=100, keep_checkpoints=3)
    whole, kept = outcome(tmp_path), sorted((tmp_path / "checkpoints").iterdir())
    assert [int(path.name[5:]) for path in kept] == [3, 5, 7]
    for _ in range(3):  # the last time, none is left
        shutil.rmtree(kept.pop())
        if not kept:  # as after a kill before the first checkpoint
            (tmp_path / "policy.safetensors").unlink()
        copy = shutil.copytree(tmp_path, tmp_path.parent / f"{tmp_path.name}-{len(kept)}")
        rl_engine.train("ppo", "CartPole-v1", out=copy, resume=True)
        assert outcome(copy) == whole


def test_a_longer_total_keeps_the_schedules_horizon(tmp_path, caplog):
    train("CartPole-v1", tmp_path, schedule="linear", lr=0.01, final_lr_fraction=0.5)
    before = outcome(tmp_path)
    rl_engine.train("ppo", "CartPole-v1", out=tmp_path, resume=True)
    assert outcome(tmp_path) == before
    rl_engine.train("ppo", "CartPole-v1", out=tmp_path, resume=True, steps=6 * ROLLOUT)
    saved = read_config(tmp_path)
    assert (saved["config"]["steps"], saved["schedule_horizon"]) == (6 * ROLLOUT, 4 * ROLLOUT)
    assert [line["lr"] for line in read_metrics(tmp_path)[4:]] == [0.005, 0.005]
    assert "ends at 192 steps, so later ones stay at 0.5 of the learning rate" in caplog.text
    assert "--schedule-steps 288" in caplog.text


def test_evaluation_leaves_training_alone(tmp_path):
    def noisy():
        return tasks.Drift(on_step=random.random)

    train(noisy, tmp_path / "plain", normalize_observations=True)
    train(noisy, tmp_path / "watched", normalize_observations=True, eval_every=1, eval_episodes=2)
    assert outcome(tmp_path / "plain")[1].items() < outcome(tmp_path / "watched")[1].items()


def test_the_best_policy_is_kept_through_a_resume(tmp_path, monkeypatch):
    penalty = []
    env = partial(tasks.Drift, on_step=lambda: sum(penalty))
    settings = {"normalize_observations": True, "eval_episodes": 4}
    train(env, tmp_path / "early", rollouts=2, **settings)
    during_update(monkeypatch, "ppo", 3, lambda _: penalty.append(-100))
    train(env, tmp_path / "run", rollouts=5, eval_every=2 * ROLLOUT, **settings)
    rl_engine.train("ppo", env, out=tmp_path / "run", resume=True, steps=6 * ROLLOUT)

    lines = [line for line in read_metrics(tmp_path / "run") if "eval/episodes" in line]
    assert [line["step"] for line in lines] == [2, 4, 5, 6]
    best = outcome(tmp_path / "run")[1]["best.safetensors"]
    assert best == outcome(tmp_path / "early")[1]["policy.safetensors"]
    result = evaluate(rl_engine.load(tmp_path / "run", best=True), tasks.Drift, episodes=4)
    assert result.mean == lines[0]["eval/episode_return"]


def test_a_run_stops_at_its_return(tmp_path):
    train("CartPole-v1", tmp_path, rollouts=100, stop_at_return=5)
    lines = read_metrics(tmp_path)
    assert lines[-2]["episodes"] < 20 <= lines[-1]["episodes"]
    assert read_checkpoint(tmp_path)[0] == len(lines)


@pytest.mark.parametrize(
    ("event", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: np.nan, "(?i)nan")]
)
def test_the_steps_before_a_fault_are_saved(event, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        train(at_step(2 * ROLLOUT + 10, event), tmp_path, normalize_rewards=True)
    assert read_checkpoint(tmp_path)[0] == 2
    rl_engine.train("ppo", tasks.Drift, out=tmp_path, resume=True)
    lines = read_metrics(tmp_path)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert None not in lines[-1].values()


def test_a_fault_before_the_first_step_leaves_no_folder(tmp_path):
    with pytest.raises(UserError, match="ZeroDivisionError"):
        train(at_step(5, lambda: 1 / 0), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_update_cut_short_is_not_saved(tmp_path, monkeypatch):
    during_update(monkeypatch, "ppo", 3, lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("CartPole-v1", tmp_path, checkpoint_every=0)
    assert read_checkpoint(tmp_path) is None
    assert len(read_metrics(tmp_path)) == 2


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_diverged_weights_never_replace_good_ones(env, tmp_path, monkeypatch):
    during_update(monkeypatch, "ppo", 3, lambda x: next(x.actor.parameters()).data.fill_(np.nan))
    with pytest.raises(UserError, match="diverged"):
        train(env, tmp_path, checkpoint_every=2 * ROLLOUT)
    assert read_checkpoint(tmp_path)[0] == 2
    assert all(x.isfinite().all() for x in load_file(tmp_path / "policy.safetensors").values())


def test_a_module_in_memory_is_needed_again(tmp_path):
    def module(width=5):
        return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh())

    policy = train("CartPole-v1", tmp_path, module=module())
    observations = np.random.default_rng(0).normal(size=(50, 4))
    loaded = rl_engine.load(tmp_path, module=module())
    assert np.array_equal(loaded.act(observations), policy.act(observations))
    with pytest.raises(UserError, match=r"\(Sequential\) lived only in the memory"):
        rl_engine.load(tmp_path)
    with pytest.raises(UserError, match="do not fit this network"):
        rl_engine.load(tmp_path, module=module(6))
    resume = partial(rl_engine.train, "ppo", "CartPole-v1", out=tmp_path, resume=True, steps=300)
    with pytest.raises(UserError, match="began with the module Sequential"):
        resume()
    with pytest.raises(UserError, match="checkpoint"):
        resume(module=module(6))
    resume(module=module())
    assert len(read_metrics(tmp_path)) == 7


def test_batch_norm_takes_a_minibatch_of_one_row():
    module = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5))
    settings = {"rollouts": 1, "minibatch_size": ROLLOUT - 1, "epochs": 3}
    policy = train("CartPole-v1", None, module=module, **settings)
    assert policy.actor.tower.encoder.module[1].num_batches_tracked == 3


@pytest.mark.parametrize("settings", [{}, {"recurrent": "gru", "normalize_observations": True}])
def test_torchs_default_dtype_does_not_matter(settings):
    torch.set_default_dtype(torch.float64)
    try:
        policy = train("Pendulum-v1", None, rollouts=2, **settings)
        assert policy.act(np.zeros((2, 3))).dtype == np.float32
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_compiler_that_fails_is_named(monkeypatch):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    with pytest.raises(UserError, match=r"(?s)leave out --compile.*no C\+\+ compiler"):
        train("CartPole-v1", None, compile=True)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    train("CartPole-v1", run)
    return run


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"algorithm": "a2c"}, "a run of ppo as a2c"),
        ({"algorithm": "pop"}, "unknown algorithm 'pop'"),
        ({"env": "Acrobot-v1"}, "its observation_space is Box"),
        ({"gamma": 0.35}, "gamma was .* and is now 0.35"),
        ({"steps": 3 * ROLLOUT}, "already at step 192"),
        ({"stpes": 1}, "did you mean 'steps'"),
        ({"n_steps": 1}, "it is called 'rollout_steps' here"),
        ({"out": None}, "needs out"),
    ],
)
def test_a_refused_resume_changes_nothing(changes, cause, finished):
    before = outcome(finished), read_config(finished)
    arguments = {"algorithm": "ppo", "env": "CartPole-v1", "out": finished, **changes}
    with pytest.raises(UserError, match=cause):
        rl_engine.train(**arguments, resume=True)
    assert (outcome(finished), read_config(finished)) == before
    RunFolder.open(finished).close()


@pytest.mark.parametrize(("path", "cause"), [(5, "must be a path; got 5"), ("", "is empty")])
def test_what_is_no_path_is_named(path, cause, finished):
    policy = rl_engine.load(finished)
    for name, call in (
        ("run", rl_engine.load),
        ("out", partial(train, "CartPole-v1")),
        ("out", partial(record, policy, "CartPole-v1")),
        ("out", partial(export_onnx, policy)),
    ):
        with pytest.raises(UserError, match=f"{name} {cause}"):
            call(path)


def test_one_call_both_starts_a_run_and_resumes_it(finished, tmp_path):
    with pytest.raises(UserError, match="holds no run"):
        rl_engine.train("ppo", out=tmp_path, resume=True)
    for rollouts in (2, 4):
        train("CartPole-v1", tmp_path, rollouts=rollouts, schedule_steps=4 * ROLLOUT, resume=True)
    assert outcome(tmp_path) == outcome(finished)


@pytest.mark.parametrize("algorithm", ["grpo", "llm-ppo", "dpo", "sft"])
def test_load_says_what_opens_a_language_model(algorithm, tmp_path):
    RunFolder.create(tmp_path, {"algorithm": algorithm}).close()
    with pytest.raises(UserError, match=r"holds a language model.*with transformers"):
        rl_engine.load(tmp_path)


def test_a_damaged_folder_is_named(finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    saved = read_config(run)
    with pytest.raises(UserError, match="without --eval-every"):
        rl_engine.load(run, best=True)
    for key in saved.keys() - {"native_env", "device", "id", "location", "files", "fingerprints"}:
        for others in ({k: v for k, v in saved.items() if k != key}, saved | {key: 0.35}):
            (run / "config.json").write_text(json.dumps(others))
            with pytest.raises(UserError):
                rl_engine.load(run)
    (run / "config.json").write_text(json.dumps(saved))
    (run / "policy.safetensors").write_bytes(b"torn")
    with pytest.raises(UserError, match="Resuming the run writes it again"):
        rl_engine.load(run)
    rl_engine.train("ppo", "CartPole-v1", out=run, resume=True)
    assert outcome(run) == outcome(finished)


@pytest.mark.parametrize(
    ("name", "env"), [(name, env) for name in PRESETS for env in PRESETS[name]]
)
def test_every_preset_applies_whole(name, env):
    assert over_preset(registry.find(name), env, {}).preset == PRESETS[name][env]
