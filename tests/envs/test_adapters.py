"""Gymnasium envs, vector envs and tensor envs all give the same steps."""

import functools
from contextlib import closing

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from rl_engine import envs
from rl_engine.envs import EnvConfig
from rl_engine.errors import UserError
from rl_engine.nested import apply
from tests.envs import toys
from tests.envs.batches import TensorCounter, TensorVector, assert_same, column, episodes, play

MODES = {mode.name: mode for mode in AutoresetMode}


def batch(kind, makers, **settings):
    """`makers` as a list of envs, or as a SyncVectorEnv in the mode `kind`."""
    if kind == "list":
        waiting = iter(makers)
        return envs.make(lambda: next(waiting)(), EnvConfig(num_envs=len(makers), **settings))
    return envs.make(
        lambda: SyncVectorEnv(makers, autoreset_mode=MODES[kind]), EnvConfig(**settings)
    )


def counters(kind, **settings):
    """Two rows that count to 3 and to 4."""
    makers = [functools.partial(toys.Counter, length) for length in (3, 4)]
    family, _, mode = kind.rpartition(" ")
    if kind == "protocol":
        return envs.make(TensorCounter, EnvConfig(num_envs=2, **settings))
    if family == "tensor":
        return envs.make(lambda: TensorVector(MODES[mode]), EnvConfig(**settings))
    if family == "async":
        factory = functools.partial(AsyncVectorEnv, makers, autoreset_mode=MODES[mode])
        return envs.make(factory, EnvConfig(**settings))
    return batch(kind, makers, **settings)


PLAIN = ["list", *MODES]
RESTARTING = [*PLAIN, "protocol", "tensor DISABLED", "async NEXT_STEP"]
ALL = [*RESTARTING, "tensor NEXT_STEP", "tensor SAME_STEP", "async SAME_STEP", "async DISABLED"]


@pytest.mark.parametrize("kind", ALL)
def test_no_transition_crosses_an_end_in_any_autoreset_mode(kind):
    with closing(counters(kind)) as env:
        steps = play(env, 20)
        envs.check(env, steps=20)
    for row, length in enumerate((3, 4)):
        whole = [(i, i + 1, i + 1) for i in range(length)]
        assert episodes(steps, row) == [whole] * (
            21 // (length + 1) if "NEXT" in kind else 20 // length
        )


@pytest.mark.parametrize("kind", RESTARTING)
def test_a_step_limit_truncates_and_keeps_the_final_observation(kind):
    with closing(counters(kind, max_episode_steps=3)) as env:
        steps = play(env, 9)
    for row in range(2):
        assert episodes(steps, row) == [[(0, 1, 1), (1, 2, 2), (2, 3, 3)]] * 3
    assert steps[3].terminated.tolist() == [True, False]
    assert steps[3].truncated.tolist() == [True, True]


@pytest.mark.parametrize("kind", RESTARTING)
@pytest.mark.parametrize(
    ("settings", "short", "long"),
    [
        ({"frame_skip": 2}, [(0, 3, 2), (2, 3, 3)], [(0, 3, 2), (2, 7, 4)]),
        ({"frame_skip": 7}, [(0, 6, 3)], [(0, 10, 4)]),
        ({"frame_skip": 2, "max_episode_steps": 3}, *[[(0, 3, 2), (2, 3, 3)]] * 2),
    ],
)
def test_skipped_frames_stop_at_an_end(kind, settings, short, long):
    with closing(counters(kind, **settings)) as env:
        steps = play(env, 6)
    assert episodes(steps, 0) == [short] * (6 // len(short))
    assert episodes(steps, 1) == [long] * (6 // len(long))


@pytest.mark.parametrize("setting", ["frame_skip", "max_episode_steps"])
def test_a_batch_that_cannot_reset_one_row_refuses_what_needs_that(setting):
    with pytest.raises(UserError, match=rf"\({setting}\) needs an env that can reset some"):
        counters("tensor NEXT_STEP", **{setting: 2})


@pytest.mark.parametrize("kind", PLAIN)
def test_a_time_limit_is_not_a_termination(kind):
    steps = play(batch(kind, [lambda: toys.Counter(truncates=True)]), 3)
    assert column(steps, "truncated") == [False, False, False, True]
    assert not any(column(steps, "terminated"))


def test_gymnasiums_numpy_vector_env_has_whole_episodes():
    env = envs.make(
        lambda num_envs: gymnasium.make_vec("CartPole-v1", num_envs), EnvConfig(num_envs=3)
    )
    assert env.num_envs == 3
    envs.check(env, steps=60)


@pytest.mark.parametrize("kind", PLAIN)
def test_nested_actions_reach_the_env_in_its_own_types(kind):
    env = batch(kind, [toys.Echo] * 2)
    env.reset(0)
    actions = {
        "turn": torch.tensor([[0.1, -10], [0.3, -2.5]]),  # float32's 0.3 is above the bound
        "gear": torch.tensor([-1, 1]),
        "pair": {"0": torch.eye(2).long().expand(2, 2, 2), "1": torch.tensor([[-1, 6], [0, 4]])},
        "image": torch.full((2, 3, 4, 2), 199.6),
    }
    shown = env.step(actions).next_observations
    wanted = actions | {"image": torch.full((2, 3, 4, 2), 200, dtype=torch.uint8)}
    torch.testing.assert_close(shown, wanted)
    assert list(shown) == ["turn", "gear", "pair", "image"]
    with pytest.raises(UserError, match=r"nested as Dict.*got \['gear'\]"):
        env.step({"gear": actions["gear"]})


@pytest.mark.parametrize("kind", ["SAME_STEP", "DISABLED"])
@pytest.mark.parametrize(
    "space", [toys.mixed_space, lambda: spaces.Box(2, 6, ()), lambda: spaces.Discrete(5)]
)
@pytest.mark.filterwarnings("ignore:.*Casting input")  # SyncVectorEnv gives a 0-d Box scalars
def test_final_observations_of_any_space_match_the_lists(kind, space):
    makers = [lambda: toys.Echo(space())] * 3
    assert_same(play(batch(kind, makers), 25), play(batch("list", makers), 25))


@pytest.mark.parametrize("kind", PLAIN)
@pytest.mark.parametrize("place", ["info", "method", "observation"])
def test_masks_belong_to_the_observation_to_act_on(kind, place):
    makers = [functools.partial(toys.Masked, place)] * 2
    env = batch(kind, makers)
    steps = play(env, 6)
    steps += play(env, 8, env.restart(torch.tensor([True, False])))
    for step in steps:
        counts = step.observations["count"] if place == "observation" else step.observations
        wanted = (torch.arange(3) == counts % 3) | (counts == 4)  # nobody acts on a final state
        assert step.action_masks.equal(wanted)
    assert batch(kind, makers, action_masks=False).reset(0).action_masks is None


@pytest.mark.parametrize("kind", PLAIN)
def test_gymnasiums_forms_of_masks_on_some_parts(kind):
    for step in play(batch(kind, [toys.PartlyMasked] * 2), 2):
        odd = step.observations[1].item() % 2
        masks = apply(lambda x: x[1].tolist(), step.action_masks)
        assert masks == {"bits": [1, 0, 0, 1, 1, 1], "pick": [1, 0, 0, 1, odd]}


@pytest.mark.parametrize("kind", PLAIN)
def test_a_mask_that_forbids_everything_is_named(kind):
    class Stuck(toys.Masked):
        def _mask(self):
            return super()._mask() * (self.count != 2)

    with pytest.raises(UserError, match=r"\(copy 1\) gave a mask that forbids every choice"):
        play(batch(kind, [toys.Masked, Stuck]), 2)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "gave observations that are NaN"),
        ("infinite reward", "gave a reward that is NaN or infinite"),
        ("no reward", "a reward that is not one number: None"),
        ("shape", r"an observation of shape \(2,\), where Box.* needs \(1,\)"),
        ("scalar", r"an observation of shape \(\)"),
        ("text", "not an array of numbers: 'two'"),
        ("old api", "gave 4 values, where Gymnasium's API has"),
        ("late mask", r"info\['action_mask'\], which its first reset\(\) did not give"),
        ("raise", r"step\(\) raised KeyError: 'no such lever' \(.*toys.py line \d+\)"),
    ],
)
def test_a_fault_names_the_env_and_the_copy(fault, message):
    env = envs.make(toys.Faulty, EnvConfig(num_envs=4, env_kwargs={"fault": fault}))
    with pytest.raises(UserError, match=rf"env Faulty \(copy 2\).*{message}"):
        play(env, 2)


@pytest.mark.parametrize("kind", MODES)
@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan", r"copy 2\) gave observations that are NaN"), ("raise", r"step\(\) raised KeyError")],
)
def test_a_vector_envs_fault_is_named(kind, fault, message):
    with pytest.raises(UserError, match=message):
        play(batch(kind, [lambda: toys.Faulty(fault)] * 3), 2)


@pytest.mark.parametrize("kind", PLAIN)
def test_a_choice_outside_its_space_is_named(kind):
    class Narrow(toys.Counter):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.MultiDiscrete([3])

        def reset(self, **kwargs):
            return super().reset(**kwargs)[0].astype(int), {}

        def step(self, action):
            count, *rest = super().step(action)
            return count.astype(int), *rest

    with pytest.raises(UserError, match=r"observations outside MultiDiscrete\(\[3\]\)"):
        play(batch(kind, [Narrow]), 3)


def test_a_nan_action_is_not_blamed_on_the_env():
    env = envs.make("Pendulum-v1", EnvConfig(num_envs=1, native_env=False))
    env.reset(0)
    with pytest.raises(UserError, match="after an action that was NaN"):
        env.step(torch.tensor([[torch.nan]]))


def test_an_env_may_reuse_its_array():
    class Thrifty(toys.Counter):
        shown = np.zeros(1, np.float32)

        def reset(self, **kwargs):
            self.shown[:] = super().reset(**kwargs)[0]
            return self.shown, {}

        def step(self, action):
            self.shown[:], *rest = super().step(action)
            return self.shown, *rest

    assert_same(play(batch("list", [Thrifty]), 7), play(batch("list", [toys.Counter]), 7))


@pytest.mark.parametrize("kind", PLAIN)
def test_a_resume_begins_new_episodes_repeatably(kind):
    makers = [lambda: gymnasium.make("CartPole-v1")] * 2
    env, other = batch(kind, makers), batch(kind, makers)
    first = play(env, 5)[0]
    state = env.state_dict()
    once, again = (play(each, 5, each.load_state_dict(state)) for each in (env, other))
    assert_same(once, again)
    assert once[0].starts.all()
    assert not once[0].observations.equal(first.observations)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: tuple(s), "a tuple, not an rl_engine.envs.Step"),
        (lambda s: s._replace(rewards=s.rewards[:, None]), r"rewards of shape \[2, 1\]"),
        (lambda s: s._replace(starts=s.starts[:1]), r"starts of shape \[1\], for 2 envs"),
        (lambda s: s._replace(observations=s.observations[:, 0]), r"needs \[batch, 1\]"),
        (lambda s: s._replace(observations=s.observations.numpy()), "as a ndarray, not a tensor"),
        (
            lambda s: s._replace(truncated=s.truncated.to("meta")),
            "on meta, though its device is cpu",
        ),
        (lambda s: s._replace(action_masks=torch.ones(2, 3)), r"shape \(2, 3\).*needs \(2, 2\)"),
        (lambda s: s._replace(next_observations=s.observations / 0), "NaN or infinite"),
    ],
)
def test_a_tensor_envs_fault_is_named(change, message):
    class Wrong(TensorCounter):
        def step(self, actions):
            return change(super().step(actions))

    with pytest.raises(UserError, match=f"env Wrong.*{message}"):
        play(envs.make(Wrong, EnvConfig(num_envs=2)), 1)
