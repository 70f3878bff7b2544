"""Turn-based games that pay through `rewards`, through `last()`, or both."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

from tests.cooperative.test_envs import make, played

PAY = [{"a": 3, "b": 0}, {"a": 0, "b": 0}, {"a": 3, "b": -1}, {"a": 0.5, "b": 2}]


class Paying(AECEnv):
    """Four moves, which pay as in `PAY`, in the given `way`."""

    possible_agents = ("a", "b")

    def __init__(self, way):
        self.way = way

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.time = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards, self.owed = ({"a": 0, "b": 0} for _ in range(3))
        self.terminations, self.truncations = ({"a": False, "b": False} for _ in range(2))
        self.infos = {"a": {}, "b": {}}
        self.owed["a"] = 10  # before any move

    def last(self, observe=True):
        observation, reward, *rest = super().last(observe)
        own = self.owed[self.agent_selection]
        return observation, own if self.way == "own last" else reward, *rest

    def step(self, action):
        mover, way = self.agent_selection, self.way
        if self.terminations[mover]:
            return self._was_dead_step(action)
        pay, self.time = PAY[self.time], self.time + 1
        sums = self.owed if way == "own last" else self._cumulative_rewards
        if way != "never cleared":
            sums[mover] = 0
        for agent, reward in pay.items():
            if way != "rewards only":
                sums[agent] += reward
            if way in ("both", "rewards only", "never cleared") or (way == "stale" and reward):
                self.rewards[agent] = reward
            elif way == "mixed":
                self.rewards[agent] = reward if self.time == 3 else 0
        self.agent_selection = self.agents[self.time % 2]
        self.terminations = dict.fromkeys(self.agents, self.time == 4)


@pytest.mark.parametrize("way", ["both", "rewards only", "never cleared", "last only", "mixed"])
@pytest.mark.parametrize("limit", [None, 3])
def test_each_move_pays_what_the_game_says(way, limit):
    moves = [list(pay.values()) for pay in PAY[:limit]]
    batch, _ = played(make(lambda: Paying(way), max_episode_steps=limit), 2 * len(moves))
    assert batch["rewards"][:, 0].tolist() == moves * 2


@pytest.mark.parametrize("way", ["own last", "stale"])
def test_the_returns_are_those_of_pettingzoos_own_loop(way):
    game, wanted = Paying(way), {"a": 0, "b": 0}
    game.reset()
    for agent in game.agent_iter():
        _, reward, terminated, *_ = game.last()
        wanted[agent] += reward
        game.step(None if terminated else 0)
    batch, _ = played(make(lambda: Paying(way)), 4)
    assert (
        batch["rewards"].sum(0)[0].tolist()
        == list(wanted.values())
        == [16.5 if way == "own last" else 6.5, 1]
    )


class PayingOnce(Paying):
    """Gives a player 1 through `rewards` at its first move. If it `clears` the sums, each later
    move pays 1 through those alone. Either way, `last()` shows 1 every time."""

    def __init__(self, clears, one):
        super().__init__("both")
        self.clears, self.one = clears, one

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.time += 1
        self.rewards = {"a": 0, "b": 0, mover: self.one * (self.time <= 2)}
        if self.clears:
            self._cumulative_rewards[mover] = self.one * (self.time > 2)
        self._accumulate_rewards()
        self.agent_selection = self.agents[self.time % 2]
        self.terminations = dict.fromkeys(self.agents, self.time == 6)


@pytest.mark.parametrize("one", [1, 1.0, np.float32(1)])
@pytest.mark.parametrize(("clears", "wanted"), [(True, 3), (False, 1)])
def test_a_sum_that_is_paid_again_is_told_from_one_that_is_never_cleared(clears, wanted, one):
    batch, _ = played(make(lambda: PayingOnce(clears, one)), 12)
    assert batch["rewards"].sum(0)[0].tolist() == [2 * wanted] * 2
