"""What the learners are trained on, and whom they meet."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector

from rl_engine import envs
from rl_engine.algorithms import PPO, SelfPlay, SelfPlayConfig
from rl_engine.algorithms.league.games import Moves, Timeline
from rl_engine.collect import Collector
from rl_engine.collect.players import Sides
from rl_engine.errors import UserError
from rl_engine.nested import leaves
from tests.league.games import Nim, Raid

TINY = {"hidden_sizes": (16,), "epochs": 1, "minibatch_size": 4096, "memory_size": 8}


def start(game, steps=7, rows=6, kwargs=None, horizon=None, **settings):
    env = envs.make(game, envs.EnvConfig(num_envs=rows, env_kwargs=kwargs or {}))
    algorithm = SelfPlay(env.spaces, SelfPlayConfig(**TINY | settings), horizon=horizon, seed=3)
    return algorithm, Collector(env, algorithm.act, steps=steps, seed=0)


@pytest.fixture
def lessons(monkeypatch):
    """Each PPO update, as the PPO, its batch and its metrics."""
    seen, update = [], PPO.update

    def spy(self, batch):
        seen.append((self, batch, update(self, batch)))
        return seen[-1][2]

    monkeypatch.setattr(PPO, "update", spy)
    return seen


def naive_transitions(line, learner, turn_based):
    """(step, column, reward, terminated, the step whose observation follows, if it is final)."""
    found = []
    for column in range(line.owners.shape[1]):
        opened = None
        for t, (owner, reward, ends, cut, begins) in enumerate(np.stack(line, -1)[:, column]):
            opened = None if begins else opened
            if owner >= 0:
                found += [(*opened, False, t, False)] if opened else []
                opened = [owner, t, column, 0.0]
            if opened:
                opened[3] += reward
                if ends or cut:
                    after = (opened[1], False) if turn_based and not ends else (t, True)
                    found, opened = [*found, (*opened, bool(ends), *after)], None
    return sorted(x[1:] for x in found if x[0] == learner)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 6), st.booleans(), st.booleans())
def test_moves_match_a_naive_loop_across_rollouts(seed, length, recurrent, turns):
    random, shape = np.random.default_rng(seed), (4 * length, 3)
    flags = random.random((3, *shape)) < 0.12
    line = Timeline(random.integers(-2, 2, shape).clip(-1), random.integers(-9, 9, shape), *flags)
    ids = torch.arange(shape[0] * 3).view(shape)
    kept = {"observations": ids, "logprobs": ids.float()}
    kept |= {"states": ids, "starts": torch.tensor(random.random(shape) < 0.2)} if recurrent else {}
    waiting, found = None, []
    for t in range(0, shape[0], length):
        now = slice(t, t + length)
        part = {name: x[now] for name, x in kept.items()}
        own = Timeline(*(x[now] for x in line))
        moves = Moves(own, part, ids[now] + 1000, waiting, turn_based=turns)
        waiting, batch = moves.waiting, moves.batch(1, 4, 3)
        rows = {name: x[:, 0].tolist() for name, x in (batch or {"valid": ids[:0]}).items()}
        for i in np.flatnonzero(rows["valid"]):
            own, after = rows["observations"][i], rows["next_observations"][i]
            ending = rows["terminated"][i], after % 1000 // 3, after >= 1000
            found.append((*divmod(own, 3), rows["rewards"][i], *ending))
            if not (rows["terminated"][i] or rows["truncated"][i]):  # the trace runs into the next
                assert (rows["valid"][i + 1], rows["observations"][i + 1]) == (True, after)
            if recurrent and i % 3 and not rows["starts"][i]:  # so does the memory
                assert (rows["valid"][i - 1], rows["next_observations"][i - 1]) == (True, own)
    assert sorted(found) == naive_transitions(line, 1, turns)


def test_only_the_learners_moves_are_learned_and_a_loss_reaches_the_last_of_them(lessons):
    script = "tests.league.games:takes_one"
    stages = [{"opponent": script, "win_rate": 1, "games": 10_000}]
    algorithm, collector = start(Nim, steps=3, kwargs={"pile": 3}, stages=stages)
    for _ in range(25):
        algorithm.update(next(collector))
    seen = set()
    for _, batch, _ in lessons:
        piles = (batch[key]["observation"] for key in ("observations", "next_observations"))
        columns = *piles, batch["actions"] + 1, batch["rewards"], batch["terminated"]
        seen |= set(zip(*(x[batch["valid"]].tolist() for x in columns), strict=True))
    first = {(3, 1, 1, 0, False), (1, 0, 1, 1, True), (3, 0, 2, -1, True), (3, 0, 3, 1, True)}
    second = {(2, 0, 1, -1, True), (2, 0, 2, 1, True)}
    assert seen == first | second
    against = {x["name"]: x["against"] for x in algorithm._standings()["players"]}
    assert list(against["main_0"]) == [script]


@pytest.mark.parametrize(
    ("game", "extra"),
    [
        (Nim, {"recurrent": "lstm", "sequence_length": 3}),
        (Nim, {"recurrent": "gru", "critic": "shared"}),
        (Nim, {"value_head": "quantile", "atoms": 3}),
        (Raid, {}),
        (Raid, {"recurrent": "gru", "sequence_length": 2}),
    ],
)
def test_an_unchanged_learner_has_ratio_one(lessons, game, extra):
    league = {"scheme": "league", "snapshot_every": 50, "main_agents": 2}
    algorithm, collector = start(game, lr=0.0, orthogonal_init=False, **league, **extra)
    first = parameters_to_vector(algorithm._players()["main_exploiter_0"].parameters()).detach()
    for _ in range(7):
        algorithm.update(next(collector))
    last = parameters_to_vector(algorithm._players()["main_exploiter_0"].parameters())
    assert not torch.equal(first, last)  # At this rate, only a reset changes it.
    assert max(metrics["approx_kl"] for _, _, metrics in lessons) < 1e-10


def test_the_trained_actor_remembers_as_it_did_in_training():
    algorithm, collector = start(Nim, steps=12, recurrent="lstm")
    batch, state = next(collector), algorithm.actor.initial_state(6)
    for t in range(12):
        state = state.masked_fill(batch["starts"][t, ..., None], 0)
        own = batch["owners"][t] == 0
        assert torch.allclose(
            state[own], batch["moves"]["player"]["states"]["actor"][t][own], 0, 1e-6
        )
        seen = {"player": {k: x[t] for k, x in batch["observations"]["player"].items()}}
        _, state = algorithm.actor.decide(
            seen, None, state, acting=batch["acting"][t], deterministic=True
        )
    assert state.abs().max() > 0


@pytest.mark.parametrize("recurrent", ["none", "gru"])
def test_an_opponent_stays_the_same_while_the_learner_and_the_pool_change(recurrent):
    """Before each rollout, the learner is made to always take one number, and so are its copies."""
    shares = {"random_share": 0, "latest_share": 0.4, "snapshot_every": 1, "pool_size": 2}
    kwargs = {"pile": 24, "most": 24}
    algorithm, collector = start(Nim, 3, 12, kwargs, lr=0.0, recurrent=recurrent, **shares)
    games, going, mixed = [], {}, False
    for i in range(16):
        algorithm.actor["player"].tower.mlp.biases[-1].data.copy_(50 * torch.eye(3)[i % 3])
        batch = next(collector)
        algorithm.update(batch)
        theirs = batch["acting"] & (batch["owners"] < 0) & batch["action_masks"]["player"].all(-1)
        for t, row in np.ndindex(3, 12):
            if batch["begins"][t, row]:
                going[row] = set()
                games.append(going[row])
            going[row] |= set(batch["actions"]["player"][t, row][theirs[t, row]].tolist())
        mixed |= len(batch["actions"]["player"][0][theirs[0]].unique()) == 3
    assert len(games) > 30
    assert max(map(len, games)) == 1
    assert mixed
    assert len(algorithm.state_dict()["act"]["opponents"]["players"]) <= 2 + 12


def test_a_side_wins_by_its_mean_return():
    sides = Sides({"a": ("a_0", "a_1"), "b": ("b_0",)}, draw_margin=0.5)
    returns = np.array([[3, 1, 2.5], [3, 1, 3], [3, 0, 2], [3, 0, 2]])
    took_part = np.array([[1, 1, 1], [1, 1, 1], [1, 0, 1], [1, 0, 1]], bool)
    scores, own = sides.outcome(returns, took_part, np.array([0, 0, 0, 1]))
    assert (scores.tolist(), own.tolist()) == ([0.5, 0, 1, 0], [2, 2, 3, 2])


@pytest.mark.parametrize(
    ("agents", "side", "message"),
    [
        (["a_0"], (), "only agent is a_0"),
        (["a_0", "a_1", "a_2"], (), "among the agents a_0, a_1, a_2.*--side"),
        (["a_0", "a_1"], ("b",), "the agent 'b', and the env has only a_0, a_1"),
        (["a_0", "a_1"], ("a_1", "a_0"), "leaves no opponent"),
    ],
)
def test_unclear_sides_are_refused_by_name(agents, side, message):
    with pytest.raises(UserError, match=message):
        start(Raid, kwargs={"agents": agents}, side=side)


def test_named_sides_cut_across_teams():
    agents = ["a_0", "a_1", "guard_0", "guard_1"]
    _, collector = start(Raid, kwargs={"agents": agents}, side=("a_0", "guard_1"))
    owners = {tuple(row) for row in next(collector)["owners"].flatten(0, 1).tolist()}
    assert owners == {(0, -1, -1, 0), (-1, 0, 0, -1)}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("tests.league.games:takes_three", "takes_three gave an action that .* rules out"),
        ("operator:getitem", "opponent operator:getitem raised TypeError"),
        ("operator:is_", "opponent operator:is_ gave"),
    ],
)
def test_a_faulty_script_is_named(script, message):
    _, collector = start(Nim, steps=20, stages=[{"opponent": script}])
    with pytest.raises(UserError, match=message):
        next(collector)


def test_every_schedule_runs_over_the_envs_steps(lessons):
    settings = {"scheme": "league", "schedule": "linear", "lr": 1.0e-3}
    algorithm, collector = start(Nim, steps=10, rows=20, horizon=800, **settings)
    for _ in range(3):
        algorithm.update(next(collector))
    assert [metrics["lr"] for _, _, metrics in lessons[-3:]] == pytest.approx([5e-4] * 3, rel=0.01)


@pytest.mark.parametrize(("game", "recurrent"), [(Nim, "lstm"), (Raid, "none")])
def test_the_state_holds_everything(game, recurrent):
    stages = [{"opponent": "pool", "win_rate": 0, "games": 12}]
    settings = {"scheme": "league", "snapshot_every": 30, "pool_size": 3, "stages": stages}
    algorithm, collector = start(game, recurrent=recurrent, **settings)
    for _ in range(5):
        algorithm.update(next(collector))
    twin, other = start(game, recurrent=recurrent, **settings)
    twin.load_state_dict(copy.deepcopy(algorithm.state_dict()))
    block, theirs = collector.env._batch, other.env._batch
    for ours, its in zip(block._envs, theirs._envs, strict=True):
        vars(its).update(copy.deepcopy(vars(ours)))
    for ours, its in zip(block._games, theirs._games, strict=True):
        vars(its).update(copy.deepcopy({key: x for key, x in vars(ours).items() if key != "env"}))
    theirs._playing = copy.deepcopy(block._playing)
    for ours, its in zip(*(leaves(x.env._buffers.arrays) for x in (collector, other)), strict=True):
        its[...] = ours
    other.latest = other.env._stepped
    for _ in range(4):
        assert twin.update(next(other)) == algorithm.update(next(collector))
    assert twin._standings() == algorithm._standings()
