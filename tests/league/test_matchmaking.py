"""Who meets whom, the ratings, the pool's turnover and the stages, against worked numbers."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_engine.algorithms import SelfPlayConfig
from rl_engine.algorithms.league import WinTable, elo_ratings, pfsp
from rl_engine.algorithms.league.matchmaking import (
    PairingSampler,
    learner_chances,
    opponent_chances,
)
from rl_engine.algorithms.league.pool import PlayerPool
from rl_engine.errors import UserError

MAIN, HUNTER, ROVER = "main_0", "main_exploiter_0", "league_exploiter_0"


def pool_of(pool=(), **settings):
    players = PlayerPool(SelfPlayConfig(**settings))
    players.past |= {name: name.partition("@")[0] for name in pool}
    return players


def play(players, learner, opponent, wins=0, draws=0, losses=0):
    for score in [1.0] * wins + [0.5] * draws + [0.0] * losses:
        players.record(learner, opponent, score, players.curriculum.passed)


def at_rate(players, learner, opponent, rate):
    """Nineteen games and the one draw that matchmaking adds make `rate`, a multiple of 0.05."""
    wins = round(20 * rate) - 1
    play(players, learner, opponent, wins, 1, 18 - wins)


@pytest.mark.parametrize(
    ("weighting", "weights"),
    [
        ("squared", [0.64, 0.25, 0.01]),
        ("linear", [0.8, 0.5, 0.1]),
        ("linear-capped", [0.5, 0.5, 0.1]),
        ("variance", [0.16, 0.25, 0.09]),
    ],
)
def test_weightings(weighting, weights):
    assert pfsp([0.2, 0.5, 0.9], weighting) == pytest.approx(np.array(weights) / sum(weights))
    assert pfsp([1.0, 1.0], weighting).tolist() == [0.5, 0.5]


def test_bad_arguments_are_named():
    for rates in ([], [1.2], [math.nan], [[0.5]]):
        with pytest.raises(ValueError, match="win_rates"):
            pfsp(rates)
    with pytest.raises(ValueError, match="weighting"):
        pfsp([0.5], "hard")
    with pytest.raises(ValueError, match="points"):
        elo_ratings([[0, -1], [1, 0]])


def test_ratings_of_a_chain_are_its_odds():
    # With the prior's draw, 1 scores 10 to 1 against 0, and 2 scores 1 to 3 against 1.
    points = [[0, 0.5, 0, 0], [9.5, 0, 2.5, 0], [0, 0.5, 0, 0], [0, 0, 0, 0]]
    ratings = elo_ratings(points)
    assert ratings[:3] == pytest.approx([0, 400, 400 - 400 * math.log10(3)])
    assert math.isnan(ratings[3])
    assert elo_ratings(points, anchor=1)[:2] == pytest.approx([-400, 0])


def test_a_cycle_is_level_and_the_unbeaten_are_finite():
    assert elo_ratings([[0, 50, 0], [0, 0, 50], [50, 0, 0]]) == pytest.approx([0, 0, 0], abs=1e-6)
    ladder = np.diag([1e6] * 11, -1)
    assert np.diff(elo_ratings(ladder)) == pytest.approx(400 * math.log10(2e6 + 1))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 200), min_size=25, max_size=25))
def test_ratings_agree_with_zermelos_iteration(halves):
    points = np.array(halves).reshape(5, 5) / 2 + np.eye(5, k=1)
    np.fill_diagonal(points, 0)
    scored = points + 0.5 * (points + points.T > 0)
    strengths = np.ones(5)
    for _ in range(20_000):
        before = strengths
        strengths = scored.sum(1) / ((scored + scored.T) / (before[:, None] + before)).sum(1)
        if np.allclose(before, strengths, rtol=1e-9, atol=0):
            break
    assert elo_ratings(points) == pytest.approx(400 * np.log10(strengths / strengths[0]), abs=0.01)


def test_the_table_counts_draws_from_both_sides_and_forgets_old_games():
    table = WinTable(games=4)
    for score in (0, 0, 1, 0.5, 1):
        table.record("a", "b", score)
    table.record("b", "a", 0.5)
    table.record("a", "a", 1)
    assert (table.results("a", "b"), table.results("b", "a")) == ((2, 2, 0), (0, 2, 2))
    assert (table.win_rate("a", "b"), table.win_rate("b", "a")) == (0.75, 0.25)
    assert table.win_rate("a", "a") == table.win_rate("a", "c") == 0.5
    ratings = table.ratings(["c", "b", "a"])
    assert ratings == {"c": None, "b": 0, "a": pytest.approx(400 * math.log10(3.5 / 1.5))}


def test_a_pool_is_met_evenly_and_pfsp_by_difficulty():
    for scheme, hard, easy in (("pool", 0.3, 0.3), ("pfsp", 0.6 * 25 / 26, 0.6 / 26)):
        players = pool_of(["main_0@1"], scheme=scheme)
        at_rate(players, MAIN, "main_0@0", 0.9)
        assert learner_chances(players) == {MAIN: 1}
        wanted = {"random": 0.05, MAIN: 0.35, "main_0@0": easy, "main_0@1": hard}
        assert opponent_chances(players, MAIN) == pytest.approx(wanted)


def test_a_main_agent_returns_to_exploiters_and_then_to_what_it_forgot():
    shares = {"random_share": 0, "latest_share": 0.5, "forgotten_share": 0.5}
    players = pool_of(["main_0@1", "main_0@2", f"{HUNTER}@2"], scheme="league", **shares)
    for name, rate in (("main_0@0", 0.9), ("main_0@1", 0.6), ("main_0@2", 0.5)):
        at_rate(players, MAIN, name, rate)
    assert opponent_chances(players, MAIN) == {MAIN: 1}
    at_rate(players, MAIN, "main_0@2", 0.95)  # now it does better than against an earlier one
    assert opponent_chances(players, MAIN) == {MAIN: 0.5, "main_0@1": 0.5}
    at_rate(players, MAIN, f"{HUNTER}@2", 0.25)
    assert opponent_chances(players, MAIN) == {MAIN: 0.5, f"{HUNTER}@2": 0.5}


def test_exploiters_meet_their_targets():
    players = pool_of(["main_0@1", f"{ROVER}@1"], scheme="league")
    assert learner_chances(players) == pytest.approx({MAIN: 0.6, HUNTER: 0.2, ROVER: 0.2})
    assert opponent_chances(players, HUNTER) == {MAIN: 1}
    at_rate(players, HUNTER, MAIN, 0.05)
    at_rate(players, HUNTER, "main_0@0", 0.8)
    wanted = {"main_0@0": 16 / 41, "main_0@1": 25 / 41}
    assert opponent_chances(players, HUNTER) == pytest.approx(wanted)
    at_rate(players, ROVER, "main_0@0", 0.75)
    at_rate(players, ROVER, "main_0@1", 0.1)
    wanted = {"main_0@0": 0.2, "main_0@1": 0.4, f"{ROVER}@1": 0.4}
    assert opponent_chances(players, ROVER) == pytest.approx(wanted)


def test_pairings_and_seats_are_drawn_by_those_chances():
    drawn = list(PairingSampler(pool_of(scheme="league"))(20_000, np.random.default_rng(0)))
    pairs = [pairing[:2] for pairing in drawn]
    wanted = {(0, "random"): 0.03, (0, MAIN): 0.3, (0, "main_0@0"): 0.27}
    wanted |= {(1, MAIN): 0.2, (2, "main_0@0"): 0.2}
    assert {x: pairs.count(x) / 20_000 for x in set(pairs)} == pytest.approx(wanted, abs=0.01)
    assert np.mean([seat for n, _, seat in drawn if n == 1]) == pytest.approx(0.5, abs=0.025)


def test_snapshots_and_resets():
    players = pool_of(scheme="league", snapshot_every=100, exploiter_reset=0)
    random = np.random.default_rng(0)
    play(players, HUNTER, MAIN, wins=7, losses=3)
    play(players, ROVER, "main_0@0", wins=9)  # too few to believe
    assert players.take_snapshots(99, random) == []
    taken = players.take_snapshots(100, random)
    assert taken == [("main_0@100", MAIN, False), (f"{HUNTER}@100", HUNTER, True)]
    assert players.table.results(f"{HUNTER}@100", MAIN) == (7, 0, 3)
    assert players.table.results(HUNTER, MAIN) == (0, 0, 0)
    play(players, ROVER, "main_0@0", wins=1)  # but it has yet to beat the two newcomers
    assert players.take_snapshots(199, random) == []
    taken = players.take_snapshots(200, random)
    assert taken == [("main_0@200", MAIN, False), (f"{ROVER}@200", ROVER, False)]
    assert [x.parent for x in players.take_snapshots(300, random)] == [MAIN, HUNTER]


def test_a_quarter_of_league_exploiters_start_again():
    players = pool_of(scheme="league", snapshot_every=1, main_exploiters=0, pool_size=2)
    random = np.random.default_rng(0)
    for steps in range(2, 2002, 2):
        players.take_snapshots(steps, random)
    assert 210 < players.learners[ROVER].resets < 290
    assert players.learners[MAIN].resets == 0


@pytest.mark.parametrize(("scheme", "left"), [("pool", "main_0@0"), ("pfsp", "main_0@1")])
def test_a_full_pool_drops_its_oldest_or_its_easiest(scheme, left):
    players = pool_of(["main_0@1"], scheme=scheme, pool_size=2, snapshot_every=5)
    at_rate(players, MAIN, "main_0@0", 0.2)
    at_rate(players, MAIN, "main_0@1", 0.45)  # harder than the newcomer, which still stays
    players.take_snapshots(5, np.random.default_rng(0))
    play(players, MAIN, left, wins=1)  # a game that was under way
    assert set(players.past) == {"main_0@0", "main_0@1", "main_0@5"} - {left}
    assert left not in json.dumps(players.state_dict())


def test_stages_advance_on_their_own_latest_games():
    stages = [
        {"opponent": "random", "win_rate": 0.75, "games": 4},
        {"opponent": "pool", "games": 1},
    ]
    players = pool_of(scheme="league", stages=stages, snapshot_every=1)
    curriculum = players.curriculum
    assert (learner_chances(players), opponent_chances(players, MAIN)) == ({MAIN: 1}, {"random": 1})
    play(players, MAIN, "random", wins=3)
    assert not curriculum.advance()
    play(players, MAIN, "random", losses=2)
    play(players, MAIN, "random", wins=1, draws=1)
    play(players, HUNTER, MAIN, wins=9)
    assert (curriculum.win_rate, curriculum.advance()) == (0.375, False)
    play(players, MAIN, "random", wins=1, draws=1)
    assert (curriculum.win_rate, curriculum.advance()) == (0.75, True)
    players.record(MAIN, "random", 1.0, 0)  # it began in the first stage
    assert (curriculum.advance(), opponent_chances(players, MAIN)) == (False, {"main_0@0": 1})
    assert [x.parent for x in players.take_snapshots(50, np.random.default_rng(0))] == [MAIN]
    play(players, MAIN, "main_0@0", wins=1)
    assert curriculum.advance()
    assert len(learner_chances(players)) == 3
    play(players, MAIN, "random", wins=300)
    assert (curriculum.advance(), curriculum.passed) == (False, 2)


def test_games_among_learners_count_towards_no_stage_and_a_new_env_clears_the_table():
    stages = [{"games": 2}, {"games": 2}, {"games": 2, "env_kwargs": {"pile": 3}}]
    players = pool_of(scheme="league", main_agents=2, stages=stages)
    play(players, MAIN, "main_1", wins=5)
    assert players.curriculum.win_rate is None
    for passed, kept in ((1, (2, 0, 0)), (2, (0, 0, 0))):
        play(players, MAIN, "random", wins=2)
        players.advance()
        assert (players.curriculum.passed, players.table.results(MAIN, "random")) == (passed, kept)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": "random"}, "stages must be a JSON list"),
        ({"stages": [{}, {"winrate": 1}]}, "stage 2: 'winrate' is none of"),
        ({"stages": [{"win_rate": 80}]}, "stage 1: win_rate must be between 0 and 1"),
        ({"stages": [{"opponent": "easy"}]}, "opponent must be scheme, random, pool or file.py"),
        ({"stages": [{"env_kwargs": 3}]}, "stage 1: env_kwargs must be"),
        ({"latest_share": 1.0}, r"at most what is left by random_share"),
        ({"scheme": "league", "latest_share": 0.9}, r"forgotten_share .*\(0.8\)"),
        (
            {"latest_share": 1.0, "random_share": 0, "stages": [{}]},
            "no game counts towards a stage",
        ),
        ({"side": ["a", "a"]}, "no agent twice"),
        ({"pool_size": 0}, "pool_size"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        SelfPlayConfig(**settings)
