"""Self-play through the commands, and the twin that its preset steps."""

import dataclasses
import json
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import rl_engine
from rl_engine import envs
from rl_engine.cli import main
from rl_engine.errors import UserError
from rl_engine.loops import duel
from rl_engine.nested import named_leaves
from rl_engine.runs import read_metrics
from tests.league.games import Nim, Raid

TICTACTOE, NIM = "pettingzoo.classic.tictactoe_v3", "tests.league.games:Nim"
SMALL = {"hidden_sizes": (16,), "num_envs": 8, "rollout_steps": 8, "epochs": 1, "quiet": True}


def table_of(run):
    return json.loads((run / "league.json").read_text())


def test_the_twin_plays_as_pettingzoo_does_even_after_illegal_moves():
    configs = (
        envs.AgentEnvConfig(num_envs=8, native_env=native, global_state="none")
        for native in (True, False)
    )
    twin, real = (envs.make(TICTACTOE, config) for config in configs)
    assert (twin.native, real.native) == (True, False)
    steps, random, endings = (twin.reset(0), real.reset(0)), torch.Generator().manual_seed(0), set()
    for _ in range(90):
        ours, theirs = (named_leaves(step._asdict(), "") for step in steps)
        assert ours.keys() == theirs.keys()
        for name, x in theirs.items():
            assert x is ours[name] is None or torch.equal(ours[name], x), name
        endings |= {tuple(x) for x in steps[1].rewards[steps[1].ended].tolist()}
        chances = steps[1].action_masks["player"].flatten(0, 1) + 0.02
        actions = {"player": chances.multinomial(1, generator=random).view(8, 2)}
        steps = twin.step(actions), real.step(actions)
    assert endings == {(1, -1), (-1, 1), (0, 0), (-1, 0), (0, -1)}


@pytest.mark.slow
def test_every_command(tmp_path, capsys):
    run, config = tmp_path / "run", tmp_path / "nim.toml"
    config.write_text(
        '[[stages]]\nopponent = "random"\nwin_rate = 0.8\ngames = 50\nenv_kwargs = { pile = 3 }\n'
    )
    flags = "--scheme league --num-envs 16 --rollout-steps 16 --lr 0.01 --snapshot-every 500"
    flags += " --pool-size 4 --steps 2500 --eval-every 1000 --hidden-sizes 16 --minibatch-size 64"
    start = ["train", "self-play", "--env", NIM, "--config", str(config)]
    assert main([*start, *flags.split(), "--out", str(run)]) == 0
    assert main(["resume", str(run), "--steps", "3000"]) == 0
    lines = read_metrics(run)
    assert [line["step"] for line in lines] == list(range(1, 13))
    assert (lines[0]["stage"], lines[-1]["stage"], lines[-1]["pool_size"]) == (1, 2, 4)
    assert lines[0]["episode_length"] <= 3 < lines[-1]["episode_length"]
    assert lines[-1]["eval/illegal_moves"] == 0
    assert {"rating", "win_rate/pool_min", "rating/main_exploiter_0"} <= set().union(*lines)

    capsys.readouterr()
    assert main(["eval", str(run), "--episodes", "41", "--best", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    seats = [sum(report[f"{x}/player_{i}"] for x in ("wins", "draws", "losses")) for i in (0, 1)]
    assert seats == [21, 20]
    assert report["episode_return"] == pytest.approx((report["wins"] - report["losses"]) / 41)
    assert report["league"] == table_of(run)
    ratings = {x["name"]: x["rating"] for x in report["league"]["players"]}
    assert (ratings["random"], ratings["main_0"]) == (0, lines[-1]["rating"])
    assert main(["eval", str(run), "--episodes", "2", "--gif", str(tmp_path / "a.gif")]) == 0
    assert "against main_exploiter_0" in capsys.readouterr().out
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames >= 5

    (run / "league.json").write_text("{}")
    assert main(["eval", str(run)]) == 2
    assert "cannot read" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("extra", [{"recurrent": "gru"}, {"normalize_observations": True}])
def test_a_resumed_league_equals_an_uninterrupted_one(tmp_path, extra):
    stages = [{"opponent": "random", "win_rate": 0, "games": 5}]
    settings = {"scheme": "league", "snapshot_every": 64, "pool_size": 3, "stages": stages}
    settings |= SMALL | extra | {"preset": False}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    rl_engine.train("self-play", TICTACTOE, steps=512, out=whole, **settings)
    rl_engine.train("self-play", TICTACTOE, steps=320, out=parts, **settings)
    rl_engine.train("self-play", TICTACTOE, steps=512, out=parts, resume=True, quiet=True)
    assert any("exploiter_0@" in player["name"] for player in table_of(whole)["players"])
    for name in ("policy.safetensors", "pool.safetensors", "league.json"):
        assert (whole / name).read_bytes() == (parts / name).read_bytes()


def test_a_run_resumes_in_its_stages_env(tmp_path):
    stages = [{"env_kwargs": {"pile": pile}, "win_rate": pile - 1, "games": 9} for pile in (1, 2)]
    stages[1]["games"] = 10_000
    rl_engine.train("self-play", Nim, steps=128, out=tmp_path, stages=stages, **SMALL)
    rl_engine.train("self-play", Nim, steps=256, out=tmp_path, resume=True, quiet=True)
    lines = read_metrics(tmp_path)
    assert [line["stage"] for line in lines] == [2] * 4
    assert lines[0]["episode_length"] == 1 < lines[-1]["episode_length"] <= 2


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"most": 20}, "stage 2, .* gives agent 'player_0' the obs"),
        ({"heap": 1}, "stage 2, .*heap"),
    ],
)
def test_a_stage_that_cannot_be_played_is_refused_at_once(tmp_path, kwargs, message):
    with pytest.raises(UserError, match=message):
        rl_engine.train("self-play", Nim, out=tmp_path / "a", stages=[{}, {"env_kwargs": kwargs}])
    assert not (tmp_path / "a").exists()


@pytest.mark.slow
def test_both_sides_learn_with_different_spaces(tmp_path):
    settings = SMALL | {"steps": 2500, "num_envs": 16, "epochs": 4, "lr": 0.01, "gamma": 0.0}
    rl_engine.train("self-play", Raid, out=tmp_path, reward_scale=0.5, **settings)
    policy, signals = rl_engine.load(tmp_path), np.float32([[-1], [1]])
    actions = policy.act({"raider_1": signals, "guard_0": signals.repeat(2, 1)})
    assert actions["raider_1"].tolist() == [1, 2]
    assert actions["guard_0"] == pytest.approx(signals, abs=0.4)
    result = duel(policy, Raid, episodes=20).metrics
    assert result["wins/guard_0"] >= 7
    assert result["wins/raider_0+raider_1"] >= 7


def test_a_duel_counts_what_happened():
    policy = taking(3)
    with closing(envs.make(Nim, envs.EnvConfig(num_envs=7, env_kwargs={"pile": 3}))) as env:
        # It takes all that is left, so it loses only if the random player has begun with 3.
        result = duel(policy, env, episodes=300).metrics
    assert (result["wins/player_0"], result["draws"], result["illegal_moves"]) == (150, 0, 0)
    assert 35 < result["losses/player_1"] == result["losses"] < 65


def taking(count):
    """A policy for Nim that takes `count` whenever it may."""
    policy = rl_engine.train("self-play", Nim, steps=1, **SMALL)
    policy.actor["player"].tower.mlp.biases[-1].data.copy_(50 * torch.eye(3)[count - 1])
    return policy


@pytest.mark.parametrize("scripted", [False, True])
def test_a_duel_against_a_policy_or_a_script(scripted):
    opponent = "tests.league.games:takes_one" if scripted else taking(1)
    with closing(envs.make(Nim, envs.EnvConfig(num_envs=3, env_kwargs={"pile": 8}))) as env:
        games = duel(taking(3), env, episodes=5, opponent=opponent).games
    # 3 + 1 + 3 + 1 loses, and 1 + 3 + 1 + 3 wins.
    lost, won = ("player_0", 0, -1, 4, 0, False), ("player_1", 1, 1, 4, 0, False)
    assert games == [lost, won, lost, won, lost]


@pytest.mark.slow
def test_any_player_is_loaded_and_scored_against_any_other(tmp_path, capsys):
    def scored(*flags):
        capsys.readouterr()
        assert main(["eval", str(run), "--env", NIM, "--episodes", "30", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    def refused(*flags):
        assert main(["eval", str(run), "--env", NIM, *flags]) == 2
        return capsys.readouterr().err

    run, settings = tmp_path / "run", SMALL | {"scheme": "league", "snapshot_every": 64, "lr": 0.03}
    early = rl_engine.train("self-play", Nim, steps=128, out=tmp_path / "early", **settings)
    rl_engine.train("self-play", Nim, steps=256, out=run, **settings)
    names = {x["name"] for x in table_of(run)["players"]} - {"random"}
    weights = {name: rl_engine.load(run, player=name).actor.state_dict() for name in names}
    assert_close(weights["main_0@128"], early.actor.state_dict(), rtol=0, atol=0)
    assert_close(weights["main_0"], rl_engine.load(run).actor.state_dict(), rtol=0, atol=0)
    apart = ("main_0@0", "main_0@128", "main_0", "main_exploiter_0", "league_exploiter_0")
    assert len({sum(x.sum().item() for x in weights[name].values()) for name in apart}) == 5

    by_name = scored("--player", "main_0@0", "--opponent", "main_0@128")
    by_folder = scored("--player", "main_0@0", "--opponent", str(tmp_path / "early"))
    expected = duel(rl_engine.load(run, player="main_0@0"), Nim, episodes=30, opponent=early)
    for report in (by_name, by_folder):
        assert {key: report[key] for key in expected.metrics} == expected.metrics
    assert "as main_0@0 against main_0@128" in by_name["data"]
    assert scored("--opponent", "random") == scored()
    assert scored("--opponent", "tests.league.games:takes_one")["episode_return_std"] in (0, 1)

    assert "no player 'main_0@7'. It has league_exploiter_0," in refused("--player", "main_0@7")
    assert "not both" in refused("--player", "main_0", "--best")
    assert "its mask rules out" in refused("--opponent", "tests.league.games:takes_nine")
    rl_engine.train("self-play", Raid, steps=1, out=tmp_path / "raid", **SMALL)
    assert "the opponent does not fit" in refused("--opponent", str(tmp_path / "raid"))
    rl_engine.train("ppo", "CartPole-v1", steps=1, out=tmp_path / "ppo", preset=False, **SMALL)
    assert "a single agent's" in refused("--opponent", str(tmp_path / "ppo"))
    with pytest.raises(UserError, match="only self-play has several players"):
        rl_engine.load(tmp_path / "ppo", player="main_0")
    with pytest.raises(UserError, match="opponent must be a policy"):
        duel(early, Nim, opponent=3)


def test_a_script_sees_the_envs_own_observations(tmp_path):
    stages = [{"opponent": "tests.league.games:follows", "win_rate": 1, "games": 10_000}]
    settings = SMALL | {"frame_stack": 2, "normalize_observations": True, "stages": stages}
    rl_engine.train("self-play", Raid, steps=64, out=tmp_path, **settings)
    rl_engine.train("self-play", Raid, steps=192, out=tmp_path, resume=True, quiet=True)
    against = {x["name"]: x["against"] for x in table_of(tmp_path)["players"]}
    assert list(against["main_0"]) == [stages[0]["opponent"]]
    result = duel(rl_engine.load(tmp_path), Raid, episodes=6, opponent=stages[0]["opponent"])
    assert result.metrics["losses/raider_0+raider_1"] == 3  # A perfect guard cannot be matched.


def test_a_duel_notices_illegal_moves(monkeypatch):
    policy = rl_engine.train("self-play", TICTACTOE, steps=1, preset=False, **SMALL)
    corner = {"player": torch.zeros(8, 2, dtype=torch.int64)}
    monkeypatch.setattr(policy.actor, "decide", lambda *_, **__: (dict(corner), None))
    result = duel(policy, TICTACTOE, episodes=8).metrics
    assert result["illegal_moves"] == result["losses"] == 8
    policy.env_config = dataclasses.replace(policy.env_config, action_masks=False)
    policy.masked = ()
    assert "illegal_moves" not in duel(policy, TICTACTOE, episodes=8).metrics
