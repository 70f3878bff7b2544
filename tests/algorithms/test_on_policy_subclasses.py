"""A user's subclass of an on-policy algorithm works, and resumes exactly."""

import copy
import dataclasses

import pytest
import torch

from rl_engine import algorithms, envs
from rl_engine.collect import Collector
from tests.cooperative.games import Shifts
from tests.league.games import Nim

SMALL = {"hidden_sizes": (8,), "minibatch_size": 8, "epochs": 2}


class Curious(algorithms.PPO):
    """Has state of its own in each of `build`, `act` and `update`."""

    def build(self):
        super().build()
        self.predictor = torch.nn.Linear(4, 4)
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), 0.01)
        self.noise = self.make_generator("noise")
        self.steps = 0

    def act(self, step):
        self.steps += 1
        decision = super().act(step)
        decision["noise"] = torch.rand(len(step.starts), generator=self.noise)
        return decision

    def update(self, batch):
        errors = (self.predictor(batch["observations"]) - batch["next_observations"]).square()
        self.optimizer.zero_grad()
        errors.mean().backward()
        self.optimizer.step()
        self.config = dataclasses.replace(self.config, entropy_coef=1 / self.steps)
        rewards = batch["rewards"] + errors.detach().mean(2) * batch["noise"]
        return super().update(batch | {"rewards": rewards})


def start(kind, source="CartPole-v1", **settings):
    env = envs.make(source, envs.EnvConfig(num_envs=4))
    spaces = (env.spaces,) if kind.multi_agent else (env.observation_space, env.action_space)
    algorithm = kind(*spaces, kind.Config(**settings), seed=1)
    return algorithm, Collector(env, algorithm.act, steps=6, seed=0)


def test_a_subclass_of_ppo_resumes_exactly():
    algorithm, collector = start(Curious, **SMALL)
    for _ in range(2):
        algorithm.update(next(collector))
    saved = copy.deepcopy([algorithm.state_dict(), collector.state_dict()])
    expected = [algorithm.update(next(collector)) for _ in range(3)]

    resumed, collector = start(Curious, **SMALL)
    resumed.load_state_dict(saved[0])
    collector.load_state_dict(saved[1])
    assert [resumed.update(next(collector)) for _ in range(3)] == expected


def test_changing_what_act_returned_does_not_reach_the_next_step():
    class Flipped(algorithms.PPO):
        def act(self, step):
            decision = super().act(step)
            decision["actions"] = 1 - decision["actions"]
            return decision

    (plain, collector), (flipped, _) = start(algorithms.PPO), start(Flipped)
    for _ in range(5):
        step = collector.latest
        assert torch.equal(flipped.act(step)["actions"], 1 - plain.act(step)["actions"])


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("PPO", "CartPole-v1"),
        ("A2C", "CartPole-v1"),
        ("IMPALA", "CartPole-v1"),
        ("MAPPO", Shifts),
        ("MAT", Shifts),
        ("SelfPlay", Nim),
    ],
)
def test_a_replaced_config_reaches_the_loss(name, source):
    kind = getattr(algorithms, name)
    (changed, collector), (given, twin) = start(kind, source), start(kind, source, entropy_coef=9.0)
    changed.config = dataclasses.replace(changed.config, entropy_coef=9.0)
    for _ in range(3):
        assert changed.update(next(collector)) == given.update(next(twin))
