"""What a user's class keeps outside a `state_dict`, and the mistakes that it can make."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_engine
from rl_engine import algorithms, cli, loops, runs
from rl_engine.errors import UserError
from rl_engine.loops import policy_file
from rl_engine.loops.actor_check import check_actor

SPACES = spaces.Box(-1, 1, (3,)), spaces.Box(-2, 2, (1,))
SEEN = np.float32([[0.6, -0.8, 1.5], [-1, 0, -3]])
BOTH_LOOPS = pytest.mark.parametrize("loop", [loops.OnPolicy, loops.OffPolicy])


@dataclass(frozen=True)
class MineConfig(rl_engine.AlgorithmConfig):
    lr: rl_engine.ChangeIsReported[float] = 0.01
    width: int = 4
    rollout_steps: int = 4
    learning_starts: int = 0


class Mean:
    def __init__(self):
        self.value = np.zeros(1, np.float32)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = torch.nn.Linear(3, 1), torch.nn.Dropout(0.1)
        self.gain, self.shift, self.mean = 0.2, torch.zeros(3), Mean()
        self.register_buffer("offset", torch.zeros(1), persistent=False)

    def forward(self, x):
        offset = self.offset + float(self.mean.value[0])
        return self.gain * self.layer(self.drop(x - self.shift)) + offset

    def anneal(self):
        self.gain, self.shift, self.drop.p = self.gain * 0.9, self.shift + 0.1, self.drop.p + 0.01
        self.offset += 0.01
        self.mean.value += 0.02


class Mine(rl_engine.Algorithm):
    Config, loop = MineConfig, loops.OnPolicy
    network = Net

    def build(self):
        self.actor = self.network()
        self.optimizer = torch.optim.SGD(self.actor.parameters(), self.config.lr)

    def act(self, step):
        return torch.zeros(len(step.observations), 1)

    def update(self, batch):
        self.optimizer.zero_grad()
        self.actor(batch["observations"]).mean().backward()
        self.optimizer.step()
        self.actor.anneal()
        return {"lr": self.optimizer.param_groups[0]["lr"]}


def mine(**changes):
    return type("Changed", (Mine,), changes)


def giving(forward):
    return mine(network=type("Odd", (Net,), {"forward": forward}))


def train(algorithm=Mine, steps=32, **settings):
    return rl_engine.train(
        algorithm, "Pendulum-v1", steps=steps, num_envs=2, quiet=True, **settings
    )


def test_plain_attributes_are_resumed_and_loaded(tmp_path):
    expected = train().act(SEEN)
    train(steps=16, out=tmp_path, eval_every=1000, eval_episodes=1, eval_max_steps=2)
    halfway = rl_engine.load(tmp_path, best=True)
    assert halfway.actor.module.drop.p == pytest.approx(0.12)
    assert np.array_equal(halfway.act(SEEN), train(steps=16).act(SEEN))
    assert np.array_equal(train(out=tmp_path, resume=True).act(SEEN), expected)
    assert np.array_equal(rl_engine.load(tmp_path).act(SEEN), expected)


def test_a_snapshot_keeps_the_attributes_as_they_were():
    first, second = (loops.Policy(Mine(*SPACES, seed=x).actor, *SPACES) for x in (0, 1))
    first.actor.module.anneal()
    expected, tensors = first.act(SEEN), policy_file.policy_tensors(first)
    first.actor.module.anneal()
    policy_file.load_into(second, tensors)
    assert np.array_equal(second.act(SEEN), expected)


def test_the_encoder_of_one_of_ours_keeps_its_plain_attributes():
    first, second = (algorithms.SAC(*SPACES, module=Net) for _ in range(2))
    ours, theirs = (
        next(x for x in algorithm.actor.modules() if isinstance(x, Net))
        for algorithm in (first, second)
    )
    ours.anneal()
    second.load_state_dict(first.state_dict())
    assert (theirs.gain, theirs.drop.p, theirs.offset) == (ours.gain, ours.drop.p, ours.offset)
    assert not {"module", "built"} & algorithms.SAC(*SPACES).state_dict().keys()


def test_a_list_of_the_class_is_restored():
    first, second = (mine(history=[], counts={})(*SPACES) for _ in range(2))
    first.history.append(3)
    first.counts["a"] = 1
    second.load_state_dict(first.state_dict())
    assert (second.history, second.counts) == ([3], {"a": 1})
    assert second.history is type(second).history


def times(factor):
    return lambda x: factor * x


@pytest.mark.parametrize(
    ("built", "other"),
    [
        (lambda x: x + 1, lambda x: x - 1),
        (times(1), times(2)),
        (functools.partial(pow, 2), functools.partial(pow, 3)),
    ],
)
def test_a_function_that_replaced_another_is_refused(built, other):
    class Keeping(Mine):
        def build(self):
            super().build()
            self.f, self.nested = built, [built]

    algorithm = Keeping(*SPACES)
    Keeping(*SPACES).load_state_dict(algorithm.state_dict())
    algorithm.f = other
    with pytest.raises(UserError, match=r"cannot restore self\.f "):
        Keeping(*SPACES).load_state_dict(algorithm.state_dict())


def test_a_module_that_build_never_reads_is_refused():
    with pytest.raises(UserError, match=r"never reads self\.module"):
        train(module=Net())
    reading = mine(network=lambda self: self.module())
    assert isinstance(train(reading, module=Net).actor.module, Net)


def test_a_marked_setting_changes_on_resuming(tmp_path):
    train(steps=16, out=tmp_path)
    assert cli.main(["resume", str(tmp_path), "--steps", "24", "--lr", "0.5"]) == 0
    train(out=tmp_path, resume=True)
    assert [line["lr"] for line in runs.read_metrics(tmp_path)] == [0.01, 0.01, 0.5, 0.5]
    with pytest.raises(UserError, match=r"let width change.*MineConfig.*ChangeIsReported"):
        train(out=tmp_path, resume=True, width=5)


def test_a_number_that_training_has_changed_goes_on_with_a_warning(caplog):
    first, second = Mine(*SPACES), Mine(*SPACES, MineConfig(lr=0.5))
    first.optimizer.param_groups[0]["lr"] = 0.003
    second.load_state_dict(first.state_dict())
    assert second.optimizer.param_groups[0]["lr"] == 0.003
    assert "['lr'] goes on from 0.003" in caplog.text


@pytest.mark.slow
def test_an_actor_may_use_torchs_distributions(tmp_path, monkeypatch):
    # torch.compile, in an earlier test, turns the validation off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    pytest.importorskip("onnxruntime")
    algorithm = giving(lambda self, x: torch.distributions.Normal(self.layer(x), 1.0).mean)
    loops.export_onnx(train(algorithm), tmp_path / "policy.onnx")  # It checks what it writes.
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


@pytest.mark.parametrize(
    ("forward", "message"),
    [(lambda self, x: (x, x), "Odd gave a tuple"), (lambda self, x: x @ x, "Odd failed on a")],
)
def test_a_wrong_actor_is_refused_before_training(forward, message):
    with pytest.raises(UserError, match=message):
        train(giving(forward))


def test_trying_a_random_actor_warns_and_changes_nothing(caplog):
    def forward(self, x):
        self.gain += 1
        return torch.rand(len(x), 1)

    actor, before = giving(forward)(*SPACES).actor, torch.get_rng_state()
    check_actor(loops.Policy(actor, *SPACES))
    assert "Odd gave different actions for the same observations" in caplog.text
    assert actor.gain == 0.2
    assert torch.equal(torch.get_rng_state(), before)


def test_drawing_from_an_actor_with_no_distribution_warns_once(caplog):
    policy = train()
    assert not caplog.text
    for _ in range(2):
        policy.act(SEEN, deterministic=False)
    assert caplog.text.count("--stochastic and deterministic=False have no effect") == 1


@BOTH_LOOPS
@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.zeros(()), "must return a dict .* returned a Tensor"),
        (torch.ones(2), "must return a dict .* returned a Tensor"),
        ({"q": torch.ones(2)}, r"the metric 'q', which has shape \[2\]"),
        ({"q": np.ones(2)}, r"the metric 'q', which has shape \[2\]"),
    ],
)
def test_what_update_must_not_return_is_named(loop, result, message):
    with pytest.raises(UserError, match=message):
        train(mine(loop=loop, update=lambda self, batch: result))


@pytest.mark.parametrize("init", [lambda self: None, lambda self, *_, **__: Mine.__init__(self)])
def test_a_constructor_of_its_own_points_to_build(init):
    init.__qualname__ = "Changed.__init__"
    with pytest.raises(UserError, match=r"Leave out __init__.*build"):
        train(mine(__init__=init))


def test_divergence_is_reported_at_the_current_step():
    def update(self, batch):
        self.actor.layer.weight.data.fill_(torch.nan)
        return {"loss": torch.nan}

    with pytest.raises(UserError, match="not finite at 32 steps"):
        train(mine(loop=loops.OffPolicy, update=update))
