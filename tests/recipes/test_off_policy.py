"""Runs of the off-policy algorithms, from their settings to what they leave."""

import dataclasses
import signal

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rl_engine
from rl_engine import algorithms, cli
from rl_engine.errors import UserError
from rl_engine.loops import evaluate
from rl_engine.recipes import registry
from rl_engine.recipes.settings import sections
from rl_engine.runs import read_checkpoint, read_config, read_metrics
from tests.recipes.test_training import during_update, outcome

QUIET = {"preset": False, "quiet": True}
SMALL = {
    **{"num_envs": 3, "hidden_sizes": (16,), "batch_size": 8, "buffer_size": 120},
    **{"learning_starts": 30, "updates_per_step": 0.35, "log_every": 50, "steps": 300, **QUIET},
}


class Corridor(gymnasium.Env):
    """The only gain is at the far end. A step on costs a little, and the other action leads back
    to the start."""

    LENGTH = 16
    observation_space, action_space = Discrete(LENGTH + 1), Discrete(2)
    _ONWARD = np.random.default_rng(0).integers(2, size=LENGTH)

    def reset(self, *, seed=None, options=None):
        self.at = self.age = 0
        return 0, {}

    def step(self, action):
        onward = action == self._ONWARD[self.at]
        self.at = self.at + 1 if onward else 0
        self.age += 1
        arrived = self.at == self.LENGTH
        return (
            self.at,
            1.0 if arrived else -0.002 * onward,
            arrived,
            self.age >= 2 * self.LENGTH,
            {},
        )


class Clock(gymnasium.Env):
    """Shows how many steps it has taken, and fails at step `breaks`."""

    observation_space, action_space = Box(0, np.inf, (1,)), Discrete(2)

    def __init__(self, breaks=None):
        self.time, self.breaks = 0, breaks

    def reset(self, *, seed=None, options=None):
        return np.float32([self.time]), {}

    def step(self, action):
        self.time += 1
        assert self.time != self.breaks, "broken"
        return np.float32([self.time]), 0.0, False, False, {}


def train(algorithm, env, out, **settings):
    return rl_engine.train(algorithm, env, out=out, **SMALL | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", "CartPole-v1", {"prioritized": True, "n_step": 3, "eval_every": 70}),
        (
            "dqn",
            "GridWorld-v0",
            {"exploration": ["boltzmann", "parameter-noise"], "bonus": "count"},
        ),
        ("dqn", "Acrobot-v1", {"frame_stack": 3, "normalize_observations": True, "bonus": "rnd"}),
        ("ddpg", "Pendulum-v1", {"exploration": "ornstein-uhlenbeck", "buffer_on": "disk"}),
        ("td3", "Pendulum-v1", {"rollout_steps": 5, "discount_heads": 2, "schedule": "linear"}),
        ("sac", "Pendulum-v1", {"flow_layers": 1, "normalize_rewards": True}),
        ("sac", "CartPole-v1", {"value_head": "quantile", "atoms": 5}),
    ],
)
def test_a_stopped_run_goes_on_bit_for_bit(algorithm, env, settings, tmp_path, monkeypatch):
    settings = {"max_episode_steps": 23, "seed": 5, **settings}
    train(algorithm, env, tmp_path / "whole", **settings)
    during_update(monkeypatch, algorithm, 50, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, env, tmp_path / "parts", **settings)
    assert 170 < read_metrics(tmp_path / "parts")[-1]["env_steps"] < 220
    rl_engine.train(algorithm, env, out=tmp_path / "parts", resume=True, quiet=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_where_a_run_is_cut_and_how_it_is_watched_changes_nothing_learned(tmp_path):
    whole = train("dqn", "CartPole-v1", None)
    train("dqn", "CartPole-v1", tmp_path, steps=131, schedule_steps=300)
    changes = {"steps": 300, "log_every": 7, "buffer_on": "disk", "eval_every": 100}
    parts = train("dqn", "CartPole-v1", tmp_path, resume=True, **changes)
    torch.testing.assert_close(parts.actor.state_dict(), whole.actor.state_dict(), rtol=0, atol=0)
    assert read_metrics(tmp_path)[-1]["updates"] == int(270 * 0.35)


def test_the_steps_before_an_envs_fault_are_kept(tmp_path):
    with pytest.raises(UserError, match="broken"):
        train("dqn", lambda: Clock(breaks=25), tmp_path)
    assert read_checkpoint(tmp_path)[1]["collector"]["env_steps"] == 72
    train("dqn", Clock, tmp_path, resume=True)
    last = read_metrics(tmp_path)[-1]
    assert (last["env_steps"], last["updates"]) == (300, int(270 * 0.35))


def test_old_observations_are_standardised_by_the_newest_statistics(monkeypatch):
    samples, update = [], algorithms.DQN.update
    monkeypatch.setattr(algorithms.DQN, "update", lambda *x: samples.append(x[1]) or update(*x))
    settings = {"normalize_observations": True, "frame_stack": 2, "updates_per_step": 1}
    policy = train("dqn", Clock, None, num_envs=1, steps=100, batch_size=2000, **settings)
    times = np.arange(101)
    assert float(policy.pipeline.statistics[0].mean) == pytest.approx(50)
    stacks = torch.cat([samples[-1][key] for key in ("observations", "next_observations")], 1)
    found = (stacks.double() * times.std() + 50).round(decimals=3).unique(dim=0)
    assert found.tolist() == [[max(t - 1, 0), t, t, t + 1] for t in range(100)]


def test_a_buffer_that_cannot_fit_says_so_and_leaves_no_run(tmp_path):
    with pytest.raises(UserError, match=r"needs \d+\.\d GB of memory.*Lower buffer_size"):
        train("dqn", "GridWorld-v0", tmp_path / "run", buffer_size=2e9, steps=2e9)
    with pytest.raises(UserError, match="buffer_size must be below"):
        train("dqn", "GridWorld-v0", tmp_path / "run", buffer_size=1e19)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", "CartPole-v1", {"prioritized": True, "n_step": 3, "frame_stack": 2}),
        ("sac", "Pendulum-v1", {"buffer_on": "disk"}),
        ("dreamer", "CartPole-v1", {"size": "tiny", "sequence_length": 4, "imagination_steps": 2}),
        ("qmix", "mpe2.simple_spread_v4", {"sequence_length": 4}),
    ],
)
def test_a_run_takes_only_the_replay_that_it_can_fill(algorithm, env, settings, tmp_path):
    """No machine holds a million million steps, and the resumed run outgrows its first ring."""
    settings = {"num_envs": 2, "batch_size": 4, "learning_starts": 10, **QUIET, **settings}
    settings |= {"buffer_size": 10**12, "updates_per_step": 0.05, "schedule_steps": 120}
    whole = rl_engine.train(algorithm, env, steps=120, **settings)
    rl_engine.train(algorithm, env, steps=16, out=tmp_path, **settings)
    resumed = rl_engine.train(algorithm, out=tmp_path, resume=True, steps=120, quiet=True)
    torch.testing.assert_close(resumed.actor.state_dict(), whole.actor.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "algorithm", ["ppo", "a2c", "reinforce", "impala", "dqn", "ddpg", "td3", "sac"]
)
def test_no_two_sections_claim_one_flag(algorithm):
    kinds = sections(registry.find(algorithm)).values()
    names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    assert len(names) == len(set(names))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "flags"),
    [
        ("dqn", "GridWorld-v0", "--dueling --value-head categorical --exploration greedy policy"),
        ("sac", "Pendulum-v1", "--flow-layers 1 --exploration policy --exploration gaussian"),
    ],
)
def test_every_command_takes_such_a_run(algorithm, env, flags, tmp_path, capsys):
    run = str(tmp_path / "run")
    flags += " --steps 80 --learning-starts 4e1 --batch-size 8 --hidden-sizes 8 --no-preset"
    assert cli.main(["train", algorithm, "--env", env, "--out", run, *flags.split()]) == 0
    assert len(read_config(run)["config"]["exploration"]) == 2
    assert cli.main(["resume", run, "--steps", "120"]) == 0
    assert [(m["env_steps"], m["updates"]) for m in read_metrics(run)] == [(80, 40), (120, 80)]
    assert cli.main(["eval", run, "--episodes", "2", "--max-steps", "5"]) == 0
    assert cli.main(["export", run, str(tmp_path / "policy.onnx")]) == 0
    assert cli.main(["plot", run]) == 0
    assert "the policy at 120 steps, checked in onnxruntime" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("hindsight", "solves"), [("none", False), ("future", True)])
def test_hindsight_solves_bit_flipping(hindsight, solves):
    settings = {"env_kwargs": {"n_bits": 9}, "hidden_sizes": (128,), "lr": 3e-3, "gamma": 0.9}
    settings |= {"steps": 12_000, "num_envs": 16, "updates_per_step": 0.125, "batch_size": 128}
    policy = rl_engine.train(
        "dqn", "BitFlip-v0", hindsight=hindsight, target_update_every=50, **settings, **QUIET
    )
    won = np.mean(np.array(evaluate(policy, "BitFlip-v0", episodes=50).returns) > -9)
    assert won > 0.9 if solves else won < 0.3


CORRIDOR = {
    "dqn": {"lr": 3e-3, "updates_per_step": 0.25, "batch_size": 64, "target_update_every": 20},
    "ppo": {"lr": 3e-3, "rollout_steps": 32, "epochs": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", CORRIDOR)
@pytest.mark.parametrize("bonus", ["none", "count", "rnd"])
def test_a_bonus_finds_a_reward_that_chance_does_not(algorithm, bonus):
    settings = {"steps": 10_000, "gamma": 0.9, **CORRIDOR[algorithm], **QUIET}
    policy = rl_engine.train(algorithm, Corridor, bonus=bonus, **settings)
    assert evaluate(policy, Corridor, episodes=1).mean == pytest.approx(0.97 * (bonus != "none"))
