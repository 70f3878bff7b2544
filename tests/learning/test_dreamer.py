"""Dreamer learns: its presets, a task that needs memory, one with masks, and a clip of images."""

import json
import statistics

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import rl_engine
from rl_engine.algorithms import Dreamer, DreamerConfig
from rl_engine.loops import evaluate
from rl_engine.nn import world

EPISODES = 100
TOY = {
    "size": "tiny",
    "blocks": 2,
    "lr": 3e-3,
    "sequence_length": 8,
    "quiet": True,
    "imagination_steps": 4,
    "imagination_starts": 128,
    "learning_starts": 200,
    "updates_per_step": 0.125,
}


def mean_return(policy, env_id):
    """In Gymnasium's own env. Each episode keeps its row, since the policy remembers."""
    envs = [gymnasium.make(env_id) for _ in range(EPISODES)]
    seen = [env.reset(seed=5_000_000 + i)[0] for i, env in enumerate(envs)]
    playing, total = set(range(EPISODES)), 0.0
    while playing:
        actions = policy.act(np.stack(seen), deterministic=True)
        for i in list(playing):
            seen[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            total += reward
            if terminated or truncated:
                playing.remove(i)
    return total / EPISODES


@pytest.mark.parametrize(
    ("env_id", "goal"),
    [("CartPole-v1", 400), pytest.param("Pendulum-v1", -250, id="long-Pendulum-v1")],
)
def test_a_preset_within_30_000_steps(env_id, goal, tmp_path):
    returns = []
    for seed in (0, 1, 2):
        out = tmp_path / str(seed)
        rl_engine.train("dreamer", env_id, steps=30_000, seed=seed, out=out, quiet=True)
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
        returns.append(mean_return(rl_engine.load(out), env_id))
        print(
            f"dreamer {env_id} seed {seed}: {returns[-1]:.1f}; {last['episode_return']:.1f} in "
            f"training; {last['updates']} updates, {last['elapsed']:.0f} s"
        )
    assert statistics.median(returns) >= goal


class Recall(gymnasium.Env):
    """Shows a cue once. The third action, the last, is paid for being near where the cue points.

    With no memory the best return is -0.75, and in the middle of the bounds -1.25.
    """

    observation_space = Dict({"cue": Box(-9, 9, (1,)), "time": Discrete(4)})
    action_space = Box(np.float32([2, -10]), np.float32([6, 0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, self.np_random.choice([-1, 1])
        return {"cue": np.float32([5 * self.cue]), "time": 0}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        miss = abs(action[0] - (4 + 1.5 * self.cue)) / 2 + abs(action[1] + 7.5) / 5
        last = self.time == 3
        return {"cue": np.float32([0]), "time": self.time}, -float(miss) * last, last, False, {}


def test_real_actions_follow_a_remembered_cue():
    slower = {"updates_per_step": 0.5, "lr": 2e-3, "actor_lr": 5e-4}
    policy = rl_engine.train("dreamer", Recall, steps=5000, **TOY | slower)
    print(f"dreamer Recall: {(score := evaluate(policy, Recall).mean):.3f}")
    assert score > -0.4


class Menu(gymnasium.Env):
    """Two of four dishes are on offer, and each has a worth of its own."""

    WORTH = np.array([2.0, 0.0, 3.0, 1.0])
    observation_space, action_space = MultiBinary(4), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offer = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8)
        return self.offer, {"action_mask": self.offer}

    def step(self, action):
        assert self.offer[action]
        return self.offer * 0, self.WORTH[action], True, False, {}


def test_the_best_of_what_is_allowed_is_taken():
    policy = rl_engine.train("dreamer", Menu, steps=1800, **TOY)
    offers = np.int8([[i in (a, b) for i in range(4)] for a in range(4) for b in range(a)])
    best = np.where(offers, Menu.WORTH, -1).argmax(1)
    assert policy.act(offers, masks=offers).tolist() == best.tolist()


def test_the_image_path_overfits_a_clip():
    """Shown only the first frame, the model dreams the other seven."""
    clip = torch.full((8, 1, 32, 32, 3), 40, dtype=torch.uint8)
    for t, frame in enumerate(clip[:, 0]):
        frame[3 * t : 3 * t + 9, 22 - 3 * t : 31 - 3 * t] = torch.tensor([255, 30 * t, 90])
    flags = torch.zeros(7, 4, dtype=torch.bool)
    batch = {
        "observations": clip[:-1].expand(-1, 4, -1, -1, -1),
        "next_observations": clip[1:].expand(-1, 4, -1, -1, -1),
        "actions": flags.long(),
        "rewards": flags.float(),
        "terminated": flags,
        "truncated": flags,
    }
    config = DreamerConfig(size="tiny", lr=3e-3, imagination_steps=1, imagination_starts=4)
    dreamer = Dreamer(Box(0, 255, (32, 32, 3), np.uint8), Discrete(2), config)
    for _ in range(400):
        dreamer.update(batch)

    model, action = dreamer.model, dreamer.policy.encode(torch.tensor([0]))
    generator, stream = torch.Generator().manual_seed(0), world.as_stream(batch)
    with torch.no_grad():
        seen = model.observe(stream, action.expand(8, 4, 2), generator=generator).states[:, :1]
        dreamed = model.rssm.imagine(seen[0], lambda _: action, 7, generator=generator)
    pixels = clip[:, 0].float()
    for name, states in {"seen": seen, "dreamed": dreamed}.items():
        error = (model.decoder(states[:, 0]) - pixels).square().mean()
        left = (error / pixels.var(0, correction=0).mean()).item()
        print(f"dreamer clip, {name}: {left:.4f} of the variance about the mean frame is left")
        assert left < 0.05
