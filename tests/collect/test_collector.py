import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rl_engine import envs
from rl_engine.collect import Collector
from rl_engine.errors import UserError


class Count(gymnasium.Env):
    """Sees 0, 1, 2, 3 and is cut off. The reward is the action."""

    observation_space = spaces.Dict({"count": spaces.Box(0, 3, (1,))})
    action_space = spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"count": np.float32([0])}, {}

    def step(self, action):
        self.count += 1
        return {"count": np.float32([self.count])}, float(action), False, self.count == 3, {}


def two(source=Count, **settings):
    config = envs.EnvConfig(num_envs=2, **settings)
    return envs.wrap(envs.make(source, config), config, gamma=0.9)


def echo(step):
    return step.observations["count"][:, 0].long() + 1


@pytest.mark.parametrize("mode", AutoresetMode)
def test_only_real_transitions_count(mode):
    env = two(lambda: SyncVectorEnv([Count] * 2, autoreset_mode=mode), reward_scale=0.5)
    collector = Collector(env, echo, steps=5)
    seen = []
    for _, batch in zip(range(3), collector, strict=False):
        valid = batch.get("valid", torch.ones(5, 2, dtype=torch.bool))
        counts = [batch[key]["count"][..., 0] for key in ("observations", "next_observations")]
        rest = [batch[key] for key in ("actions", "rewards", "starts", "truncated")]
        seen += map(tuple, torch.stack(counts + rest, -1)[valid].tolist())
    assert set(seen) == {(0, 1, 1, 0.5, 1, 0), (1, 2, 2, 1, 0, 0), (2, 3, 3, 1.5, 0, 1)}
    assert collector.env_steps == len(seen)
    assert set(collector.episodes.recent_lengths) == {3}
    assert set(collector.episodes.recent_returns) == {6}  # before the scaling


def test_a_batch_is_a_copy_and_keeps_whatever_act_adds():
    reused = torch.zeros(2, dtype=torch.bfloat16)

    def act(step):
        assert not torch.is_grad_enabled()
        return {"actions": torch.ones(2, dtype=torch.int64), "notes": {"calls": reused.add_(1)}}

    collector = Collector(two("CartPole-v1"), act, steps=3, seed=4)
    first = next(collector)
    kept = first["observations"].clone()
    assert next(collector)["notes"]["calls"][:, 0].tolist() == [4, 5, 6]
    assert first["notes"]["calls"][:, 0].tolist() == [1, 2, 3]
    assert first["observations"].equal(kept)
    real = gymnasium.make("CartPole-v1")
    expected = [real.reset(seed=5)[0], real.step(1)[0], real.step(1)[0]]
    np.testing.assert_allclose(kept[:, 1], expected, atol=1e-6)


def test_an_env_that_cannot_be_restored_starts_its_episodes_anew():
    first, second = (Collector(two(), echo, steps=4) for _ in range(2))
    next(first)
    second.load_state_dict(first.state_dict())
    assert next(second)["starts"][0].all()
    assert (second.env_steps, second.episodes.episodes) == (16, 4)
    assert set(second.episodes.recent_returns) == {6}


def answers(*values):
    given = iter(values)
    return lambda step: next(given)


ONES = torch.ones(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (answers(np.ones(2)), r"an integer tensor \[2\], for 2 envs .* Discrete\(10\).*ndarray"),
        (answers(None), "act must return actions as .* got None"),
        (answers((ONES, ONES)), 'tuple. To keep more than the actions, return a dict with "act'),
        (answers({"action": ONES}), r"""a dict with no "actions", only \['action'\]"""),
        (answers(ONES[:1]), r"tensor \[2\].*got torch.int64 \[1\]"),
        (answers({"actions": ONES[:, None]}), r"tensor \[2\].*got torch.int64 \[2, 1\]"),
        (answers(ONES.float()), r"an integer tensor \[2\].*got torch.float32 \[2\]"),
        (answers(ONES.int(), ONES[:1]), r"tensor \[2\].*got torch.int64 \[1\]"),
        (answers({"actions": ONES, "values": 0.5}), "act's values must be a tensor of 2 rows"),
        (answers(ONES, ONES.float()), r"was torch.int64 \[2\], then torch.float32 \[2\]"),
        (answers({"actions": ONES}, {"actions": ONES, "late": ONES}), "had the keys"),
        (answers(*[{"actions": ONES, "rewards": ONES}] * 2), "'rewards', which is the env's"),
    ],
)
def test_what_act_gets_wrong_is_named(act, message):
    with pytest.raises(UserError, match=message):
        next(Collector(two(), act, steps=2))


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32])
def test_a_plain_method_may_give_actions_in_another_dtype(dtype, named, reuse):
    network = torch.nn.Linear(3, 1)

    def collector(cast):
        def act(step):
            actions = cast((network(step.observations) * 2).to(dtype))
            return {"actions": actions} if named else actions

        env = two("Pendulum-v1", native_env=False)
        return Collector(env, act, steps=3, seed=0, reuse=reuse)

    converting, exact = collector(lambda x: x), collector(torch.Tensor.float)
    for _ in range(2):
        torch.testing.assert_close(next(converting), next(exact), rtol=0, atol=0)


def test_a_missing_part_of_the_actions_is_named():
    class Parts(Count):
        action_space = spaces.Dict({"gear": spaces.Discrete(2), "turn": spaces.Box(-1, 1, (1,))})

    with pytest.raises(UserError, match=r"keys \['gear', 'turn'\]; got \['gear'\]"):
        next(Collector(two(Parts), answers({"gear": ONES}), steps=1))
    with pytest.raises(UserError, match=r"actions.turn as a float tensor \[2, 1\]"):
        next(Collector(two(Parts), answers({"gear": ONES, "turn": ONES}), steps=1))


def test_bad_arguments_are_named():
    with pytest.raises(UserError, match="act must be a function"):
        Collector(two(), None, steps=1)
    with pytest.raises(UserError, match="steps must be"):
        Collector(two(), echo, steps=0)
    with pytest.raises(UserError, match="batched env"):
        Collector(Count(), echo, steps=1)


@pytest.mark.parametrize("steps", [1, 4])
def test_a_reused_batch_holds_what_a_new_one_would(steps):
    fresh, reusing = (Collector(two(), echo, steps=steps, reuse=x) for x in (False, True))
    first = next(reusing)
    torch.testing.assert_close(first, next(fresh))
    for _ in range(7):
        assert next(reusing)["rewards"] is first["rewards"]
        torch.testing.assert_close(first, next(fresh))
    assert reusing.env_steps == 16 * steps
    assert reusing.episodes.recent_returns == [6] * (2 * (8 * steps // 3))
