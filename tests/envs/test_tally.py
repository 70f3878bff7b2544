import numpy as np
import pytest
import torch

from rl_engine.envs import EpisodeTally


def test_worked_numbers():
    tally = EpisodeTally(2)
    assert (tally.episodes, tally.mean_return, tally.mean_length) == (0, None, None)
    rewards = torch.tensor([[1.0, 10], [2, 20], [4, 40]])
    tally.update(rewards, torch.tensor([[0, 1], [1, 0], [0, 0]]).bool())
    tally.update(rewards[:1], torch.tensor([[1, 0]]).bool())
    assert (tally.recent_returns, tally.recent_lengths) == ([10, 3, 5], [1, 2, 2])
    assert (tally.episodes, tally.mean_return, tally.mean_length) == (3, 6, 5 / 3)
    tally.restart()
    tally.update(rewards[:1], torch.tensor([[0, 1]]).bool())
    assert tally.recent_returns[-1] == 10


@pytest.mark.parametrize("seed", range(12))
def test_it_counts_as_a_loop_does_across_rollouts_and_resumes(seed):
    generator = np.random.default_rng(seed)
    rows, chance = int(generator.integers(1, 9)), [0.02, 0.3, 1.0][seed % 3]
    tally, running, wanted = EpisodeTally(rows), np.zeros((rows, 2)), []
    for _ in range(8):
        shape = generator.integers(1, 12), rows
        rewards, ended = generator.normal(size=shape).astype("f"), generator.random(shape) < chance
        valid = generator.random(shape) < (0.8 if seed % 2 else 2)
        rewards[~valid] = np.nan
        for t, row in np.argwhere(valid):
            running[row] += rewards[t, row], 1
            if ended[t, row]:
                wanted.append(running[row].tolist())
                running[row] = 0
        given = [torch.tensor(x) for x in (rewards, ended, valid)]
        tally.update(*given[: 2 + seed % 2])
        assert given[1].tolist() == ended.tolist()
        state, tally = tally.state_dict(), EpisodeTally(rows)
        tally.load_state_dict(state)
        assert tally.episodes == len(wanted)
        assert tally.recent_returns == pytest.approx([x for x, _ in wanted[-20:]])
        assert tally.recent_lengths == [x for _, x in wanted[-20:]]


def test_a_transposed_rollout_is_refused():
    with pytest.raises(ValueError, match=r"\[T, 2\]; got \[2, 5\]"):
        EpisodeTally(2).update(torch.zeros(2, 5), torch.zeros(2, 5).bool())


@pytest.mark.parametrize("seed", range(6))
def test_a_report_covers_every_episode_since_the_last_and_at_least_twenty(seed):
    generator, tally, returns = np.random.default_rng(seed), EpisodeTally(5), []
    for _ in range(10):
        before = len(returns)
        for _ in range(generator.integers(4)):
            rewards = generator.integers(9, size=(generator.choice([1, 6]), 5))
            tally.update(torch.tensor(rewards), torch.ones(rewards.shape, dtype=torch.bool))
            returns += rewards.flatten().tolist()
            state, tally = tally.state_dict(), EpisodeTally(5)
            tally.load_state_dict(state)
        wanted = returns[-max(len(returns) - before, 20) :]
        assert tally.report() == (pytest.approx((np.mean(wanted), 1)) if wanted else (None, None))
