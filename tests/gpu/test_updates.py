"""Algorithms on a GPU in a loop of the user's own, against the same algorithms on the CPU."""

import pytest
import torch

from rl_engine import algorithms, envs
from rl_engine.collect import Collector
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.env_runner import EnvRunner, WorkerSpec
from rl_engine.distributed.messages import PolicyWeights, Trajectory
from rl_engine.nested import apply, leaves
from rl_engine.replay import Replay, ReplayConfig
from tests.gpu import cases
from tests.gpu.checks import refusing_to_wait, stepping_on


def make(name, env, device, **settings):
    config = getattr(algorithms, f"{name}Config")(hidden_sizes=(8,), **settings)
    return getattr(algorithms, name)(env.observation_space, env.action_space, config, device=device)


def transitions(algorithm, env):
    replay = Replay(ReplayConfig(buffer_size=100), gamma=0.9)
    replay.add(next(Collector(env, algorithm.act, steps=8, seed=0)))
    return replay.sample(8, copy=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("PPO", {"epochs": 2, "recurrent": "gru"}), ("A2C", {}), ("REINFORCE", {}), ("IMPALA", {})],
)
def test_a_rollout_on_the_host_teaches_a_gpu_what_it_teaches_the_cpu(name, settings, gpu):
    env = envs.make(cases.MIXED, envs.EnvConfig(num_envs=3))
    with gpu():
        on_gpu = make(name, env, "cuda", **settings)
        batch = next(Collector(env, on_gpu.act, steps=7, seed=0))
        assert all(x.is_cpu for x in leaves(batch))
        got = on_gpu.update(batch)
    assert got == pytest.approx(make(name, env, "cpu", **settings).update(batch), 1e-3, 1e-5)
    if name == "A2C":  # So the actions were drawn for the observations that the batch holds.
        first = make("PPO", env, "cpu", epochs=1).update(batch)
        assert first["approx_kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("name", "source"), [("DQN", cases.GRID), ("DDPG", cases.DRIFT)])
def test_a_sample_on_the_host_teaches_a_gpu_what_it_teaches_the_cpu(name, source, gpu):
    env = envs.make(source, envs.EnvConfig(num_envs=2))
    on_cpu = make(name, env, "cpu")
    sample = transitions(on_cpu, env)
    with gpu():
        got = {key: float(x) for key, x in make(name, env, "cuda").update(sample).items()}
    assert got == pytest.approx(on_cpu.update(sample), 1e-3, 1e-5)


@pytest.mark.parametrize(
    ("name", "source"), [("DQN", cases.GRID), ("TD3", cases.DRIFT), ("SAC", cases.DRIFT)]
)
def test_an_off_policy_update_never_waits_for_the_gpu(name, source, gpu):
    env = envs.make(source, envs.EnvConfig(num_envs=2))
    with gpu():
        algorithm = make(name, env, "cuda")
        sample = apply(torch.Tensor.cuda, transitions(algorithm, env))
        for _ in range(2):  # These set up the optimisers, of which the actor's may be delayed.
            algorithm.update(sample)
        with refusing_to_wait():
            losses = [algorithm.update(sample)["loss"] for _ in range(2)]
        assert torch.stack(losses).isfinite().all()


class OneSampler:
    """In the place of Ray or a store. As with those, only bytes pass between the two ends."""

    def __init__(self, blueprint):
        self._sampler = EnvRunner(blueprint, name="only", seed=0)

    def exchange(self, weights):
        self._sampler.load(PolicyWeights.decode(weights.encode()))
        return [Trajectory.decode(self._sampler.collect().encode())]


def test_a_trainer_on_the_gpu_learns_from_a_sampler_on_the_host(gpu):
    config = envs.EnvConfig(num_envs=2, normalize_observations=True)
    env = envs.wrap(envs.make(cases.MIXED, config), config, gamma=0.99)
    with gpu(), stepping_on("cuda"):
        ppo = make("PPO", env, "cuda", epochs=1, lr=0.1, recurrent="gru")
        feed = OneSampler(WorkerSpec(cases.MIXED, config, type(ppo), ppo.config, None, 6, False))
        receiver = RemoteCollector(feed, ppo, env)
        gaps = [ppo.update(next(receiver))["approx_kl"] for _ in range(2)]
    assert gaps == pytest.approx([0, 0], abs=1e-5)  # So the sampler had the newest weights.
