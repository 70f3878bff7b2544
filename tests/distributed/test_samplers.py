"""Samplers and the trainer's end of them, joined in one process through their bytes."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_engine import algorithms, envs
from rl_engine.collect import Bonus, BonusConfig, Collector
from rl_engine.distributed.collector import RemoteCollector, TrajectoryPacker
from rl_engine.distributed.env_runner import EnvRunner, WorkerSpec
from rl_engine.distributed.messages import PayloadError, PolicyWeights, Trajectory, encode
from rl_engine.distributed.store.sampler import check_env
from rl_engine.errors import UserError
from rl_engine.replay import Replay, ReplayConfig
from rl_engine.runs.seeds import derive_seed
from tests.distributed.numbered import Numbered, assert_unbroken, assert_whole, stored, streams
from tests.loops.tasks import Drift, Mixed


class Direct:
    """A transport of one trajectory from each sampler."""

    def __init__(self, samplers):
        self.samplers = samplers

    def exchange(self, weights):
        data = weights.encode()
        for sampler in self.samplers:
            sampler.load(PolicyWeights.decode(data))
        return [Trajectory.decode(sampler.collect().encode()) for sampler in self.samplers]

    def metrics(self):
        return {}


def assemble(kind, env, widths, config, steps=8, bonus=None, **env_settings):
    env_config = envs.EnvConfig(num_envs=sum(widths), **env_settings)
    replayed = hasattr(config, "exploration")
    spec = WorkerSpec(env, env_config, kind, config, 1000, steps, replayed)
    firsts = np.cumsum([0, *widths]).tolist()
    samplers = [
        EnvRunner(spec.share(first, width), name=f"s{first}", seed=first)
        for first, width in zip(firsts, widths, strict=False)
    ]
    task = envs.make(env, env_config)
    seen = envs.ObservationPipeline(task.observation_space, env_config).observation_space
    algorithm = kind(seen, task.action_space, config, horizon=1000)
    width = sum(widths) if replayed else None
    remote = RemoteCollector(
        Direct(samplers), algorithm, spec.wrap(task)[0], replay_envs=width, bonus=bonus
    )
    return algorithm, remote, spec


@pytest.mark.parametrize("env", [Drift, Mixed])
def test_a_lone_sampler_draws_what_the_trainer_would(env):
    config = algorithms.PPOConfig(recurrent="gru", hidden_sizes=(8,), epochs=1)
    transforms = {"normalize_observations": True, "normalize_rewards": True, "frame_stack": 2}
    algorithm, remote, spec = assemble(algorithms.PPO, env, [3], config, **transforms)
    own = spec.wrap(envs.make(env, spec.env_config))[0]
    twin = algorithms.PPO(own.observation_space, own.action_space, config, horizon=1000)
    collector = Collector(own, twin.act, steps=8, seed=derive_seed(0, "envs") % 2**30)
    for _ in range(3):
        batch, expected = next(remote), next(collector)
        torch.testing.assert_close(batch, expected)  # with the critic's memory too
        algorithm.update(batch)
        twin.update(expected)
    assert remote.episodes.recent_returns == pytest.approx(collector.episodes.recent_returns)
    assert remote.episodes.episodes == collector.episodes.episodes > 0
    assert remote.env_steps == collector.env_steps


def test_statistics_are_those_of_every_sampler_s_observations():
    config = algorithms.SACConfig(hidden_sizes=(8,))
    _, remote, _ = assemble(algorithms.SAC, Drift, [1, 2, 3], config, normalize_observations=True)
    seen = [next(remote)["observations"].flatten(0, 1) for _ in range(5)]
    seen += [sampler._collector.latest.observations for sampler in remote._transport.samplers]
    seen = torch.cat(seen).double()
    assert seen.mean() > 900  # replay gets them raw
    state = envs.pipeline_state(remote.env)
    torch.testing.assert_close(state["statistics.0.mean"], seen.mean(0), rtol=1e-12, atol=0)
    torch.testing.assert_close(state["statistics.0.var"], seen.var(0, False), rtol=1e-8, atol=0)


def test_exploration_follows_the_run_s_steps_and_each_env_keeps_its_strategy():
    ways = ("greedy", "epsilon-greedy", "boltzmann")
    config = algorithms.DQNConfig(exploration=ways, learning_starts=0, exploration_fraction=1.0)
    algorithm, remote, _ = assemble(algorithms.DQN, Numbered, [1, 2, 2], config)
    own = [sampler._algorithm for sampler in remote._transport.samplers]
    assert [x.config.exploration for x in own] == [ways[:1], ways[1:], ways[:2]]
    next(remote), next(remote)
    assert algorithm.act.steps == 80
    assert [x.act.steps for x in own] == [48, 56, 56]


def test_novelty_is_counted_over_all_samplers():
    bonus = Bonus(envs.make("GridWorld-v0").observation_space, BonusConfig(bonus="count"))
    alone, config = copy.deepcopy(bonus), algorithms.A2CConfig()
    _, remote, _ = assemble(algorithms.A2C, "GridWorld-v0", [2, 2], config, bonus=bonus)
    for _ in range(2):
        batch = next(remote)
        torch.testing.assert_close(batch["rewards"], batch["raw_rewards"] + alone(batch))
    assert remote.metrics()["bonus"] > 0


def test_reinforce_does_not_run_a_lost_episode_into_the_next():
    config = algorithms.REINFORCEConfig(hidden_sizes=(8,))
    algorithm, remote, spec = assemble(algorithms.REINFORCE, Numbered, [1, 2], config)
    algorithm.update(next(remote))
    remote._transport.samplers[1] = EnvRunner(spec.share(1, 2), name="new", seed=9)
    algorithm.update(next(remote))
    assert algorithm._waiting[0]["truncated"][-1].tolist() == [False, True, True]


class Stream:
    """A sampler's trajectories, without a network."""

    def __init__(self, number, width, frames, steps=5):
        env = envs.FrameStack(Numbered(width), frames)
        act = lambda step: step.action_masks.long().argmax(1)  # noqa: E731
        self.collector = Collector(env, act, steps=steps, seed=100 * number)
        self.name, self.sequence = str(number), -1

    def next(self):
        self.sequence += 1
        return Trajectory(self.name, self.sequence, 0, 0, [], [], next(self.collector), {})


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    widths=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    frames=st.sampled_from([1, 3]),
    rounds=st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.booleans()), min_size=1, max_size=4),
        min_size=1,
        max_size=10,
    ),
)
def test_no_window_joins_two_samplers_or_crosses_a_gap(widths, frames, rounds):
    sources, packer = (
        [Stream(i, width, frames) for i, width in enumerate(widths)],
        TrajectoryPacker(4),
    )
    replay = Replay(ReplayConfig(buffer_size=8000, n_step=4), gamma=1.0, history=frames)
    sent = []
    for picks in rounds:
        arrived = []
        for pick, after_a_loss in picks:
            source = sources[pick % len(sources)]
            if after_a_loss:
                source.next()
            arrived.append(source.next())
        sent += [x.batch["observations"].flatten(0, 1) for x in arrived]
        replay.add(packer.pack(arrived))
    rows = stored(replay)
    assert_unbroken(rows)
    assert sorted(rows["observations"].tolist()) == sorted(torch.cat(sent).tolist())


def test_a_gap_ends_a_window_even_where_the_observations_match():
    source, packer = Stream(0, 1, 1), TrajectoryPacker(1)
    replay = Replay(ReplayConfig(buffer_size=100, n_step=4), gamma=1.0)
    replay.add(packer.pack([source.next()]))
    replay.add(packer.pack([source.next()._replace(sequence=2)]))
    assert stored(replay)["next_observations"][:5, 2].tolist() == [4, 5, 5, 5, 5]


def test_steady_samplers_store_each_observation_once():
    sources, packer = [Stream(0, 1, 1), Stream(1, 2, 1)], TrajectoryPacker(3)
    replay = Replay(ReplayConfig(buffer_size=300, n_step=4), gamma=1.0)
    for picks in ([0, 1], [1, 1], [0], [0, 0, 1]):
        replay.add(packer.pack([sources[i].next() for i in picks]))
    assert len(replay) == 60
    assert replay.ring.index.totals[1] == 63  # and one slot for each env's newest observation
    assert_whole(streams(stored(replay)["observations"]))


def test_a_lone_env_comes_to_fill_every_column():
    source, packer = Stream(0, 1, 1, steps=600), TrajectoryPacker(3)
    filled = sum(packer.pack([source.next()])["valid"].sum(0) for _ in range(12))
    assert filled.min() >= 1200


@pytest.mark.parametrize(
    "change",
    [
        {"sequence": "0"},
        {"episodes": 2},
        {"batch": {"starts": torch.zeros(3)}},
        {"batch": {"starts": torch.zeros(3, 2), "rewards": torch.zeros(3, 1)}},
        {"batch": {"starts": torch.zeros(3, 2), "rewards": 1.0}},
    ],
)
def test_a_malformed_trajectory_is_refused(change):
    with pytest.raises(PayloadError):
        Trajectory.decode(Stream(0, 2, 1).next()._replace(**change).encode())
    with pytest.raises(PayloadError):
        PolicyWeights.decode(encode([1]))


def test_another_id_with_the_same_spaces_is_refused():
    task = envs.make("CartPole-v1")
    run = {
        f"{x}_space": envs.spaces.to_json(getattr(task, f"{x}_space"))
        for x in ("observation", "action")
    }
    run |= {"masked": [], "env": "CartPole-v0", "env_name": "CartPole-v0"}
    with pytest.raises(UserError, match="CartPole-v1, and the run's is CartPole-v0"):
        check_env(task, run)
