import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_engine import envs, runs
from rl_engine.collect import Bonus, BonusConfig, Collector
from rl_engine.envs.spaces import to_tensors
from rl_engine.errors import UserError
from rl_engine.nested import apply

PICTURE = spaces.Box(0, 255, (12, 12), np.uint8)
SPACES = [
    spaces.Discrete(1000, start=-3),
    spaces.Box(-np.inf, np.inf, (30,)),
    PICTURE,
    spaces.Dict({"at": spaces.Box(2, 6, (2,)), "keys": spaces.MultiBinary(5)}),
]


def bonus_for(space, kind, horizon=None, **settings):
    config = BonusConfig(bonus=kind, **{"bonus_coef": 1} | settings)
    return Bonus(space, config, horizon=horizon, seed=3)


def score(bonus, reached, **more):
    """Of one step of N envs."""
    reached = apply(lambda x: torch.as_tensor(x)[None], reached)
    rows = next(iter(reached.values())) if isinstance(reached, dict) else reached
    batch = {"next_observations": reached, "rewards": torch.zeros(rows.shape[:2])}
    return bonus(batch | more)[0].numpy()


def samples(space, count, seed):
    space.seed(seed)
    drawn = [space.sample() for _ in range(count)]
    return to_tensors(space, apply(lambda *rows: np.stack(rows), *drawn))


def test_counts_in_worked_numbers():
    bonus = bonus_for(spaces.Discrete(9), "count", horizon=8, bonus_coef=0.6, final_bonus_coef=0.2)
    assert score(bonus, [4, 7, 4, 4]) == pytest.approx(0.6 / np.sqrt([3, 1, 3, 3]))
    valid = torch.tensor([[True, False, True, False]])
    assert score(bonus, [4, 4, 0, 7], valid=valid) == pytest.approx([0.4 / 2, 0, 0.4, 0])
    assert bonus.metrics() == {"bonus": pytest.approx((0.6 * 3**0.5 + 1.2) / 6)}
    assert score(bonus, [7, 1]) == pytest.approx(0.3 / np.sqrt([2, 1]))
    assert score(bonus, [2]) == pytest.approx([0.2])
    assert bonus.metrics() == {"bonus": pytest.approx((0.3 / 2**0.5 + 0.5) / 3)}


def test_real_numbers_are_counted_by_cells():
    space = spaces.Box(np.float32([2, -np.inf]), np.float32([6, np.inf]))
    bonus = bonus_for(space, "count", bonus_bins=4)  # cells of 1 by 2.5
    points = [[2.1, 0.1], [2.9, 2.4], [3.1, 0.1], [2.1, -0.1], [2.1, 40], [2.1, 42], [2.1, 43]]
    assert score(bonus, points) ** -2 == pytest.approx([2, 2, 1, 1, 2, 2, 1])


def test_pictures_that_nearly_agree_share_a_count():
    bonus, pictures = bonus_for(PICTURE, "count"), samples(PICTURE, 200, 0)
    assert score(bonus, pictures).mean() > 0.99
    pictures[:, 0, 0] ^= 1
    assert (score(bonus, pictures) < 0.8).mean() > 0.9


@pytest.mark.parametrize("space", SPACES)
def test_distillation_finds_what_it_has_not_seen(space):
    bonus, known = bonus_for(space, "rnd"), samples(space, 8, 0)
    first = score(bonus, known)
    assert first.mean() == pytest.approx(1)
    for _ in range(10):
        score(bonus, apply(lambda x: x.repeat_interleave(64, 0), known))
    old, new = score(bonus, known), score(bonus, samples(space, 8, 1))
    assert old.mean() < 0.2
    assert new.mean() > 5 * old.mean()


@pytest.mark.parametrize("kind", ["count", "rnd"])
@pytest.mark.parametrize("space", SPACES)
def test_a_saved_bonus_goes_on_exactly(kind, space, tmp_path):
    whole, resumed = (bonus_for(space, kind, 400, final_bonus_coef=0) for _ in range(2))

    def play(bonus):
        return [score(bonus, samples(space, 25, seed)).tolist() for seed in range(4)]

    play(whole)
    with runs.RunFolder.create(tmp_path, {}) as folder:
        folder.save_checkpoint(1, whole.state_dict(), keep=1)
        resumed.load_state_dict(folder.load_checkpoint()[1])
    assert play(resumed) == play(whole)


@pytest.mark.parametrize("reuse", [False, True])
def test_the_bonus_is_learned_from_but_not_reported_as_return(reuse):
    config = envs.EnvConfig(num_envs=1, reward_scale=0.5)
    env = envs.wrap(envs.make("CartPole-v1", config), config, gamma=0.9)
    bonus = bonus_for(env.observation_space, "count", bonus_bins=1)
    collector = Collector(
        env, lambda _: torch.tensor([0]), steps=1, seed=0, bonus=bonus, reuse=reuse
    )
    rewards = [float(next(collector)["rewards"]) for _ in range(30)]
    assert rewards == pytest.approx(0.5 + np.arange(1, 31) ** -0.5)
    assert collector.episodes.recent_returns == collector.episodes.recent_lengths != []


def test_a_bonus_needs_a_kind_and_a_horizon_for_its_schedule():
    with pytest.raises(UserError, match="'count' or 'rnd'"):
        bonus_for(PICTURE, "none")
    with pytest.raises(UserError, match="needs a horizon"):
        bonus_for(PICTURE, "count", final_bonus_coef=0)
