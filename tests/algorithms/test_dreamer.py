"""Dreamer's update, and its runs from their settings to what they leave."""

import itertools
import math
import signal

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch.testing import assert_close

import rl_engine
from rl_engine import cli, envs
from rl_engine.algorithms import Dreamer, DreamerConfig
from rl_engine.collect import Collector
from rl_engine.errors import UserError
from rl_engine.loops import evaluate, export_onnx
from rl_engine.nn import NonFiniteGradientError, world
from rl_engine.runs import read_metrics
from tests.loops import tasks
from tests.nn.test_world import constant, episodes
from tests.recipes.test_training import outcome

NETWORKS = {
    **{"hidden_size": 8, "memory_size": 6, "blocks": 2, "latents": 2, "classes": 3},
    **{"layers": 1, "channels": 1, "imagination_steps": 2},
}
SMALL = {
    **{"num_envs": 3, "batch_size": 3, "sequence_length": 4, "imagination_starts": 7},
    **{"steps": 60, "learning_starts": 15, "updates_per_step": 0.15, "log_every": 15},
    **{"buffer_size": 48, "preset": False, "quiet": True, **NETWORKS},
}
LN2 = math.log(2)


def worked(**settings):
    """Every state has a reward of 1, a value of 2, a slow value of 0, and goes on with 3 in 4."""
    settings = {"bins": 3, "bin_limit": math.log(5), "gamma": 0.8, "td_lambda": 0.5, **settings}
    dreamer = Dreamer(Box(0, 999, ()), Discrete(2), DreamerConfig(**NETWORKS, **settings))
    constant(dreamer.model.reward_head, [0, 0, LN2])
    constant(dreamer.model.continue_head, [math.log(3)])
    constant(dreamer.model.rssm.prior, [0] * 6)
    constant(dreamer.model.rssm.posterior, [0, 0, LN2] * 2)
    constant(dreamer.critic, [0, 0, 2 * LN2])
    constant(dreamer.policy.network, [0, 0])
    # The rows are 0, 1, 2 (an end), 100, 101 (a time limit), 200, 201 and 202.
    batch = {k: x for k, x in episodes([2, 1, 4], limited=[1]).items() if "masks" not in k}
    return dreamer, batch | {"actions": batch["actions"] % 2, "rewards": batch["rewards"] * 0 + 0.5}


def critic_loss(returns):
    """To a return from 0 to 4 and to the slow value, where the bins have 1, 1 and 4 in 6."""
    return 2 * math.log(6) - returns / 4 * math.log(4)


def test_the_losses_of_an_update_by_hand():
    dreamer, batch = worked(entropy_coef=0.25)
    metrics = dreamer.update(batch)
    # The discount is 0.6, so the returns are 1 + 0.6 * 2 last, and 1 + 0.3 * (2 + 2.2) first.
    first, last, live = 2.26, 2.2, 7 / 8
    actor = LN2 * ((first - 2 - 0.25) + 0.6 * (last - 2 - 0.25))
    assert metrics["actor_loss"] == pytest.approx(live * actor / 2, abs=1e-6)
    imagined = critic_loss(first) + 0.6 * critic_loss(last)
    assert metrics["critic_loss"] == pytest.approx(live * imagined / 2)
    # On replay an end stops the return, and a time limit or the sequence's end bootstraps it.
    cut = 0.5 + 0.8 * first
    real = [0.5 + 0.4 * (first + 0.5), 0.5, cut, 0.5 + 0.4 * (first + cut), cut]
    assert metrics["replay_critic_loss"] == pytest.approx(sum(map(critic_loss, real)) / 7)
    assert metrics["continue_loss"] == pytest.approx((2 * LN2 + 4 * math.log(4 / 3)) / 8)
    assert metrics["reward_loss"] == pytest.approx(5 * 1.875 * LN2 / 8)
    heads = sum(metrics[f"{name}_loss"] for name in ("observation", "reward", "continue"))
    assert metrics["model_loss"] == pytest.approx(heads + 1.1)  # The KL is below its floor.


def test_advantages_are_divided_by_the_spread_and_imagination_leaves_ends_out():
    dreamer, batch = worked(entropy_coef=0.0, imagination_starts=7)
    dreamer.normalizer.gap.fill_(10)
    metrics = dreamer.update(batch)
    assert metrics["return_scale"] == pytest.approx(9.9 + 0.01 * 0.06)
    assert metrics["actor_loss"] == pytest.approx(LN2 * 0.38 / 2 / 9.9006, rel=1e-4)


def test_each_part_moves_at_its_own_rate_and_the_slow_critic_follows():
    dreamer, batch = worked(lr=0.01, actor_lr=0.0, critic_lr=0.1, tau=0.25)
    parts = dreamer.model.continue_head, dreamer.policy.network, dreamer.critic
    before = [part.bias.detach().clone() for part in parts]
    dreamer.update(batch)
    moves = [(part.bias - old).abs().max().item() for part, old in zip(parts, before, strict=True)]
    assert moves == pytest.approx([0.01, 0, 0.1], rel=1e-3)
    assert_close(dreamer.slow_critic.bias, dreamer.critic.bias / 4)


def test_only_the_loss_on_replay_reaches_the_model_from_the_critic():
    def model_gradient(critic_scale, coef):
        dreamer, batch = worked(replay_critic_coef=coef)
        dreamer.critic.weight.data[0] = critic_scale
        dreamer.policy.network.weight.data[0] = critic_scale
        return dreamer.update(batch)["model_grad_norm"]

    assert model_gradient(0, 0.0) == model_gradient(1, 0.0) != model_gradient(1, 0.3)


def test_padding_teaches_nothing():
    def learned(filler):
        dreamer, batch = worked()
        batch["valid"] = torch.arange(7)[:, None] < 2
        for key in ("observations", "next_observations", "rewards"):
            batch[key][2:] = filler
        return dreamer.update(batch), dreamer.networks.state_dict()

    assert_close(learned(0), learned(3), rtol=0, atol=0)


def test_imagination_keeps_to_the_masks_that_the_model_predicts():
    dreamer, batch = worked()
    constant(dreamer.model.mask_head, [-1, 1])
    masks = torch.ones(7, 1, 2, dtype=torch.bool)
    assert dreamer.update(batch | {"action_masks": masks})["entropy"] == 0
    assert dreamer.update(batch)["entropy"] == pytest.approx(LN2, abs=0.01)


@pytest.mark.parametrize("key", ["observations", "rewards"])
def test_a_nan_is_named_and_reaches_no_weight(key):
    dreamer, batch = worked()
    with pytest.raises(NonFiniteGradientError, match=f"The {key} of the sample"):
        dreamer.update(batch | {key: batch[key] * math.nan})
    assert all(x.isfinite().all() for x in dreamer.networks.state_dict().values())


def test_acting_follows_an_episode_as_training_does():
    env = envs.make(tasks.Drift, envs.EnvConfig(num_envs=1))
    dreamer = Dreamer(env.observation_space, env.action_space, DreamerConfig(**NETWORKS))
    model, states = dreamer.model, []
    for parameter in model.rssm.posterior.parameters():  # so that no latent is left to chance
        parameter.data *= 1e3
    model.rssm.unimix = 0.0

    def act(step):
        actions = dreamer.act(step)
        states.append(dreamer.act.state_dict()["state"][0, :12])
        return actions

    batch = next(Collector(env, act, steps=25, seed=0))
    stream = world.as_stream(batch)
    followed = model.observe(stream, dreamer.policy.encode(stream.actions[:, 0])[:, None]).states
    acted_on = followed[~stream.terminated]
    assert stream.starts.sum() > 2
    assert_close(acted_on, torch.stack(states[: len(acted_on)]), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"eval_every": 30, "eval_episodes": 2, "schedule": "linear"}),
        ("Pendulum-v1", {"normalize_observations": True, "frame_stack": 2, "buffer_on": "disk"}),
        ("GridWorld-v0", {"bonus": "count", "rollout_steps": 2}),
    ],
)
def test_a_stopped_run_goes_on_bit_for_bit(env, settings, tmp_path, monkeypatch):
    settings = {**SMALL, "max_episode_steps": 7, "seed": 5, **settings}
    rl_engine.train("dreamer", env, out=tmp_path / "whole", **settings)
    update, calls = Dreamer.update, itertools.count(1)

    def interrupted(self, batch):
        if next(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return update(self, batch)

    monkeypatch.setattr(Dreamer, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rl_engine.train("dreamer", env, out=tmp_path / "parts", **settings)
    assert read_metrics(tmp_path / "parts")[-1]["env_steps"] < 60
    rl_engine.train("dreamer", env, out=tmp_path / "parts", resume=True, quiet=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("task", [tasks.Drift, tasks.Mixed, tasks.Pixels])
def test_every_kind_of_space_trains_loads_and_keeps_to_its_bounds_and_masks(task, tmp_path):
    trained = rl_engine.train("dreamer", task, out=tmp_path, **SMALL)
    assert ("mask_loss" in read_metrics(tmp_path)[-1]) == (task is tasks.Mixed)
    for deterministic in (True, False):
        scores = [
            evaluate(policy, task, episodes=3, deterministic=deterministic)
            for policy in (trained, rl_engine.load(tmp_path))
        ]
        assert scores[0] == scores[1]


def test_the_policy_remembers_until_an_episode_starts():
    policy = rl_engine.train("dreamer", "Pendulum-v1", **SMALL)
    seen = np.float32([[0.6, 0.8, -3]] * 2)
    first = policy.act(seen)
    second = policy.act(seen, episode_starts=[True, False])
    assert second[0] == first[0] != second[1]


def test_your_own_encoder_learns():
    encoder = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.BatchNorm1d(5))
    policy = rl_engine.train("dreamer", "CartPole-v1", module=encoder, **SMALL)
    trained = policy.actor.model.encoder.module
    assert not trained[0].weight.equal(encoder[0].weight)
    assert trained[1].num_batches_tracked == 6


def test_a_run_is_recorded_and_plotted(tmp_path):
    run = str(tmp_path / "run")
    flags = [f"--{k}={v}" for k, v in SMALL.items() if k not in ("preset", "quiet")]
    assert (
        cli.main(["train", "dreamer", "--env", f"{tasks.__file__}:Drift", "--out", run, *flags])
        == 0
    )
    assert cli.main(["eval", run, "--episodes", "2", "--gif", str(tmp_path / "a.gif")]) == 0
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF")
    assert cli.main(["plot", run]) == 0


@pytest.mark.slow
def test_an_exported_policy_carries_its_state(tmp_path):
    pytest.importorskip("onnxruntime")
    policy = rl_engine.train("dreamer", tasks.Mixed, **SMALL)
    ports = export_onnx(policy, tmp_path / "policy.onnx")  # which compares the two for 4 steps
    assert "next_state: float32 [batch, 26]" in ports["outputs"]


def test_the_papers_sizes():
    config = DreamerConfig(size="50m", latents=8)
    assert config._sizes == (512, 4096, 8, 32, 32, 3)
    assert (config.lr, DreamerConfig().lr) == (4e-5, 1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": 7}, r"blocks must be a divisor of memory_size \(256\)"),
        ({"size": "13m"}, "size must be one of"),
        ({"std_range": (0.5, 0.1)}, "std_range must be in order"),
        ({"sequence_length": 0}, "sequence_length must be at least 1"),
        ({"prioritized": True}, "dreamer has no setting 'prioritized'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        rl_engine.train("dreamer", "CartPole-v1", preset=False, **settings)


def test_rewards_beyond_the_bins_are_refused(monkeypatch):
    monkeypatch.setattr("rl_engine.nn.values._CHECK_EVERY", 2)
    rl_engine.train("dreamer", "CartPole-v1", reward_scale=500.0, **SMALL)
    with pytest.raises(UserError, match=r"outside the bins.*Raise bin_limit"):
        rl_engine.train("dreamer", "CartPole-v1", reward_scale=500.0, bin_limit=5.0, **SMALL)
