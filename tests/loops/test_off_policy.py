import itertools
from types import SimpleNamespace

import pytest
import torch

from rl_engine import algorithms, envs
from rl_engine.collect import Collector
from rl_engine.envs import EpisodeTally
from rl_engine.errors import UserError
from rl_engine.loops import OffPolicyConfig, UpdateCount, off_policy
from rl_engine.replay import Replay, ReplayConfig


class Script:
    """A collector of 3 steps a batch, each of which is an episode whose return is its number."""

    def __init__(self, env_steps=0):
        self.env_steps, self.episodes = env_steps, EpisodeTally(1)

    def __next__(self):
        self.env_steps += 3
        rewards = torch.tensor([[0.0], [0.0], [self.env_steps / 3]])
        self.episodes.update(rewards, torch.tensor([[False], [False], [True]]))
        return self.env_steps


class Shelf:
    """A replay whose samples say when and how they were asked for."""

    def __init__(self, ready_at=0, **more):
        self.newest, self.priorities, self._ready_at, self._more = 0, [], ready_at, more

    @property
    def ready(self):
        return self.newest >= self._ready_at

    def add(self, batch):
        self.newest = batch

    def sample(self, n, progress):
        return {"at": self.newest, "size": n, "progress": progress, **self._more}

    def update_priorities(self, indices, errors):
        self.priorities.append((indices, errors))


class Learner:
    act = None

    def __init__(self, learning_starts=0, metrics=lambda number: {}):
        self.config = SimpleNamespace(learning_starts=learning_starts)
        self.samples, self._metrics = [], metrics

    def update(self, sample):
        self.samples.append(sample)
        self.errors = -len(self.samples)
        return self._metrics(len(self.samples))

    def seen(self, key):
        return [sample[key] for sample in self.samples]


def run(learner, collector, replay=None, *, ratio=1.0, log_every=9, **options):
    config = OffPolicyConfig(batch_size=7, updates_per_step=ratio, log_every=log_every)
    return list(off_policy(learner, collector, replay or Shelf(), config, **options))


@pytest.mark.parametrize(
    ("ratio", "times"),
    [
        (1, [6, 6, 9, 9, 9, 12, 12, 12, 15, 15, 15]),
        (0.5, [6, 9, 12, 12, 15]),
        (0.1, [15]),
        (1.5, [6] * 3 + [9] * 4 + [12] * 5 + [15] * 4),
    ],
)
def test_updates_keep_their_ratio_to_the_steps_after_the_warm_up(ratio, times):
    whole, parts = Learner(4), Learner(4)
    assert run(whole, Script(), ratio=ratio, steps=14)[-1]["updates"] == len(times)
    assert whole.seen("at") == times
    assert set(whole.seen("size")) == {7}
    run(parts, Script(), ratio=ratio, steps=9, updates=(made := UpdateCount()))
    assert run(parts, Script(9), ratio=ratio, steps=14, updates=made)[-1]["updates"] == len(times)
    assert parts.seen("at") == times


def test_updates_are_not_saved_up_while_there_is_nothing_to_sample():
    run(learner := Learner(), Script(), Shelf(ready_at=9), steps=12)
    assert learner.seen("at") == [9, 9, 9, 12, 12, 12]


def test_lines_fall_on_each_period_and_at_the_end():
    lines = run(Learner(), Script(), log_every=10, also_every=(16, 0, None), steps=34)
    assert [(m["step"], m["env_steps"]) for m in lines] == [*enumerate([12, 18, 21, 30, 33, 36], 1)]


def test_a_line_holds_the_means_since_the_last():
    reused = torch.zeros(())

    def metrics(number):
        return {"loss": reused.fill_(number)} | ({"actor_loss": -number} if number % 4 == 0 else {})

    lines = run(Learner(9, metrics), Script(), steps=27)
    assert [(m.get("loss"), m.get("actor_loss")) for m in lines] == [
        (None, None),
        (5, -6),
        (14, -14),
    ]


def test_a_metric_that_is_not_finite_ends_the_run():
    with pytest.raises(UserError, match="loss is not finite by update 18"):
        run(Learner(0, lambda n: {"loss": torch.tensor(1.0) / (n - 11)}), Script(), steps=99)


def test_a_run_stops_at_a_line_on_every_episode_since_the_last():
    lines = run(Learner(), Script(), log_every=90, stop_at_return=16)
    assert [(m["episodes"], m["episode_return"]) for m in lines] == [(30, 15.5), (60, 45.5)]


def test_each_updates_errors_become_priorities_and_progress_follows_the_horizon():
    learner, replay = Learner(), Shelf(indices="these")
    run(learner, Script(), replay, ratio=1 / 3, steps=15, horizon=12)
    assert replay.priorities == [("these", -n) for n in range(1, 6)]
    assert learner.seen("progress") == [0.25, 0.5, 0.75, 1, 1]


def test_with_no_collector_it_counts_updates():
    lines = run(learner := Learner(1000), None, log_every=4, steps=10, updates=UpdateCount(3))
    assert [line["updates"] for line in lines] == [4, 8, 10]
    assert learner.seen("progress") == pytest.approx([n / 10 for n in range(4, 11)])
    with pytest.raises(UserError, match="must already hold"):
        run(Learner(), None, Shelf(ready_at=1), steps=1)


def test_stored_play_is_learned_from_as_transitions_or_as_sequences():
    env = envs.make("GridWorld-v0", envs.EnvConfig(num_envs=8))
    config = algorithms.DQNConfig(learning_starts=10**6, lr=3e-3, gamma=0.9, target_update_every=20)
    dqn = algorithms.DQN(env.observation_space, env.action_space, config)
    replay = Replay(ReplayConfig(buffer_size=10_000), gamma=dqn.gamma)
    replay.add(next(Collector(env, dqn.act, steps=1000, seed=0)))
    list(off_policy(dqn, None, replay, OffPolicyConfig(batch_size=128), steps=800))

    def greedy(step):
        return dqn.actor.decide(step.observations, step.action_masks, deterministic=True)[0]

    next(played := Collector(env, greedy, steps=100, seed=1))
    assert played.episodes.mean_return > 0.85

    def sequences(n, progress):
        return replay.sample_sequences(n, 5, progress)

    run(learner := Learner(), None, replay, steps=1, sample=sequences)
    assert learner.samples[0]["observations"].shape == (5, 7, 49)


def test_the_callers_time_is_not_training_time(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)

    def metrics(number):
        clock.now += 2
        return {}

    lines = off_policy(Learner(0, metrics), Script(), Shelf(), OffPolicyConfig(log_every=6))
    for number, line in enumerate(itertools.islice(lines, 3), 1):
        clock.now += 100
        assert (line["elapsed"], line["steps_per_second"]) == (12 * number, 0.5)
