import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rl_engine
from rl_engine import envs
from rl_engine.errors import UserError
from rl_engine.loops import Policy
from rl_engine.loops.policy import fork
from tests.loops import tasks


def line(width):
    return Box(-np.inf, np.inf, (width,), np.float32)


def test_the_normaliser_is_applied_and_stays_as_it_is():
    statistics = {
        "statistics.0.mean": torch.tensor([10.0]),
        "statistics.0.var": torch.tensor([4.0]),
    }
    config = envs.EnvConfig(normalize_observations=True, observation_clip=3)
    policy = Policy(tasks.Echo(1), line(1), line(1), config, statistics)
    for _ in range(2):
        assert policy.act([[14], [1e6], [9]])[:, 0] == pytest.approx([2, 3, -0.5])


def test_dropout_is_off_while_it_acts_and_each_layer_keeps_its_mode():
    actor = tasks.Echo(50).eval()
    actor.drop.train()
    assert (Policy(actor, line(50), line(50)).act(np.ones((1, 50))) == 1).all()
    assert (actor.training, actor.drop.training) == (False, True)


@pytest.mark.parametrize("seed", range(5))
def test_memory_holds_each_rows_own_episode(seed):
    """Against lists of what each row has seen since it began."""
    random = np.random.default_rng(seed)
    frames, rows = random.integers(1, 4), random.integers(1, 5)
    actor = tasks.Echo(frames, recurrent=True)
    policy = Policy(actor, line(1), line(frames), envs.EnvConfig(frame_stack=frames))
    seen = [[] for _ in range(rows)]
    for _ in range(12):
        observations, starts = random.integers(1, 99, (rows, 1)), random.random(rows) < 0.25
        actions = policy.act(observations, episode_starts=starts if starts.any() else None)
        for row in range(rows):
            seen[row] = ([] if starts[row] else seen[row]) + [observations[row, 0]]
            padded = [seen[row][0]] * (frames - 1) + seen[row]
            stacks = [padded[t : t + frames] for t in range(len(seen[row]))]
            assert actions[row].tolist() == np.sum(stacks, 0).tolist()


def test_a_reset_or_another_batch_size_forgets_and_a_fork_does_not_disturb():
    policy = Policy(tasks.Echo(1, recurrent=True), line(1), line(1))
    policy.act([[1]])[0] = 50
    assert fork(policy, 0).act([[7]]) == 7
    assert policy.act([[2]]) == 3
    assert policy.act([[2], [5]]).tolist() == [[2], [5]]
    policy.reset()
    assert policy.act([[1], [1]]).tolist() == [[1], [1]]


@pytest.fixture(scope="module")
def mixed():
    return rl_engine.train("ppo", tasks.Mixed, steps=1, num_envs=2, rollout_steps=8, quiet=True)


def test_actions_are_ready_for_the_env_and_keep_to_the_masks(mixed):
    env, moves = tasks.Mixed(), set()
    for seed in range(40):
        observation, info = env.reset(seed=seed)
        masks = {"move": info["action_mask"]["move"][None]}
        batch = tasks.batch(env.observation_space, [observation])
        actions = mixed.act(batch, deterministic=seed % 2 == 0, masks=masks)
        action = {"move": actions["move"][0], "rest": tuple(x[0] for x in actions["rest"])}
        moves.add(env.step(action)[1])  # which checks the space and the mask
    assert moves == {-1, 0, 1, 2}


def test_drawn_actions_follow_the_policys_own_seed(mixed):
    batch = tasks.batch(mixed.observation_space, [tasks.Mixed().reset(seed=0)[0]] * 30)
    before, draws = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        mixed.reset(seed)
        draws.append(
            mixed.act(batch, False, {"move": np.ones((30, mixed.action_space["move"].n))})[
                "move"
            ].tolist()
        )
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"observations": [1, 2]}, r"shape \[2\].*needs \[batch, 2\]"),
        ({"observations": [[1, np.nan]]}, "NaN"),
        ({"masks": [[0, 0, 0]]}, "row 0 of masks allows no action"),
        ({"masks": [[1, 0, 0]] * 2}, "masks for 2 rows, and 1 observations"),
        ({"masks": [[1, 0]]}, r"needs \(1, 3\)"),
        ({"episode_starts": [True, False]}, "episode_starts must be 1 bools"),
    ],
)
def test_mistakes(arguments, cause):
    policy = Policy(tasks.Echo(2), line(2), Discrete(3))
    with pytest.raises(UserError, match=cause):
        policy.act(**{"observations": [[1, 2]], **arguments})


def test_a_policy_that_was_trained_with_masks_needs_them():
    policy = Policy(tasks.Echo(1), line(1), Discrete(3), masked=("masks",))
    assert policy.act([[1]], masks=[[1, 1, 1]]).item() == 1
    with pytest.raises(UserError, match="trained with action masks, and it is given no masks"):
        policy.act([[1]])
    with pytest.raises(UserError, match="trained with action masks"):
        policy.decide(torch.ones(1, 1))


def test_a_plain_module_that_asks_for_the_masks_gets_them():
    class FirstAllowed(torch.nn.Module):
        def forward(self, observations, masks):
            return masks.int().argmax(1)

    policy = Policy(FirstAllowed(), line(1), Discrete(3), masked=("masks",))
    assert policy.act([[0], [0]], masks=[[0, 0, 1], [0, 1, 1]]).tolist() == [2, 1]


def test_a_duel_needs_several_agents():
    policy = Policy(torch.nn.Linear(4, 2), line(4), Discrete(2))
    with pytest.raises(UserError, match="a duel needs a game of two sides"):
        rl_engine.loops.duel(policy, "CartPole-v1", episodes=1)
