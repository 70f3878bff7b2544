"""Finding an env by its name, and the conformance check."""

import subprocess
import sys

import gymnasium
import pytest
import torch
from gymnasium import spaces

from rl_engine import envs
from rl_engine.envs import EnvConfig
from rl_engine.errors import UserError
from tests.envs import toys
from tests.envs.batches import TensorCounter, column, play

OWN = """
import gymnasium
from tests.envs.toys import Counter

gymnasium.register("own/Five-v0", lambda: Counter(5))

def make_env(length=2):
    return Counter(length)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "own_envs.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own_envs", None)
    gymnasium.registry.pop("own/Five-v0", None)


@pytest.mark.parametrize(
    ("source", "kwargs", "length"),
    [
        ("own_envs.py:make_env", "{}", 2),
        ("own_envs:make_env", '{"length": 4}', 4),
        ("own_envs:own/Five-v0", "{}", 5),
        ("own_envs.py:own/Five", "{}", 5),
    ],
)
def test_files_and_modules(project, source, kwargs, length):
    env = envs.make(source, EnvConfig(num_envs=2, env_kwargs=kwargs))
    assert (env.name, env.native, env.num_envs) == (source, False, 2)
    assert column(play(env, 5), "terminated").index(True) == length


def test_a_step_limit_replaces_an_ids_own():
    for native in (True, False):
        env = envs.make(
            "MountainCar-v0", EnvConfig(num_envs=1, native_env=native, max_episode_steps=203)
        )
        assert column(play(env, 203), "truncated").index(True) == 203


def talking():
    env = toys.Counter()
    env.action_space = spaces.Text(4)
    return env


def varied(lengths=iter(range(2, 100))):  # noqa: B008
    return toys.Echo(spaces.Discrete(next(lengths)))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("cartpole-v1", {}, "unknown env 'cartpole-v1'. Did you mean CartPole-v1?"),
        ("Pendulum-v0", {}, "Did you mean Pendulum-v1?"),
        ("!?", {}, "unknown env '!\\?'. Give a Gymnasium id"),
        ("", {}, "unknown env ''"),
        ("own_envs.py", {}, "as in own_envs.py:make_env"),
        ("absent.py:make", {}, "there is no file .*absent.py"),
        ("absent:Env-v0", {}, "No module named 'absent'"),
        ("own_envs.py:make", {}, "has no 'make'. It defines: make_env"),
        ("own_envs:Six-v0", {}, "unknown env 'own_envs:Six-v0'"),
        ("CartPole-v1", {"env_kwargs": '{"g": 1}'}, "CartPole-v1: making it raised TypeError.*'g'"),
        (toys.Counter(), {}, "pass a function that makes it"),
        (lambda: None, {}, "made a NoneType, which is not a gymnasium.Env"),
        (lambda env=toys.Counter(): env, {}, "must make a new env each time"),  # noqa: B008
        (talking, {}, "env talking: its action space Text.* is not supported"),
        (varied, {}, "copies of env varied have different spaces"),
        (TensorCounter, {"workers": 2}, "whole batch, which workers cannot share"),
    ],
)
def test_mistakes_are_named(project, source, settings, message):
    with pytest.raises(UserError, match=message):
        envs.make(source, EnvConfig(**settings))


@pytest.mark.parametrize(
    "settings",
    [
        *({name: 0} for name in ("num_envs", "frame_skip", "frame_stack", "reward_clip")),
        *({"env_kwargs": text} for text in ("g=1", "[1]", {"g": object()})),
        {"workers": 9},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(UserError, match=f"{next(iter(settings))} must"):
        EnvConfig(**settings)


@pytest.mark.parametrize("source", ["GridWorld-v0", lambda: gymnasium.make("GridWorld-v0")])
def test_a_frame_shows_the_first_copy(source):
    env = envs.make(source, EnvConfig(workers=2), render_mode="rgb_array")
    row, place = divmod(int(env.reset(4).observations[0].argmax()), 7)
    assert env.render()[row * 48, place * 48].tolist() == [220, 90, 50]
    with pytest.raises(UserError, match="not made with a render_mode"):
        envs.make(source).render()


def test_the_settings_load_without_torch_or_gymnasium():
    script = "import sys; from rl_engine.envs import EnvConfig; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "gymnasium", "numpy"} & set(loaded)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        lambda: "GridWorld-v0",
        lambda: toys.Echo,
        lambda: toys.Masked("observation"),
        lambda: TensorCounter(3, masked=True),
        lambda: envs.make("CartPole-v1"),
        lambda: envs.FrameStack(envs.NormalizeObservations(envs.make("CartPole-v1")), 2),
    ],
)
def test_sound_envs_pass_the_check(make):
    envs.check(make(), steps=100)


def spoiled(**methods):
    """A `TensorCounter` whose methods' results go through these functions."""

    def through(name, change):
        return lambda self, *args: change(self, getattr(TensorCounter, name)(self, *args), *args)

    return type("Spoiled", (TensorCounter,), {k: through(k, f) for k, f in methods.items()})(2)


def noisy(env, step, _):
    return step._replace(rewards=torch.rand(2))


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reset": lambda e, s, _: s._replace(starts=e.never)}, "must set starts in every row"),
        ({"step": lambda e, s, _: s._replace(starts=e.never)}, "no start in between"),
        ({"step": lambda e, s, _: s._replace(terminated=e.never)}, "had not ended"),
        ({"step": lambda e, s, _: s._replace(valid=e.never)}, "reward of 0"),
        ({"step": lambda e, s, _: s._replace(valid=~e.never) if e.ended.any() else s}, "always or"),
        ({"step": lambda e, s, _: s._replace(next_observations=e.finals + 1)}, "must be equal"),
        ({"step": lambda e, s, _: s._replace(action_masks=torch.ones(2, 2))}, "on every step"),
        ({"step": lambda e, s, actions: (actions.add_(1), s)[1]}, "must not change the actions"),
        ({"step": noisy}, "the same seed and actions gave other results, at step 1"),
        ({"state_dict": lambda e, s: {"counts": e.counts}}, r"Is state_dict\(\) a copy"),
        ({"state_dict": lambda e, s: s | {"own": e}}, "cannot hold state/own"),
        ({"restart": lambda e, s, rows: TensorCounter.restart(e, rows | rows.any())}, "rows alone"),
    ],
)
def test_the_check_finds_each_planted_fault(methods, message):
    with pytest.raises(UserError, match=f"env Spoiled: .*{message}"):
        envs.check(spoiled(**methods), steps=20)


def test_the_check_warns_of_what_may_be_meant():
    lost = spoiled(step=lambda e, s, _: s._replace(next_observations=s.observations))
    with pytest.warns(UserWarning, match="must be the final one"):
        envs.check(lost, steps=20)
    with pytest.warns(UserWarning, match="no episode ended in 30 steps"):
        envs.check(toys.Counter(99), steps=30)
    with pytest.warns(UserWarning, match="from 101 to 101, are outside Box"):
        envs.check(toys.Counter(102), steps=102)


def test_an_env_that_fails_to_close_keeps_no_other_open(caplog):
    closed = []

    class Stubborn(toys.Counter):
        def close(self):
            closed.append(self)
            raise OSError("busy")

    envs.make(Stubborn, EnvConfig(num_envs=3)).close()
    assert len(closed) == 3
    assert caplog.text.count("env Stubborn: close() raised OSError: busy") == 1
