"""Whole runs from data or a teacher, and runs that start from them."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import rl_engine
from rl_engine import cli
from rl_engine.errors import UserError
from rl_engine.loops import evaluate, record
from rl_engine.recipes.presets import PRESETS
from tests.datasets.experts import at_random, collect, swing_up
from tests.datasets.stored import counting, store
from tests.loops.tasks import Drift, Mixed, Pixels

pytestmark = pytest.mark.slow

SMALL = {"hidden_sizes": (8,), "num_envs": 2, "preset": False, "quiet": True}
FROM_DATA = {**SMALL, "batch_size": 8, "eval_episodes": 2, "log_every": 3}
SEEN = {"normalize_observations": True, "frame_stack": 2}
ONLINE = {
    "ppo": {"steps": 16, "rollout_steps": 8, "epochs": 1},
    "sac": {"steps": 16, "learning_starts": 8, "batch_size": 4},
}
DRIFT = "tests/loops/tasks.py:Drift"


class Recall(gym.Env):
    """A cue is shown once. Four steps later, the action that names it is rewarded."""

    observation_space, action_space = Box(-1, 5, (2,)), Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(1, 3)), 0
        return np.float32([2 * self.cue - 3, 0]), {}

    def step(self, action):
        self.time += 1
        over = self.time == 5
        return np.float32([0, self.time]), float(over and action == self.cue), over, False, {}


class Highest(gym.Env):
    """The highest action that the mask allows is rewarded, and only the mask says which it is."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 4
        return self.observe()

    def observe(self):
        self.allowed = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        self.best = int(np.flatnonzero(self.allowed)[-1])
        return np.float32([1]), {"action_mask": self.allowed}

    def step(self, action):
        assert self.allowed[action]
        self.left -= 1
        reward, (seen, info) = float(action == self.best), self.observe()
        return seen, reward, self.left == 0, False, info


class Keyed(gym.Env):
    """Its Dicts have their parts in the given orders."""

    def __init__(self, observed="za", chosen="za"):
        parts = {"z": Box(2, 6, (2,)), "a": Box(-10, 0, (2,))}
        self.observation_space, self.action_space = (
            Dict([(key, parts[key]) for key in order]) for order in (observed, chosen)
        )

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.35, True, False, {}


@pytest.fixture(scope="module")
def drift(tmp_path_factory):
    return collect(tmp_path_factory.mktemp("data") / "drift-v0", Drift(), at_random, 4)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return remembering(tmp_path_factory.mktemp("teacher"), DRIFT)


@pytest.fixture(scope="module")
def swing(tmp_path_factory):
    """Both sources, for an env whose native twin resumes in the middle of an episode."""
    folder, env = tmp_path_factory.mktemp("swing"), gym.make("Pendulum-v1", max_episode_steps=7)
    data = collect(folder / "swing-v0", env, at_random, 3)
    return {"data": data, "teacher": remembering(folder / "t", "Pendulum-v1", max_episode_steps=7)}


def remembering(out, env, **settings):
    settings |= {"recurrent": "gru", "memory_size": 4, "orthogonal_init": False}
    rl_engine.train("ppo", env, out=out, **ONLINE["ppo"], **settings, **SEEN, **SMALL)
    return out


def lines(run):
    found = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: x for k, x in y.items() if k not in ("elapsed", "steps_per_second")} for y in found]


def played(policy, steps=3):
    seen = np.random.default_rng(0).normal(1000, [0.5, 2, 7], (steps, 5, 3))
    return np.stack([policy.act(x, episode_starts=[t == 0] * 5) for t, x in enumerate(seen)])


@pytest.mark.parametrize(
    ("algorithm", "sources", "settings"),
    [
        ("bc", "data", {"recurrent": "lstm", "memory_size": 4, "sequence_length": 3}),
        ("bc", "data teacher", {}),
        ("bc", "teacher", {"recurrent": "gru", "memory_size": 4, "sequence_length": 3}),
        ("iql", "data", {"n_step": 2, "normalize_rewards": True}),
        ("td3-bc", "data", {"buffer_on": "disk"}),
    ],
)
def test_a_resumed_run_is_the_whole_one(algorithm, sources, settings, swing, tmp_path):
    given = {name: swing[name] for name in sources.split()}
    given |= {**settings, **SEEN, **FROM_DATA, "eval_every": 3}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    wanted = rl_engine.train(algorithm, steps=9, out=whole, **given).actor.state_dict()
    rl_engine.train(algorithm, steps=3, out=parts, **given)
    assert cli.main(["resume", str(parts), "--steps", "9"]) == 0
    torch.testing.assert_close(rl_engine.load(parts).actor.state_dict(), wanted, atol=0, rtol=0)
    assert lines(parts) == lines(whole)
    assert [x["updates"] for x in lines(parts) if "eval/episode_return" in x] == [3, 6, 9]


@pytest.mark.parametrize("algorithm", ["bc", "iql", "cql", "td3-bc"])
def test_the_commands_in_the_env_that_the_data_names(algorithm, tmp_path, capsys):
    env = gym.make("Pendulum-v1", g=3.5, max_episode_steps=6)
    data, run = collect(tmp_path / "swing-v0", env, swing_up, 2), str(tmp_path / "run")
    flags = ["--steps", "4", "--eval-episodes", "2", "--hidden-sizes", "8"]
    assert cli.main(["train", algorithm, "--data", str(data), "--out", run, *flags]) == 0
    capsys.readouterr()
    assert cli.main(["eval", run, "--episodes", "1", "--seed", "5", "--best", "--json"]) == 0
    policy, (seen, _), total = rl_engine.load(run), env.reset(seed=5), 0
    for _ in range(6):
        seen, reward, *_ = env.step(policy.act(seen[None])[0])
        total += reward
    assert json.loads(capsys.readouterr().out)["episode_return"] == pytest.approx(total, 1e-5)
    if algorithm == "iql":  # The others write lines of the same kind.
        assert cli.main(["plot", run]) == 0
        assert (tmp_path / "run" / "curves.png").read_bytes().startswith(b"\x89PNG")
    shutil.rmtree(data)
    collect(data, env, at_random, 2)
    assert cli.main(["resume", run, "--steps", "8"]) == 2
    assert "the data has changed" in capsys.readouterr().err


def test_data_with_no_env_is_learned_from_and_never_scored(tmp_path, capsys):
    data, run = store(tmp_path / "d", [counting(0, 4)]), tmp_path / "run"
    rl_engine.train("iql", data=data, steps=3, out=run, **FROM_DATA)
    assert cli.main(["resume", str(run), "--steps", "6"]) == 0
    assert "`rl-engine eval --env ENV` scores" in capsys.readouterr().out
    assert [(x["updates"], x["episode_return"]) for x in lines(run)] == [(3, None), (6, None)]
    assert 2 <= rl_engine.load(run).act(np.zeros((1, 2))).item() <= 6
    for command in ("eval", "record"):
        assert cli.main([command, str(run)]) == 2
        assert "--env" in capsys.readouterr().err


def uninstalled():
    raise gym.error.DependencyNotInstalled("no simulator")


@pytest.mark.parametrize("maker", ["uninstalled", "Recall"])
def test_with_no_evaluations_an_env_that_cannot_serve_is_not_needed(maker, tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Named-v0", f"{__name__}:{maker}", kwargs={})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    data, run = store(tmp_path / "d", [counting(0, 4)], spec=spec), str(tmp_path / "run")
    command = ["train", "iql", "--data", str(data), "--out", run, "--steps", "2"]
    assert cli.main(command) == 2
    assert cli.main([*command, "--eval-every", "0"]) == 0
    assert cli.main(["resume", run, "--steps", "4"]) == 0


def test_with_no_evaluations_an_env_that_serves_is_kept(swing, tmp_path):
    rl_engine.train("bc", data=swing["data"], steps=1, eval_every=0, out=tmp_path, **FROM_DATA)
    assert cli.main(["eval", str(tmp_path), "--episodes", "1"]) == 0


def test_data_without_the_envs_masks_gets_a_warning(tmp_path, caplog):
    masked = collect(tmp_path / "d-v0", Highest(), lambda env, _: env.best, 1)
    steps = {"observations": np.ones((3, 1)), "actions": np.array([0, 3])}
    spaces = Highest.observation_space, Highest.action_space
    for data in (masked, store(tmp_path / "plain", [counting(0, 2) | steps], *spaces)):
        rl_engine.train("cql", Highest, data=data, steps=1, **FROM_DATA)
        assert ("the data has none" in caplog.text) == (data != masked)


def test_cloning_keeps_to_masks(tmp_path):
    data = collect(tmp_path / "d-v0", Highest(), lambda env, _: env.best, 20)
    given = {**FROM_DATA, "batch_size": 64, "eval_every": 0}
    policy = rl_engine.train("bc", Highest, data=data, steps=100, lr=0.03, **given)
    assert evaluate(policy, Highest, episodes=20).mean == 4


def test_a_clone_remembers_across_the_ends_of_its_batches(tmp_path):
    data = collect(tmp_path / "d-v0", Recall(), lambda env, _: env.cue, 8)
    given = {**FROM_DATA, "data": data, "batch_size": 48, "steps": 120, "lr": 0.03, "eval_every": 0}
    memory = {"recurrent": "gru", "memory_size": 8, "sequence_length": 3}
    with_it, without = (rl_engine.train("bc", Recall, **given, **x) for x in (memory, {}))
    assert evaluate(with_it, Recall, episodes=30).mean == 1
    assert evaluate(without, Recall, episodes=30).mean < 0.8


@pytest.mark.parametrize("env", [Mixed, Pixels])
def test_nested_spaces_and_images_are_cloned(env, tmp_path):
    source = rl_engine.train("ppo", env, **ONLINE["ppo"], **SMALL)
    record(source, env, tmp_path / "d", episodes=3)
    given = {**FROM_DATA, "steps": 21, "lr": 0.01, "eval_every": 0, "out": tmp_path / "run"}
    rl_engine.train("bc", env, data=tmp_path / "d", **given)
    first, *_, last = lines(tmp_path / "run")
    assert last["loss"] < first["loss"]


@pytest.mark.parametrize("on_data", [False, True])
def test_a_student_takes_on_its_teachers_actions_through_another_normaliser(on_data, tmp_path):
    given = {**ONLINE["ppo"], **SMALL, "orthogonal_init": False, "normalize_observations": True}
    source = rl_engine.train("ppo", DRIFT, out=tmp_path / "t", **given)
    data = {"data": collect(tmp_path / "d-v0", Drift(), at_random, 30)} if on_data else {}
    given = {**FROM_DATA, "batch_size": 32, "num_envs": 16, "steps": 150, "eval_every": 0}
    given |= {"lr": 0.03, "schedule": "linear", "activation": "tanh", **SEEN, **data}
    student = rl_engine.train("bc", teacher=tmp_path / "t", **given)
    wanted = played(source)
    assert np.abs(played(student) - wanted).mean() < 0.2 * wanted.std((0, 1)).mean()


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
@pytest.mark.parametrize("source", ["data", "teacher"])
def test_a_run_starts_with_the_clones_actions(algorithm, source, drift, teacher, tmp_path):
    given = {source: {"data": drift, "teacher": teacher}[source], **SEEN, **FROM_DATA}
    clone = rl_engine.train("bc", DRIFT, steps=6, lr=0.05, out=tmp_path / "bc", **given)
    given = {"init_from": tmp_path / "bc", "num_envs": 2, "quiet": True, **ONLINE[algorithm]}
    started = rl_engine.train(algorithm, DRIFT, lr=0.0, out=tmp_path / "run", **given)
    wanted = played(clone)
    assert wanted.std((0, 1)).min() > 0.05
    np.testing.assert_allclose(played(started), wanted, atol=1e-4)
    shutil.rmtree(tmp_path / "bc")
    assert cli.main(["resume", str(tmp_path / "run"), "--steps", "32"]) == 0
    np.testing.assert_allclose(played(rl_engine.load(tmp_path / "run")), wanted, atol=1e-4)


def test_a_dicts_parts_keep_their_places_in_the_weights(tmp_path):
    record(rl_engine.train("ppo", Keyed, **ONLINE["ppo"], **SMALL), Keyed, tmp_path / "d")
    run, given = tmp_path / "bc", {**FROM_DATA, "steps": 3, "normalize_observations": True}
    clone = rl_engine.train("bc", data=tmp_path / "d", orthogonal_init=False, out=run, **given)
    start = {"init_from": run, "lr": 0.0, **ONLINE["ppo"], **SMALL}
    seen = {"z": np.float32([[2.5, 5]]), "a": np.float32([[-9, -3]])}
    actions, wanted = rl_engine.train("ppo", Keyed, **start).act(seen), clone.act(seen)
    torch.testing.assert_close(actions, wanted)
    for algorithm, orders, settings, message in (
        ("ppo", {"observed": "az"}, start, "observations.z, observations.a in that order"),
        ("ppo", {"chosen": "az"}, start, "actions.z, actions.a in that order"),
        ("bc", {"chosen": "az"}, given | {"teacher": run}, "actions.z, actions.a in that order"),
    ):
        with pytest.raises(UserError, match=message):
            rl_engine.train(algorithm, Keyed, env_kwargs=orders, **settings)


@pytest.mark.parametrize("state_dependent_std", [False, True])
def test_the_sources_std_is_kept_unless_one_is_given(state_dependent_std, tmp_path, monkeypatch):
    def log_std(**given):
        actor = rl_engine.train("ppo", DRIFT, lr=0.0, quiet=True, **ONLINE["ppo"], **given).actor
        if state_dependent_std:
            return actor.tower(torch.zeros(1, 3))[0][0, actor.head.layout.reals :].tolist()
        return actor.head.log_std.tolist()

    source = log_std(out=tmp_path, log_std_init=-3.5, state_dependent_std=state_dependent_std)
    assert set(source) == {-3.5}
    monkeypatch.setitem(PRESETS["ppo"], DRIFT, {"log_std_init": -0.5})
    assert log_std(init_from=tmp_path) == source
    assert set(log_std(init_from=tmp_path, keep_std=False)) == {-0.5}
    for asked in (0.0, -1.25, -20.0):
        assert set(log_std(init_from=tmp_path, log_std_init=asked)) == {asked}
    with pytest.raises(UserError, match="cannot go with log_std_init"):
        log_std(init_from=tmp_path, keep_std=True, log_std_init=-0.3)


def test_dqn_goes_on_in_its_sources_units_and_with_its_actions(tmp_path):
    def settings(name, **given):
        rl_engine.train("dqn", "CartPole-v1", steps=16, out=tmp_path / name, quiet=True, **given)
        saved = json.loads((tmp_path / name / "config.json").read_text())["config"]
        return saved["reward_scale"], saved["gamma"], saved["epsilon"]

    assert settings("a", gamma=0.9) == (0.1, 0.9, 1.0)
    assert settings("b", init_from=tmp_path / "a") == (0.1, 0.9, 0.05)
    assert settings("c", init_from=tmp_path / "a", gamma=0.8, epsilon=0.35) == (0.1, 0.8, 0.35)


def test_a_student_in_a_given_env_skips_frames_as_its_teacher_does(tmp_path):
    rl_engine.train("ppo", Drift, frame_skip=2, out=tmp_path, **ONLINE["ppo"], **SMALL)
    student = rl_engine.train("bc", Drift, teacher=tmp_path, steps=1, **FROM_DATA)
    assert student.env_config.frame_skip == 2


def test_mistakes_are_named(drift, teacher, tmp_path):
    start = {"init_from": teacher}
    for algorithm, env, settings, message in (
        ("iql", DRIFT, {}, "needs --data"),
        ("bc", "CartPole-v1", {"data": drift}, "another observation space than the env"),
        ("bc", "CartPole-v1", {"teacher": teacher}, "does not fit"),
        ("bc", None, {"data": teacher}, "is a run, not a dataset"),
        ("bc", None, {"teacher": drift}, "config.json|not a run"),
        ("ppo", "CartPole-v1", start, "cannot start from"),
        ("ppo", DRIFT, start | {"hidden_sizes": (9,)}, "Leave out --hidden-sizes"),
        ("sac", DRIFT, start, "distil it"),
        ("dreamer", DRIFT, start, "has no setting 'init_from'"),
    ):
        with pytest.raises(UserError, match=message):
            rl_engine.train(algorithm, env, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
