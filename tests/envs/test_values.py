"""Values that would ruin a run: those that their dtype cannot hold, and outliers."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rl_engine import algorithms, backends, envs
from rl_engine.envs.transforms.moments import Moments
from rl_engine.errors import UserError
from rl_engine.loops import Policy
from tests.envs.batches import TensorCounter, play


class Fixed(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, space, value):
        self.observation_space, self.value = spaces.Dict(part=space), value

    def reset(self, *, seed=None, options=None):
        return {"part": self.value}, {}


class FixedTensors(TensorCounter):
    def __init__(self, space, value):
        super().__init__()
        self.observation_space, self.value = spaces.Dict(part=space), value

    def reset(self, seed=None):
        shown = {"part": torch.from_numpy(np.stack([self.value] * 2))}
        return super().reset()._replace(observations=shown, next_observations=shown)


def act(space, value):
    whole = spaces.Dict(part=space)
    policy = Policy(algorithms.A2C(whole, Fixed.action_space).actor, whole, Fixed.action_space)
    return policy.act({"part": value[None]})


ROUTES = {
    "copies": lambda *x: envs.make(lambda: Fixed(*x)).reset(0),
    "vector": lambda *x: envs.make(lambda: SyncVectorEnv([lambda: Fixed(*x)])).reset(0),
    "tensors": lambda *x: envs.make(lambda: FixedTensors(*x)).reset(0),
    "policy": act,
}


def box(dtype, high=1):
    return spaces.Box(0, high, (1,), dtype)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("space", "value"),
    [
        (box(np.uint8), np.int64([300])),
        (box(np.uint8), np.int8([-1])),
        (box(np.uint8), np.float32([256])),
        (box(np.int8), np.int16([128])),
        (box(np.int32), np.float32([0.5])),
        (box(np.int64), np.float64([2.0**63])),
        (box(bool), np.int64([2])),
        (box(np.float16), np.float32([1e5])),
        (spaces.MultiBinary(1), np.int64([257])),
        (spaces.MultiDiscrete([3], start=[-1]), np.uint64([2**64 - 1])),
        (spaces.Discrete(3), np.array(3)),
    ],
)
def test_an_observation_that_its_dtype_cannot_hold_is_refused(route, space, value):
    with pytest.raises(UserError, match=r"cannot hold|fractions|outside|Cannot cast"):
        ROUTES[route](space, value)


@pytest.mark.parametrize("route", ["copies", "tensors"])
@pytest.mark.parametrize(
    ("space", "value"),
    [
        (box(np.uint8), np.int64([255])),
        (box(np.int8), np.float64([-128])),
        (box(np.float32), np.float64([0.1])),
        (box(np.float64), np.float64([1e-50])),
        (box(np.int64), np.int64([2**40 + 1])),
    ],
)
def test_rounding_and_values_beyond_the_bounds_pass(route, space, value):
    assert ROUTES[route](space, value).observations["part"][0].item() == np.float32(value[0])


class Glitching(TensorCounter):
    """Gives noise as observations and rewards, with `value` at step `when` in the first `rows`."""

    def __init__(self, num_envs, value=None, when=0, rows=1):
        super().__init__(num_envs)
        self.glitch, self.time = (value, when, rows), -1
        self.random = torch.Generator().manual_seed(0)

    def _report(self):
        self.time += 1
        noise, (value, when, rows) = torch.randn(self.num_envs, generator=self.random), self.glitch
        if value is not None and self.time == when:
            noise[:rows] = value
        shown, never = noise[:, None], self.never
        return envs.Step(shown, never | (self.time == 0), noise, never, never, shown)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("value", [1e30, -3e38, 1e6])
@pytest.mark.parametrize(("num_envs", "rows"), [(1, 1), (4, 1), (4, 4)])
def test_one_outlier_leaves_the_normalisers_their_scale(backend, value, num_envs, rows):
    def last_steps(*glitch):
        config = envs.EnvConfig(normalize_observations=True, normalize_rewards=True)
        with backends.use(backend):
            steps = play(envs.wrap(Glitching(num_envs, *glitch), config, gamma=0.5), 120)
        assert all(x.observations.abs().max() <= 10 >= x.rewards.abs().max() for x in steps[1:])
        return torch.stack([torch.stack([x.observations[:, 0], x.rewards]) for x in steps[-10:]])

    clean = last_steps().std((0, 2))
    for when in (0, 1, 2, 3, 100):
        ratios = last_steps(value, when, rows).std((0, 2)) / clean
        assert ((ratios > 0.5) & (ratios < 1.2)).all(), when


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e12])
def test_ordinary_values_of_any_size_all_count(scale):
    values = np.random.default_rng(0).standard_cauchy((50, 4, 3)) * scale
    values[0] = values[:, :, 2] = 0
    values[30, 1, 2] = 5000  # a rare event
    moments = Moments((3,), torch.device("cpu"))
    for batch in values:
        moments.update(torch.from_numpy(batch))
    np.testing.assert_allclose(moments.var, values.reshape(-1, 3).var(0), rtol=1e-9)


def test_an_outlier_in_the_only_batch_is_found_by_the_other_rows():
    values, moments = torch.linspace(-1, 1, 200), Moments((), torch.device("cpu"))
    values[7] = 1e30
    moments.update(values)
    assert moments.var.item() == pytest.approx(1 / 3, rel=0.02)


def test_a_lasting_change_of_scale_is_followed():
    moments, random = Moments((), torch.device("cpu")), torch.Generator().manual_seed(0)
    for scale in [1.0] * 50 + [1e8] * 100:
        moments.update(scale * torch.randn(8, generator=random))
    assert 0.5e8 < moments.var.sqrt() < 1e8


def normalised(backend, *glitch, steps=55):
    with backends.use(backend):
        env = envs.NormalizeObservations(Glitching(*glitch))
        play(env, steps)
    return env


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("value", [1e3, -2e4])
@pytest.mark.parametrize(("num_envs", "rows"), [(1, 1), (8, 8), (32, 1)])
def test_one_spike_leaves_observations_their_scale(backend, value, num_envs, rows):
    for when in (0, 1, 2, 3, 50):
        env = normalised(backend, num_envs, value, when, rows)
        assert 0.5 < env.moments["observations"].var < 10, when  # untamed, over 500


class Showing(TensorCounter):
    """Gives the rows of `values` as its observations, from number `time` on."""

    def __init__(self, values, time=0):
        super().__init__(values.shape[1])
        self.values, self.time = values, time - 1

    def _report(self):
        self.time += 1
        shown, never = self.values[self.time, :, None], self.never
        return envs.Step(shown, ~never, never.float(), never, never, shown)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("noise", "left_out"), [(0.0, 0), (0.1, 3)])
def test_a_sparse_feature_is_tracked_also_across_a_resume(backend, noise, left_out):
    values = noise * torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    values[20::20, 1] = 5000
    with backends.use(backend):
        first, resumed = (envs.NormalizeObservations(Showing(values, at)) for at in (0, 50))
        play(first, 49)
        resumed.load(first.save())
        play(resumed, 149)
    values[20 : 20 * left_out + 1 : 20, 1] = 0
    wanted = values.double().var(correction=0).item()
    assert resumed.moments["observations"].var.item() == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("at_first", [0.0, 2.0])
def test_a_contact_force_that_is_slight_at_first_counts_in_full(backend, at_first):
    values = torch.zeros(40, 4)
    values[1:5] = at_first
    values[10, 0], values[11, 0] = 0.5, 3000
    with backends.use(backend):
        env = envs.NormalizeObservations(Showing(values))
        play(env, 39)
    wanted = values.double().var(correction=0).item()
    assert env.moments["observations"].var.item() == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize("episode", range(4))
def test_a_spike_in_any_episode_of_a_dataset_is_left_out(episode):
    values = torch.linspace(-1, 1, 200).repeat(4, 1)
    values[episode, 50] = 1e3
    moments = Moments((), torch.device("cpu"), spikes=True)
    for rows in values:
        moments.update(rows)
    assert moments.var.item() == pytest.approx(1 / 3, rel=0.15)
