"""The native envs against Gymnasium's own envs."""

import gymnasium
import numpy as np
import pytest
import torch

from rl_engine import backends, envs
from rl_engine.backends import extension
from rl_engine.envs import EnvConfig, grid_world
from rl_engine.errors import UserError
from tests.envs.batches import assert_same, play

IDS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "GridWorld-v0"]

# Policies that reach each task's goal, bounds and speed limits, from observations and a draw.
POLICIES = {
    "CartPole-v1": lambda x, u: int(x @ [0.1, 0.3, 4, 1] > 0) if u < 0.9 else int(u < 0.95),
    "Pendulum-v1": lambda x, u: np.float32([np.copysign(3 * u, x[2])]),
    "Acrobot-v1": lambda x, u: 2 * int(x[5] > 0) if u < 0.9 else 1,
    "MountainCar-v0": lambda x, u: 2 * int(x[1] > 0) if u < 0.95 else 1,
    "GridWorld-v0": lambda x, u: int(4 * u),
}


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *((name, {}) for name in IDS),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("Pendulum-v1", {"g": 3.7}),
        ("MountainCar-v0", {"goal_velocity": 0.04}),
    ],
)
def test_a_seed_gives_gymnasiums_episodes_bit_for_bit(name, kwargs):
    env = envs.make(name, EnvConfig(num_envs=2, env_kwargs=kwargs))
    assert env.native
    originals = [gymnasium.make(name, **kwargs) for _ in range(2)]
    seed, generator, ends = 2**64 - 1, np.random.default_rng(0), 0
    step = env.reset(seed)
    shown = [each.reset(seed=seed + row) for row, each in enumerate(originals)]
    for _ in range(700):
        for row, (observation, info) in enumerate(shown):
            # Acrobot's first observation alone goes through NumPy's float32 sine.
            slack = 2e-7 * (name == "Acrobot-v1" and bool(step.starts[row]))
            assert abs(step.observations[row].numpy() - observation).max() <= slack
            if info:
                assert step.action_masks[row].tolist() == info["action_mask"].tolist()
        actions = [POLICIES[name](observation, generator.random()) for observation, _ in shown]
        step = env.step(torch.from_numpy(np.array(actions)))
        for row, original in enumerate(originals):
            observation, reward, terminated, truncated, info = original.step(actions[row])
            assert step.next_observations[row].tolist() == observation.tolist()
            assert step.rewards[row].item() == np.float32(reward)
            assert (step.terminated[row], step.truncated[row]) == (terminated, truncated)
            assert step.starts[row] == (terminated or truncated)
            ends += terminated or truncated
            shown[row] = original.reset() if terminated or truncated else (observation, info)
    assert ends >= 2
    if name != "GridWorld-v0":
        states = [list(map(float, each.unwrapped.state)) for each in originals]
        assert env.state_dict()["states"][:, : len(states[0])].tolist() == states


@pytest.mark.parametrize(("name", "rows"), [*((name, 3) for name in IDS), ("CartPole-v1", 131)])
def test_limit_skip_and_restart_are_as_in_the_python_envs(name, rows):
    def history(native):
        config = EnvConfig(num_envs=rows, native_env=native, max_episode_steps=20, frame_skip=3)
        env = envs.make(name, config)
        assert env.native == native
        steps = play(env, 12, seed=5)
        steps += play(env, 8, env.restart(torch.arange(rows) % 2 == 1))
        return steps + play(env, 3, env.reset())

    assert_same(history(True), history(False), 2e-7)


@pytest.mark.parametrize("name", IDS)
def test_a_loaded_state_goes_on_exactly(name):
    config = EnvConfig(num_envs=3, max_episode_steps=17)
    env, other = envs.make(name, config), envs.make(name, config)
    last = play(env, 25)[-1]
    state = env.state_dict()
    wanted = play(env, 60, last)
    got = play(other, 60, other.load_state_dict(state))
    assert not got[0].starts.any()
    assert got[0].observations.equal(last.observations)
    assert_same(got[1:], wanted[1:])


@pytest.mark.parametrize("saved_native", [True, False])
def test_a_run_resumes_on_the_other_side_with_new_episodes(saved_native):
    env = envs.make("CartPole-v1", EnvConfig(native_env=saved_native))
    first = play(env, 30)[0]
    other = envs.make("CartPole-v1", EnvConfig(native_env=not saved_native))
    once, again = (play(other, 0, other.load_state_dict(env.state_dict())) for _ in range(2))
    assert_same(once, again)
    assert once[0].starts.all()
    assert not once[0].observations.equal(first.observations)


def test_the_state_of_another_batch_is_refused():
    env = envs.make("CartPole-v1", EnvConfig(num_envs=2))
    env.reset(0)
    with pytest.raises(UserError, match="2 copies of CartPole, and this env is 8 of Acrobot"):
        envs.make("Acrobot-v1").load_state_dict(env.state_dict())


def test_a_step_allocates_nothing(spy):
    env, actions = envs.make("GridWorld-v0"), torch.zeros(8, dtype=torch.int64)
    env.reset(0)
    with spy:
        assert env.step(actions) is env.step(actions)
    assert not spy.calls


def test_actions_may_be_strided_or_of_another_width():
    def result(actions):
        env = envs.make("Acrobot-v1", EnvConfig(num_envs=3))
        env.reset(0)
        return env.step(actions).observations.tolist()

    wanted = result(torch.tensor([2, 0, 1]))
    assert result(torch.tensor([[2, 1], [0, 1], [1, 1]])[:, 0]) == wanted
    assert result(torch.tensor([2, 0, 1], dtype=torch.uint8)) == wanted


@pytest.mark.parametrize(
    ("name", "actions", "message"),
    [
        ("CartPole-v1", torch.tensor([0, 2]), r"\(copy 1\) got the action 2.*Discrete\(2\)"),
        ("GridWorld-v0", torch.tensor([-1, 2]), r"\(copy 0\) got the action -1"),
        ("Pendulum-v1", torch.tensor([[0], [torch.nan]]), r"\(copy 1\) got the action \[nan\]"),
        ("Pendulum-v1", torch.zeros(2), r"float32 tensor \[2, 1\], got torch.float32 \[2\]"),
        ("CartPole-v1", torch.zeros(2), r"int64 tensor \[2\], got torch.float32"),
        ("CartPole-v1", torch.tensor([0]), r"tensor \[2\], got torch.int64 \[1\]"),
        ("CartPole-v1", [0, 1], "got a list"),
    ],
)
def test_bad_actions_are_named_and_change_nothing(name, actions, message):
    env = envs.make(name, EnvConfig(num_envs=2))
    env.reset(0)
    before = env.state_dict()["states"]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        env.step(actions)
    assert (env.state_dict()["states"] == before).all()


@pytest.mark.parametrize("native", [True, False])
def test_a_step_needs_a_reset_and_a_seed_must_be_natural(native):
    env = envs.make("CartPole-v1", EnvConfig(num_envs=1, native_env=native))
    with pytest.raises(UserError, match=r"needs a reset\(\)"):
        env.step(torch.tensor([0]))
    with pytest.raises(UserError, match="seed must be an integer of at least 0, got -1"):
        env.reset(-1)


def test_a_native_env_replaces_only_the_stock_env(monkeypatch):
    assert envs.make("CartPole").native
    assert not envs.make("CartPole-v1", render_mode="rgb_array").native
    assert not envs.make("CartPole-v1", EnvConfig(env_kwargs={"max_episode_steps": 5})).native
    assert not envs.make(lambda: gymnasium.make("CartPole-v1")).native
    with backends.use("torch"):
        assert not envs.make("CartPole-v1").native
    own = gymnasium.envs.registration.EnvSpec("CartPole-v1", "tests.envs.toys:Counter")
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", own)
    assert not envs.make("CartPole-v1").native


def test_without_the_extension_everything_gives_the_same_steps(monkeypatch):
    config = EnvConfig(normalize_observations=True, normalize_rewards=True)
    wanted = play(envs.wrap(envs.make("GridWorld-v0"), config, gamma=0.9), 30)
    for name, value in {"module": None, "failure": "it is not built", "_warned": False}.items():
        monkeypatch.setattr(extension, name, value)
    with pytest.warns(RuntimeWarning, match="it is not built"):
        env = envs.wrap(envs.make("GridWorld-v0"), config, gamma=0.9)
    assert not env.native
    assert_same(play(env, 30), wanted, 1e-5)
    with backends.use("native"), pytest.raises(backends.BackendError, match="it is not built"):
        envs.make("GridWorld-v0")


def test_grid_world_follows_its_map():
    env = envs.make("GridWorld-v0", EnvConfig(num_envs=512))
    step = env.reset(0)
    cells = step.observations.argmax(1)
    assert set(cells.tolist()) == {i for i, x in enumerate("".join(grid_world.MAP)) if x == "."}
    row = cells.tolist().index(0)
    assert step.action_masks[row].tolist() == [False, True, True, False]
    rewards = []
    for move in "URRDDRRDDDDRR":
        step = env.step(torch.full((512,), "URDL".index(move)))
        rewards.append(step.rewards[row].item())
    assert rewards == pytest.approx([-0.01] * 12 + [1])
    assert step.terminated[row]
    assert step.next_observations[row].argmax() == 48
