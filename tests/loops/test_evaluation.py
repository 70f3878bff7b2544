import dataclasses
import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rl_engine
from rl_engine import envs
from rl_engine.errors import UserError
from rl_engine.loops import evaluate, record
from rl_engine.runs import seed_everything
from tests.loops import tasks


@pytest.fixture(scope="module")
def policy():
    settings = {"normalize_observations": True, "frame_stack": 2, "recurrent": "gru"}
    return rl_engine.train(
        "ppo", tasks.Drift, steps=64, num_envs=4, rollout_steps=8, reward_scale=7, **settings
    )


def by_hand(policy, env, seed):
    observation, rewards, over = env.reset(seed=seed)[0], [], False
    while not over:
        action = policy.act(observation[None], episode_starts=[not rewards])[0]
        observation, reward, terminated, truncated, _ = env.step(action)
        rewards.append(reward)
        over = terminated or truncated
    return rewards


@pytest.mark.parametrize("num_envs", [1, 3, 20])
def test_each_episode_is_the_one_that_its_seed_gives(policy, num_envs):
    policy.env_config = dataclasses.replace(policy.env_config, num_envs=num_envs)
    episodes = [by_hand(policy, tasks.Drift(), seed) for seed in range(40, 47)]
    result = evaluate(policy, tasks.Drift, episodes=7, seed=40)
    returns = [sum(rewards) for rewards in episodes]
    assert result.returns == pytest.approx(returns, abs=1e-3)
    assert result.lengths == [len(rewards) for rewards in episodes]
    assert (result.mean, result.std) == pytest.approx((np.mean(returns), np.std(returns)), 1e-4)
    assert result.cut_short == 0


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_env_gives_the_same_episodes(policy, mode):
    def vector():
        return gym.vector.SyncVectorEnv([tasks.Drift] * 3, autoreset_mode=mode)

    result, wanted = (evaluate(policy, env, episodes=5) for env in (vector, tasks.Drift))
    assert result.returns == pytest.approx(wanted.returns, abs=1e-3)
    assert result.lengths == wanted.lengths


def test_an_id_means_gymnasiums_own_env():
    policy = rl_engine.train("ppo", "CartPole-v1", steps=600)
    lengths = [len(by_hand(policy, gym.make("CartPole-v1"), seed)) for seed in range(5)]
    assert evaluate(policy, "CartPole-v1", episodes=5, seed=0).returns == lengths


def test_long_episodes_are_cut_short_and_counted(policy):
    whole = evaluate(policy, tasks.Drift, episodes=9).lengths
    result = evaluate(policy, tasks.Drift, episodes=9, max_steps=5)
    assert result.lengths == [min(length, 5) for length in whole]
    assert 0 < result.cut_short == sum(length > 5 for length in whole)


def test_drawn_actions_repeat_with_the_seed(policy):
    first, again, likeliest = (
        evaluate(policy, tasks.Drift, episodes=3, deterministic=mode)
        for mode in (False, False, True)
    )
    assert first == again != likeliest


def test_mistakes(policy):
    with pytest.raises(UserError, match="episodes must be at least 1"):
        evaluate(policy, tasks.Drift, episodes=0)
    with pytest.raises(UserError, match=r"observation space Box.*, and CartPole-v1 has Box"):
        evaluate(policy, "CartPole-v1")
    with pytest.raises(UserError, match=r"action space Box.*, and Pendulum-v1 has Box"):
        evaluate(policy, "Pendulum-v1")
    wrapped = envs.wrap(
        envs.make(tasks.Drift), envs.EnvConfig(normalize_observations=True), gamma=1
    )
    with pytest.raises(UserError, match="normalises"):
        evaluate(policy, wrapped)


class Dice(gym.Env):
    """Draws its one reward from all three global generators."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, masked=False):
        self.info = {"action_mask": np.int8([1, 1])} if masked else {}

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        reward = random.random() + np.random.random() + torch.rand(()).item()
        return np.zeros(1, np.float32), reward, True, False, self.info


def test_the_global_generators_follow_the_seed_and_then_go_back_to_the_caller(tmp_path):
    policy = rl_engine.train("a2c", Dice, steps=1, num_envs=1, quiet=True)
    seed_everything(5)
    wanted = Dice().step(0)[1]
    seed_everything(5)
    returns = [evaluate(policy, Dice, episodes=2, seed=seed).returns for seed in (1, 1, 2)]
    recorded = record(policy, Dice, tmp_path / "data", episodes=2, seed=1).returns
    assert returns[0] == returns[1] == recorded != returns[2]
    assert Dice().step(0)[1] == wanted


def test_a_policy_that_was_trained_with_masks_is_refused_an_env_without(tmp_path):
    settings = {"env_kwargs": {"masked": True}, "steps": 1, "quiet": True}
    policy = rl_engine.train("a2c", Dice, out=tmp_path / "run", **settings)
    with pytest.raises(UserError, match="gives no masks"):
        rl_engine.train("bc", lambda **_: Dice(), teacher=str(tmp_path / "run"), steps=1)
    for play in (evaluate, partial(record, out=tmp_path / "data")):
        with pytest.raises(UserError, match=r"with action masks, and env .* gives no masks"):
            play(policy, lambda masked: Dice())


def test_rewards_that_were_changed_for_learning_do_not_count():
    policy = rl_engine.train("a2c", Dice, steps=1, num_envs=1, quiet=True)
    env = envs.make(Dice)
    assert evaluate(policy, envs.ScaleRewards(env, 9)) == evaluate(policy, env)
