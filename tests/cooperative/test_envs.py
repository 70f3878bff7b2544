"""PettingZoo's envs as batches with an agent axis."""

from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from mpe2 import simple_spread_v4

from rl_engine import envs
from rl_engine.collect import Collector
from rl_engine.errors import UserError
from rl_engine.nested import apply
from tests.cooperative.games import Leaving, Lottery, Sampled, Shifts, Turns

SPREAD = "mpe2.simple_spread_v4"


def make(source, num_envs=1, **settings):
    return envs.make(source, envs.AgentEnvConfig(num_envs=num_envs, **settings))


def played(env, steps, seed=0):
    """A batch in which each agent takes its first allowed action, and the collector."""

    def act(step):
        actions = {}
        for team, agents in env.teams.items():
            first = torch.zeros(env.num_envs, len(agents), dtype=torch.int64)
            if step.action_masks is not None:
                first = step.action_masks[team].byte().argmax(2)
            actions[team] = first + int(env.action_space[team].start)
        return actions

    collector = Collector(env, act, steps=steps, seed=seed)
    return next(collector), collector


def by_agent(x):
    """The first env's `[T, B, A]` or `[T, B, A, 1]` values, as a list for each agent."""
    return x[:, 0].flatten(1).T.tolist()


def test_an_agent_that_leaves_early_ends_only_its_own_episode():
    game = Leaving()
    batch, collector = played(make(lambda: game, global_state="none"), 4)
    assert by_agent(batch["valid"]) == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert by_agent(batch["terminated"]) == [[0, 1, 0, 0], [0, 0, 0, 1]]
    assert by_agent(batch["starts"]) == [[1, 0, 0, 0], [1, 0, 0, 0]]
    assert by_agent(batch["observations"]["a"]) == [[10, 11, 0, 0], [10, 11, 12, 13]]
    assert by_agent(batch["next_observations"]["a"]) == [[11, 12, 0, 0], [11, 12, 13, 14]]
    assert batch["rewards"].sum(0).tolist() == [[2, 4]]
    assert batch["ended"].flatten().tolist() == [0, 0, 0, 1]
    assert game.resets == 2  # the first, and one more
    assert (collector.env_steps, collector.episodes.recent_returns) == (4, [3])


def test_a_step_limit_truncates_those_who_are_left_and_keeps_what_they_saw_last():
    batch, _ = played(make(Leaving, max_episode_steps=2), 3)
    assert by_agent(batch["terminated"]) == [[0, 1, 0], [0, 0, 0]]
    assert by_agent(batch["truncated"]) == [[0, 0, 0], [0, 1, 0]]
    assert by_agent(batch["next_observations"]["a"]) == [[11, 12, 11]] * 2
    assert by_agent(batch["observations"]["a"]) == [[10, 11, 10]] * 2


@pytest.mark.parametrize("workers", [0, 2])
def test_teams_that_come_and_go_get_what_a_plain_loop_gets(workers):
    with closing(make("tests.cooperative.games:Shifts", 3, workers=workers)) as env:
        assert env.teams == {"scout": ("scout_0", "scout_1"), "carrier": ("carrier",)}
        batch, _ = played(env, 12, seed=7)
    game = Shifts()
    seen, _ = game.reset(seed=7 + 2)
    fresh = set(game.agents)
    for t in range(12):
        now = apply(lambda x: x[t, 2].numpy(), batch)  # noqa: B023
        before, masks = list(game.agents), game.masks
        actions = {x: masks[x].argmax() + game.action_space(x).start for x in before}
        after, rewards, terminated, truncated, _ = game.step(actions)
        for column, (agent, (team, i)) in enumerate(env.spaces.places.items()):
            flags = [now[x][column] for x in ("valid", "starts", "terminated", "truncated")]
            if agent not in before:
                assert not any(flags)
                assert not now["observations"][team][i].any()
                continue
            assert flags == [True, agent in fresh, terminated[agent], truncated[agent]]
            assert now["rewards"][column] == np.float32(rewards[agent])
            np.testing.assert_equal(now["observations"][team][i], seen[agent])
            np.testing.assert_equal(now["next_observations"][team][i], after[agent])
            np.testing.assert_equal(now["action_masks"][team][i], masks[agent] == 1)
        assert now["ended"] == (not game.agents)
        seen, before = (after, before) if game.agents else (game.reset()[0], [])
        fresh = set(game.agents) - set(before)


def test_in_a_turn_based_game_one_agent_acts_and_all_are_paid():
    env = make(Turns)
    batch, collector = played(env, 6)
    assert env.turn_based
    assert by_agent(batch["acting"]) == [[1, 0, 1, 0, 1, 1], [0, 1, 0, 1, 0, 0]]
    assert by_agent(batch["rewards"]) == [[1, -0.5, 3, -0.5, 5, 1], [-0.5, 2, -0.5, 4, -0.5, -0.5]]
    assert by_agent(batch["terminated"]) == [[0, 0, 0, 0, 1, 0]] * 2
    forbidden = (~batch["action_masks"]["player"][batch["acting"]]).nonzero()[:, 1]
    assert forbidden.tolist() == [0, 1, 2, 0, 1, 0]
    assert collector.metrics() == {"agent_return/player_0": 8, "agent_return/player_1": 4.5}


def test_a_step_limit_gives_no_future_to_a_player_that_is_out_before_its_turn():
    class Blunder(Turns):
        def step(self, action):
            super().step(action)
            self.terminations["player_0"] = self.time == 3  # by its own move

    batch, _ = played(make(Blunder, max_episode_steps=3), 3)
    assert by_agent(batch["terminated"]) == [[0, 0, 1], [0, 0, 0]]
    assert by_agent(batch["truncated"]) == [[0, 0, 0], [0, 0, 1]]


def test_the_global_state_is_the_envs_own_or_else_the_observations():
    batch, _ = played(make(Lottery, 4), 5)
    assert torch.equal(1000 + 100 * batch["global_states"], batch["rewards"][..., :1])
    assert torch.equal(batch["next_global_states"], batch["global_states"])

    batch, _ = played(make(Leaving), 4)
    assert by_agent(batch["global_states"]) == [[10, 11, 0, 0], [10, 11, 12, 13]]
    assert batch["next_global_states"][3].tolist() == [[0, 14]]

    batch, _ = played(make(lambda: Sampled(Discrete(3, start=2))), 4)
    one_hot = torch.eye(3)[batch["observations"]["agent"] - 2]
    assert torch.equal(batch["global_states"], one_hot.flatten(2))

    assert make(Lottery, global_state="observations").state_space.shape == (2,)
    assert "global_states" not in played(make(Lottery, global_state="none"), 1)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_state_that_is_no_array_is_replaced_with_one_warning(caplog):
    class Keyed(Lottery):
        def state(self):
            return {"coin": super().state()}

    for quiet in (make(Lottery), make(Leaving), make(Keyed, global_state="observations")):
        quiet.close()
    assert not caplog.records
    assert make(Keyed, 3).state_space.shape == (2,)
    (record,) = caplog.records
    assert "is a dict, and not one array" in record.getMessage()


def test_observations_may_be_tensors():
    class Tensors(Shifts):
        def seen(self, agents):
            return apply(torch.from_numpy, super().seen(agents))

    torch.testing.assert_close(played(make(Tensors), 6)[0], played(make(Shifts), 6)[0])


def test_a_variable_called_state_is_not_taken_for_the_method():
    class Counting(Leaving):
        def begin(self):
            super().begin()
            self.state = 0

    assert make(Counting).state_space.shape == (2,)
    assert make("pettingzoo.classic.rps_v2").state_space.shape == (8,)


@pytest.mark.parametrize(
    ("rules", "teams"),
    [
        ("each", {x: (x,) for x in Shifts.possible_agents}),
        ("late=*_1", {"scout": ("scout_0",), "late": ("scout_1",), "carrier": ("carrier",)}),
        (
            {"eyes": ["scout_1", "scout_0"]},
            {"eyes": ("scout_0", "scout_1"), "carrier": ("carrier",)},
        ),
    ],
)
def test_teams_can_be_named(rules, teams):
    spaces = make(Shifts, teams=rules).spaces
    assert spaces.teams == teams
    assert envs.AgentSpaces.from_json(spaces.to_json()) == spaces


def test_statistics_and_stacks_leave_out_an_agent_that_is_not_there():
    config = envs.AgentEnvConfig(num_envs=1, normalize_observations=True, teams="each")
    env = envs.wrap(envs.make(Leaving, config), config, gamma=0.9)
    played(env, 200)
    state = envs.pipeline_state(env)
    assert 10.4 < state["statistics.0.mean"] < 11.1  # about half of that, if its zeros counted

    config = envs.AgentEnvConfig(num_envs=1, frame_stack=2)
    batch, _ = played(envs.wrap(envs.make(Leaving, config), config, gamma=0.9), 5)
    stacks = batch["observations"]["a"][:, 0, 0].flatten(1)[[0, 1, 4]]
    assert stacks.tolist() == [[10, 10], [10, 11], [10, 10]]


@pytest.mark.parametrize(
    "keywords", [{}, {"N": 5, "local_ratio": 0.2, "max_cycles": 9, "continuous_actions": True}]
)
def test_the_native_env_plays_mpe2s_own_episodes(keywords):
    env, random = make(SPREAD, 3, env_kwargs=keywords), np.random.default_rng(0)
    assert env.native
    games = [simple_spread_v4.parallel_env(**keywords) for _ in range(3)]
    step, seen = env.reset(11), [game.reset(seed=11 + i)[0] for i, game in enumerate(games)]
    fined = 0
    for _ in range(40):
        shape = 3, len(env.agents)
        moves = (
            random.random((*shape, 5), np.float32) if keywords else random.integers(5, size=shape)
        )
        np.testing.assert_allclose(
            step.observations["agent"], [[*x.values()] for x in seen], atol=1e-6
        )
        np.testing.assert_allclose(step.global_states, [x.state() for x in games], atol=1e-6)
        step = env.step({"agent": torch.from_numpy(moves)})
        for i, game in enumerate(games):
            after, rewards, _, late, _ = game.step(dict(zip(env.agents, moves[i], strict=True)))
            final = step.next_observations["agent"][i]
            np.testing.assert_allclose(final, [*after.values()], atol=1e-6)
            np.testing.assert_allclose(step.rewards[i], [*rewards.values()], atol=1e-6)
            assert step.truncated[i].tolist() == [*late.values()]
            fined += len(set(rewards.values())) > 1
            seen[i] = after if game.agents else game.reset()[0]
    assert fined, "no collision was compared"


def spoiled(change):
    """`Leaving`, with `change` applied to the five results of each step."""

    class Spoiled(Leaving):
        def step(self, actions):
            change(self, *(results := super().step(actions)))
            return results

    return Spoiled


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, seen, *__: seen.pop("a_1"), "no observation for agent 'a_1'"),
        (lambda _, seen, *__: seen.update(a_1=np.zeros(3)), "agent 'a_1' an observation of shape"),
        (lambda _, seen, *__: seen["a_1"].fill(np.nan), "agent 'a_1' observations that are NaN"),
        (lambda _, __, paid, *___: paid.pop("a_0"), "no reward for agent 'a_0'"),
        (lambda _, __, paid, *___: paid.update(a_1=np.inf), "agent 'a_1' a reward"),
        (lambda game, *_: game.agents.remove("a_1"), "without 'a_1', which had not terminated"),
        (lambda game, *_: game.agents.append("b"), "an agent 'b', and its possible_agents are"),
        (lambda *x: x[-1]["a_0"].update(action_mask=[1, 0]), "agent 'a_0' an action mask"),
    ],
)
def test_a_fault_of_the_env_names_the_agent(change, message):
    with pytest.raises(UserError, match=message):
        played(make(spoiled(change)), 1)


def test_copies_and_actions_that_do_not_fit_name_the_agent():
    sizes = iter([2, 3])
    with pytest.raises(UserError, match="a later one gives agent 'agent_0' the observation space"):
        make(lambda: Sampled(Box(0, 1, (next(sizes),))), 2)
    env = make(Shifts)
    env.reset(0)
    with pytest.raises(UserError, match="takes the actions of carrier"):
        env.step({"scout": torch.zeros(1, 2, dtype=torch.int64)})
