import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_engine import algorithms, backends, nn, runs
from rl_engine.collect import ExplorationConfig, Explorer
from rl_engine.collect.exploration import STRATEGIES
from rl_engine.envs import Step
from rl_engine.errors import UserError

SEEN = spaces.Box(-1, 1, (3,))
LOPSIDED = spaces.Box(np.float32([2, -10]), np.float32([6, 0]))
CHOICE = spaces.Discrete(3, start=5)
Q = [0.35, 1.35, -0.65]


def actor_for(space, outputs=None):
    """With `outputs`, it gives those whatever it sees."""
    config = nn.NetworkConfig(hidden_sizes=(16,), squash=space is LOPSIDED, orthogonal_init=False)
    actor = nn.ActorCritic(SEEN, space, config, with_critic=False).actor
    if outputs is not None:
        actor.tower.mlp.weights[-1].data.zero_()
        actor.tower.mlp.biases[-1].data.copy_(torch.tensor(outputs))
    return actor


def explorer(actor, *names, horizon=None, **settings):
    config = ExplorationConfig(exploration=names, **{"learning_starts": 0} | settings)
    return Explorer(actor, config, horizon=horizon, seed=1)


def step(rows, *, starts=False, masks=None, seed=0):
    observations = torch.rand(rows, 3, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    masks = None if masks is None else torch.tensor(masks).bool().expand(rows, -1)
    starts = torch.as_tensor(starts).expand(rows)
    return Step(observations, starts, None, None, None, None, masks)


def actions(act, *args, **options):
    return act(step(*args, **options))["actions"].numpy().copy()


def shares(picks):
    return pytest.approx(np.bincount(picks - 5, minlength=3) / len(picks), abs=0.015)


def softmax(x):
    return list(np.exp(x) / np.exp(x).sum())


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize(
    ("name", "settings", "masks", "wanted"),
    [
        ("greedy", {}, None, [0, 1, 0]),
        ("greedy", {}, [1, 0, 1], [1, 0, 0]),
        ("epsilon-greedy", {"epsilon": 0.3}, None, [0.1, 0.8, 0.1]),
        ("epsilon-greedy", {"epsilon": 0.3}, [1, 0, 1], [0.85, 0, 0.15]),
        ("boltzmann", {"boltzmann_temperature": 0.5}, None, softmax([0, 2, -2])),
        ("boltzmann", {"boltzmann_temperature": 2}, [1, 0, 1], softmax([0, -np.inf, -0.5])),
        ("policy", {"boltzmann_temperature": 2}, None, softmax([0, 1, -1])),
        ("greedy", {"learning_starts": 1}, None, [1 / 3] * 3),
        ("greedy", {"learning_starts": 1}, [1, 0, 1], [0.5, 0, 0.5]),
    ],
)
def test_how_often_each_choice_is_made(name, settings, masks, wanted, backend):
    with backends.use(backend):
        picks = actions(explorer(actor_for(CHOICE, Q), name, **settings), 20_000, masks=masks)
    assert wanted == shares(picks)
    assert all((picks != 5 + i).all() for i, share in enumerate(wanted) if not share)


def test_one_env_explores_as_often_as_many():
    act = explorer(actor_for(spaces.Discrete(3), Q), "epsilon-greedy", epsilon=0.3)
    now = step(1)
    assert shares(np.array([5 + int(act(now)["actions"]) for _ in range(8000)])) == [0.1, 0.8, 0.1]


def test_the_first_steps_are_uniform_over_every_part_of_an_action():
    parts = {"a": spaces.MultiDiscrete([2, 3]), "b": spaces.MultiBinary(1), "c": LOPSIDED}
    act = explorer(actor_for(spaces.Dict(parts)), "greedy", learning_starts=20_000)
    now = step(20_000)._replace(action_masks={"a": torch.tensor([0, 1, 1, 0, 1]).expand(20_000, 5)})
    first = {key: x.double().numpy().copy() for key, x in act(now)["actions"].items()}
    assert [set(column) for column in first["a"].T] == [{1}, {0, 2}]
    assert [first["a"][:, 1].mean(), first["b"].mean()] == pytest.approx([1, 0.5], abs=0.02)
    assert first["c"].mean(0) == pytest.approx([4, -5], abs=0.05)
    assert first["c"].std(0) == pytest.approx(np.array([4, 10]) / math.sqrt(12), rel=0.02)
    greedy, _ = act._context.actor.decide(now.observations, now.action_masks, deterministic=True)
    torch.testing.assert_close(act(now)["actions"], greedy)


@pytest.mark.parametrize("name", ["gaussian", "ornstein-uhlenbeck"])
def test_noise_is_on_the_scale_of_lopsided_bounds(name):
    act = explorer(actor_for(LOPSIDED, [0.0, 0.0]), name, noise_std=0.1)
    for _ in range(3):
        drawn = actions(act, 20_000)
        assert drawn.mean(0) == pytest.approx([4, -5], abs=0.015)
        assert drawn.std(0) == pytest.approx([0.2, 0.5], rel=0.02)
    wild = actions(explorer(actor_for(LOPSIDED, [0.0, 0.0]), name, noise_std=3), 1000)
    assert [*wild.min(0), *wild.max(0)] == [2, -10, 6, 0]


@pytest.mark.parametrize(("name", "kept"), [("gaussian", 0), ("ornstein-uhlenbeck", 0.7)])
def test_how_much_noise_carries_over_within_an_episode_and_between_two(name, kept):
    act = explorer(actor_for(LOPSIDED, [0.0, 0.0]), name, noise_reversion=0.3)
    starts = torch.arange(40_000) % 2 == 1
    first, second, third = (actions(act, 40_000, starts=x)[:, 0] for x in (True, False, starts))
    pairs = (first, second), (first[::2], third[::2]), (second[1::2], third[1::2])
    found = [np.corrcoef(*pair)[0, 1] for pair in pairs]
    assert found == pytest.approx([kept, kept**2, 0], abs=0.02)


@pytest.mark.parametrize(
    ("name", "space", "field"),
    [
        ("epsilon-greedy", CHOICE, "epsilon"),
        ("boltzmann", CHOICE, "boltzmann_temperature"),
        ("gaussian", LOPSIDED, "noise_std"),
    ],
)
def test_a_schedule_falls_over_its_share_of_the_env_steps(name, space, field):
    ends = {field: 0.9, f"final_{field}": 0.1}
    act = explorer(actor_for(space), name, horizon=100, exploration_fraction=0.4, **ends)
    seen = []
    for _ in range(6):
        seen.append(act.metrics()[field])
        act(step(10))
    assert seen == pytest.approx([0.9, 0.7, 0.5, 0.3, 0.1, 0.1])


def test_the_noise_follows_its_schedule():
    ends = {"noise_std": 0.2, "final_noise_std": 0.0, "exploration_fraction": 1}
    act = explorer(actor_for(LOPSIDED, [0.0, 0.0]), "gaussian", horizon=20_000, **ends)
    spreads = [actions(act, 10_000)[:, 1].std() for _ in range(3)]
    assert spreads == pytest.approx([1, 0.5, 0], rel=0.03)


def test_strategies_are_dealt_out_across_the_envs():
    names = "greedy", "epsilon-greedy", "boltzmann"
    picks = actions(explorer(actor_for(CHOICE, Q), *names, epsilon=0.9), 45_001)
    for first, wanted in enumerate([[0, 1, 0], [0.3, 0.4, 0.3], softmax(Q)]):
        assert wanted == shares(picks[first::3])


def test_each_env_of_a_mixture_is_judged_by_its_own_observation_and_mask():
    actor, now = actor_for(CHOICE), step(51)
    now = now._replace(action_masks=torch.arange(3) != torch.arange(51)[:, None] % 3)
    act = explorer(actor, "greedy", "epsilon-greedy", epsilon=0)
    wanted, _ = actor.decide(now.observations, now.action_masks, deterministic=True)
    assert act(now)["actions"].tolist() == wanted.tolist()


def test_a_flow_policy_is_asked_through_its_couplings():
    config = algorithms.SACConfig(hidden_sizes=(8,), flow_layers=2)
    actor, now = algorithms.SAC.blank_actor(SEEN, LOPSIDED, config), step(5)
    actor.couplings[0].biases[-1].data.fill_(0.7)
    wanted, _ = actor.decide(now.observations, deterministic=True)
    torch.testing.assert_close(explorer(actor, "greedy")(now)["actions"], wanted)
    assert not torch.allclose(explorer(actor, "policy")(now)["actions"], wanted)


@pytest.mark.parametrize("first_std", [0.01, 1.0])
@pytest.mark.parametrize("space", [spaces.Discrete(3), LOPSIDED])
def test_parameter_noise_adapts_to_the_distance_that_is_wanted(space, first_std):
    actor = actor_for(space)
    before = copy.deepcopy(actor.state_dict())
    wanted = {"epsilon": 0.3, "noise_std": 0.2, "parameter_noise_std": first_std}
    act, gaps = explorer(actor, "parameter-noise", **wanted), []
    pool = [step(8, starts=t % 4 == 0, seed=t) for t in range(100)]
    greedy = [actor.decide(x.observations, deterministic=True)[0].numpy() for x in pool]
    for t in range(4000):
        gaps.append(act(pool[t % 100])["actions"].numpy() - greedy[t % 100])
    episodes = np.reshape(gaps[3000:], (250, 32, -1))
    if space is LOPSIDED:
        distances = np.sqrt(np.square(episodes / [2, 5]).mean((1, 2)))
        assert np.median(distances) == pytest.approx(0.2, rel=0.25)
    else:
        assert np.median((episodes != 0).mean((1, 2))) == pytest.approx(0.3 * 2 / 3, abs=0.08)
    torch.testing.assert_close(actor.state_dict(), before, rtol=0, atol=0)


def test_parameter_noise_lasts_for_an_episode_and_follows_learning():
    actor = actor_for(LOPSIDED)
    act = explorer(actor, "parameter-noise")
    first, second, third = (actions(act, 1, starts=x).tolist() for x in (True, False, True))
    assert first == second != third
    actor.tower.mlp.biases[-1].data.fill_(20)
    assert [actions(act, 1).tolist() for _ in range(32)][-1] == [[6, 0]]


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_saved_explorer_goes_on_exactly(name, tmp_path):
    actor = actor_for(CHOICE if name == "boltzmann" else LOPSIDED)
    settings = {"horizon": 2000, "final_noise_std": 0.5, "learning_starts": 20}
    whole, resumed = (explorer(actor, name, name, **settings) for _ in range(2))

    def play(act, times):
        return [actions(act, 4, starts=t % 13 == 0, seed=t).tolist() for t in times]

    play(whole, range(45))
    actor.tower.mlp.biases[-1].data += 0.1
    with runs.RunFolder.create(tmp_path, {}) as folder:
        folder.save_checkpoint(1, whole.state_dict(), keep=1)
        resumed.load_state_dict(folder.load_checkpoint()[1])
    assert play(resumed, range(45, 90)) == play(whole, range(45, 90))


@pytest.mark.parametrize(
    ("space", "names", "settings", "message"),
    [
        (CHOICE, ["gaussian"], {}, "'gaussian' needs real actions"),
        (CHOICE, ["greedy", "ornstein-uhlenbeck"], {}, "'ornstein-uhlenbeck' needs real"),
        (LOPSIDED, ["boltzmann"], {}, "'boltzmann' needs discrete actions"),
        (CHOICE, ["greedy"] * 3, {}, "3 strategies.*num_envs is 2"),
        (CHOICE, ["softmax"], {}, "exploration must be one or more of policy, "),
        (CHOICE, [], {}, "exploration must be one or more"),
        (CHOICE, ["greedy"], {"final_epsilon": 2}, "final_epsilon must be between 0 and 1"),
        (CHOICE, ["greedy"], {"boltzmann_temperature": 0}, "must be above 0"),
    ],
)
def test_what_does_not_fit_is_refused(space, names, settings, message):
    with pytest.raises(UserError, match=message):
        explorer(actor_for(space), *names, **settings)(step(2))
