"""Settings that depend on each other: their defaults, a preset's, and the warnings."""

import pytest

from rl_engine import algorithms
from rl_engine.errors import UserError
from rl_engine.recipes import registry, settings
from rl_engine.recipes.presets import PRESETS
from rl_engine.recipes.settings import advise, check_schedule, resumed


def over_preset(name, env, given):
    return settings.over_preset(registry.find(name), env, given)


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
    chosen = over_preset("td3", None, {"steps": 200_000, "actor_schedule": "cosine"})
    with pytest.raises(UserError, match="cosine schedule ends at 100,000"):
        check_schedule(chosen, 100_000)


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


@pytest.mark.parametrize(("name", "env"), [("td3", "Pendulum-v1"), ("dreamer", "CartPole-v1")])
def test_a_presets_actor_lr_keeps_its_ratio_to_a_new_lr_on_resuming(name, env):
    def rates(setup):
        return pytest.approx((setup.algorithm.lr, setup.algorithm.actor_lr))

    first = over_preset(name, env, {})
    assert rates(resumed(first, first.preset, {"steps": 10**6, "lr": 3e-3})) == (3e-3, 1e-3)
    second = resumed(first, first.preset, {"lr": 6e-4})
    assert rates(second) == (6e-4, 2e-4)
    assert rates(resumed(second, second.preset, {"lr": 3e-5})) == (3e-5, 1e-5)
    own = resumed(first, first.preset, {"actor_lr": 0.5})
    assert rates(resumed(own, own.preset, {"lr": 6e-4})) == (6e-4, 0.5)


@pytest.mark.parametrize("given", [{"gamma": 0.999}, {"reward_scale": 50.0}, {"frame_skip": 4}])
def test_dreamers_narrow_preset_grid_gives_way_to_larger_returns(given):
    assert over_preset("dreamer", "CartPole-v1", {}).algorithm.bin_limit == 6
    config = over_preset("dreamer", "CartPole-v1", given).algorithm
    assert (config.bins, config.bin_limit) == (101, 20)
