"""Each transform against worked numbers or a naive loop, on both back ends."""

import json
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from rl_engine import backends, envs
from rl_engine.envs import EnvConfig
from rl_engine.errors import UserError
from rl_engine.nested import apply
from rl_engine.runs import serialization
from tests.envs import toys
from tests.envs.batches import TensorCounter, assert_same, column, play

EVERYTHING = EnvConfig(
    num_envs=3,
    max_episode_steps=11,
    frame_stack=3,
    normalize_observations=True,
    observation_clip=1.5,
    normalize_rewards=True,
    reward_scale=0.35,
    reward_clip=0.4,
)


@pytest.fixture(params=["native", "torch"])
def backend(request):
    with backends.use(request.param):
        yield


def echoes(space, vector=False, rows=3):
    """With `vector`, every end is followed by a step that is not valid."""
    if vector:
        return envs.make(lambda: SyncVectorEnv([lambda: toys.Echo(space())] * rows))
    return envs.make(lambda: toys.Echo(space()), EnvConfig(num_envs=rows))


def through_files(state, folder):
    serialization.write(folder, state)
    return serialization.read(folder, copy=True)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("shape", [(), (2, 3), (259,)])
@pytest.mark.filterwarnings("ignore:.*Casting input")  # SyncVectorEnv gives a 0-d Box scalars
def test_observations_are_standardised_by_all_seen_so_far(backend, vector, shape):
    def space():
        return spaces.Box(1000, 1003, shape)

    raw = play(echoes(space, vector), 25)
    env, seen = envs.NormalizeObservations(echoes(space, vector), clip=1.5), []
    steps = play(env, 25)
    for step, plain in zip(steps, raw, strict=True):
        seen += list(plain.observations.double().numpy())
        mean, deviation = np.mean(seen, 0), np.sqrt(np.var(seen, 0) + 1e-8)
        for field in ("observations", "next_observations"):
            wanted = ((getattr(plain, field).numpy() - mean) / deviation).clip(-1.5, 1.5)
            assert (abs(getattr(step, field).numpy() - wanted) < 1e-4 / deviation).all()
    moments = env.moments["observations"]
    assert moments.count == 78
    np.testing.assert_allclose(moments.var, np.var(seen, 0), rtol=1e-10)


def test_a_restart_counts_only_the_new_observations(backend):
    env = envs.NormalizeObservations(TensorCounter(2))
    play(env, 2)
    env.restart(torch.tensor([True, False]))
    moments, seen = env.moments["observations"], [0, 0, 1, 1, 2, 2, 0]
    assert [moments.mean.item(), moments.var.item()] == pytest.approx([np.mean(seen), np.var(seen)])


def test_images_and_choices_are_not_standardised(backend):
    plain, env = echoes(toys.mixed_space), envs.NormalizeObservations(echoes(toys.mixed_space))
    ours, raw = env.reset(0).observations, plain.reset(0).observations
    assert ours.pop("turn").mean(0).abs().max() < 1e-5
    del raw["turn"]
    torch.testing.assert_close(ours, raw)
    assert env.observation_space["turn"] == spaces.Box(-10, 10, (2,))
    assert env.observation_space["image"] == plain.observation_space["image"]


IN_A_NEW_PROCESS = """
import pathlib, sys, gymnasium, torch
from rl_engine import envs
from rl_engine.runs import serialization
config = envs.EnvConfig(normalize_observations=True)
pipeline = envs.ObservationPipeline(gymnasium.spaces.Box(0, 100, (1,)), config)
pipeline.load_state_dict(serialization.read(pathlib.Path(sys.argv[1]), copy=True))
print(pipeline.normalize(torch.tensor([[14.0], [14.0]])).tolist())
"""


class Showing(TensorCounter):
    """Begins at 8 and 12, and then shows 14."""

    def reset(self, seed=None):
        return self._with(super().reset(), [8.0, 12.0])

    def step(self, actions):
        return self._with(super().step(actions), [14.0, 14.0])

    def _with(self, step, values):
        shown = torch.tensor(values)[:, None]
        return step._replace(observations=shown, next_observations=shown)


def test_the_normaliser_is_saved_and_evaluation_leaves_it_alone(backend, tmp_path):
    env, other = (envs.NormalizeObservations(Showing()) for _ in range(2))
    env.reset(0)
    other.load_state_dict(through_files(env.state_dict(), tmp_path))
    other.training = False
    assert column(play(other, 3)[1:], "observations") == pytest.approx([2, 2, 2], abs=1e-5)
    assert [x.item() for x in envs.pipeline_state(other).values()] == [10, 4]


@pytest.mark.slow
def test_the_normaliser_gives_the_same_in_a_new_process(tmp_path):
    env = envs.wrap(Showing(), EnvConfig(normalize_observations=True, reward_clip=1), gamma=0.9)
    env.reset(0)
    serialization.write(tmp_path, envs.pipeline_state(env))
    output = subprocess.check_output([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path])
    np.testing.assert_allclose(json.loads(output), [[2], [2]], atol=1e-5)


@pytest.mark.parametrize("vector", [False, True])
def test_rewards_are_divided_by_the_spread_of_the_returns(backend, vector):
    def make():
        return echoes(lambda: spaces.Discrete(2), vector)

    env, returns, seen = envs.NormalizeRewards(make(), gamma=0.9, clip=1.25), np.zeros(3), []
    for step, plain in zip(play(env, 40)[1:], play(make(), 40)[1:], strict=True):
        for row in range(3):
            if not vector or plain.valid[row]:
                returns[row] = 0.9 * returns[row] + plain.rewards[row].item()
                seen.append(returns[row])
            if plain.terminated[row]:
                returns[row] = 0
        wanted = (plain.rewards.numpy() / np.sqrt(np.var(seen) + 1e-8)).clip(-1.25, 1.25)
        np.testing.assert_allclose(step.rewards, wanted, atol=1e-5)
        assert step.raw_rewards.equal(plain.rewards)
    env.training = False
    play(env, 3)
    assert env.moments.count == len(seen)


def test_rewards_are_scaled_then_clipped_and_the_raw_ones_kept():
    env = envs.wrap(TensorCounter(), EnvConfig(reward_scale=2, reward_clip=1.5), gamma=0.9)
    steps = play(env, 3)
    assert column(steps, "rewards") == pytest.approx([0, 0.7, 1.4, 1.5])
    assert column(steps, "raw_rewards") == pytest.approx([0, 0.35, 0.7, 1.05])
    skipping = play(envs.FrameSkip(env, 2), 2)
    assert column(skipping, "rewards") == pytest.approx([0, 2.1, 1.5])
    assert column(skipping, "raw_rewards") == pytest.approx([0, 1.05, 1.05])


def test_a_stack_holds_one_episode_and_its_final_frame():
    steps = play(envs.FrameStack(TensorCounter(), 3), 4)
    assert column(steps, "observations") == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]
    assert column(steps, "next_observations")[3] == [1, 2, 3]
    assert column(steps, "observations", 1)[3] == [1, 2, 3]
    waiting = play(envs.FrameStack(envs.make(lambda: SyncVectorEnv([toys.Counter])), 2), 5)
    assert column(waiting, "observations") == [[0, 0], [0, 1], [1, 2], [2, 3], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("shape", "stacked", "join"),
    [
        ((), (3,), lambda x: x),
        ((5, 6), (3, 5, 6), lambda x: x),
        ((2, 5, 6), (6, 5, 6), np.concatenate),
        ((5, 6, 2), (5, 6, 6), lambda x: np.concatenate(x, -1)),
    ],
)
def test_stacked_images_hold_gymnasiums_frames(shape, stacked, join):
    def make():
        return toys.Echo(spaces.Box(0, 255, shape, np.uint8))

    ours = play(envs.FrameStack(envs.make(make), 3), 12)
    peer = envs.make(lambda: gymnasium.wrappers.FrameStackObservation(make(), 3))
    assert envs.FrameStack(envs.make(make), 3).observation_space == spaces.Box(
        0, 255, stacked, np.uint8
    )
    for step, theirs in zip(ours, play(peer, 12), strict=True):
        assert step.observations.dtype == torch.uint8
        for field in ("observations", "next_observations"):
            wanted = [join(frames) for frames in getattr(theirs, field).numpy()]
            np.testing.assert_array_equal(getattr(step, field), wanted)


def test_actions_are_rescaled_onto_lopsided_bounds():
    def space():
        box = spaces.Box(np.float32([2, -10]), np.float32([6, 0]))
        return spaces.Tuple([box, spaces.Discrete(3)])

    env = envs.RescaleActions(echoes(space))
    assert env.action_space == spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])
    env.reset(0)
    actions = {"0": torch.tensor([[0, 0], [0.5, -1], [-3, 3]]), "1": torch.tensor([2, 0, 1])}
    shown = apply(torch.Tensor.tolist, env.step(actions).next_observations)
    assert shown == {"0": [[4, -5], [5, -10], [2, 0]], "1": [2, 0, 1]}


@pytest.mark.parametrize("vector", [False, True])
def test_statistics_count_raw_rewards_and_real_steps(vector):
    makers = [toys.Counter, lambda: toys.Counter(4)]
    inner = envs.make(lambda: SyncVectorEnv(makers)) if vector else TensorCounter()
    env = envs.EpisodeStatistics(envs.ScaleRewards(inner, 100))
    play(env, 2)
    assert env.summary() == {"episodes": 0, "mean_return": None, "mean_length": None}
    play(env, 7)
    assert env.returns.tolist() == pytest.approx([2.1, 3.5])
    assert (env.lengths.tolist(), env.episodes.tolist()) == ([3, 4], [2, 1])
    wanted = {"episodes": 3, "mean_return": 7.7 / 3, "mean_length": 10 / 3}
    assert env.summary() == pytest.approx(wanted)


@pytest.mark.parametrize("saved_at", [0, 4, 9])
@pytest.mark.parametrize("transforms", ["native", "torch"])
def test_a_stack_of_transforms_resumes_bit_for_bit(saved_at, transforms, tmp_path):
    def make():
        inner = envs.FrameSkip(envs.StepLimit(envs.make("Pendulum-v1", EVERYTHING), 7), 2)
        with backends.use(transforms):
            wrapped = envs.wrap(envs.RescaleActions(inner), EVERYTHING, gamma=0.9)
        return envs.EpisodeStatistics(wrapped)

    env, other = make(), make()
    last = play(env, saved_at)[-1]
    state = env.state_dict()
    wanted = play(env, 20, last)
    got = play(other, 20, other.load_state_dict(through_files(state, tmp_path)))
    assert got[0].observations.equal(last.observations)
    assert_same(got[1:], wanted[1:])
    assert other.summary() == env.summary()


@pytest.mark.parametrize("vector", [False, True])
def test_the_pipeline_repeats_what_training_saw(backend, vector):
    env, plain = (
        envs.wrap(echoes(toys.mixed_space, vector), EVERYTHING, gamma=0.9),
        echoes(toys.mixed_space, vector),
    )
    play(env, 10, seed=7)
    pipeline = envs.ObservationPipeline(plain.observation_space, EVERYTHING)
    pipeline.load_state_dict(envs.pipeline_state(env))
    assert pipeline.observation_space == env.observation_space
    normalizer = env
    while not isinstance(normalizer, envs.NormalizeObservations):
        normalizer = normalizer.env
    normalizer.training, frames = False, None
    for step, raw in zip(play(env, 15), play(plain, 15), strict=True):
        frames = pipeline.stack(pipeline.normalize(raw.observations), frames, raw.starts)
        torch.testing.assert_close(frames, step.observations, rtol=0, atol=0)
    batch = gymnasium.vector.utils.batch_space(pipeline.observation_space, 3)
    assert batch.contains(envs.spaces.to_numpy(pipeline.observation_space, frames))


def test_a_default_config_adds_nothing():
    env = TensorCounter()
    assert envs.wrap(env, EnvConfig(), gamma=0.9) is env
    assert envs.pipeline_state(env) == {}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda env: envs.FrameStack(env, 0), "count must be an integer of at least 1, got 0"),
        (lambda env: envs.StepLimit(env, 2.5), "steps must be an integer"),
        (lambda env: envs.ScaleRewards(env, float("nan")), "scale must be a finite number"),
        (lambda env: envs.NormalizeRewards(env, 1.5), "gamma must be between 0 and 1"),
        (envs.RescaleActions, r"Discrete\(2\) has no Box"),
        (lambda _: envs.RescaleActions(echoes(lambda: spaces.Box(0, np.inf))), "is unbounded"),
        (
            lambda env: envs.FrameStack(env, 2).load_state_dict(env.state_dict()),
            "not that of an env under FrameStack",
        ),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(UserError, match=message):
        build(TensorCounter())


@pytest.mark.parametrize(("shape", "stacked"), [((8, 8, 17), (8, 8, 34)), ((17, 8, 8), (34, 8, 8))])
def test_a_board_with_more_planes_than_rows_is_stacked_by_its_planes(shape, stacked):
    pipeline = envs.ObservationPipeline(spaces.Box(0, 1, shape), envs.EnvConfig(frame_stack=2))
    assert pipeline.observation_space.shape == stacked
    assert pipeline.stack(torch.zeros(1, *shape)).shape[1:] == stacked
