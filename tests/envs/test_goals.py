from contextlib import ExitStack, closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from rl_engine import envs
from rl_engine.envs.bit_flip import BitFlip
from rl_engine.envs.goals import goal_rewards
from rl_engine.errors import UserError

ACHIEVED, DESIRED = torch.tensor([[0, 1], [1, 1], [0, 0]]), torch.tensor([[0, 1], [0, 1], [1, 1]])


def judged(source, **settings):
    config = envs.EnvConfig(num_envs=2, **settings)
    with ExitStack() as stack:
        env = stack.enter_context(closing(envs.make(source, config)))
        return goal_rewards(env, source, config, stack)(ACHIEVED, DESIRED)


def changed(**methods):
    return lambda: type("Changed", (BitFlip,), methods)(2)


def test_bit_flipping_by_its_rules():
    env = gymnasium.make("BitFlip-v0")
    check_env(env.unwrapped)
    seen, _ = env.reset(seed=0)
    wrong = np.flatnonzero(seen["observation"] != seen["desired_goal"])
    steps = [env.step(bit) for bit in wrong]
    assert [step[1:4] for step in steps] == [(-1, False, False)] * (len(wrong) - 1) + [(0, 1, 0)]
    assert steps[-1][0]["achieved_goal"].tolist() == seen["desired_goal"].tolist()
    env.reset(seed=0)
    assert [env.step(0)[3] for _ in range(15)] == [False] * 14 + [True]


def test_no_episode_begins_at_its_goal():
    firsts = [BitFlip(1).reset(seed=seed)[0] for seed in range(20)]
    assert {(x["observation"][0], x["desired_goal"][0]) for x in firsts} == {(0, 1), (1, 0)}


class Batched(envs.Transform):
    def compute_reward(self, achieved, desired, info):
        return -achieved.ne(desired).any(1).float()

    def compute_terminated(self, achieved, desired, info):
        return achieved.eq(desired).all(1)


@pytest.mark.parametrize(
    "source",
    [
        lambda: BitFlip(2),
        lambda: gymnasium.make_vec("BitFlip-v0", 2, n_bits=2),
        lambda: Batched(envs.make(lambda: BitFlip(2))),
    ],
)
def test_every_kind_of_env_is_asked_and_its_rewards_are_scaled(source):
    rewards, ended = judged(source, reward_scale=0.35, max_episode_steps=9)
    assert rewards.tolist() == pytest.approx([0, -0.35, -0.35])
    assert ended.tolist() == [True, False, False]


def test_a_reward_may_use_what_a_reset_sets():
    def reset(self, **arguments):
        self.cost = 3
        return BitFlip.reset(self, **arguments)

    late = changed(reset=reset, compute_reward=lambda self, a, b, _: -self.cost * (a != b).any(-1))
    assert judged(late)[0].tolist() == [0, -3, -3]


def test_an_env_need_not_say_where_it_would_end():
    counted = changed(
        compute_reward=lambda self, a, b, info: -abs(a - b).sum(-1), compute_terminated=None
    )
    assert judged(counted, reward_clip=1.5).tolist() == [0, -1, -1.5]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("CartPole-v1", {}, "Dict observation with achieved_goal and desired_goal"),
        ("BitFlip-v0", {"frame_skip": 2}, "cannot be used with frame_skip"),
        ("BitFlip-v0", {"normalize_rewards": True}, "cannot be used with normalize_rewards"),
        ("BitFlip-v0", {"env_kwargs": {"n_bits": 0}}, "n_bits must be a whole number"),
        (changed(compute_reward=None), {}, "needs a compute_reward"),
        (changed(compute_reward=lambda *_: -1.0), {}, r"must take a batch.*shape \[\]"),
        (changed(compute_reward=lambda *x: x[3]["speed"]), {}, "empty info, raised KeyError"),
    ],
)
def test_what_hindsight_cannot_work_with_is_named(source, settings, message):
    with pytest.raises(UserError, match=message):
        judged(source, **settings)
