"""The code of the quick start and the guides does what they say."""

import pytest

import rl_engine
from rl_engine.loops import evaluate
from rl_engine.runs import read_config, read_metrics
from tests.docs import pages

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, monkeypatch):
    return lambda page: pages.follow(page, tmp_path, monkeypatch)


def test_the_quick_start(follow, tmp_path):
    names = follow("index.md")
    assert len(read_metrics(tmp_path / "runs/sums")) == 12
    assert (tmp_path / "runs/sums/model/config.json").exists()
    assert read_metrics(tmp_path / "runs/pole")[-1]["episode_return"] >= 475
    assert names["action"] in (0, 1)
    assert read_config(tmp_path / "runs/mine")["algorithm"] == "ClippedDQN"


def test_the_training_loops(follow, tmp_path):
    names = follow("guides/first-loop.md")
    assert names["mean_return"] > 120
    assert [line["step"] for line in read_metrics(tmp_path / "runs/own")] == [1, 2, 3, 4, 5]
    assert names["head"].weight.grad.abs().sum() > 0


def test_the_custom_env_is_solved(follow):
    follow("guides/custom-env.md")
    assert max(evaluate(rl_engine.load("runs/corridor"), "corridor.py:Corridor").lengths) == 10


def test_the_custom_rewards_are_weighed_and_logged(follow, tmp_path):
    follow("guides/custom-reward.md")
    line = read_metrics(tmp_path / "runs/capitals")[-1]
    assert line["reward"] == pytest.approx(line["reward/correct"] + line["reward/brief"] / 2)
    assert line["characters"] == pytest.approx(-100 * line["reward/brief"])


def test_the_recurrent_policy_remembers(follow):
    assert follow("guides/recurrent.md")["returns"] == [1] * 20


def test_the_agents_take_turns(follow):
    assert follow("guides/multi-agent.md")["actions"] == {"robot_0": 0, "robot_1": 1}


def test_coming_from_trl(follow):
    metrics = follow("guides/from-trl.md")["metrics"]
    assert (metrics["step"], metrics["reward"] < 0) == (2, True)


def test_coming_from_sb3(follow):
    assert follow("guides/from-sb3.md")["result"].mean > 150
