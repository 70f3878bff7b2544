"""`episode_return` and `stop_at_return` cover every episode since the last line."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import rl_engine
from rl_engine import runs
from rl_engine.errors import UserError


class Streaky(gymnasium.Env):
    """Episodes of one step. Of every 50, the first 25 pay -3 and the others 1."""

    observation_space, action_space, played = Box(0, 1, (1,)), Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.played += 1
        return self.reset()[0], -3.0 if (self.played - 1) % 50 < 25 else 1.0, True, False, {}


class StreakyGame(ParallelEnv):
    """The same for two players."""

    possible_agents = ("red", "blue")

    def __init__(self):
        self.single = Streaky()

    def observation_space(self, agent):
        return Streaky.observation_space

    def action_space(self, agent):
        return Streaky.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return [dict.fromkeys(self.agents, x) for x in self.single.reset()]

    def step(self, actions):
        self.agents = []
        return [dict.fromkeys(self.possible_agents, x) for x in self.single.step(0)]


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("a2c", Streaky, {"rollout_steps": 50}),
        ("dqn", Streaky, {"log_every": 50}),
        ("ippo", StreakyGame, {"rollout_steps": 50}),
        ("vdn", StreakyGame, {"rollout_steps": 1, "log_every": 50}),
        ("self-play", StreakyGame, {"rollout_steps": 50}),
    ],
)
def test_a_lucky_streak_does_not_stop_a_run(algorithm, env, settings, tmp_path):
    settings = settings | {"num_envs": 1, "steps": 100, "out": tmp_path, "quiet": True}
    rl_engine.train(algorithm, env, stop_at_return=0, **settings)
    lines = runs.read_metrics(tmp_path)
    assert [line["env_steps"] for line in lines] == [50, 100]
    for line in lines:
        returns = [x for key, x in line.items() if key.startswith(("episode_return", "team_ret"))]
        assert returns == [-1] * (1 if env is Streaky else 3)


def test_a_reward_that_would_ruin_the_critics_normaliser_is_refused():
    class Glitching(StreakyGame):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards | ({"red": 1e30} if self.single.played == 9 else {}), *rest

    with pytest.raises(UserError, match=r"a return of 1e\+30.*--normalize-rewards"):
        rl_engine.train("mappo", Glitching, num_envs=1, rollout_steps=8, steps=16, quiet=True)


def test_an_offline_run_is_judged_by_its_whole_evaluation(tmp_path):
    data, out = tmp_path / "data", tmp_path / "run"
    teacher = rl_engine.train("a2c", Streaky, num_envs=1, steps=1, quiet=True)
    rl_engine.loops.record(teacher, Streaky, data, episodes=2)
    watching = {"eval_every": 2, "eval_episodes": 50, "log_every": 1, "stop_at_return": 0}
    rl_engine.train("bc", Streaky, data=[str(data)], num_envs=1, steps=4, out=out, **watching)
    assert [line["episode_return"] for line in runs.read_metrics(out)] == [None, -1, -1, -1]
