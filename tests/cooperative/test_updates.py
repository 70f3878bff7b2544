"""What MAT, VDN and QMIX learn towards, in a game that agents join and leave."""

import copy

import pytest
import torch

from rl_engine import algorithms, envs, nn
from rl_engine.collect import Collector
from rl_engine.errors import UserError
from rl_engine.nested import apply
from rl_engine.replay import ReplayConfig, Sequences, TeamReplay
from tests.cooperative.games import Shifts
from tests.cooperative.test_networks import stirred

PLACES = [("scout", 0), ("scout", 1), ("carrier", 0)]
SMALL = {"hidden_sizes": (7,), "memory_size": 5, "gamma": 0.9, "learning_starts": 0}


def make(name, rows=1, steps=3, **settings):
    env = envs.make(Shifts, envs.AgentEnvConfig(num_envs=rows))
    config = getattr(algorithms, f"{name}Config")(**settings)
    algorithm = getattr(algorithms, name)(env.spaces, config, horizon=100)
    return algorithm, Collector(env, algorithm.act, steps=steps, seed=3)


def stored(collector, batches):
    """A replay of so many batches, and all of their steps as the collector gave them."""
    replay = TeamReplay(ReplayConfig(buffer_size=200), lambda: collector.latest, gamma=0.9)
    parts = []
    for _ in range(batches):
        parts.append(next(collector))
        replay.add(parts[-1])
    return replay, apply(lambda *x: torch.cat(x), *parts)


def test_worked_targets():
    rewards, values = torch.tensor([[1.0, 2, 3, 4, 5, 9], [10, 20, 30, 40, 50, 90]])[..., None]
    terminated, truncated, padding = (torch.arange(6)[:, None] == t for t in (1, 3, 5))
    ends = {"terminated": terminated, "truncated": truncated, "mask": ~padding}
    one_step = algorithms.lambda_targets(rewards, values, gamma=0.5, lam=0, **ends)
    assert one_step[:, 0].tolist() == [6, 2, 18, 24, 30, 0]
    mixed = algorithms.lambda_targets(rewards, values, gamma=0.5, lam=0.25, **ends)
    assert mixed[:, 0].tolist() == [1 + (7.5 + 0.5) / 2, 2, 3 + (22.5 + 6) / 2, 24, 30, 0]


def test_worked_choice_and_loss():
    values, judged = torch.tensor([[1.0, 2, 3]]), torch.tensor([[-7.0, 9, -8]])
    assert algorithms.greedy_values(values, judged).item() == 2
    assert algorithms.greedy_values(values, judged, judged < 0).item() == 1

    values = torch.tensor([[2.0, 0.5], [-1, torch.nan]], requires_grad=True)
    given = values, torch.zeros(2, 2), ~values.isnan()
    loss = algorithms.sequence_loss(*given, weights=torch.tensor([0.5, 2]))
    assert loss.item() == pytest.approx((2 + 0.5 + 0.5) / 3)
    gradient = torch.autograd.grad(loss, values)[0]
    torch.testing.assert_close(gradient, torch.tensor([[2.0, 2], [-1, 0]]) / 3)
    assert algorithms.sequence_loss(*given, huber=True).item() == pytest.approx(2.125 / 3)


def agent_values(actor, agent, observation, last, memory):
    """One agent's step, from the weights and the equations of a GRU."""
    team = actor.teams[agent // 2]
    choices = team.head.width
    parts = observation, torch.eye(choices + 1)[last][1:], torch.eye(3)[agent, : 2 * (agent < 2)]
    x = team.mlp(torch.cat(parts))
    if team.gru is None:
        return x, memory
    (xr, xz, xn), (hr, hz, hn) = x.chunk(3), (team.gru.weight @ memory).chunk(3)
    new = torch.tanh(xn + torch.sigmoid(xr + hr) * (hn + team.gru.bias))
    memory = new + torch.sigmoid(xz + hz) * (memory - new)
    return team.out(memory), memory


def mixed(mixer, values, state):
    """`values` has an entry for each agent in the game."""
    if not list(mixer.parameters()):
        return sum(values.values())
    each, absent = zip(*((values.get(a, 0.0), a not in values) for a in range(3)), strict=True)
    return mixer.mix(torch.tensor(each), torch.cat([state, torch.tensor(absent)]))


@torch.no_grad()
def step_by_step(algorithm, raw, first, length):
    """The values and the targets of env 0's steps, from the collector's own record of them."""
    c, raw = algorithm.config, apply(lambda x: x[:, 0], raw)
    actors = algorithm.actor, algorithm._learner.targets["actor"]
    memories = [list(raw["states"][first, :, :-1]) for _ in actors]
    taken, gains = [], []
    for t in range(first, first + length):
        values, best = {}, {}
        for a, (team, i) in enumerate(PLACES):
            fresh = raw["starts"][t, a]
            last = 0 if fresh or t == 0 else raw["choices"][t - 1, a] + 1
            for actor, own in zip(actors, memories, strict=True):
                seen = raw["observations"][team][t, i]
                q, own[a] = agent_values(actor, a, seen, last, own[a] * ~fresh)
                if actor is algorithm.actor and raw["valid"][t, a]:
                    values[a] = q[raw["choices"][t, a]]
            if raw["truncated"][t, a] if raw["ended"][t] else raw["valid"][t + 1, a]:
                joins = not raw["valid"][t, a]
                seen, last = raw["next_observations"][team][t, i], raw["choices"][t, a] + 1
                own, target = (
                    agent_values(actor, a, seen, 0 if joins else last, m[a] * (not joins))[0]
                    for actor, m in zip(actors, memories, strict=True)
                )
                allowed = raw["next_action_masks"][team][t, i].nonzero()[:, 0]
                best[a] = target[max(allowed, key=(own if c.double else target).__getitem__)]
        taken.append(mixed(algorithm.mixer, values, raw["global_states"][t]))
        state = raw["next_global_states"][t] if raw["ended"][t] else raw["global_states"][t + 1]
        following = mixed(algorithm._learner.targets["mixer"], best, state) if best else 0.0
        share = 1 if c.team_reward == "sum" else len(values)
        gains.append((raw["rewards"][t].sum() / share, following, raw["ended"][t]))
    targets = []
    for reward, following, ended in reversed(gains):
        if targets and not ended:
            following = (1 - c.td_lambda) * following + c.td_lambda * targets[0]
        targets.insert(0, reward + c.gamma * following)
    return torch.stack(taken)[c.burn_in :], torch.stack(targets)[c.burn_in :]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("VDN", {"td_lambda": 0.0, "double": False, "team_reward": "sum"}),
        ("VDN", {"td_lambda": 0.6, "recurrent": "none"}),
        ("QMIX", {"td_lambda": 0.7, "burn_in": 2}),
    ],
)
def test_values_and_targets_equal_a_loop_over_steps_and_agents(name, settings):
    algorithm, collector = make(name, **SMALL, **settings)
    replay, raw = stored(collector, 8)
    ends = raw["ended"][:, 0]
    assert {*raw["truncated"][ends, 0, 1].tolist()} == {False, True}
    stirred(algorithm._learner.networks, 1)  # Neither network is the one that acted, nor the other.
    stirred(algorithm._learner.targets, 2)
    firsts = [0, 1, 3, 4, 7, 10, 15]
    sample = Sequences(replay.ring, 7).read([t + t // 5 for t in firsts])
    got = algorithm._learner.values_and_targets(sample)
    for n, first in enumerate(firsts):
        expected = step_by_step(algorithm, raw, first, 7)
        torch.testing.assert_close([x[:, n] for x in got], list(expected), atol=1e-4, rtol=1e-4)


def test_a_sequence_that_runs_out_bootstraps_from_its_last_step():
    algorithm, collector = make("QMIX", **SMALL)
    replay, _ = stored(collector, 1)
    short, padded = (Sequences(replay.ring, n).read([1]) for n in (2, 6))
    expected, got = map(algorithm._learner.values_and_targets, (short, padded))
    torch.testing.assert_close([x[:2] for x in got], list(expected))
    twin = copy.deepcopy(algorithm)
    assert algorithm.update(short) == pytest.approx(twin.update(padded), rel=1e-4)
    torch.testing.assert_close(algorithm.errors, twin.errors)


def test_stored_states_are_those_that_a_replay_of_the_steps_gives():
    algorithm, collector = make("VDN", **SMALL)
    replay, raw = stored(collector, 4)
    sample = Sequences(replay.ring, 12).read([0])
    seen, states = sample["observations"], raw["states"]
    _, after = algorithm.actor(seen["agents"], states[..., -1], states[0, ..., :-1], seen["starts"])
    goes_on = raw["valid"][1:] & ~raw["starts"][1:]
    torch.testing.assert_close(after[:-1][goes_on], states[1:, ..., :-1][goes_on])
    assert not states[raw["starts"]].any()


def test_each_agent_explores_by_itself_among_the_actions_allowed():
    algorithm, collector = make("VDN", **{**SMALL, "epsilon": 0.6, "final_epsilon": 0.1})
    many = [
        apply(lambda x: x.repeat_interleave(4000, 0), x) if x is not None else x
        for x in collector.latest
    ]
    step = envs.Step(*many)._replace(
        action_masks={"scout": torch.tensor([1, 0, 1, 1]).bool().expand(4000, 2, 4)}
    )
    best = algorithm.actor.decide(step.observations, step.action_masks, deterministic=True)[0]
    assert algorithm.act.metrics() == {"epsilon": 0.6}
    choices = algorithm.act(step)["choices"]
    assert {*choices[:, 0].tolist()} == {0, 2, 3}
    assert {*choices[:, 2].tolist()} == {0, 1}
    strays = choices[:, 0] != best["scout"][:, 0], choices[:, 2] != best["carrier"][:, 0] - 5
    shares = [x.float().mean().item() for x in (*strays, strays[0] & strays[1])]
    assert shares == pytest.approx([0.4, 0.3, 0.12], abs=0.03)
    for algorithm.act.steps, epsilon in ((10, 0.35), (20, 0.1), (500, 0.1)):
        assert algorithm.act.metrics()["epsilon"] == pytest.approx(epsilon)


def test_the_target_moves_only_when_it_is_due():
    algorithm, collector = make("QMIX", **SMALL, target_update_every=2, tau=0.25)
    sample = stored(collector, 3)[0].sample_sequences(4, 3)
    flat = torch.nn.utils.parameters_to_vector
    before = flat(algorithm._learner.targets.parameters())
    algorithm.update(sample)
    assert torch.equal(flat(algorithm._learner.targets.parameters()), before)
    algorithm.update(sample)
    expected = before.lerp(flat(algorithm._learner.networks.parameters()), 0.25)
    torch.testing.assert_close(
        flat(algorithm._learner.targets.parameters()), expected, atol=1e-7, rtol=0
    )
    assert all(
        p.ne(q).any()
        for p, q in zip(
            algorithm._learner.networks.parameters(),
            algorithm._learner.targets.parameters(),
            strict=True,
        )
    )


@torch.no_grad()
def test_mats_advantages_are_the_teams():
    mat, collector = make("MAT", steps=23, embedding_size=8, gamma=0.9, gae_lambda=0.7)
    stirred(mat.actor)
    mat._value_norm.update(torch.tensor([1.0, 7.0]))
    batch = next(collector)

    def value(observations, t, present):
        encoded = mat.actor.encode(apply(lambda x: x[t], observations), present)
        return 4 + 3 * mat.actor.values(encoded)[present].mean()

    expected, advantage = [], 0.0
    for t in reversed(range(23)):
        valid, ended = batch["valid"][t], batch["ended"][t, 0]
        if ended and batch["terminated"][t].any():
            following = 0.0
        elif ended or t == 22:
            following = value(batch["next_observations"], t, valid)
        else:
            following = value(batch["observations"], t + 1, batch["valid"][t + 1])
        error = batch["rewards"][t][valid].mean() + 0.9 * following
        advantage = error - value(batch["observations"], t, valid) + 0.63 * advantage * ~ended
        expected.insert(0, advantage)
    got = mat.advantages(batch)[0].advantages[:, 0]
    torch.testing.assert_close(got, torch.stack(expected), atol=1e-4, rtol=1e-4)


def test_mats_loss_is_a_mean_over_the_agents_in_the_game():
    settings = {"lr": 0.0, "epochs": 1, "normalize_values": False, "normalize_advantages": False}
    mat, collector = make("MAT", rows=2, steps=9, embedding_size=8, **settings)
    stirred(mat.actor)
    batch = next(collector)
    (advantages, returns), values = mat.advantages(batch)
    valid, metrics = batch["valid"], mat.update(batch)
    assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
    policy_loss = -advantages[..., None].expand_as(valid)[valid].mean()
    assert metrics["policy_loss"] == pytest.approx(policy_loss.item(), rel=1e-4)
    value_loss = (values - returns[..., None])[valid].square().mean()
    assert metrics["value_loss"] == pytest.approx(value_loss.item(), rel=1e-4)

    batch["observations"]["scout"][~valid[..., :2]] = 5.0
    batch["draws"]["scout"][~valid[..., :2]] = 2.0
    batch["logprobs"][~valid] = torch.nan
    assert mat.update(batch) == pytest.approx(metrics, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", ["MAT", "QMIX"])
def test_bad_batches_are_named_and_change_no_weight(name):
    algorithm, collector = make(name, steps=6)
    batch = next(collector) if name == "MAT" else stored(collector, 1)[0].sample_sequences(2, 3)
    before = copy.deepcopy(algorithm.actor.state_dict())
    with pytest.raises(UserError, match="lacks rewards"):
        algorithm.update({key: x for key, x in batch.items() if key != "rewards"})
    batch["rewards"][0] = torch.inf
    with pytest.raises(
        nn.NonFiniteGradientError, match="rewards of the sample hold NaN or infinity"
    ):
        algorithm.update(batch)
    torch.testing.assert_close(algorithm.actor.state_dict(), before, atol=0, rtol=0)
