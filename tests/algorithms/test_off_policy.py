"""Each option on small batches whose right values can be worked out."""

import copy
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_engine import algorithms, backends, nn
from rl_engine.errors import UserError
from tests.algorithms.toys import Stay, build, train

ONE, CHOICE = spaces.Box(0, 1, (1,)), spaces.Discrete(3, start=-1)
REAL = spaces.Box(np.float32([2, -10]), np.float32([6, 0]))
HEADS = [
    {},
    {"value_head": "categorical", "atoms": 21, "value_range": (-2.0, 8.0)},
    {"value_head": "quantile", "atoms": 5},
    {"discount_heads": 3, "hyperbolic_k": 0.5},
    {"discount_heads": 2, "hyperbolic_k": 0.5, "value_head": "quantile", "atoms": 3},
]


def make(name, space, observed=ONE, module=None, **settings):
    config = getattr(algorithms, f"{name}Config")(**{"hidden_sizes": (), **settings})
    return getattr(algorithms, name)(observed, space, config, horizon=1000, module=module)


def constant(mlp, outputs):
    mlp.weights[-1].data.zero_()
    mlp.biases[-1].data.copy_(torch.tensor(outputs).flatten())


def step(action=0, reward=1.0, discount=0.5, **more):
    given = {"actions": [action], "rewards": [reward], "discounts": [discount], **more}
    seen = {"observations": torch.zeros(1, 1), "next_observations": torch.zeros(1, 1)}
    return seen | {key: torch.tensor(x) for key, x in given.items()}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("double", "masks", "following"),
    [(False, None, 8), (True, None, 2), (False, [1, 1, 0], 4), (True, [0, 1, 1], 4)],
)
def test_dqns_target(double, masks, following, backend):
    dqn = make("DQN", CHOICE, double=double, huber=False)
    constant(dqn.actor.tower.mlp, [9.0, 7, 1])
    constant(dqn.networks["target"].mlp, [2.0, 4, 8])
    sample = step(weights=[0.25], **({"next_action_masks": [masks]} if masks else {}))
    with backends.use(backend):
        assert dqn.targets(sample).means.item() == 1 + following / 2
        metrics = dqn.update(sample)
    error = 7 - (1 + following / 2)
    assert dqn.errors.tolist() == [error]
    assert metrics.pop("lr") == dqn.config.lr
    assert metrics == {"loss": error**2 / 4, "q_value": 7, "grad_norm": error / 2}


@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_a_final_state_may_allow_nothing(name):
    sample = step(discount=0.0, next_action_masks=[[False] * 3])
    assert make(name, CHOICE).targets(sample).means.item() == 1


def test_dueling_centres_the_advantages():
    dqn = make("DQN", CHOICE, dueling=True)
    constant(dqn.actor.tower.mlp, [10.0, 1, 2, 6])
    assert dqn.actor.tower(torch.zeros(1, 1))[0].tolist() == [[8, 9, 13]]


def test_each_discount_head_follows_its_own_best_action():
    dqn = make("DQN", spaces.Discrete(2), discount_heads=2)
    constant(dqn.networks["target"].mlp, [[4.0, 5], [2, 10]])
    assert dqn.targets(step(0, [1.0, 2.0], [0.5, 0.75])).means.tolist() == [[3, 9.5]]


def test_the_target_is_copied_on_time():
    dqn, same = make("DQN", CHOICE, target_update_every=3), []
    for _ in range(6):
        dqn.update(step())
        same.append(dqn.networks["target"].mlp.bias0.equal(dqn.actor.tower.mlp.bias0))
    assert same == [False, False, True] * 2


def random_sample(algorithm, rows=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    seen = torch.rand(2, rows, 1, generator=generator)
    outputs = torch.randn(rows, algorithm.actor.head.width, generator=generator)
    actions = algorithm.actor.head.actions(
        algorithm.actor.head.sample(outputs, generator=generator)
    )
    gammas = torch.tensor(algorithm.gamma).expand(rows, *np.shape(algorithm.gamma))
    sample = {"observations": seen[0], "next_observations": seen[1], "actions": actions}
    return sample | {"rewards": torch.ones_like(gammas), "discounts": gammas}


@pytest.mark.parametrize("huber", [False, True])
def test_dqns_fused_update_gives_autograds_step(huber, backward_passes):
    settings = {"hidden_sizes": (9, 17), "double": True, "huber": huber, "tau": 0.1, "lr": 0.01}
    fused, hooked = (make("DQN", CHOICE, target_update_every=1, **settings) for _ in range(2))
    seen = []
    hooked.actor.tower.mlp.bias0.register_hook(seen.append)
    for seed in range(3):
        sample = random_sample(fused, seed=seed) | {"weights": torch.linspace(0.1, 1, 64)}
        assert fused.update(sample) == pytest.approx(hooked.update(sample), rel=1e-5)
        torch.testing.assert_close(fused.errors, hooked.errors)
    assert len(seen) == len(backward_passes) == 3  # None of them was the chain's.
    torch.testing.assert_close(fused.networks.state_dict(), hooked.networks.state_dict())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"huber": True, "activation": "tanh", "target_entropy": 0.5, "max_grad_norm": 0.1},
        {"critics": 4, "target_critics": 2, "policy_delay": 2, "tune_alpha": False},
        {"critics": 1, "critic_warmup": 2, "hidden_sizes": ()},
    ],
)
def test_sacs_fused_update_gives_autograds_step(settings, backward_passes):
    """With a log std that is clamped in some rows, and actions that reach tanh's flat end."""
    settings = {"hidden_sizes": (9, 17), "tau": 0.1, "lr": 0.01, "alpha": 0.35, **settings}
    fused, hooked = (make("SAC", REAL, adam_eps=1e-3, **settings) for _ in range(2))
    for mlp in (fused.actor.tower.mlp, hooked.actor.tower.mlp):
        mlp.biases[-1].data += torch.tensor(
            [0.5, -1, -0.5, 2 - mlp(torch.full((1,), 0.5))[3].item()]
        )
    seen = []
    hooked.critics.mlps[0].bias0.register_hook(seen.append)
    for seed in range(4):
        sample = random_sample(fused, 65, seed) | {"weights": torch.linspace(0.1, 1, 65)}
        sample["discounts"] = sample["discounts"] * (torch.arange(65) % 3 > 0)
        assert fused.update(sample) == pytest.approx(hooked.update(sample), rel=1e-4)
        torch.testing.assert_close(fused.errors, hooked.errors)
    assert len(seen) == 4
    backward_passes.clear()
    fused.update(sample)
    assert not backward_passes
    hooked.update(sample)
    torch.testing.assert_close(fused.networks.state_dict(), hooked.networks.state_dict())


@pytest.mark.parametrize("name", ["DQN", "SAC", "PPO"])
def test_a_deep_copy_that_would_share_networks_is_refused(name):
    with pytest.raises(TypeError, match="give it this one's state_dict"):
        copy.deepcopy(make(name, CHOICE))


def test_a_copied_optimizer_moves_its_own_weights():
    layer = torch.nn.Linear(1, 1)
    optimizer = nn.Optimizer(layer.named_parameters(), nn.Schedule(peak=0.25, horizon=1))
    optimizer.minimize(layer(torch.ones(1)).sum())
    (twin, its), before = copy.deepcopy((layer, optimizer)), layer.bias.item()
    its.minimize(twin(torch.ones(1)).sum())
    assert (layer.bias.item(), twin.bias.item()) == (before, pytest.approx(before - 0.25))


@pytest.mark.parametrize("head", HEADS, ids=lambda head: "+".join(map(str, head.values())))
@pytest.mark.parametrize(
    ("name", "space"),
    [("DQN", CHOICE), ("DDPG", REAL), ("TD3", REAL), ("SAC", REAL), ("SAC", CHOICE)],
)
@pytest.mark.slow
def test_every_head_finds_the_discounted_sum(name, space, head):
    settings = {"gamma": 0.6, "lr": 0.08, "tau": 1.0, "target_update_every": 1, **head}
    settings |= {"alpha": 1e-6, "tune_alpha": False} if name == "SAC" else {}
    algorithm = make(name, space, **settings, **({} if name == "DQN" else {"actor_lr": 0.0}))
    sample = random_sample(algorithm, 32)
    for _ in range(160):
        value = algorithm.update(sample)["q_value"]
    expected = sum(0.6**t / (1 + head.get("hyperbolic_k", 0) * t) for t in range(50))
    assert value == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize("head", HEADS[1:], ids=lambda head: "+".join(map(str, head.values())))
@pytest.mark.slow
def test_the_heads_serve_ppo(head, critic):
    settings = {"gamma": 0.85, "rollout_steps": 8, "minibatch_size": 64, "epochs": 4, "lr": 0.02}
    ppo, collector = build("PPO", Stay, hidden_sizes=(8,), critic=critic, **settings, **head)
    train(ppo, collector, 2500)
    # Staying for ever is worth 6.7 and leaving 4, but to the impatient staying is worth only 2.8.
    stays = ppo.network(torch.ones(1, 1))[0].argmax().item() == 0
    value = ppo.network.value_head.combine(ppo.network.values(torch.ones(1, 1))[0]).item()
    if "discount_heads" not in head:
        assert stays
        assert value == pytest.approx(1 / 0.15, rel=0.1)
    else:
        assert not stays
        assert value == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("head", "outputs", "locations"),
    [
        ({}, [[6.0], [2.0], [4.0]], [2]),
        ({"value_head": "quantile", "atoms": 2}, [[0.0, 9], [2, 4], [3, 5]], [2, 3]),
    ],
)
def test_the_lowest_critic_gives_the_target_whole(head, outputs, locations):
    td3 = make("TD3", REAL, critics=3, **head)
    for mlp, own in zip(td3.target_critics.mlps, outputs, strict=True):
        constant(mlp, own)
    assert td3.targets(step([4.0, -5])).locations.flatten().tolist() == locations


def test_a_random_pair_of_the_critics_gives_each_target():
    td3, seen = make("TD3", REAL, critics=4, target_critics=2, lr=0.0), set()
    for i in range(4):
        constant(td3.critics.mlps[i], [2.0 * i])
        constant(td3.target_critics.mlps[i], [2.0 * i])
    for _ in range(40):
        td3.update(step([4.0, -5]))
        seen.add(td3.targets(step([4.0, -5])).means.item())
    assert seen == {1, 2, 3}


def test_the_actor_and_the_critics_have_their_own_steps():
    settings = {"lr": 0.01, "actor_lr": 0.004, "actor_schedule": "linear", "max_grad_norm": 1e-3}
    ddpg = make("DDPG", REAL, actor_max_grad_norm=1e-2, adam_eps=1e-12, **settings)
    ddpg.act.steps, before = 750, copy.deepcopy(ddpg.networks.state_dict())
    ddpg.update(random_sample(ddpg))
    moved = {k: (x - before[k]).abs().max().item() for k, x in ddpg.networks.state_dict().items()}
    assert moved["critics.mlps.0.bias0"] == pytest.approx(0.01, rel=1e-3)
    assert moved["actor.tower.mlp.bias0"] == pytest.approx(0.001, rel=1e-3)
    for name, norm in (("critic", 1e-3), ("actor", 1e-2)):
        moments = ddpg.state_dict()["optimizers"][name]["moments"].values()
        assert math.hypot(*(10 * m["exp_avg"].norm() for m in moments)) == pytest.approx(norm)


def test_discrete_sacs_target_and_temperature():
    sac = make("SAC", CHOICE, alpha=0.5, lr=0.1)
    constant(sac.actor.tower.mlp, [0.0, math.log(3), 50])
    for mlp, own in zip(sac.target_critics.mlps, ([4.0, 9, 0], [5.0, 8, 0]), strict=True):
        constant(mlp, own)
    sample = step(action_masks=[[1, 1, 0]], next_action_masks=[[1, 1, 0]])
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert sac.targets(sample).means.item() == pytest.approx(1 + (1 + 6 + 0.5 * entropy) / 2)
    assert sac.update(sample)["entropy"] == pytest.approx(entropy)
    # That is above half of log 2, so the temperature falls.
    assert sac.update(sample)["alpha"] == pytest.approx(0.5 * math.exp(-0.1))


@pytest.mark.parametrize("layers", [0, 3])
def test_a_squashed_policys_density_is_the_change_of_variables(layers):
    actor = make("SAC", REAL, flow_layers=layers, hidden_sizes=(8,)).actor
    for p in actor.parameters():
        p.data += 0.1 * torch.randn(p.shape, generator=torch.Generator().manual_seed(1))
    seen, seeded = torch.ones(1, 1), lambda: torch.Generator().manual_seed(2)
    actions, logprobs = actor.rsample(seen, seeded())
    outputs, noise = actor.tower(seen)[0], torch.empty(1, 2).normal_(generator=seeded())
    jacobian = torch.autograd.functional.jacobian(
        lambda noise: actor.transform(outputs, noise[None])[0][0].tanh(), noise[0]
    )
    density = torch.distributions.Normal(0, 1).log_prob(noise).sum() - jacobian.det().abs().log()
    assert logprobs.item() == pytest.approx(density.item(), abs=1e-4)
    assert (jacobian[0, 1] != 0) == bool(layers)
    played, _ = actor.decide(seen, deterministic=False, generator=seeded())
    torch.testing.assert_close(actor.head._unit_actions(played), actions)


@pytest.mark.slow
def test_a_flow_learns_to_tie_two_actions_together():
    """The reward is high along a diagonal, which independent Gaussians can only cover in a spot."""
    found = {}
    for layers in (0, 2):
        actor = make("SAC", REAL, flow_layers=layers).actor
        optimizer = nn.Optimizer(actor.named_parameters(), nn.Schedule(peak=0.01, horizon=1))
        generator = torch.Generator().manual_seed(0)
        for _ in range(200):
            actions, logprobs = actor.rsample(torch.ones(128, 1), generator)
            optimizer.minimize((logprobs + 50 * (actions[:, 0] - actions[:, 1]) ** 2).mean())
        found[layers] = -logprobs.mean().item(), torch.corrcoef(actions.T)[0, 1].item()
    assert found[2][0] > found[0][0] + 0.8
    assert found[2][1] > 0.9 > 0.3 > found[0][1]


@pytest.mark.parametrize(
    ("name", "space", "settings"),
    [
        ("DQN", CHOICE, {"target_update_every": 3}),
        ("TD3", REAL, {"critics": 3, "target_critics": 2}),
        ("SAC", REAL, {"flow_layers": 1}),
        ("SAC", CHOICE, HEADS[-1]),
    ],
)
def test_a_restored_algorithm_goes_on_bit_for_bit(name, space, settings):
    first, second = (make(name, space, hidden_sizes=(8,), **settings) for _ in range(2))
    for seed in range(7):
        if seed == 3:
            second.load_state_dict(first.state_dict())
        metrics = first.update(sample := random_sample(first, seed=seed))
        assert seed < 3 or second.update(sample) == metrics
    torch.testing.assert_close(*(x.networks.state_dict() for x in (first, second)), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "space"), [("DQN", CHOICE), ("SAC", REAL)])
def test_a_users_encoder_trains_and_its_target_follows(name, space):
    module = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4))
    algorithm = make(name, space, module=module, tau=1.0, target_update_every=1)
    algorithm.update(random_sample(algorithm))
    assert not algorithm.actor.tower.encoder.module[0].weight.equal(module[0].weight)
    assert not any(part.training for part in algorithm.networks.children())
    state = algorithm.networks.state_dict()
    own, target = ("actor.tower", "target") if name == "DQN" else ("critics", "target_critics")
    means = [state[f"{key}.encoder.module.1.running_mean"] for key in (own, target)]
    assert means[0].any()
    assert means[0].equal(means[1])


@pytest.mark.parametrize(("name", "space"), [("DQN", CHOICE), ("TD3", REAL)])
def test_a_bad_sample_is_named_and_changes_no_critic(name, space):
    algorithm = make(name, space)
    sample, before = random_sample(algorithm), copy.deepcopy(algorithm.networks.state_dict())
    with pytest.raises(UserError, match="lacks discounts"):
        algorithm.update({key: x for key, x in sample.items() if key != "discounts"})
    sample["rewards"][3] = math.nan
    with pytest.raises(nn.NonFiniteGradientError, match="rewards of the sample hold NaN"):
        algorithm.update(sample)
    torch.testing.assert_close(algorithm.networks.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "space", "settings", "message"),
    [
        ("DQN", REAL, {}, "DQN needs one Discrete action"),
        ("DQN", spaces.MultiDiscrete([2, 2]), {}, "DQN needs one Discrete action"),
        ("TD3", CHOICE, {}, "needs real actions with finite bounds"),
        ("SAC", spaces.Box(0, np.inf, (1,)), {}, "finite bounds, or one Discrete"),
        ("SAC", CHOICE, {"flow_layers": 2}, "flow_layers needs real actions"),
        ("TD3", REAL, {"target_critics": 3}, r"at most critics \(2\)"),
    ],
)
def test_what_cannot_work_is_named(name, space, settings, message):
    with pytest.raises(UserError, match=message):
        make(name, space, **settings)
