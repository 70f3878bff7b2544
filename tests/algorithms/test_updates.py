import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rl_engine import algorithms, backends
from rl_engine.algorithms.rollouts import estimate_values
from rl_engine.errors import UserError
from rl_engine.nn import NonFiniteGradientError
from tests.algorithms.toys import ACTION_SPACES, Follow, Recall, build, train

NAMES = ["PPO", "A2C", "REINFORCE", "IMPALA"]


def short_cartpoles(mode):
    def one():
        return gymnasium.make("CartPole-v1", max_episode_steps=12)

    return lambda: SyncVectorEnv([one] * 3, autoreset_mode=mode)


def weights(algorithm):
    return copy.deepcopy(algorithm.network.state_dict())


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize(
    "source",
    [Recall, lambda: Follow(ACTION_SPACES["dict"]), short_cartpoles(AutoresetMode.NEXT_STEP)],
    ids=["masks", "mixed", "invalid-steps"],
)
def test_chained_kernels_give_autograds_weights_bit_for_bit(source, critic, spy):
    settings = {"critic": critic, "rollout_steps": 13, "minibatch_size": 16, "epochs": 2}
    settings |= {"entropy_coef": 0.02, "value_clip": 0.05, "kl_coef": 0.1, "lr": 1e-2}
    (chained, collector), (hooked, _) = (build("PPO", source, **settings) for _ in range(2))
    seen = []
    next(hooked.network.parameters()).register_hook(seen.append)
    for _ in range(2):
        batch = next(collector)
        metrics = chained.update(batch)
        assert metrics == hooked.update(batch)
    assert len(seen) == 2 * metrics["gradient_steps"]
    assert_same(weights(chained), weights(hooked))
    with spy:
        chained.update(batch)
    assert not any(call[0] is torch.ops.aten.ones_like.default for call in spy.calls)  # no backward


@pytest.mark.parametrize("name", NAMES)
def test_the_back_ends_agree(name):
    results = []
    for backend in ("native", "torch"):
        with backends.use(backend), backends.record() as used:
            made = build(name, lambda: Follow(ACTION_SPACES["dict"]), rollout_steps=8, lr=1e-3)
            train(*made, 192)
        assert {"mlp", "sample_actions", "actor_critic_loss", "adam_step"} < used.keys()
        used.pop("action_logprob_entropy", None)  # which has the PyTorch path only
        assert set().union(*used.values()) == {backend}
        results.append(weights(made[0]))
    torch.testing.assert_close(*results, rtol=0, atol=2e-5)


@pytest.mark.slow
def test_a_compiled_update_is_the_eager_one(monkeypatch):
    traced, real = [], torch.compile

    def compile_whole(fn, mode):
        backend = lambda graph, _: traced.append(graph) or graph  # noqa: E731
        return real(fn, fullgraph=True, backend=backend)

    monkeypatch.setattr(torch, "compile", compile_whole)
    source, settings = lambda: Follow(ACTION_SPACES["dict"]), {"rollout_steps": 16, "epochs": 2}
    (eager, collector), (compiled, _) = (
        build("PPO", source, minibatch_size=64, compile=flag, **settings) for flag in (False, True)
    )
    for _ in range(2):
        batch = next(collector)
        assert compiled.update(batch) == pytest.approx(eager.update(batch), rel=1e-3, abs=1e-5)
    assert len(traced) == 1


@pytest.mark.parametrize("recurrent", ["none", "lstm"])
@pytest.mark.parametrize("name", NAMES)
def test_a_restored_algorithm_goes_on_bit_for_bit(name, recurrent):
    settings = {"recurrent": recurrent, "rollout_steps": 7, "schedule": "linear", "memory_size": 8}
    settings |= {"kl_coef": 0.2, "adaptive_kl": 0.01, "epochs": 2} if name == "PPO" else {}
    first, second = (
        build(name, "CartPole-v1", seed=seed, num_envs=2, **settings) for seed in (0, 1)
    )
    train(*first, 70)
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(source.state_dict())
    before = weights(first[0])
    assert train(*first, 200) == train(*second, 200)
    assert_same(weights(first[0]), weights(second[0]))
    assert any(not x.equal(before[key]) for key, x in weights(first[0]).items())


def test_the_global_generator_is_neither_used_nor_moved():
    results = []
    for seed in (1, 2):
        before = torch.manual_seed(seed).get_state()
        made = build("PPO", Recall, rollout_steps=32, recurrent="gru", epochs=1)
        train(*made, 1)
        assert torch.get_rng_state().equal(before)
        results.append(weights(made[0]))
    assert_same(*results)


@pytest.mark.parametrize("critic", ["separate", "shared"])
@pytest.mark.parametrize("recurrent", ["none", "lstm", "gru"])
@pytest.mark.parametrize("source", [Recall, short_cartpoles(AutoresetMode.NEXT_STEP)])
def test_an_unchanged_policy_has_ratio_one(source, recurrent, critic):
    settings = {"rollout_steps": 21, "sequence_length": 8, "minibatch_size": 24, "epochs": 1}
    ppo, collector = build("PPO", source, recurrent=recurrent, critic=critic, lr=0.0, **settings)
    with torch.no_grad():
        ppo.actor.tower.mlp.weights[-1].mul_(100)  # far from uniform, so that a wrong state shows
    for _ in range(2):
        assert ppo.update(next(collector))["approx_kl"] < 1e-10


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("recurrent", ["none", "lstm"])
def test_values_are_those_of_each_episode_run_alone(recurrent, mode):
    ppo, collector = build("PPO", short_cartpoles(mode), recurrent=recurrent, rollout_steps=30)
    batch = next(collector)
    values, next_values = estimate_values(ppo.network, batch)
    valid = batch.get("valid", torch.ones(30, 3, dtype=torch.bool))
    assert batch["truncated"].any()
    for b in range(3):
        for t in range(30):
            state = None if batch["starts"][t, b] else state  # noqa: F821
            value, state = ppo.network.critic(batch["observations"][t, b][None], state)
            following, _ = ppo.network.critic(batch["next_observations"][t, b][None], state)
            assert values[t, b].item() == pytest.approx(value.item(), abs=1e-5)
            if valid[t, b] and not batch["terminated"][t, b]:
                assert next_values[t, b].item() == pytest.approx(following.item(), abs=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_steps_that_never_happened_teach_nothing(name):
    source = short_cartpoles(AutoresetMode.NEXT_STEP)
    (clean, collector), (fed, _) = (build(name, source, rollout_steps=40) for _ in range(2))
    batch = next(collector)
    spoiled = {key: batch[key].where(batch["valid"], torch.nan) for key in ("rewards", "logprobs")}
    assert not batch["valid"].all()
    assert clean.update(batch) == fed.update(batch | spoiled)
    assert_same(weights(clean), weights(fed))


def test_a_minibatch_of_one_sample_leaves_the_weights_finite():
    ppo, collector = build("PPO", "CartPole-v1", num_envs=1, rollout_steps=65, minibatch_size=64)
    assert ppo.update(next(collector))["gradient_steps"] == 2 * ppo.config.epochs
    assert all(x.isfinite().all() for x in weights(ppo).values())


def test_target_kl_ends_an_update_early():
    ppo, collector = build("PPO", "CartPole-v1", lr=0.01, epochs=50, target_kl=0.005)
    assert 1 <= ppo.update(next(collector))["gradient_steps"] < 8 * 50


@pytest.mark.parametrize(("lr", "factor"), [(1e-2, 2), (1e-7, 0.5)])
def test_the_kl_penalty_adapts(lr, factor):
    ppo, collector = build("PPO", "CartPole-v1", lr=lr, epochs=2, kl_coef=0.01, adaptive_kl=1e-5)
    used = [ppo.update(next(collector))["kl_coef"] for _ in range(2)]
    assert used == [0.01, 0.01 * factor]


def test_the_learning_rate_follows_env_steps():
    a2c, collector = build("A2C", "CartPole-v1", rollout_steps=250, lr=0.01, schedule="linear")
    assert [a2c.update(next(collector))["lr"] for _ in range(3)] == pytest.approx(
        [0.01, 8e-3, 6e-3]
    )


def handmade(rewards, terminated, logprobs=None):
    """One env that always sees the same thing and takes action 0."""
    column = lambda x, dtype: torch.tensor(x, dtype=dtype)[:, None]  # noqa: E731
    seen, ended = torch.zeros(len(rewards), 1, 1), column(terminated, torch.bool)
    batch = {"observations": seen, "next_observations": seen, "actions": ended.long() * 0}
    batch |= {"rewards": column(rewards, torch.float32), "terminated": ended}
    batch |= {"logprobs": column(logprobs, torch.float32)} if logprobs else {}
    return batch | {"truncated": torch.zeros_like(ended)}


def uniform(name, **settings):
    """On zeros, a new network gives even odds and the value 0."""
    config = getattr(algorithms, f"{name}Config")(gamma=0.5, lr=0.0, **settings)
    return getattr(algorithms, name)(spaces.Box(0, 1, (1,)), spaces.Discrete(2), config)


def test_reinforce_waits_for_whole_episodes():
    reinforce = uniform("REINFORCE", normalize_advantages=False)
    assert reinforce.update(handmade([1, 2], [0, 0])) == {}
    metrics = reinforce.update(handmade([4, 100], [1, 0]))  # returns 3, 4, 4; the 100 is unfinished
    assert metrics["policy_loss"] == pytest.approx(np.log(2) * 11 / 3)
    assert metrics["value_loss"] == pytest.approx(41 / 3)


def test_reinforce_does_not_wait_for_ever():
    reinforce = uniform("REINFORCE", max_wait_steps=3)
    assert reinforce.update(handmade([0, 0], [0, 0])) == {}
    assert reinforce.update(handmade([4], [0]))["value_loss"] == pytest.approx((1 + 4 + 16) / 3)


def test_impala_weighs_a_stale_batch():
    # The ratios are 0.625 and 2, cut to 1. So the targets are 0.625 * (1 + 0.5 * 4) and 4.
    metrics = uniform("IMPALA").update(handmade([1, 4], [0, 1], np.log([0.8, 0.25]).tolist()))
    assert metrics["value_loss"] == pytest.approx((1.875**2 + 16) / 2)
    assert metrics["policy_loss"] == pytest.approx(np.log(2) * (1.875 + 4) / 2)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("rewards", torch.nan, "rewards hold NaN"),
        ("observations", torch.nan, "observations hold NaN"),
        ("action_masks", False, "mask that allows nothing"),
    ],
)
def test_a_bad_batch_is_named_and_changes_no_weight(key, value, cause):
    a2c, collector = build("A2C", Recall)
    train(a2c, collector, 128)
    batch, before = next(collector), weights(a2c)
    batch[key][2, 1] = value
    with pytest.raises(NonFiniteGradientError, match=cause):
        a2c.update(batch)
    assert_same(weights(a2c), before)


def test_a_frozen_part_stays_as_it_is():
    ppo, collector = build("PPO", "CartPole-v1", rollout_steps=32, epochs=2)
    ppo.update(next(collector))
    ppo.network.critic.requires_grad_(False)
    before = weights(ppo)
    ppo.update(next(collector))
    assert {key[:5] for key, x in weights(ppo).items() if not x.equal(before[key])} == {"actor"}


def test_mistakes_are_named():
    ppo, collector = build("PPO", "CartPole-v1")
    pair = collector.env.observation_space, collector.env.action_space
    with pytest.raises(UserError, match="lacks logprobs"):
        ppo.update({key: x for key, x in next(collector).items() if key != "logprobs"})
    with pytest.raises(UserError, match="must be a PPOConfig"):
        algorithms.PPO(*pair, algorithms.A2CConfig())
    with pytest.raises(UserError, match="needs a horizon"):
        algorithms.PPO(*pair, algorithms.PPOConfig(schedule="linear"))
    with pytest.raises(UserError, match="dual_clip must be above 1"):
        algorithms.PPOConfig(dual_clip=0.5)
