"""Settings that depend on each other: their defaults, a preset's, and the warnings."""

import pytest
import torch

from rl_engine import algorithms, nn
from rl_engine.errors import UserError
from rl_engine.nn.values import Returns
from rl_engine.recipes._advice import advise, check_schedule
from rl_engine.recipes._setup import over_preset
from rl_engine.recipes.presets import PRESETS


@pytest.mark.parametrize(
    ("algorithm", "given", "warning"),
    [
        ("dqn", {"priority_alpha": 0.5}, "priority_alpha does nothing while prioritized is False"),
        ("dqn", {"priority_alpha": 0.5, "prioritized": True}, None),
        ("ppo", {"atoms": 9}, "atoms does nothing while value_head is scalar"),
        ("sac", {"noise_std": 0.3}, "noise_std does nothing while exploration is policy"),
        ("sac", {"noise_std": 0.3, "exploration": ("policy", "gaussian")}, None),
        ("dqn", {"steps": 1000}, "learning_starts is 1000 and steps only 1000"),
    ],
)
def test_settings_that_do_nothing_are_named(algorithm, given, warning, caplog):
    advise(over_preset(algorithm, None, given))
    assert warning in caplog.text if warning else not caplog.text


def test_an_actors_own_decay_counts():
    settings = over_preset("td3", None, {"steps": 200_000, "actor_schedule": "cosine"}).flat
    with pytest.raises(UserError, match="cosine schedule ends at 100,000"):
        check_schedule(settings, 100_000)


def test_no_preset_is_warned_of(caplog):
    for algorithm, table in PRESETS.items():
        for env in table:
            advise(over_preset(algorithm, env, {}))
    advise(over_preset("dqn", "CartPole-v1", {"exploration": "boltzmann"}))
    assert not caplog.text


def test_a_preset_does_not_change_what_a_flag_means():
    assert over_preset("td3", "Pendulum-v1", {"lr": 1e-4}).algorithm.actor_lr is None
    assert over_preset("dqn", "CartPole-v1", {"tau": 0.01}).algorithm._target_period == 1
    grid = {"value_head": "categorical", "value_range": (0.0, 100.0)}
    assert over_preset("dqn", "CartPole-v1", grid).env.reward_scale == 1
    assert over_preset("dqn", "CartPole-v1", {}).env.reward_scale == 0.1


def test_how_often_targets_move_follows_tau_and_the_policy_delay():
    configs = (
        algorithms.DQNConfig(),
        algorithms.DQNConfig(tau=0.01),
        algorithms.DQNConfig(tau=0.01, target_update_every=7),
        algorithms.TD3Config(),
        algorithms.TD3Config(policy_delay=3),
        algorithms.SACConfig(policy_delay=3),
        algorithms.SACConfig(tau=1.0),
    )
    assert [config._target_period for config in configs] == [250, 1, 7, 2, 3, 1, 250]


@pytest.mark.parametrize(("last", "warnings"), [(-100.0, 0), (-103.0, 1)])
def test_a_grid_too_narrow_for_the_returns_is_named_once(last, warnings, caplog):
    head = nn.ValueHead(nn.ValueConfig(value_head="categorical", atoms=3), 0.99)
    target = Returns(torch.tensor([0.0, last]).view(2, 1, 1))
    for _ in range(400):
        head.loss(torch.zeros(2, 1, 3), target)
    assert caplog.text.count("50% of the critic's targets lie outside value_range") == warnings
