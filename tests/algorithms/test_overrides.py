"""A fast path never hides a user's override, and serves whenever there is none."""

import inspect
import sys

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from rl_engine import algorithms, envs, nn
from rl_engine.collect import Collector
from rl_engine.replay import Replay, ReplayConfig
from tests.algorithms.toys import ACTION_SPACES, Follow, Recall, build

CASES = [
    ("DQN", "CartPole-v1"),
    ("DQN", "FrozenLake-v1"),
    ("SAC", "Pendulum-v1"),
    ("PPO", "Pendulum-v1"),
    ("BC", "CartPole-v1"),
]


def started(name, env_id, kind=None, **settings):
    """An algorithm whose fast paths are prepared, and its act and update as plain calls."""
    env = envs.make(env_id, envs.EnvConfig(num_envs=2))
    off_policy = name in ("DQN", "SAC")
    if off_policy:
        settings = {"learning_starts": 0, "epsilon": 0.0, "final_epsilon": None, **settings}
    config = getattr(algorithms, f"{name}Config")(hidden_sizes=(4,), **settings)
    algorithm = (kind or getattr(algorithms, name))(env.observation_space, env.action_space, config)
    collector = Collector(env, algorithm.act, steps=4, seed=0)
    batch = next(collector)
    if off_policy:
        replay = Replay(ReplayConfig(buffer_size=100), gamma=0.9)
        replay.add(batch)
        batch = replay.sample(8)
    calls = {"act": lambda: algorithm.act(collector.latest)}
    calls["update"] = lambda: [algorithm.update(batch) for _ in range(2)]
    calls["update"]()
    return algorithm, calls


def parts_of(algorithm):
    networks = algorithm.networks if hasattr(algorithm, "networks") else algorithm.network
    optimizers = getattr(getattr(algorithm, "_learner", None), "optimizers", {}).values()
    others = [
        getattr(algorithm, name, None)
        for name in ("values", "_optimizer", "_descent", "_gradient_step")
    ]
    return [algorithm, *networks.modules(), *optimizers, *filter(None, others)]


def methods_called(call, parts):
    """The package's methods that `call` runs on these objects, as (index, name)."""
    found, places = set(), {id(part): i for i, part in enumerate(parts)}

    def trace(frame, event, _):
        place, name = places.get(id(frame.f_locals.get("self"))), frame.f_code.co_name
        if event == "call" and place is not None:
            method = inspect.getattr_static(parts[place], name, None)
            if inspect.isfunction(method) and method.__module__.startswith("rl_engine"):
                found.add((place, name))

    sys.setprofile(trace)
    try:
        call()
    finally:
        sys.setprofile(None)
    return found


@pytest.mark.parametrize("action", ["act", "update"])
@pytest.mark.parametrize(("name", "env_id"), CASES)
def test_every_method_that_a_fast_path_skips_is_called_once_it_is_replaced(name, env_id, action):
    algorithm, calls = started(name, env_id, **({"epochs": 1} if name == "PPO" else {}))
    call, parts = calls[action], parts_of(algorithm)
    fast = methods_called(call, parts)
    with register_module_forward_hook(lambda *_: None):
        call()
        skipped = methods_called(call, parts) - fast
    assert skipped

    for place, method in sorted(skipped):
        part, seen = parts[place], []
        original = getattr(type(part), method)

        def spy(self, *args, original=original, seen=seen, **kwargs):
            seen.append(self)
            return original(self, *args, **kwargs)

        subclass = type("Subclass", (type(part),), {method: spy})
        for way in (
            (part, "__class__", subclass),
            (type(part), method, spy),
            (vars(part), method, spy.__get__(part)),
        ):
            call()
            call()
            seen.clear()
            with pytest.MonkeyPatch.context() as patch:
                (patch.setitem if type(way[0]) is dict else patch.setattr)(*way)
                call()
                call()
                seen.clear()  # The first gradient steps go through autograd in any case.
                call()
            assert any(x is part for x in seen), (type(part), method, way[1])
    call()
    assert not methods_called(call, parts) & skipped


@pytest.mark.parametrize(("name", "env_id"), [CASES[0], CASES[2]])
def test_a_subclass_learns_its_own_targets(name, env_id):
    class Seven(getattr(algorithms, name)):
        def targets(self, sample):
            usual = super().targets(sample)
            return usual._replace(locations=torch.full_like(usual.locations, 7.0))

    _, calls = started(name, env_id, Seven, lr=0.05)
    values = [calls["update"]()[-1]["q_value"] for _ in range(60)]
    assert values[-1] == pytest.approx(7, abs=0.3)


@pytest.mark.parametrize(("name", "env_id"), [CASES[0], CASES[2], CASES[3]])
def test_a_subclass_that_overrides_nothing_skipped_stays_fused(name, env_id, backward_passes):
    class Logged(getattr(algorithms, name)):
        def update(self, batch):
            return super().update(batch) | {"own": 1.0}

    _, calls = started(name, env_id, Logged)
    backward_passes.clear()
    assert calls["update"]()[0]["own"] == 1
    assert not backward_passes


class AlwaysRight(nn.ActionHead):
    def sample(self, outputs, masks=None, **how):
        return super().sample(outputs + torch.tensor([0, 1e3]), masks, **how)


class Swapped(nn.ActionHead):
    def actions(self, sampled):
        return 1 - super().actions(sampled)


@pytest.mark.parametrize(("head", "action"), [(AlwaysRight, 1), (Swapped, 1), (nn.ActionHead, 0)])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("PPO", {}), ("DQN", {}), ("DQN", {"exploration": "boltzmann"}), ("SAC", {})],
)
def test_acting_follows_a_head_that_was_put_in_later(name, settings, head, action):
    algorithm, calls = started(name, "CartPole-v1", **settings)
    algorithm.actor.head = head(envs.make("CartPole-v1").action_space)
    bias = algorithm.actor.tower.mlp.biases[-1].data
    bias.copy_(torch.tensor([100.0, 0]))
    assert calls["act"]()["actions"].tolist() == [action] * 2
    bias.copy_(torch.tensor([0, 100.0]))
    assert calls["act"]()["actions"].tolist() == [int(head is not Swapped)] * 2


def test_an_actors_own_decide_is_called_at_the_boltzmann_temperature():
    dqn, calls = started("DQN", "CartPole-v1", exploration="boltzmann", boltzmann_temperature=1e-6)
    decide, seen = dqn.actor.decide, []
    dqn.actor.decide = lambda *args, **kwargs: seen.append(1) or decide(*args, **kwargs)
    dqn.actor.tower.mlp.weights[-1].data.zero_()
    dqn.actor.tower.mlp.biases[-1].data.copy_(torch.tensor([0, 0.01]))
    assert [calls["act"]()["actions"].tolist() for _ in range(10)] == [[1, 1]] * 10
    assert len(seen) == 10


@pytest.mark.parametrize("source", [Recall, lambda: Follow(ACTION_SPACES["dict"])])
def test_the_loss_takes_a_heads_own_logprobs_and_entropy(source):
    settings = {"rollout_steps": 6, "minibatch_size": 16, "epochs": 1, "value_clip": 0.1}
    (plain, collector), (own, _) = (build("PPO", source, **settings) for _ in range(2))
    usual = own.actor.head.logprob_entropy

    def with_more_entropy(*arguments):
        logprobs, entropy = usual(*arguments)
        return logprobs, entropy + 1

    own.actor.head.logprob_entropy = with_more_entropy
    batch = next(collector)
    batch["valid"] = torch.arange(48).view(6, 8) % 5 > 0
    expected = plain.update(batch)
    expected["entropy"] += 1
    assert own.update(batch) == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("action", ["act", "update"])
def test_a_patched_call_counts_as_an_override(action, monkeypatch):
    (_, calls), seen = started("DQN", "CartPole-v1"), []
    monkeypatch.setattr(nn.MLP, "__call__", lambda self, x: seen.append(1) or self.forward(x))
    calls[action]()
    assert seen
