"""Samplers act as a user's own class does, or refuse it."""

import copy

import pytest
import torch

import rl_engine
from rl_engine import algorithms, envs
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.env_runner import EnvRunner
from rl_engine.distributed.messages import decode, encode
from rl_engine.distributed.ray import RayCollector, RayConfig
from rl_engine.distributed.ray.collector import worker_spec
from rl_engine.errors import UserError
from rl_engine.runs import read_metrics
from rl_engine.user_code import load_object
from tests.distributed import user_classes
from tests.distributed.test_samplers import Direct
from tests.distributed.user_classes import (
    Countdown,
    CountsApart,
    CountsEpisodes,
    CountsInAct,
    InvertedDQN,
    InvertedPPO,
)

ENV, CONFIG = "CartPole-v1", envs.EnvConfig(num_envs=4, normalize_observations=True)


def made(kind, config=None):
    task = envs.make(ENV)
    return kind(task.observation_space, task.action_space, config, horizon=1000, seed=7)


def assemble(algorithm, acts_as=None):
    """A collector over two runners in this process, and those runners."""
    spec = worker_spec(algorithm, ENV, CONFIG, RayConfig(), None)._replace(steps=32)
    theirs = spec._replace(algorithm=acts_as or spec.algorithm)
    runners = [EnvRunner(theirs.share(2 * i, 2), name=str(i), seed=i) for i in range(2)]
    env = spec.wrap(envs.make(ENV, CONFIG))[0]
    width = 4 if spec.replayed else None
    return RemoteCollector(Direct(runners), algorithm, env, replay_envs=width), runners


def assert_acts_as(algorithm, collector):
    for updates in range(3):
        batch = next(collector)
        assert (batch["actions"] == updates % 2).all()
        torch.testing.assert_close(batch["values"], algorithm.critic(batch["observations"])[..., 0])
        algorithm.update(batch)


@pytest.mark.parametrize("kind", [Countdown, CountsApart])
def test_samplers_act_on_all_that_update_changes(kind):
    algorithm = made(kind)
    assert_acts_as(algorithm, assemble(algorithm)[0])


def test_each_sampler_keeps_its_own_generators_and_resumes_them():
    collector, runners = assemble(made(Countdown))
    first = next(collector)["noise"]
    saved = [encode(runner.state_dict()) for runner in runners]
    second = next(collector)["noise"]
    assert torch.cat([first, second]).unique().numel() == 2 * first.numel()
    collector, runners = assemble(made(Countdown))
    for runner, state in zip(runners, saved, strict=True):
        runner.load_state_dict(decode(state)[0])
    assert torch.equal(next(collector)["noise"], second)


def test_trying_act_leaves_the_trainer_as_it_was():
    algorithm = made(Countdown)
    before = copy.deepcopy(algorithm.sources["noise"].get_state())
    collector, _ = assemble(algorithm)
    assert torch.equal(algorithm.sources["noise"].get_state(), before)
    assert all(x["count"] < 1 for x in collector.weights().statistics.values())


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (InvertedDQN, algorithms.DQNConfig(exploration=("greedy", "boltzmann", "epsilon-greedy"))),
        (InvertedPPO, algorithms.PPOConfig(recurrent="gru", hidden_sizes=(8,), epochs=1)),
    ],
)
def test_a_subclass_keeps_its_act_and_is_never_run_as_its_parent(kind, config):
    collector, _ = assemble(made(kind, config))
    for _ in range(3):
        batch = next(collector)
        assert torch.equal(batch["actions"], 1 - batch["chosen"])
    parent = kind.__bases__[1]
    with pytest.raises(UserError, match=f"runs the class {kind.__name__}.*as {parent.__name__}"):
        next(assemble(made(kind, config), acts_as=parent)[0])
    with pytest.raises(UserError, match=f"runs a built-in algorithm.*as {kind.__name__}"):
        next(assemble(made(parent, config), acts_as=kind)[0])


def test_an_act_that_changes_state_is_refused_before_the_run():
    message = r"CountsInAct\.act changes self\.calls.*--collectors"
    with pytest.raises(UserError, match=message):
        assemble(made(CountsInAct))


def test_a_change_that_only_a_rollout_shows_is_refused_by_the_sampler():
    collector, _ = assemble(made(CountsEpisodes))
    with pytest.raises(UserError, match=r"act changes self\.falls"):
        next(collector)


def test_a_store_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match="run only rl-engine's own algorithms"):
        rl_engine.train(InvertedDQN, ENV, out=tmp_path / "run", store="redis://127.0.0.1:1")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("ray_cluster")
def test_with_one_collector_a_class_trains_as_in_one_process(tmp_path):
    settings = {"steps": 240, "num_envs": 2, "rollout_steps": 24, "eval_every": 0, "quiet": True}
    for count in (0, 1):
        rl_engine.train(Countdown, ENV, out=tmp_path / str(count), collectors=count, **settings)
    here, there = (
        [(x["env_steps"], x["episode_return"]) for x in read_metrics(tmp_path / name)]
        for name in "01"
    )
    assert here == there
    assert len(here) == 5


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("name", ["mine", "json", "__main__"])
def test_ray_s_workers_get_a_class_from_a_file_or_a_script(tmp_path, name):
    with open(user_classes.__file__) as file:
        source = file.read()
    if name == "__main__":
        exec(source, scope := {"__name__": "__main__"})
        kind = scope["Countdown"]
    else:  # A json.py is loaded under a generated name.
        (tmp_path / f"{name}.py").write_text(source)
        kind = load_object(f"{tmp_path}/{name}.py:Countdown", "algorithm")
    algorithm = made(kind)
    with RayCollector(algorithm, ENV, CONFIG, RayConfig(collectors=1)) as collector:
        assert_acts_as(algorithm, collector)
