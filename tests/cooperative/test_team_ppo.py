"""IPPO and MAPPO: what they learn from, and what their policies take."""

import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import rl_engine
from rl_engine import algorithms, envs
from rl_engine.collect import Collector
from rl_engine.errors import UserError
from rl_engine.nested import apply
from rl_engine.nn.values import ValueNorm
from tests.cooperative.games import Leaving, Lottery, Recall, Roles, Sampled, Shifts, Turns
from tests.cooperative.test_games import payoff

SMALL = {"hidden_sizes": (16,), "memory_size": 8, "epochs": 2}
QUICK = {**SMALL, "num_envs": 16, "rollout_steps": 6, "lr": 0.02, "quiet": True}


def make(name, game, rows=1, steps=4, **settings):
    env = envs.make(game, envs.AgentEnvConfig(num_envs=rows))
    config = getattr(algorithms, f"{name}Config")(**SMALL | settings)
    algorithm = getattr(algorithms, name)(env.spaces, config)
    return algorithm, Collector(env, algorithm.act, steps=steps, seed=3)


def stir(algorithm):
    """A new policy is nearly uniform, whatever it is shown."""
    generator = torch.Generator().manual_seed(0)
    for weight in algorithm.actor.parameters():
        weight.data += 0.5 * torch.randn(weight.shape, generator=generator)


def weights(algorithm):
    return copy.deepcopy([group["modules"] for group in algorithm.state_dict()["crews"]])


@pytest.mark.parametrize("name", ["IPPO", "MAPPO"])
def test_an_agent_that_leaves_early_gives_only_its_own_samples(name):
    algorithm, collector = make(name, Leaving, gamma=1.0, gae_lambda=1.0)
    assert algorithm.update(next(collector))["samples"] == 6
    (state,), returns = weights(algorithm), np.array([2, 1, 4, 3, 2, 1])
    assert state["value_norm.mean"].item() == pytest.approx(returns.mean(), abs=1e-5)
    assert state["value_norm.var"].item() == pytest.approx(returns.var(), abs=1e-5)


def test_a_move_is_credited_with_what_is_paid_while_the_other_moves():
    settings = {"gamma": 0.5, "gae_lambda": 1.0, "share_parameters": False}
    algorithm, collector = make("MAPPO", Turns, steps=5, **settings)
    assert algorithm.update(next(collector))["samples"] == 5
    returns = [1.75, 1.5, 4, 2, 5], [0.84375, 2.6875, 1.375, 3.75, -0.5]
    means = [state["value_norm.mean"].item() for state in weights(algorithm)]
    assert means == pytest.approx(np.mean(returns, 1), abs=1e-5)


def test_the_critics_loss_equals_a_loop_over_steps_and_agents():
    """With time limits, a batch that ends within an episode, and agents that join."""
    settings = {"gamma": 0.9, "gae_lambda": 0.7, "normalize_values": False, "epochs": 1}
    algorithm, collector = make("MAPPO", Shifts, rows=2, steps=13, **settings)
    batch, losses = next(collector), []
    for learner, (team, columns) in zip(
        algorithm._learners, collector.env.spaces.columns.items(), strict=True
    ):
        size, errors = columns.stop - columns.start, []
        for row, i in np.ndindex(2, size):

            def value(when, t):
                seen = batch[f"{when}observations"][team][t, row, i]  # noqa: B023
                own = torch.eye(size)[i, : size if size > 1 else 0]  # noqa: B023
                x = torch.cat([seen, batch[f"{when}global_states"][t, row], own])  # noqa: B023
                return learner.critic.values(x[None])[0].item()  # noqa: B023

            advantage = 0.0
            for t in reversed(range(13)):
                names = "valid", "rewards", "terminated", "truncated"
                valid, reward, over, late = (batch[x][t, row, columns][i].item() for x in names)
                if valid:
                    following = value("next_", t) if late or t == 12 else value("", t + 1)
                    delta = reward + 0.9 * following * (not over) - value("", t)
                    advantage = delta + 0.9 * 0.7 * advantage * (not (over or late))
                    errors.append(advantage**2)
        losses.append(np.mean(errors))
    assert algorithm.update(batch)["value_loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("game", [Shifts, Turns])
@pytest.mark.parametrize("recurrent", ["none", "gru", "lstm"])
def test_an_unchanged_policy_has_a_ratio_of_1(game, recurrent):
    """So the update sees the masks and the memories that acting saw."""
    settings = {"recurrent": recurrent, "sequence_length": 3, "minibatch_size": 9, "clip": 1e-4}
    algorithm, collector = make("MAPPO", game, rows=3, steps=7, lr=0.0, epochs=1, **settings)
    stir(algorithm)
    for _ in range(2):
        batch = next(collector)
        metrics = algorithm.update(batch)
        assert (metrics["clip_fraction"], metrics["samples"]) == (0, batch["acting"].sum())


@pytest.mark.parametrize("recurrent", ["none", "gru"])
def test_what_stands_in_for_an_absent_agent_changes_nothing(recurrent):
    found = []
    for filler in (0.0, 7.0):
        algorithm, collector = make("MAPPO", Shifts, rows=2, steps=7, recurrent=recurrent)
        batch = next(collector)
        batch["rewards"][~batch["valid"]] = filler
        for team, columns in collector.env.spaces.columns.items():
            absent = ~batch["valid"][..., columns]
            batch["observations"][team][absent] = batch["next_observations"][team][absent] = filler
            batch["decisions"][team]["logprobs"][absent] = filler
        algorithm.update(batch)
        found.append(weights(algorithm))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("game", [Shifts, Turns])
def test_the_finished_actors_remember_as_training_did(game):
    algorithm, collector = make("IPPO", game, rows=2, steps=9, recurrent="lstm")
    batch, state = next(collector), algorithm.actor.initial_state(2)
    for t in range(9):
        now = apply(lambda x: x[t], batch)  # noqa: B023
        state = state.masked_fill(now["starts"][..., None], 0)
        kept = torch.cat([x["states"] for x in now["decisions"].values()], 1)
        torch.testing.assert_close(state, kept)
        given = now["observations"], now["action_masks"], state
        with torch.no_grad():
            _, state = algorithm.actor.decide(*given, acting=now["acting"], deterministic=True)


@pytest.mark.parametrize(
    ("name", "normalize", "explains"),
    [("MAPPO", True, True), ("IPPO", True, False), ("MAPPO", False, False)],
)
def test_large_returns_that_follow_the_state_need_a_central_and_normalised_critic(
    name, normalize, explains
):
    settings = {"normalize_values": normalize, "lr": 0.02, "minibatch_size": 32}
    algorithm, collector = make(name, Lottery, rows=8, steps=8, **settings)
    metrics = [algorithm.update(next(collector)) for _ in range(6)]
    share = metrics[-1]["explained_variance"]
    assert share > 0.9 if explains else share < 0.3


def test_value_statistics_are_those_of_all_returns_with_decaying_weights():
    norm, first, second = ValueNorm(decay=0.5), [10.0, 30.0], [100.0, 300.0]
    norm.update(torch.tensor(first))
    norm.update(torch.tensor([*second, np.nan]), torch.tensor([True, True, False]))
    mean = np.average(first + second, weights=[1, 1, 2, 2])
    std = np.average((np.array(first + second) - mean) ** 2, weights=[1, 1, 2, 2]) ** 0.5
    assert norm.normalize(torch.tensor(50.0)).item() == pytest.approx((50 - mean) / std)
    assert norm.denormalize(torch.tensor(2.0)).item() == pytest.approx(mean + 2 * std)


@pytest.mark.parametrize(
    ("settings", "networks", "best"),
    [({}, 1, 1), ({"agent_ids": False}, 1, 0), ({"share_parameters": False}, 2, 1)],
)
def test_different_roles_need_ids_or_separate_networks(settings, networks, best):
    policy = rl_engine.train("ippo", Roles, steps=1000, **QUICK, **settings)
    assert len(policy.actor.actors) == networks
    assert payoff(policy, Roles()) == best


@pytest.mark.slow
def test_recurrent_agents_recall_what_they_saw():
    policy = rl_engine.train("mappo", Recall, steps=2500, recurrent="gru", **QUICK)
    assert all(payoff(policy, Recall(), seed) == 1 for seed in range(12))


def test_a_policy_takes_masks_within_the_observations_or_beside_them():
    policy = rl_engine.train("ippo", Turns, steps=1, **QUICK)
    times, masks = np.float32([[0], [1], [2]]), np.eye(3, dtype=np.int8)[[2, 0, 1]]
    whole = {"observation": times, "action_mask": masks}
    assert policy.act({"player_1": whole})["player_1"].tolist() == [2, 0, 1]
    assert policy.act(whole).tolist() == [2, 0, 1]
    assert policy.act({"player_1": times[0]}, masks={"player_1": masks[0]}) == {"player_1": 2}

    stir(policy)
    times, masks = np.zeros((64, 1)), 1 - np.eye(3)[np.arange(64) % 3]
    drawn = []
    for seen in (times, {"observation": times}, {"observation": times, "action_mask": masks}):
        policy.reset(seed=0)
        drawn.append(policy.act(seen, deterministic=False, masks=masks).tolist())
    assert drawn[0] == drawn[1] == drawn[2]

    with pytest.raises(UserError, match=r"'player_0'.* allows no action"):
        policy.act(times, masks=0 * masks)
    with pytest.raises(UserError, match="an agent 'player_2', and this policy plays player_0"):
        policy.act({"player_2": whole})


def test_a_policy_acts_alike_without_what_is_privileged():
    space = Dict(own=Box(-1, 1, (2,)), secret=Box(-1, 1, (3,)), token=Discrete(2, start=4))
    settings = {"privileged": ("secret", "token"), "normalize_observations": True, **QUICK}
    policy = rl_engine.train("mappo", lambda: Sampled(space), steps=1, **settings)
    stir(policy)
    own, secret = np.split(np.random.default_rng(0).uniform(-1, 1, (200, 5)), [2], 1)
    drawn = []
    for seen in ({"own": own, "secret": secret, "token": [5] * 200}, {"own": own}, {"own": -own}):
        policy.reset(seed=0)
        drawn.append(policy.act({"agent_1": seen}, deterministic=False)["agent_1"].tolist())
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("space", "name"),
    [
        (Box(-1, 1, (3, 2)), "observations"),
        (Tuple([Discrete(2), Box(-1, 1, (3, 2))]), "1"),
        (Dict(units=Box(-1, 1, (3, 2))), "units"),
    ],
)
def test_the_actor_and_the_critic_both_attend_to_entities(space, name):
    sizes = {"entity_size": 4, "entity_heads": 1, "pointer": "actions"}
    algorithm, collector = make("MAPPO", lambda: Sampled(space), entities=name, **sizes)
    (before,) = weights(algorithm)
    algorithm.update(next(collector))
    (after,) = weights(algorithm)
    moved = [key for key in before if "qkv.weight" in key and not before[key].equal(after[key])]
    assert [key.partition(".")[0] for key in moved] == ["policy", "critic"]
