"""Algorithms as a user would write them, whose actions show what a sampler knows."""

from dataclasses import dataclass

import torch

from rl_engine import algorithms, loops
from rl_engine.algorithms.algorithm import Algorithm, AlgorithmConfig


@dataclass(frozen=True)
class CountdownConfig(AlgorithmConfig):
    exploration: float = 0.5


class Countdown(Algorithm):
    """Acts by a number and a second network that only `update` changes, and reports its noise."""

    Config = CountdownConfig
    loop = loops.OnPolicy

    def build(self):
        size = self.observation_space.shape[0]
        self.actor, self.critic = torch.nn.Linear(size, 2), torch.nn.Linear(size, 1)
        self.updates = 0
        self.sources = {"noise": self.make_generator("noise")}

    def act(self, step):
        rows = len(step.starts)
        self.actor.eval()
        return {
            "actions": torch.full((rows,), self.updates % 2),
            "values": self.critic(step.observations)[:, 0],
            "noise": torch.rand(rows, generator=self.sources["noise"]),
        }

    def update(self, batch):
        self.updates += 1
        self.critic.bias.data += 1
        return {}


class CountsInAct(Countdown):
    calls = 0

    def act(self, step):
        self.calls += 1
        return super().act(step)


class CountsApart(CountsInAct):
    not_saved = ("calls",)


class CountsEpisodes(Countdown):
    def build(self):
        super().build()
        self.falls = 0

    def act(self, step):
        self.falls += int(step.terminated.sum())
        return super().act(step)


class Inverted:
    def act(self, step):
        decision = dict(super().act(step))
        return decision | {"actions": 1 - decision["actions"], "chosen": decision["actions"]}


class InvertedDQN(Inverted, algorithms.DQN):
    pass


class InvertedPPO(Inverted, algorithms.PPO):
    pass
