"""Whole runs on small games whose right values are known."""

import numpy as np
import pytest
import torch

import rl_engine
from tests.cooperative.games import Recall, Signal, TwoStep

QUICK = {"num_envs": 32, "lr": 0.01, "schedule": "linear", "quiet": True}
REPLAYED = {**QUICK, "rollout_steps": 2, "learning_starts": 200, "target_update_every": 20}


def payoff(policy, game, seed=0):
    """Of one episode, played as a user would."""
    (seen, _), total = game.reset(seed=seed), 0.0
    while game.agents:
        seen, rewards, *_ = game.step(policy.act(seen, episode_starts=game.time == 0))
        total += np.mean(list(rewards.values()))
    return total


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("vdn", 7), ("qmix", 8)])
@pytest.mark.slow
def test_the_two_step_game(name, expected):
    """As in the QMIX paper: every action is random, and the targets are of one step."""
    paper = {"final_epsilon": None, "td_lambda": 0.0, "recurrent": "none", "last_action": False}
    settings = {"steps": 8000, "sequence_length": 2, "batch_size": 64, **paper, **REPLAYED}
    policy = rl_engine.train(name, TwoStep, **settings)
    assert payoff(policy, TwoStep()) == expected

    seen = {"agent": torch.eye(3)[:, None].expand(3, 2, 3)}
    with torch.no_grad():
        values = policy.actor.step(seen, None, policy.actor.blank_state(3))[0]
    assert values[2].argmax(1).tolist() == [1, 1]
    if name == "vdn":
        # The sum that is nearest to [[0, 1], [1, 8]] tops out at 6.5, so the safe 7 looks better.
        nearest = [[[6.93, 6.93], [6.435, 6.435]], [[7, 7], [7, 7]], [[-1.5, 2.5], [2.5, 6.5]]]
        sums = values[:, 0, :, None] + values[:, 1, None]
        torch.testing.assert_close(sums, torch.tensor(nearest), atol=0.3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "memory", "best"),
    [("vdn", {}, True), ("qmix", {"burn_in": 1}, True), ("qmix", {"recurrent": "none"}, False)],
)
@pytest.mark.slow
def test_only_agents_with_a_memory_recall_what_they_saw(name, memory, best):
    sizes = {"hidden_sizes": (16,), "memory_size": 16, "sequence_length": 4, "last_action": False}
    policy = rl_engine.train(name, Recall, steps=5000, **sizes, **memory, **REPLAYED)
    mean = np.mean([payoff(policy, Recall(), seed) for seed in range(30)])
    assert mean == 1 if best else mean < 0.5


@pytest.mark.slow
def test_mat_acts_on_what_another_agent_sees():
    sizes = {"embedding_size": 16, "rollout_steps": 4, "minibatch_size": 64, "epochs": 2}
    policy = rl_engine.train("mat", Signal, steps=2000, log_std_init=-1.5, **sizes, **QUICK)
    sides = np.float32([[-1], [1]])
    moves = policy.act({"speaker": sides, "mover": 0 * sides})["mover"]
    assert moves == pytest.approx(4 + sides, abs=0.3)
