"""What a run takes from the one that it starts from, beyond the actor."""

import dataclasses
import json
import shutil

import gymnasium
import pytest
import torch

import rl_engine
from rl_engine.errors import UserError
from rl_engine.loops import record
from rl_engine.recipes.saved import is_same_env
from rl_engine.runs import read_checkpoint, read_config
from tests.loops.tasks import Drift

SHORT = {"steps": 32, "num_envs": 2, "rollout_steps": 16, "hidden_sizes": (8,)}
LAKE = {"env_kwargs": {"is_slippery": False}, "max_episode_steps": 7, "gamma": 0.8}
LAKE |= {"reward_scale": 3.0, "reward_clip": 2.0}
REPLAYED = {"learning_starts": 8, "batch_size": 4, "updates_per_step": 0.25}


def train(name, env, out, **settings):
    """The run's settings and its last checkpoint."""
    replayed = REPLAYED if name in ("dqn", "ddpg", "td3", "sac") else {}
    rl_engine.train(name, env, out=out, **SHORT | replayed | settings)
    return read_config(out)["config"], read_checkpoint(out)[1]


def weights(state, *prefixes):
    learner = state["algorithm"].get("ppo", state["algorithm"])
    found = learner.get("network") or learner["networks"]
    return {key: x for key, x in found.items() if key.startswith(prefixes)}


def same(first, second):
    return first.keys() == second.keys() and all(x.equal(second[k]) for k, x in first.items())


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    out = tmp_path_factory.mktemp("lake")
    train("ppo", "FrozenLake-v1", out, quiet=True, **LAKE)
    return out


@pytest.mark.parametrize(("name", "preset"), [("ppo", True), ("a2c", False), ("sac", True)])
def test_the_task_carries_over_in_the_same_env(name, preset, lake, tmp_path, capsys):
    config, _ = train(name, "FrozenLake-v1", tmp_path, init_from=lake, preset=preset)
    config["env_kwargs"] = json.loads(config["env_kwargs"])
    assert {key: config[key] for key in LAKE} == LAKE
    printed = capsys.readouterr().out
    assert 'kept from it: env_kwargs {"is_slippery": false}, max_episode_steps 7' in printed
    assert "changed from it" not in printed


@pytest.mark.parametrize(
    ("given", "kwargs"),
    [
        ({"map_name": "4x4"}, {"is_slippery": False, "map_name": "4x4"}),
        ('{"is_slippery": true}', {"is_slippery": True}),
        ("{}", {}),
    ],
)
def test_what_is_given_wins_and_is_printed(given, kwargs, lake, tmp_path, capsys):
    settings = {"env_kwargs": given, "max_episode_steps": None, "lr": 0.5}
    config, _ = train("ppo", "FrozenLake-v1", tmp_path, init_from=lake, **settings)
    assert (json.loads(config["env_kwargs"]), config["gamma"]) == (kwargs, 0.8)
    assert (
        f'changed from it: env_kwargs {json.dumps(kwargs)} (was {{"is_slippery": false}}), '
        "max_episode_steps None (was 7), lr 0.5 (was 0.0003)\n"
    ) in capsys.readouterr().out


def test_another_env_has_its_own_task(lake, tmp_path, capsys):
    def own_lake():
        return gymnasium.make("FrozenLake-v1")

    config, _ = train("ppo", own_lake, tmp_path, init_from=lake)
    assert (config["env_kwargs"], config["max_episode_steps"], config["gamma"]) == (
        "{}",
        None,
        0.99,
    )
    printed = capsys.readouterr().out
    assert "changed from it: env own_lake (was FrozenLake-v1)" in printed
    assert "a new critic, since gamma has changed" in printed


@pytest.mark.parametrize(
    ("saved", "env", "expected"),
    [
        ("tasks.py:Drift", Drift, True),
        ("Drift", "/moved/tasks.py:Drift", True),
        ("tasks.py:make", "/moved/tasks.py:make", True),
        ("tasks.py:make", "other.py:make", False),
        ("tasks.py:make", "tasks:make", True),
        ("games.tasks:make", "/moved/tasks.py:make", True),
        ("games.tasks:make", "others.tasks:make", False),
        ("<lambda>", lambda: Drift(), False),
        ("Pendulum-v1", "gymnasium.envs:Pendulum", True),
        ("Hopper-v4", "Hopper-v5", False),
    ],
)
def test_envs_are_the_same_by_name(saved, env, expected):
    assert is_same_env({"env_name": saved}, env) == expected


def test_factories_in_memory_are_told_apart_by_what_they_hold(tmp_path):
    def factory(name, space):
        return lambda: gymnasium.make(name) if space else None

    space = gymnasium.spaces.Discrete(2)
    train("ppo", factory("CartPole-v1", space), tmp_path / "first", gamma=0.8)
    space.sample()
    for name, gamma in (("CartPole-v1", 0.8), ("CartPole-v0", 0.99)):
        config, _ = train(
            "ppo", factory(name, space), tmp_path / name, init_from=tmp_path / "first"
        )
        assert config["gamma"] == gamma


def test_a_file_is_the_same_env_as_its_module_but_not_as_a_namesake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')\n"
    (tmp_path / "other").mkdir()
    for file, text in (("poles.py", code), ("copied.py", code), ("other/poles.py", code + "x = 1")):
        (tmp_path / file).write_text(text)
    train("ppo", "poles.py:make", tmp_path / "run")
    saved = read_config(tmp_path / "run")
    (tmp_path / "poles.py").write_text(code + "edited = True")
    specs = ("poles:make", "./poles.py:make", "copied.py:make", "other/poles.py:make")
    assert [is_same_env(saved, x) for x in specs] == [True, True, True, False]


@pytest.mark.parametrize(
    ("source", "name", "settings", "parts"),
    [
        (
            "ppo",
            "ppo",
            {"value_head": "categorical", "atoms": 5, "reward_scale": 900.0},
            "critic value",
        ),
        ("a2c", "impala", {"critic": "shared"}, "actor"),
        ("ppo", "ppo", {"critic": "shared", "autoregressive": True}, "actor"),
        ("sac", "sac", {"critics": 3, "alpha": 0.3, "flow_layers": 1}, "actor critics log_alpha"),
        ("sac", "td3", {}, "critics"),
    ],
)
def test_the_critic_carries_over_with_its_units(source, name, settings, parts, tmp_path, capsys):
    settings = {"normalize_rewards": True, "lr": 0.01, **settings}
    _, first = train(source, "Pendulum-v1", tmp_path / "a", **settings)
    _, second = train(name, "Pendulum-v1", tmp_path / "b", init_from=tmp_path / "a", lr=0.0, seed=1)
    assert "its actor and its critic" in capsys.readouterr().out
    for part in parts.split():
        assert weights(first, part)
        if part == "value":  # The grid goes on widening.
            assert (
                weights(second, part)["value_head.stretch"]
                >= weights(first, part)["value_head.stretch"]
                > 1
            )
        else:
            assert same(weights(first, part), weights(second, part))

    def rewards_seen(state):
        while "NormalizeRewards" not in state:
            state = state["env"]
        return state["NormalizeRewards"]["count"]

    assert [rewards_seen(x["collector"]) for x in (first, second)] == [32, 64]


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize(
    ("given", "cause"),
    [({"reward_scale": 5.0}, "reward_scale has changed"), ({"keep_critic": False}, "keep_critic")],
)
def test_a_critic_in_other_units_is_new(critic, given, cause, tmp_path, capsys):
    _, first = train("ppo", "CartPole-v1", tmp_path / "a", critic=critic)
    start = {"init_from": tmp_path / "a", "critic": critic, "lr": 0.0}
    _, second = train("ppo", "CartPole-v1", tmp_path / "b", **start, **given)
    assert f"with a new critic, since {cause}" in capsys.readouterr().out
    name = "critic.mlp.bias1" if critic == "separate" else "actor.tower.mlp.bias1"
    assert weights(first, name)[name][-1] != 0
    assert weights(second, name)[name][-1] == 0


def test_without_a_checkpoint_the_actor_and_the_task_still_carry_over(lake, tmp_path, capsys):
    source = shutil.copytree(lake, tmp_path / "a", ignore=shutil.ignore_patterns("checkpoints"))
    config, state = train("ppo", "FrozenLake-v1", tmp_path / "b", init_from=source, lr=0.0)
    assert "new critic, since that run has no checkpoint" in capsys.readouterr().out
    assert config["max_episode_steps"] == 7
    assert same(weights(state, "actor"), weights(read_checkpoint(lake)[1], "actor"))


def test_the_sources_module_may_be_named_at_another_path(tmp_path):
    for name in ("theirs", "ours"):
        code = "import torch\ndef make():\n    return torch.nn.Linear(4, 3)\n"
        (tmp_path / f"{name}_net.py").write_text(code)
    _, first = train("ppo", "CartPole-v1", tmp_path / "a", module=f"{tmp_path}/theirs_net.py:make")
    (tmp_path / "theirs_net.py").unlink()
    start = {"init_from": tmp_path / "a", "module": f"{tmp_path}/ours_net.py:make", "lr": 0.0}
    _, second = train("ppo", "CartPole-v1", tmp_path / "b", **start)
    assert same(weights(first, "actor"), weights(second, "actor"))


def test_gail_goes_on_with_its_discriminator_and_a_clone_leaves_the_preset_alone(tmp_path):
    data = tmp_path / "data"
    record(rl_engine.train("ppo", "CartPole-v1", **SHORT), "CartPole-v1", data, episodes=2)
    _, first = train("gail", "CartPole-v1", tmp_path / "a", data=data)
    frozen = {"init_from": tmp_path / "a", "lr": 0.0, "discriminator_lr": 0.0, "seed": 1}
    _, second = train("gail", "CartPole-v1", tmp_path / "b", data=data, **frozen)
    assert same(weights(first, "critic"), weights(second, "critic"))
    torch.testing.assert_close(*(x["algorithm"]["discriminator"] for x in (first, second)))

    rl_engine.train("bc", data=data, steps=1, hidden_sizes=(8,), eval_every=0, out=tmp_path / "bc")
    config, _ = train("ppo", "CartPole-v1", tmp_path / "c", init_from=tmp_path / "bc")
    assert config["reward_scale"] == 0.1


def test_a_student_and_a_clone_keep_the_task_when_the_env_is_named_again(lake, tmp_path):
    def task(env, **settings):
        policy = rl_engine.train("bc", env, steps=1, eval_episodes=1, quiet=True, **settings)
        return json.loads(policy.env_config.env_kwargs), policy.env_config.max_episode_steps

    record(rl_engine.load(lake), "FrozenLake-v1", tmp_path / "data", episodes=2)
    for source in ({"teacher": lake}, {"data": tmp_path / "data"}):
        for env in (None, "FrozenLake-v1", "gymnasium:FrozenLake-v1"):
            assert task(env, **source) == ({"is_slippery": False}, 7)
        merged = task("FrozenLake-v1", env_kwargs={"map_name": "4x4"}, **source)
        assert merged == ({"is_slippery": False, "map_name": "4x4"}, 7)
        assert task("FrozenLake-v1", env_kwargs={}, max_episode_steps=9, **source) == ({}, 9)


def test_a_datasets_text_arguments_are_neither_run_nor_dropped(lake, tmp_path):
    policy, desc = rl_engine.load(lake), {"desc": ["SFFF", "FFFF", "FFFF", "FFFG"]}
    policy.env_config = dataclasses.replace(policy.env_config, env_kwargs=desc)
    record(policy, "FrozenLake-v1", tmp_path / "data", episodes=1)
    settings = {"data": tmp_path / "data", "steps": 1, "eval_every": 0}
    with pytest.raises(UserError, match=r"--env-kwargs '\{.desc"):
        rl_engine.train("bc", "FrozenLake-v1", **settings)
    clone = rl_engine.train("bc", "FrozenLake-v1", env_kwargs=desc, **settings)
    assert json.loads(clone.env_config.env_kwargs) == desc
