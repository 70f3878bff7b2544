"""Agents that were trained with action masks never act without them."""

import numpy as np
import pytest

import rl_engine
from rl_engine.errors import UserError
from rl_engine.loops import duel, evaluate
from tests.cooperative.test_payments import Paying


class Restricted(Paying):
    """Allows player a only action 1, through its info."""

    def reset(self, seed=None, options=None):
        super().reset()
        self.infos["a"] = {"action_mask": np.int8([0, 1])}


def test_acting_and_playing_without_them_are_refused():
    settings = {"steps": 4, "num_envs": 1, "rollout_steps": 4, "quiet": True}
    policy, seen = rl_engine.train("ippo", lambda: Restricted("both"), **settings), np.zeros(1)
    assert policy.act({"a": seen}, masks={"a": [0, 1]}) == {"a": 1}
    assert policy.act({"b": seen}, masks={"b": None})["b"] in (0, 1)
    for masks in (None, {"b": [1, 1]}):
        with pytest.raises(UserError, match="agent 'a' was trained with action masks"):
            policy.act({"a": seen, "b": seen}, masks=masks)
    for play in (evaluate, duel):
        with pytest.raises(UserError, match="gives no masks"):
            play(policy, lambda: Paying("both"))
