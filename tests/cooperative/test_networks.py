"""The transformer, the agents' memory and the mixer, against plainer ways to the same numbers."""

import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_engine import nn
from rl_engine.nested import apply
from rl_engine.nn.agent_transformer import AgentTransformer
from rl_engine.nn.agent_values import GRU

TEAMS = {"a": ("a_0", "a_1"), "b": ("b_0",), "c": ("c_0", "c_1")}
SEEN = {"a": Box(-1, 1, (3,)), "b": Discrete(4), "c": Box(-1, 1, (2, 2))}
ACTIONS = {
    "a": Discrete(5, start=-2),
    "b": Box(np.float32([2, -10]), np.float32([6, 0])),
    "c": Dict({"pick": MultiDiscrete([2, 3]), "bits": MultiBinary(2), "push": Box(-1, 3, (1,))}),
}
COLUMNS = {"a": slice(0, 2), "b": slice(2, 3), "c": slice(3, 5)}


def stirred(module, seed=0):
    """At first the attention hardly counts, which would hide its faults."""
    torch.manual_seed(seed)
    for weight in module.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return module


def transformer(teams=TEAMS, **options):
    options = {"size": 12, "heads": 3, "layers": 2, **options}
    return stirred(AgentTransformer(teams, SEEN, ACTIONS, **options))


def situation(rows):
    seen = {"a": torch.randn(rows, 2, 3), "b": torch.randint(4, (rows, 1))}
    masks = torch.rand(rows, 2, 5) < 0.5
    masks[..., 3] = True
    return seen | {"c": torch.randn(rows, 2, 2, 2)}, {"a": masks}


def forced(network, seen, masks, draws, present):
    outputs = network.outputs(network.encode(seen, present), draws, present)
    parts = []
    for team in network.members:
        own = masks.get(team.name)
        rows = (x[team.name].flatten(0, 1) for x in (outputs, draws))
        scored = team.head.logprob_entropy(*rows, None if own is None else own.flatten(0, 1))
        parts.append(scored.logprobs.view(-1, team.count))
    return torch.cat(parts, 1)


@pytest.mark.parametrize("absences", [False, True])
@pytest.mark.parametrize("squash", [False, True])
def test_sampled_logprobs_equal_the_teacher_forced_ones(target, absences, squash):
    network, (seen, masks) = transformer(squash=squash), situation(32)
    present = torch.tensor(list(itertools.product([False, True], repeat=5))) if absences else None
    network.to(target.device)
    seen, masks = (apply(lambda x: x.to(target.device), x) for x in (seen, masks))
    present = present if present is None else present.to(target.device)
    joint = network.sample(network.encode(seen, present), masks, present)
    torch.testing.assert_close(
        joint.logprobs, forced(network, seen, masks, joint.draws, present), atol=1e-4, rtol=1e-4
    )
    assert masks["a"].gather(2, joint.actions["a"][..., None] + 2).all()
    for team, actions in joint.actions.items():
        one = apply(lambda x: x[7, -1].numpy(force=True), actions)
        assert team == "c" or ACTIONS[team].contains(one)


@pytest.mark.parametrize("masked", [False, True])
def test_an_action_reaches_every_later_agent_and_no_other(masked):
    network, (seen, masks) = transformer(), situation(16)
    present = torch.ones(16, 5, dtype=torch.bool) if masked else None
    encoded = network.encode(seen, present)
    first, second = (network.sample(encoded, masks, present).draws for _ in range(2))
    before = network.outputs(encoded, first, present)
    for agent, (team, member) in enumerate((t, i) for t in TEAMS for i in range(len(TEAMS[t]))):
        draws = apply(torch.clone, first)
        draws[team][:, member] = second[team][:, member]
        after = network.outputs(encoded, draws, present)
        moved = torch.cat([(after[t] != before[t]).any(2).any(0) for t in TEAMS])
        assert moved.tolist() == [other > agent for other in range(5)]


def test_an_absent_agent_is_as_if_it_did_not_exist():
    whole, (seen, masks) = transformer(agent_ids=False), situation(6)
    fewer = transformer({"a": ("a_1",), "c": TEAMS["c"]}, agent_ids=False)
    kept = {k: x for k, x in whole.state_dict().items() if not k.startswith("teams.1.")}
    fewer.load_state_dict({k.replace("teams.2.", "teams.1."): x for k, x in kept.items()})
    present = torch.tensor([False, True, False, True, True]).expand(6, -1)
    encoded = whole.encode(seen, present)
    draws = whole.sample(encoded, masks, present).draws
    outputs = whole.outputs(encoded, draws, present)

    def without(x):
        return {"a": x["a"][:, 1:], "c": x["c"]}

    theirs = fewer.encode(without(seen), None)
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(whole.values(encoded)[:, present[0]], fewer.values(theirs), **close)
    torch.testing.assert_close(
        without(outputs), fewer.outputs(theirs, without(draws), None), **close
    )


def test_joint_actions_are_drawn_as_often_as_their_probabilities_say():
    teams, actions = {"a": ("a_0", "a_1", "a_2")}, {"a": Discrete(2)}
    network = stirred(AgentTransformer(teams, SEEN, actions, size=8))
    seen = torch.randn(1, 3, 3)
    every = {"a": torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)))[..., None]}
    chances = forced(network, {"a": seen.expand(8, -1, -1)}, {}, every, None).sum(1).exp()
    drawn = network.decide({"a": seen.expand(20_000, -1, -1)}, deterministic=False)[0]["a"]
    shares = (drawn @ torch.tensor([4, 2, 1])).bincount(minlength=8) / 20_000
    torch.testing.assert_close(shares, chances.detach(), atol=0.015, rtol=0)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 5), st.integers(0, 99))
def test_the_gru_and_its_gradients_equal_torchs_cell(steps, rows, size, seed):
    ours, cell = stirred(GRU(size), seed).double(), torch.nn.GRUCell(3 * size, size).double()
    cell.weight_ih.data, cell.weight_hh.data = torch.eye(3 * size).double(), ours.weight.data
    cell.bias_ih.data.zero_()
    cell.bias_hh.data = torch.cat([torch.zeros(2 * size), ours.bias.data])
    inputs = torch.randn(steps, rows, 3 * size, dtype=torch.float64, requires_grad=True)
    state, starts = torch.randn(rows, size).double(), torch.rand(steps, rows) < 0.3
    upstream = torch.randn(size, rows, steps).double().permute(2, 1, 0)

    got, expected = ours(inputs, state, starts), []
    for x, fresh in zip(inputs, starts, strict=True):
        expected.append(state := cell(x, state * ~fresh[:, None]))
    expected = torch.stack(expected)
    torch.testing.assert_close(got, expected)
    theirs = torch.autograd.grad(expected, [inputs, cell.weight_hh, cell.bias_hh], upstream)
    found = torch.autograd.grad(got, [inputs, ours.weight, ours.bias], upstream)
    torch.testing.assert_close(found, (*theirs[:2], theirs[2][2 * size :]))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(0, 99))
def test_the_mix_never_falls_so_each_agents_best_action_is_the_teams(agents, seed):
    mixer = stirred(nn.MonotonicMixer(agents, 5, size=7, hidden=9), seed)
    states, values = 3 * torch.randn(50, 5), (5 * torch.randn(50, agents)).requires_grad_()
    (slopes,) = torch.autograd.grad(mixer(values, states).sum(), values)
    assert (slopes >= 0).all()
    assert slopes.std() > 0

    tables = torch.randn(agents, 3)
    joint = torch.tensor(list(itertools.product(*tables.tolist())))
    best = mixer(joint, states[:1].expand(len(joint), -1)).max()
    torch.testing.assert_close(mixer(tables.amax(1), states[0]), best)


def test_a_worked_mix():
    mixer = nn.MonotonicMixer(2, 1, size=2, hidden=1)
    for weight in mixer.parameters():
        weight.data.zero_()
    mixer.first.biases[-1].data = torch.tensor([1.0, -2.0, -0.5, 1.0])
    mixer.bias.weights[0].data = torch.tensor([[1.0], [-1.0]])
    mixer.second.biases[-1].data = torch.tensor([-3.0, 0.5])
    mixer.value.biases[-1].data.fill_(-0.25)
    # The hidden layer gets 1 - 0.5 * 2 + 2 and 2 - 2 - 2.
    mixed = mixer(torch.tensor([1.0, -2.0]), torch.tensor([2.0]))
    assert mixed.item() == pytest.approx(3 * 2 + 0.5 * (math.exp(-2) - 1) - 0.25)
