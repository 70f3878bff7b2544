"""A categorical head finds values of any size by default, and refuses too narrow a range."""

import pytest
import torch
from gymnasium import spaces

from rl_engine import algorithms, nn
from rl_engine.errors import UserError
from rl_engine.nn.values import ReturnDistribution

ROWS = 20
ONES = torch.ones(ROWS)
FAST = {"value_head": "categorical", "hidden_sizes": (), "lr": 0.1}


def made(name, **settings):
    actions = spaces.Discrete(1) if name in ("DQN", "PPO") else spaces.Box(-1, 1, (1,))
    if name != "PPO":
        settings |= {"tau": 1.0, "target_update_every": 1}
    config = getattr(algorithms, f"{name}Config")(**FAST | settings)
    return getattr(algorithms, name)(spaces.Box(0, 1, (1,)), actions, config)


def fitted(algorithm, rewards, discounts, updates):
    actions = torch.zeros(ROWS, 1)
    actions = actions[:, 0].long() if isinstance(algorithm, algorithms.DQN) else actions
    sample = {"observations": ONES[:, None], "next_observations": ONES[:, None], "actions": actions}
    sample |= {"rewards": rewards, "discounts": discounts}
    return [algorithm.update(sample)["q_value"] for _ in range(updates)][-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rewards", "discounts", "value"),
    [
        (ONES * 50, ONES * 0.9, 500),
        (ONES * -3000, ONES * 0, -3000),
        (torch.arange(ROWS).eq(0) * 4000.0, ONES * 0, 200),  # a rare prize
        (ONES * 20, torch.arange(ROWS).ge(5) * 1.0, 80),  # Only its tail is beyond 100.
    ],
)
def test_dqn_finds_a_value_whose_returns_leave_the_first_grid(rewards, discounts, value):
    dqn = made("DQN")
    assert fitted(dqn, rewards, discounts, 300) == pytest.approx(value, rel=0.05)
    actor = algorithms.DQN.blank_actor(spaces.Box(0, 1, (1,)), spaces.Discrete(1), dqn.config)
    actor.load_state_dict(dqn.actor.state_dict())
    assert actor.tower(ONES[:1, None])[0].item() == pytest.approx(value, rel=0.05)


@pytest.mark.parametrize("name", ["DDPG", "TD3", "SAC", "IQL", "CQL", "TD3BC"])
def test_every_critic_widens_its_grid_and_saves_it(name):
    settings = {"conservative_coef": 0.01, "action_samples": 1} if name == "CQL" else {}
    first, second = (made(name, **settings) for _ in range(2))
    assert fitted(first, ONES * 700, ONES * 0, 60) == pytest.approx(700, rel=0.05)
    second.load_state_dict(first.state_dict())
    assert fitted(second, ONES, ONES, 1) == fitted(first, ONES, ONES, 1)


def test_ppos_critic_widens_its_grid():
    ppo, seen, ends = made("PPO", epochs=60), torch.ones(1, ROWS, 1), ONES[None].bool()
    batch = {"observations": seen, "next_observations": seen, "rewards": ONES[None] * -700}
    batch |= {"actions": 0 * ends.long(), "logprobs": 0 * ONES[None]}
    ppo.update(batch | {"terminated": ends, "truncated": ~ends})
    assert ppo.network.values(seen[0])[0][0].item() == pytest.approx(-700, rel=0.05)


def test_a_target_that_is_not_finite_leaves_the_grid_alone():
    head = nn.ValueHead(nn.ValueConfig(value_head="categorical", atoms=2), 0.9)
    head.loss(
        torch.zeros(3, 1, 2),
        ReturnDistribution(torch.tensor([torch.nan, torch.inf, 250]).view(3, 1, 1)),
    )
    assert head.means(torch.tensor([[0.0, 99]])).item() == 250


@pytest.mark.parametrize(
    ("common", "rare", "refused"),
    [(10, -10, False), (10, 10.5, False), (10.1, 0, True), (0, 99, True)],
)
def test_a_given_range_stays_and_is_refused_if_it_clips_often_or_by_much(common, rare, refused):
    config = nn.ValueConfig(value_head="categorical", atoms=2, value_range=(-10, 10))
    head, target = nn.ValueHead(config, 0.9), torch.tensor([*[common] * 49, rare]).float()

    def fit():
        for _ in range(200):
            head.loss(torch.zeros(50, 1, 2), ReturnDistribution(target.view(50, 1, 1)))

    if refused:
        with pytest.raises(UserError, match=r"outside value_range \(-10 to 10\).*unset"):
            fit()
    else:
        fit()
    assert head.means(torch.tensor([[0.0, 99]])).item() == 10
    assert not head.state_dict()
