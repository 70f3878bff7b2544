"""`Algorithm` saves whatever a subclass keeps on `self`, or refuses it by name."""

import copy
import dataclasses
import enum
import itertools
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_engine
from rl_engine import algorithms, envs, loops, nn
from rl_engine.algorithms import Algorithm, AlgorithmConfig
from rl_engine.collect import Collector
from rl_engine.errors import UserError
from rl_engine.nn.plain_actor import as_actor
from rl_engine.runs import checkpoints, read_checkpoint

SEEN, CHOICES = spaces.Box(-1, 1, (3,)), spaces.Discrete(4, start=1)


@dataclass(frozen=True)
class HoarderConfig(AlgorithmConfig):
    lr: float = 0.1


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Pair(NamedTuple):
    first: float
    second: torch.Tensor


class RunningMean:
    def __init__(self):
        self.mean, self.count = np.zeros(3), 0


class Counting(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Hoarder(Algorithm):
    """Every kind of state goes into the number that `update` returns."""

    Config = HoarderConfig
    loop = loops.OnPolicy

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.late = torch.nn.Linear(3, 1).requires_grad_(False)

    def build(self):
        self.actor = Counting(3, 4)
        self.critics = [torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)]
        self.active = self.critics[0]
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.adam = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], 0.1)
        self.decay = torch.optim.lr_scheduler.StepLR(self.adam, 2)
        rate = nn.Schedule(peak=0.1, horizon=9, decay="linear")
        self.ours = {"q": nn.Optimizer(self.critics[0].named_parameters(), rate)}
        self.noise, self.python = self.make_generator("noise"), random.Random(self.seed)
        self.warming_up, self.module = True, torch.nn.BatchNorm1d(3)
        self.a = self.b = torch.zeros(2)
        self.phase, self.loss, self.updates, self.best = Phase.EARLY, torch.square, 0, None

    def update(self, batch):
        if not self.updates:
            self.numpy, self.running = np.random.default_rng(self.seed), RunningMean()
            self.recent, self.visits = deque(maxlen=2), defaultdict(int)
            self.old, self.scale = copy.deepcopy(self.critics[0]), np.float32(0.1)
            self.step = envs.Step._make(torch.ones(1) for _ in envs.Step._fields)
            self.table = {b"key": np.ones(2)}
            del self.warming_up
        self.updates, self.seed = self.updates + 1, self.seed + 1
        x = torch.randn(5, 3, generator=self.noise)
        (self.loss(self.actor(x)).mean() + self.log_alpha).backward()
        if self.updates % 2 == 0:
            self.adam.step()
            self.adam.zero_grad()
            self.decay.step()
        self.ours["q"].minimize(self.critics[0](x).square().mean())
        self.active, self.phase = self.critics[self.updates % 2], Phase.LATE
        self.a, self.b, self.scale = self.a + 1, self.b - 2, self.scale * np.float32(1.1)
        self.running.mean += self.numpy.normal(size=3)
        self.recent.append(Pair(self.python.random(), x))
        self.visits[self.updates % 2, "seen"] += 1
        self.config = dataclasses.replace(self.config, lr=self.config.lr / 2)
        outputs = [f(x).sum() for f in (self.actor, self.active, self.old, self.late)]
        numbers = [self.a[0], self.b[0], self.scale, self.running.mean[0], self.step.rewards]
        numbers += [self.recent[0].first, self.visits[1, "seen"], self.action_space.sample()]
        numbers += [self.log_alpha.detach(), self.config.lr, self.seed, self.table[b"key"][0]]
        numbers += [len(self.module(x)), self.module.running_mean[0], hasattr(self, "warming_up")]
        return {str(i): float(x) for i, x in enumerate([*map(torch.detach, outputs), *numbers])}


def through_a_checkpoint(state, folder):
    checkpoints.save(folder, 1, state, None)
    return read_checkpoint(folder)[1]


@pytest.mark.parametrize("before", [0, 1, 4])
def test_all_that_is_kept_on_self_resumes_exactly(before, tmp_path):
    first = Hoarder(SEEN, CHOICES)
    for _ in range(before):
        first.update({})
    second = Hoarder(SEEN, CHOICES)
    second.load_state_dict(through_a_checkpoint(first.state_dict(), tmp_path))
    assert second.phase is first.phase
    assert [second.update({}) for _ in range(5)] == [first.update({}) for _ in range(5)]


def test_the_weights_depend_on_the_seed_alone():
    weights = [Hoarder(SEEN, CHOICES, seed=seed).actor.weight for seed in (0, 0, 1)]
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])


@pytest.mark.parametrize("value", [itertools.count(), (x for x in "ab"), np.array([None])])
def test_what_cannot_be_saved_is_refused_by_name(value):
    algorithm = Hoarder(SEEN, CHOICES)
    algorithm.tools = {"odd": value}
    with pytest.raises(
        UserError, match=r"self.tools\['odd'\] of Hoarder.*not_saved = \('tools',\)"
    ):
        algorithm.state_dict()
    algorithm.__class__ = type("Skipping", (Hoarder,), {"not_saved": ("tools",)})
    assert "tools" not in algorithm.state_dict()["attributes"]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("other", lambda self: torch.optim.SGD(self.actor.parameters(), 0.1)),
        ("other", lambda self: torch.nn.Linear(7, 7)),
        ("loss", lambda self: torch.abs),
    ],
)
def test_what_cannot_be_made_again_is_refused_by_name(name, make):
    algorithm = Hoarder(SEEN, CHOICES)
    setattr(algorithm, name, make(algorithm))
    with pytest.raises(UserError, match=rf"cannot restore self.{name} .* Make it in build"):
        Hoarder(SEEN, CHOICES).load_state_dict(algorithm.state_dict())


def test_a_refused_state_loads_once_build_makes_the_optimizer():
    class Mended(Hoarder):
        def build(self):
            super().build()
            self.other = torch.optim.SGD(self.actor.parameters(), 0.5)

    algorithm, mended = Hoarder(SEEN, CHOICES), Mended(SEEN, CHOICES)
    algorithm.other = torch.optim.SGD(algorithm.actor.parameters(), 0.1)
    mended.load_state_dict(algorithm.state_dict())
    assert mended.other.param_groups[0]["lr"] == 0.1


def test_an_optimizer_that_would_train_other_weights_is_refused_by_name():
    algorithm = Hoarder(SEEN, CHOICES)
    algorithm.critics.reverse()
    with pytest.raises(UserError, match=r"self.ours\['q'\], which trained self.critics\[1\]"):
        Hoarder(SEEN, CHOICES).load_state_dict(algorithm.state_dict())


@pytest.mark.parametrize("name", ["DQN", "SAC", "CQL", "IQL", "BC", "Dreamer", "PPO"])
def test_a_subclass_of_ours_has_its_act_called_and_adds_only_its_own_state(name):
    class Counted(getattr(algorithms, name)):
        calls = 0

        def act(self, step):
            self.calls += 1
            return super().act(step)

    env = envs.make("CartPole-v1")
    plain, first, second = (
        kind(env.observation_space, env.action_space)
        for kind in (getattr(algorithms, name), Counted, Counted)
    )
    assert plain.act is plain.behavior
    assert "attributes" not in plain.state_dict()
    expected, got = (next(Collector(env, x.act, steps=9, seed=0)) for x in (plain, first))
    assert torch.equal(got["actions"], expected["actions"])
    assert first.state_dict()["attributes"] == {"calls": 9}
    second.load_state_dict(first.state_dict())
    assert second.calls == 9


def test_an_attribute_of_ours_that_a_subclass_replaces_is_saved():
    first, second = (algorithms.DQN(SEEN, CHOICES) for _ in range(2))
    first.gamma, first._stored = 0.5, 7
    second.load_state_dict(first.state_dict())
    assert (second.gamma, second._stored) == (0.5, 7)


def test_a_config_must_be_a_dataclass_under_algorithm_config():
    class Undecorated(AlgorithmConfig):
        lr: float = 0.1

    for config, message in ((Undecorated, "needs the decorator"), (dict, "must be a subclass")):
        with pytest.raises(UserError, match=message):
            rl_engine.train(type("Mine", (Hoarder,), {"Config": config}), "CartPole-v1")


def test_a_plain_module_gives_actions_or_a_score_for_each_choice():
    scores, masks = torch.tensor([[0.0, 99, 50, 0]]), torch.tensor([[True, False, True, True]])
    actor = as_actor(torch.nn.Identity(), CHOICES)
    for deterministic in (True, False):
        assert actor.decide(scores, deterministic=deterministic)[0].tolist() == [2]
        assert actor.decide(scores, masks, deterministic=deterministic)[0].tolist() == [3]
    assert actor.decide(torch.tensor([4]), deterministic=True)[0].tolist() == [4]
    with pytest.raises(UserError, match=r"actions of shape \[1\].*gave shape \[1, 3\]"):
        actor.decide(scores[:, :3], deterministic=True)
    real = as_actor(torch.nn.Identity(), SEEN).decide(scores[:, :3], deterministic=True)[0]
    assert real.tolist() == [[0, 1, 1]]
