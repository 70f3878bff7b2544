"""Envs that come in Gymnasium's and SB3's wrappers: their true returns, and their statistics."""

from collections import deque
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.monitor import Monitor

import rl_engine
from rl_engine import algorithms, envs, runs
from rl_engine.collect import Collector
from rl_engine.datasets import Dataset
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.env_runner import EnvRunner, WorkerSpec
from rl_engine.distributed.messages import Trajectory
from rl_engine.errors import UserError
from rl_engine.loops import Policy, evaluate, record

Recorded = wrappers.RecordEpisodeStatistics


class Arcade(gymnasium.Env):
    """Pays 10 a frame for 12 frames, and takes one of three lives at every fourth. A game that
    begins with an odd seed pays 20 instead."""

    observation_space, action_space = spaces.Box(0, 12, (1,)), spaces.Discrete(3)

    def __init__(self, seeded=False):
        self.seeded, self.ale = seeded, SimpleNamespace(lives=lambda: 3 - self.frame // 4)

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def reset(self, *, seed=None, options=None):
        self.frame, self.pay = 0, 20.0 if self.seeded and seed and seed % 2 else 10.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.frame += 1
        return np.float32([self.frame]), self.pay, self.frame == 12, False, {}


class Lives(gymnasium.Wrapper):
    """Ends an episode at a lost life, in a way of its own."""

    over = True

    def step(self, action):
        observation, reward, self.over, truncated, info = self.env.step(action)
        return observation, reward / 100, observation[0] % 4 == 0, truncated, info

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (np.float32([self.unwrapped.frame]), {})


class Reporting(gymnasium.Wrapper):
    """Hides the rewards, and reports the return itself."""

    def step(self, action):
        observation, _, over, truncated, _ = self.env.step(action)
        return observation, 1.0, over, truncated, {"episode": {"r": 120}} if over else {}


class Quitting(gymnasium.Wrapper):
    """Terminates the game after 5 frames, where no recorder inside it gives a report."""

    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, -reward, observation[0] == 5, truncated, info


def atari(env):
    """SB3's `AtariWrapper`, but for the part that resizes pictures."""
    env = atari_wrappers.FireResetEnv(atari_wrappers.EpisodicLifeEnv(env))
    return atari_wrappers.ClipRewardEnv(env)


GAMES = {
    "normalised": lambda: wrappers.NormalizeReward(Recorded(Arcade())),
    "normalised, no recorder": lambda: wrappers.NormalizeReward(Arcade()),
    "recorded too late": lambda: Recorded(wrappers.NormalizeReward(Arcade())),
    "transformed": lambda: wrappers.TransformReward(Monitor(Arcade()), np.sqrt),
    "atari": lambda: atari(Monitor(Arcade())),
    "atari, no monitor": lambda: atari(Arcade()),
    "own lives": lambda: Lives(Recorded(Arcade())),
    "own lives and recorder": lambda: Lives(Reporting(Arcade())),
    "own recorder": lambda: Reporting(Arcade()),
}


def vector(game, mode, kind=SyncVectorEnv):
    return kind([game] * 2, autoreset_mode=mode)


def untrained(config=None):
    return Policy(
        algorithms.A2C(Arcade.observation_space, Arcade.action_space).actor,
        Arcade.observation_space,
        Arcade.action_space,
        config or envs.EnvConfig(num_envs=2),
    )


def returns_of(source, **settings):
    """The distinct returns of training, and of an evaluation in the same env afterwards."""
    with closing(envs.make(source, envs.EnvConfig(num_envs=2, **settings))) as env:
        found = set()
        for steps, reuse in ((1, True), (7, False)):
            zeros = torch.zeros(2, dtype=torch.int64)
            collector = Collector(env, lambda _, x=zeros: x, steps=steps, seed=0, reuse=reuse)
            for _ in range(35 // steps):
                assert "episode_returns" not in next(collector)
            assert collector.episodes.episodes >= 4
            found |= set(collector.episodes.recent_returns)
        result = evaluate(untrained(), env, episodes=3)
        assert not result.cut_short
        return found | set(result.returns)


@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_the_return_is_the_whole_games_own(game, mode):
    assert returns_of(GAMES[game] if mode is None else lambda: vector(GAMES[game], mode)) == {120}


@pytest.mark.slow
@pytest.mark.parametrize("game", ["normalised", "atari", "own lives"])
def test_it_is_the_same_in_other_processes(game):
    assert returns_of(GAMES[game], workers=2) == {120}
    for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP):
        assert returns_of(partial(vector, GAMES[game], mode, AsyncVectorEnv)) == {120}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("recorder", [wrappers.vector.RecordEpisodeStatistics, lambda env: env])
def test_it_is_found_beneath_vector_wrappers(mode, recorder):
    def make(game):
        return wrappers.vector.NormalizeReward(recorder(vector(game, mode)))

    assert returns_of(partial(make, Arcade)) == {120}
    assert returns_of(partial(make, Arcade), max_episode_steps=5) == {50}
    assert returns_of(partial(make, Arcade), frame_skip=5) == {120}


@pytest.mark.parametrize("kind", [None, SyncVectorEnv, AsyncVectorEnv])
def test_a_game_that_is_cut_short_scores_what_it_had(kind):
    game = GAMES["normalised"]
    source = game if kind is None else partial(vector, game, AutoresetMode.NEXT_STEP, kind)
    assert returns_of(source, max_episode_steps=5) == {50}
    assert evaluate(untrained(), source, episodes=2, max_steps=7)[:3] == ([70, 70], [7, 7], 2)


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_an_end_that_resets_the_game_is_not_a_lost_life(mode):
    def game():
        return Quitting(Recorded(Arcade()))

    assert returns_of(game if mode is None else lambda: vector(game, mode)) == {50}


class QuittingAtTimes(gymnasium.Wrapper):
    """Terminates every second game after 5 frames."""

    games = 0

    def step(self, action):
        observation, reward, over, truncated, info = self.env.step(action)
        over = over or (observation[0] == 5 and self.games % 2 == 1)
        self.games += over
        return observation, reward, over, truncated, info


class SelfReporting(Arcade):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"episode": {"r": 120}} if result[2] else {}


@pytest.mark.parametrize(
    "inner", [SelfReporting, lambda: Recorded(Arcade()), lambda: Monitor(Arcade())]
)
@pytest.mark.parametrize("kind", [None, SyncVectorEnv, AsyncVectorEnv])
def test_an_early_end_after_a_report_is_a_game_of_its_own(inner, kind):
    def game():
        return QuittingAtTimes(inner())

    for source in [partial(vector, game, x, kind) for x in AutoresetMode] if kind else [game]:
        with closing(envs.make(source, envs.EnvConfig(num_envs=2))) as env:
            result = evaluate(untrained(), env, episodes=6)
        assert result[:2] == ([120, 120, 50, 50, 120, 120], [12, 12, 5, 5, 12, 12])


@pytest.mark.parametrize(
    "source",
    [
        GAMES["own lives and recorder"],
        lambda: SyncVectorEnv([GAMES["own lives and recorder"]] * 2),
        lambda: AsyncVectorEnv([GAMES["own lives"]] * 2),
        lambda: AsyncVectorEnv([lambda: Lives(Monitor(Arcade()))] * 2),
    ],
)
def test_lives_are_not_games_before_the_first_report(source):
    assert evaluate(untrained(), source, episodes=2)[:2] == ([120, 120], [12, 12])


def test_a_wrapper_may_build_a_new_env_at_each_reset():
    class Rebuilding(gymnasium.Wrapper):
        def reset(self, **options):
            self.env = SelfReporting()
            return self.env.reset(**options)

    assert returns_of(lambda: Rebuilding(SelfReporting())) == {120}


def test_a_wrapper_that_only_changes_the_task_keeps_its_rewards():
    assert returns_of(lambda: wrappers.TransformReward(Arcade(), lambda x: x / 2)) == {60}


@pytest.mark.parametrize("wrap", [lambda env: atari(Monitor(env)), lambda env: Lives(Monitor(env))])
def test_each_evaluated_game_begins_from_its_seed(wrap):
    with closing(envs.make(lambda: wrap(Arcade(seeded=True)), envs.EnvConfig(num_envs=1))) as env:
        evaluate(untrained(), env, episodes=1, max_steps=5)  # which leaves a game under way
        assert evaluate(untrained(), env, episodes=3, seed=1).returns == [240, 120, 240]


def test_a_run_and_its_recording_count_whole_games(tmp_path):
    settings = {"num_envs": 2, "rollout_steps": 16, "steps": 32, "eval_every": 32, "quiet": True}
    policy = rl_engine.train("a2c", GAMES["atari"], out=tmp_path / "run", **settings)
    (line,) = runs.read_metrics(tmp_path / "run")
    assert line["episode_return"] == line["eval/episode_return"] == 120
    assert record(policy, GAMES["own lives"], tmp_path / "data", episodes=3).returns == [120] * 3
    data = Dataset([str(tmp_path / "data")])
    assert (list(data.returns), data.steps) == ([120] * 3, 36)


def test_a_remote_collector_reports_every_whole_game():
    config = algorithms.PPOConfig()
    rows = envs.EnvConfig(num_envs=30)
    plan = WorkerSpec(
        lambda: Lives(Recorded(Arcade(seeded=True))),
        *(rows, algorithms.PPO, config, None, 24, False),
    )
    sampler = EnvRunner(plan, name="one", seed=0)
    feed = SimpleNamespace(exchange=lambda _: [Trajectory.decode(sampler.collect().encode())])
    receiver = RemoteCollector(feed, sampler._algorithm, sampler.task)
    next(receiver)
    # Half of the first 30 games have an odd seed, and the last 20 have none.
    assert (receiver.episodes.episodes, receiver.episodes.report()) == (60, (150, 12))


@pytest.mark.parametrize(
    "game",
    [
        GAMES["normalised, no recorder"],
        GAMES["recorded too late"],
        lambda: atari_wrappers.ClipRewardEnv(Arcade()),
    ],
)
def test_copies_in_other_processes_need_a_recorder(game):
    with pytest.raises(UserError, match="RecordEpisodeStatistics beneath"):
        envs.make(lambda: AsyncVectorEnv([game]))


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env, rate):
        super().__init__(env)
        self.mean, self.rate = np.ones(1, np.float32), rate

    def observation(self, observation):
        self.mean = self.mean + self.rate * (observation - self.mean)
        return observation - self.mean


class Own(gymnasium.ObservationWrapper):
    """Has the given attributes, and shows `rule(self, observation)`."""

    def __init__(self, rule, env=None, **state):
        super().__init__(env or Arcade())
        vars(self).update(state, rule=rule, n=0)

    def observation(self, observation):
        self.n += 1
        return np.float32(self.rule(self, observation))


def drifting(self, x):
    self.mu = x if self.mu is None else self.mu + 0.02 * (x - self.mu)
    return x - self.mu


def warming_up(self, x):
    self.kept["a"].total += x
    return x if self.n < 5000 else x - self.kept["a"].total / self.n


def windowed(self, x):
    self.seen.append(x)
    return x - np.mean(self.seen, 0)


def annealed(self, x):
    self.noise_std *= 0.999
    self.stats["n"] += 1
    return x + self.noise_std * (self.np_random.normal() + np.random.normal() + self.own.normal())


def only_watching(self, x):
    self.mean += (x - self.mean) / self.n
    return x + self.np_random.normal()


class CentredEachEpisode(Centred):
    def reset(self, **options):
        self.mean = np.ones(1, np.float32)
        return super().reset(**options)


class CentredBatch(gymnasium.vector.VectorWrapper):
    shift = 0

    def centred(self, x, *rest):
        self.shift = self.shift + 0.01 * (x.mean(0) - self.shift)
        return x - self.shift, *rest

    def reset(self, **options):
        return self.centred(*self.env.reset(**options))

    def step(self, actions):
        return self.centred(*self.env.step(actions))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Own(annealed, noise_std=1.0, stats={"n": 0}, own=np.random.default_rng()),
        lambda: Own(only_watching, mean=np.zeros(1)),
        lambda: Own(windowed, seen=deque(maxlen=4)),
        lambda: CentredEachEpisode(Arcade(), 0.1),
    ],
)
def test_state_that_carries_no_observations_into_later_episodes_is_accepted(make):
    env, before = make(), np.random.get_state()[1].copy()
    envs.make(lambda: env, envs.EnvConfig(num_envs=1))
    assert getattr(env, "n", 0) == 0
    assert not hasattr(env.unwrapped, "frame")
    assert (np.random.get_state()[1] == before).all()


def test_a_wrapper_that_logs_is_given_no_made_up_steps():
    logged = []

    class Logging(gymnasium.Wrapper):
        def reset(self, **options):
            self.total = 0.0
            return self.env.reset(**options)

        def step(self, action):
            logged.append(action)
            return self.env.step(action)

    env = Logging(Arcade())
    env.total = 0.0
    envs.make(lambda: env, envs.EnvConfig(num_envs=1))
    assert not logged


def normalising():
    return wrappers.NormalizeObservation(Arcade())


@pytest.mark.parametrize(
    "source",
    [
        lambda: wrappers.TimeLimit(normalising(), 5),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([Arcade])),
        lambda: SyncVectorEnv([normalising]),
        lambda: AsyncVectorEnv([normalising]),
        lambda: Centred(Arcade(), 0.1),
        lambda: Centred(Arcade(), 1e-4),
        lambda: Own(drifting, mu=np.zeros(1)),
        lambda: Own(drifting, mu=None),
        lambda: Own(warming_up, kept={"a": SimpleNamespace(total=np.zeros(1))}),
        lambda: Own(windowed, seen=deque(maxlen=1000)),
        lambda: CentredBatch(SyncVectorEnv([Arcade] * 2)),
        lambda: envs.NormalizeObservations(envs.make(Arcade)),
    ],
)
def test_observation_statistics_that_a_policy_would_lose_are_refused(source):
    with pytest.raises(UserError, match=r"would not be saved.*--normalize-observations"):
        envs.make(source)


def test_fixed_statistics_are_part_of_the_task():
    def frozen():
        env = normalising()
        env.obs_rms.mean += 1
        env.update_running_mean = False
        return env

    for source in (frozen, lambda: Centred(Arcade(), 0.0)):
        assert envs.make(source).reset(0).observations[0].item() == pytest.approx(-1)


@pytest.mark.parametrize(
    ("source", "workers"),
    [
        (GAMES["normalised"], 0),
        (GAMES["normalised"], 2),
        (lambda: AsyncVectorEnv([GAMES["normalised"]] * 2), 0),
        (lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([Arcade] * 2)), 0),
    ],
)
def test_a_reward_normalisers_statistics_survive_a_resume(source, workers):
    config, zeros = envs.EnvConfig(num_envs=2, workers=workers), torch.zeros(2, dtype=torch.int64)
    with closing(envs.make(source, config)) as env, closing(envs.make(source, config)) as other:
        env.reset(0)
        for _ in range(60):
            usual = env.step(zeros).rewards.tolist()
        other.load_state_dict(env.state_dict())
        assert other.step(zeros).rewards.tolist() == pytest.approx(usual, rel=0.05)
