"""Worked numbers for transitions, and real envs through the collector."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rl_engine import envs
from rl_engine.collect import Collector
from rl_engine.envs.transforms import FrameStack, NormalizeObservations
from rl_engine.nested import apply
from rl_engine.replay import Replay, ReplayConfig, Ring, Transitions, UniformSampler
from tests.replay.episodes import assert_same, by_action, steps

pytestmark = pytest.mark.usefixtures("backend")


def replay_of(*batches, gamma=0.5, history=1, **settings):
    replay = Replay(ReplayConfig(**{"buffer_size": 50} | settings), gamma=gamma, history=history)
    for batch in batches:
        replay.add(batch)
    return replay


@pytest.mark.parametrize(
    ("ends", "target"),
    [({"truncated": [1]}, 4), ({"terminated": [1]}, 2), ({"terminated": [1], "truncated": [1]}, 2)],
)
def test_n_step_does_not_cross_an_end(ends, target):
    # An observation is its own Q-value. The final one is 8, and the next episode begins at 500.
    batch = steps([0, 1, 500], [1, 2, 100], following=[1, 8, 501], **ends)
    sample = replay_of(batch, n_step=3).sample(100)
    sample["targets"] = sample["rewards"] + sample["discounts"] * sample["next_observations"][:, 0]
    assert by_action(sample, "targets")[0] == target


def test_n_step_does_not_cross_the_write_position():
    batch = steps(list(range(8)), [100, 100, 100, 64, 8, 4, 2])
    sample = replay_of(batch, n_step=3, buffer_size=5).sample(100)
    assert by_action(sample, "rewards") == {3: 69, 4: 10.5, 5: 5, 6: 2}
    assert by_action(sample, "discounts") == {3: 0.125, 4: 0.125, 5: 0.25, 6: 0.5}
    assert by_action(sample, "next_observations") == {3: [6], 4: [7], 5: [7], 6: [7]}


def test_each_gamma_discounts_each_agents_rewards():
    batch = steps([0, 1, 2, 3], [[1, 10, 0], [2, 20, 0], [4, 40, 1]], terminated=[2])
    sample = replay_of(batch, gamma=(0.5, 0.25), n_step=2).sample(100)
    assert by_action(sample, "rewards")[0] == [[2, 20, 0], [1.5, 15, 0]]
    assert by_action(sample, "discounts") == {0: [0.25, 0.0625], 1: [0, 0], 2: [0, 0]}


def test_starts_cuts_an_episode_even_where_the_observations_agree():
    batch = steps([0, 1, 2], [1, 100], starts=[True, True])
    sample = replay_of(batch, n_step=2).sample(100)
    assert by_action(sample, "rewards") == {0: 1, 1: 100}


def test_a_step_waits_for_its_next_mask_unless_that_is_given():
    masks = [[True, False], [False, True], [True, False]]
    waiting = replay_of(steps([0, 1, 2], [0, 0], action_masks=masks[:2]))
    assert by_action(waiting.sample(50), "next_action_masks") == {0: masks[1]}
    told = replay_of(steps([0, 1, 2], [0, 0], action_masks=masks[:2], next_action_masks=masks[1:]))
    assert by_action(told.sample(50), "next_action_masks") == {0: masks[1], 1: masks[2]}


def test_every_step_is_as_likely_though_one_env_is_mostly_idle():
    batch = apply(lambda x: x.repeat_interleave(2, 1), steps(list(range(9)), [0] * 8))
    batch["actions"] = torch.arange(16).view(8, 2)
    batch["valid"] = (batch["actions"] % 2 == 0) | (batch["actions"] < 4)
    shares = replay_of(batch).sample(100_000)["actions"].bincount(minlength=16) / 100_000
    torch.testing.assert_close(shares, batch["valid"].flatten() / 10, rtol=0.04, atol=0)


def test_a_copy_outlives_the_next_sample_and_seeds_differ():
    batch = steps(list(range(41)), [0] * 40)
    kept = (replay := replay_of(batch)).sample(20, copy=True)
    assert not replay.sample(20)["actions"].equal(kept["actions"])
    assert_same(kept, replay_of(batch).sample(20))
    other = Replay(replay.config, gamma=0.5, seed=1)
    other.add(batch)
    assert not other.sample(20)["actions"].equal(kept["actions"])


def test_arrays_strides_gradients_and_other_dtypes_are_taken():
    plain = steps([0, 1, 2, 3], [1, 2, 3], terminated=[2])
    plain |= {"wide": torch.arange(6.0).view(3, 1, 2), "nothing": torch.zeros(3, 1, 0)}
    plain["depth"] = torch.tensor([[1], [2], [65535]], dtype=torch.uint16)
    odd = plain | {
        "observations": plain["observations"].clone().requires_grad_(),
        "actions": plain["actions"].numpy(),
        "rewards": plain["rewards"].double(),
        "terminated": plain["terminated"].float(),
        "wide": plain["wide"].repeat_interleave(2, 2)[..., ::2],
        "action_masks": None,
    }
    empty = apply(lambda x: x[:0], plain)
    sample = replay_of(odd, empty, dict(reversed(plain.items()))).sample(30)
    assert_same(sample, replay_of(plain, plain).sample(30))
    assert by_action(sample, "depth") == {0: 1, 1: 2, 2: 65535}
    assert not sample["observations"].requires_grad


def test_a_first_batch_in_inference_mode_does_not_bind_later_ones():
    batch = steps([0, 1, 2], [1, 2], terminated=[1])
    with torch.inference_mode():
        replay = replay_of(batch, prioritized=True)
        replay.sample(4)
    replay.add(batch)
    sample, weight = replay.sample(4), torch.ones((), requires_grad=True)
    (weight * sample["weights"] * sample["observations"]).sum().backward()
    replay.update_priorities(sample["indices"], torch.ones(4))


def test_the_parts_serve_without_a_config():
    batch = steps([0, 1, 2, 3], [1, 2, 4], truncated=[2])
    ring = Ring(batch, 10)
    assert len(ring) == 0
    ring.add(batch)
    reader = Transitions(ring, gamma=0.5, n_step=2)
    assert reader.read([2, 0])["rewards"].tolist() == [4, 2]
    assert by_action(reader.read(UniformSampler(ring).draw(50)), "rewards") == {0: 2, 1: 4, 2: 4}


class Counter(gymnasium.Env):
    observation_space, action_space = Box(0, 3, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.full(1, self.count, np.float32), 1.0, False, self.count == 3, {}


def idle(step):
    return torch.zeros(len(step.starts), dtype=torch.long)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_autoreset_mode_joins_two_episodes(mode):
    env = envs.make(lambda: SyncVectorEnv([Counter] * 2, autoreset_mode=mode))
    collector = Collector(env, idle, steps=1, seed=0)
    replay = replay_of(*(next(collector) for _ in range(24)), n_step=2, buffer_size=16)
    sample = replay.sample(200)
    keys = "observations", "next_observations", "rewards", "discounts"
    found = set(zip(*(sample[key].flatten().tolist() for key in keys), strict=True))
    assert found == {(0, 2, 1.5, 0.25), (1, 3, 1.5, 0.25), (2, 3, 1, 0.5)}
    assert len(replay) == 12


def test_normalised_stacks_still_join_into_episodes():
    env = NormalizeObservations(envs.make("CartPole-v1", envs.EnvConfig(num_envs=1)))
    batch = next(Collector(FrameStack(env, 3), idle, steps=40, seed=0))
    ring = replay_of(batch, history=3, buffer_size=200).ring
    assert ring.index.cursors[0] == 40 + batch["starts"].sum()


class Noise(gymnasium.Env):
    """Blank at first, so that the first stack does not show how its frames are joined."""

    shapes = ((6, 6, 1), (8, 8, 3), (3, 8, 8), (5, 7), (2,), ())
    observation_space = Dict({str(x): Box(0, 255, x, np.uint8) for x in shapes})
    action_space = Discrete(2)
    count = 0

    def _observe(self):
        self.count += 1
        high = 256 if self.count > 2 else 1
        return {str(x): self.np_random.integers(high, size=x, dtype=np.uint8) for x in self.shapes}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        return self._observe(), 0.0, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize("history", [2, 4])
def test_frame_stacks_come_back_whole_and_are_stored_once(history):
    env = FrameStack(envs.make(Noise, envs.EnvConfig(num_envs=2)), history)
    collector = Collector(env, idle, steps=1, seed=0)
    batches = [next(collector) | {"actions": torch.arange(2)[None] + 2 * t} for t in range(30)]
    replay = replay_of(*batches, history=history, buffer_size=40)
    everything = apply(lambda *parts: torch.cat(parts).flatten(0, 1), *batches)
    sample = replay.sample(100)
    for key in ("observations", "next_observations"):
        assert_same(sample[key], apply(lambda x: x[sample["actions"]], everything[key]))
    frame, action, reward = 36 + 192 + 192 + 35 + 2 + 1, 8, 4
    assert replay.ring.storage.nbytes == 40 * (frame + action + reward)
