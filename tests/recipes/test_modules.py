"""A run trains its own copy of the module that it is given."""

import copy
import threading

import pytest
import torch
from gymnasium import spaces

import rl_engine
from rl_engine import algorithms, envs
from rl_engine.errors import UserError
from rl_engine.recipes.registry import METHODS, find
from tests.test_every_method import FLAGS

OBSERVED, CHOICE, REAL = spaces.Box(-1, 1, (4,)), spaces.Discrete(2), spaces.Box(-1, 1, (1,))
SHORT = {"steps": 64, "num_envs": 2, "rollout_steps": 16, "preset": False, "quiet": True}


def encoder(inputs=4):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 6), torch.nn.BatchNorm1d(6))


def addresses(module):
    return {x.data_ptr() for x in module.state_dict().values()}


FORMS = {
    "module": lambda shared: shared,
    "factory that returns it": lambda shared: lambda: shared,
    "factory that builds on it": lambda shared: (
        lambda: torch.nn.Sequential(shared, torch.nn.Linear(6, 5))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_two_runs_with_one_module_are_independent(form, tmp_path):
    shared = encoder()
    before, module = copy.deepcopy(shared.state_dict()), FORMS[form](shared)
    first = rl_engine.train("ppo", "CartPole-v1", module=module, out=tmp_path / "a", **SHORT)
    trained = copy.deepcopy(first.actor.state_dict())
    assert not next(first.actor.parameters()).equal(before["0.weight"])
    second = rl_engine.train("ppo", "CartPole-v1", module=module, **SHORT)
    loaded = rl_engine.load(tmp_path / "a", module=module)
    for policy in (first, second, loaded):
        torch.testing.assert_close(policy.actor.state_dict(), trained, rtol=0, atol=0)
    torch.testing.assert_close(shared.state_dict(), before, rtol=0, atol=0)
    assert shared.training


@pytest.mark.parametrize("name", [k for k, x in METHODS.items() if x.path.startswith("algorithms")])
def test_no_algorithm_holds_the_callers_weights(name):
    kind, shared = find(name).cls, encoder()
    arguments = OBSERVED, CHOICE if "CartPole" in FLAGS[name] else REAL
    if kind.multi_agent:
        arguments, shared = (envs.make("mpe2.simple_spread_v4").spaces,), encoder(18)
    if name == "self-play":
        arguments += (kind.Config(side=("agent_0",)),)
    try:
        actor = kind.blank_actor(*arguments, module=shared)
    except UserError as error:
        if "never reads self.module" in str(error) and not hasattr(kind.Config, "module"):
            return  # It takes none.
        raise
    assert any(p.equal(shared[0].weight) for p in actor.parameters())
    assert not addresses(actor) & addresses(shared)


class Closure(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)
        self.apply_layer = lambda x: self.layer(x)

    def forward(self, x):
        return self.apply_layer(x)


def locked():
    module = encoder()
    module.lock = threading.Lock()
    return module


@pytest.mark.parametrize(
    ("factory", "message"), [(Closure, "still uses the original's"), (locked, "deepcopy raised")]
)
def test_a_module_that_cannot_be_copied_is_refused_only_where_a_copy_is_needed(factory, message):
    with pytest.raises(UserError, match=message):
        algorithms.PPO(OBSERVED, CHOICE, module=factory())
    with pytest.raises(UserError, match=message):
        algorithms.DQN(OBSERVED, CHOICE, module=factory)  # for its target network
    assert algorithms.PPO(OBSERVED, CHOICE, module=factory).network.custom
