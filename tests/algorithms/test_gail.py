import json
import math
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import rl_engine
from rl_engine import algorithms, cli, envs, nn
from rl_engine.algorithms import GAIL, GAILConfig
from rl_engine.collect import Collector
from rl_engine.errors import UserError
from rl_engine.loops import Policy, record

SMALL = {"num_envs": 4, "rollout_steps": 16, "epochs": 1, "preset": False, "quiet": True}


def test_worked_losses_and_rewards():
    expert, policy = torch.tensor([0.0, math.log(3)]), torch.tensor([-math.log(4)])
    # D is 1/2 and 3/4 for the expert, and 1/5 for the policy.
    loss = algorithms.discriminator_loss(expert, policy)
    assert loss.item() == pytest.approx((0.693147 + 0.287682) / 2 + 0.223144, abs=1e-5)
    logits = torch.tensor([math.log(3), -200, 200])
    for form, wanted in (
        ("positive", [1.386294, 0, 200]),
        ("negative", [-0.287682, -200, 0]),
        ("logit", [1.098612, -200, 200]),
    ):
        assert algorithms.imitation_rewards(logits, form).tolist() == pytest.approx(
            wanted, abs=1e-5
        )
    with pytest.raises(UserError, match="'airl'"):
        algorithms.imitation_rewards(logits, "airl")


@pytest.mark.parametrize(("target", "penalty", "slope"), [(0, 50, 50), (1, 41, 45)])
def test_worked_gradient_penalty(target, penalty, slope):
    # The logit is w |x|^2 / 2 at w = 2, so the slopes are 10 and 0.
    w = torch.tensor(2.0, requires_grad=True)
    x = torch.tensor([[3.0, 4.0], [0, 0]], requires_grad=True)
    found = algorithms.gradient_penalty(w * x.square().sum(1) / 2, x, target)
    assert found.item() == pytest.approx(penalty)
    assert torch.autograd.grad(found, w)[0].item() == pytest.approx(slope)


@seed(0)
@settings(max_examples=10, deadline=None, database=None)
@given(st.integers(1, 9), st.integers(1, 5), st.floats(0, 2))
def test_the_penalty_through_the_fused_mlp_equals_its_closed_form(rows, width, target):
    torch.manual_seed(rows)
    mlp, x = nn.MLP([width, 7, 1]), torch.randn(rows, width, requires_grad=True)
    found = algorithms.gradient_penalty(mlp(x)[:, 0], x, target)
    (first, last), bias = (w.double() for w in mlp.weights), mlp.biases[0].double()
    slopes = ((1 - (x.double() @ first.T + bias).tanh() ** 2) * last) @ first
    wanted = (slopes.square().sum(1).sqrt() - target).square().mean()
    ours, theirs = (torch.autograd.grad(y, mlp.weights) for y in (found, wanted))
    torch.testing.assert_close((found, *ours), (wanted.float(), *theirs))


class Signs(gymnasium.Env):
    """Observations are far from 0, and the reward is for the opposite of what the expert does."""

    observation_space = spaces.Box(990, 1010, (1,))
    action_space = spaces.Dict(push=spaces.Box(2, 6, (1,)), side=spaces.Discrete(2, start=3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.look(), {}

    def step(self, action):
        reward = float((action["side"] == 4) != (self.seen[0] > 1000))
        self.count += 1
        return self.look(), reward, False, self.count == 10, {}

    def look(self):
        self.seen = np.float32([self.np_random.choice([995, 1005])])
        return self.seen


class SignsExpert(torch.nn.Linear):
    def initial_state(self, rows):
        return None

    def decide(self, observations, masks, state, **how):
        high = observations > 1000
        return {"push": 3 + 2 * high.float(), "side": 3 + high[:, 0].long()}, None


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    pytest.importorskip("minari")
    out = tmp_path_factory.mktemp("data") / "cartpole-v0"
    record(rl_engine.train("ppo", "CartPole-v1", steps=64, **SMALL), "CartPole-v1", out, episodes=3)
    return out


@pytest.mark.slow
def test_it_copies_mixed_actions_against_the_envs_reward_through_a_normaliser(tmp_path):
    pytest.importorskip("minari")
    expert = Policy(SignsExpert(1, 1), Signs.observation_space, Signs.action_space)
    record(expert, Signs, tmp_path / "signs-v0", episodes=5)
    settings = {"num_envs": 8, "rollout_steps": 32, "epochs": 3, "lr": 2e-3, "gamma": 0.5}
    settings |= {"normalize_observations": True, "frame_stack": 2, "steps": 6000}
    settings |= {"discriminator_batch_size": 64, "data": tmp_path / "signs-v0", "quiet": True}
    policy = rl_engine.train("gail", Signs, out=tmp_path / "run", **settings)
    actions = policy.act(np.float32([[995], [1005]]))
    assert actions["side"].tolist() == [3, 4]
    assert actions["push"][:, 0].tolist() == pytest.approx([3, 5], abs=0.6)
    lines = [json.loads(x) for x in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert lines[0]["episode_return"] > 4 > 1 > lines[-1]["episode_return"]


def pair(env, **settings):
    """A GAIL whose expert is its own first rollout, and its second."""
    config = GAILConfig(epochs=1, **settings)
    gail = GAIL(env.observation_space, env.action_space, config, demonstrations=lambda n: expert(n))
    collector = Collector(env, gail.act, steps=32, seed=0)
    first = next(collector)

    def expert(n):
        steps = first | {"discounts": 0.9 * ~first["terminated"]}
        return {k: steps[k].flatten(0, 1)[:n] for k in ("observations", "actions", "discounts")}

    return gail, next(collector), first


def test_neither_the_envs_rewards_nor_a_step_that_is_not_valid_is_read():
    results = []
    for spoilt in (False, True):
        gail, batch, _ = pair(envs.make("CartPole-v1", envs.EnvConfig(num_envs=2)))
        batch["valid"] = torch.ones(32, 2, dtype=torch.bool)
        batch["valid"][3, 1] = False
        if spoilt:
            batch["rewards"] = batch["raw_rewards"] = batch["rewards"] * math.nan
            batch["observations"][3, 1] = 50
        results.append(
            (gail.update(batch), gail.actor.state_dict(), gail.discriminator.state_dict())
        )
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_termination_is_worth_the_absorbing_states_return():
    env = envs.make("CartPole-v1", envs.EnvConfig(num_envs=2))
    gail, batch, first = pair(env, absorbing=True, reward_form="logit", gamma=0.75)
    for steps, ends in ((first, 1), (batch, 5)):
        steps["terminated"] = torch.arange(64).view(32, 2) < ends
    seen = {}
    gail.ppo.update = lambda relabelled: seen.update(relabelled) or {}
    gail.update(batch)
    plain = gail.rewards(batch["observations"].flatten(0, 1), batch["actions"].flatten())
    # Each end is 3 discounted steps there: 1 + 3 for the expert, and 1 + 15 for the policy.
    wanted = [3 * math.log(4 / 16)] * 5 + [0] * 59
    assert (seen["rewards"].flatten() - plain).tolist() == pytest.approx(wanted, abs=1e-5)


def test_the_penalty_flattens_the_discriminator():
    slopes = []
    for weight in (1e-6, 10):
        env = envs.make("CartPole-v1", envs.EnvConfig(num_envs=2))
        gail, batch, _ = pair(env, gradient_penalty=weight, discriminator_epochs=30)
        slopes.append(gail.update(batch)["gradient_penalty"])
    assert slopes[1] < slopes[0] / 5


def test_images_get_a_discriminator_that_learns_its_own_features():
    observed, chosen = spaces.Box(0, 255, (8, 8), np.uint8), spaces.MultiBinary(2)

    def steps(level, *shape):
        images = torch.randint(level, level + 100, (*shape, 8, 8), dtype=torch.uint8)
        return {"observations": images, "actions": torch.ones(*shape, 2, dtype=torch.int64)}

    config = GAILConfig(epochs=1, discriminator_epochs=10, discriminator_batch_size=5)
    gail = GAIL(observed, chosen, config, demonstrations=lambda n: steps(150, n))
    never = torch.zeros(4, 2, dtype=torch.bool)
    batch = steps(0, 4, 2) | {"terminated": never, "truncated": never, "logprobs": -1.0 * ~never}
    gail.update(batch | {"next_observations": batch["observations"]})
    assert gail.rewards(**steps(150, 6)).min() > gail.rewards(**steps(0, 6)).max()


def test_a_resumed_run_is_the_whole_one_bit_for_bit(cartpole, tmp_path):
    settings = {"normalize_observations": True, "normalize_rewards": True, "frame_stack": 2}
    settings |= {"absorbing": True, "data": cartpole, **SMALL}
    whole = rl_engine.train("gail", "CartPole-v1", steps=320, **settings)
    rl_engine.train("gail", "CartPole-v1", steps=128, out=tmp_path, **settings)
    assert not cli.main(["resume", str(tmp_path), "--steps", "320"])
    resumed = rl_engine.load(tmp_path)
    torch.testing.assert_close(resumed.actor.state_dict(), whole.actor.state_dict(), atol=0, rtol=0)


def test_reward_transforms_act_on_the_discriminators_rewards(cartpole, monkeypatch):
    seen = []
    monkeypatch.setattr(algorithms.PPO, "update", lambda _, b: seen.append(b["rewards"]) or {})
    for more in ({}, {"reward_scale": 3, "reward_clip": 2.1}):
        rl_engine.train("gail", "CartPole-v1", steps=64, data=cartpole, **SMALL, **more)
    assert seen[0].min() < 0.7 < seen[0].max()
    torch.testing.assert_close(seen[1], (3 * seen[0]).clamp(max=2.1))


@pytest.mark.slow
def test_the_commands_work_and_name_a_mistake(cartpole, tmp_path, capsys):
    data, out = shutil.copytree(cartpole, tmp_path / "data-v0"), str(tmp_path / "run")
    train = ["train", "gail", "--out", out, "--steps", "64", "--num-envs", "1", "--env"]
    for flags, message in (
        (["CartPole-v1"], "--data"),
        (["Pendulum-v1", "--data", str(data)], "another observation space"),
    ):
        assert cli.main(train + flags) == 2
        assert message in capsys.readouterr().err
    assert not cli.main([*train, "CartPole-v1", "--data", str(data)])
    assert not cli.main(["eval", out, "--episodes", "2"])
    assert not cli.main(["plot", out])
    shutil.rmtree(data)
    record(rl_engine.load(out), "CartPole-v1", data, episodes=2)
    assert cli.main(["resume", out, "--steps", "128"]) == 2
    assert "the data has changed" in capsys.readouterr().err


class Exit(gymnasium.Env):
    """Action 1 moves on, and the third such move ends the episode."""

    observation_space, action_space = gymnasium.spaces.Discrete(4), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = self.age = 0
        return 0, {}

    def step(self, action):
        self.at, self.age = self.at + int(action), self.age + 1
        return self.at, float(self.at == 3), self.at == 3, self.age == 30, {}


@pytest.mark.parametrize(("settings", "finishes"), [({}, 1), ({"absorbing": False}, 0)])
def test_by_default_it_ends_its_episodes_if_the_expert_does(settings, finishes):
    def demonstrations(count):
        at = torch.arange(count) % 3
        return {"observations": at, "actions": torch.ones_like(at), "discounts": (at < 2).float()}

    env = envs.make(Exit, envs.EnvConfig(num_envs=4))
    config = algorithms.GAILConfig(lr=0.01, epochs=4, **settings)
    spaces = env.observation_space, env.action_space
    gail = algorithms.GAIL(*spaces, config, demonstrations=demonstrations)
    collector = Collector(env, gail.act, steps=32, seed=0)
    for _ in range(20):
        gail.update(next(collector))
    assert gail.actor.decide(torch.arange(3), deterministic=True)[0].min() == finishes
