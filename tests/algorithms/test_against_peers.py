"""PPO on one fixed batch, beside Stable-Baselines3 and TorchRL."""

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, ValueEstimators

from rl_engine import backends
from rl_engine.collect import from_tensordict, to_tensordict, to_torchrl
from tests.algorithms.toys import build

pytestmark = pytest.mark.slow

T, B = 24, 3
SETTINGS = {"gamma": 0.93, "gae_lambda": 0.85, "entropy_coef": 0.03, "value_coef": 0.7}
SPACES = {
    "discrete": spaces.Discrete(5),
    "multi-discrete": spaces.MultiDiscrete([3, 3, 2]),
    "multi-binary": spaces.MultiBinary(3),
    "box": spaces.Box(-1, 1, (3,)),
}


class Noise(gymnasium.Env):
    """Random observations and rewards; an episode ends at random, or is cut off at 7 steps."""

    observation_space = spaces.Box(-9, 9, (5,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.standard_normal(5, np.float32), {}

    def step(self, action):
        self.time += 1
        x, ended = self.np_random.standard_normal(5, np.float32), self.np_random.random() < 0.1
        return x, 0.35 + float(x[0]), bool(ended), self.time == 7, {}


def ours_and_a_stale_batch(space, **settings):
    ppo, collector = build(
        "PPO", lambda: Noise(space), num_envs=B, rollout_steps=T, **SETTINGS, **settings
    )
    batch, generator = next(collector), torch.Generator().manual_seed(1)
    assert batch["terminated"].any()
    assert batch["truncated"].any()
    with torch.no_grad():  # so that ratios are off 1 and some are clipped
        for p in ppo.network.parameters():
            p += 0.05 * torch.randn(p.shape, generator=generator)
    return ppo, batch


def sb3_twin(ppo, batch, space):
    """Returns SB3's PPO with our weights and batch, and its parameters by our names."""
    c = ppo.config
    model = stable_baselines3.PPO(
        "MlpPolicy",
        DummyVecEnv([lambda: Noise(space)] * B),
        **{"n_steps": T, "batch_size": T * B, "n_epochs": c.epochs, "learning_rate": c.lr},
        **{"gamma": c.gamma, "gae_lambda": c.gae_lambda, "max_grad_norm": c.max_grad_norm or 1e9},
        **{"ent_coef": c.entropy_coef, "vf_coef": c.value_coef, "device": "cpu"},
    )
    model.set_logger(Logger(None, []))
    policy, named = model.policy, {}
    nets = policy.mlp_extractor
    for tower, layers in {
        "actor.tower": [*nets.policy_net[::2], policy.action_net],
        "critic": [*nets.value_net[::2], policy.value_net],
    }.items():
        for i, layer in enumerate(layers):
            named |= {f"{tower}.mlp.weight{i}": layer.weight, f"{tower}.mlp.bias{i}": layer.bias}
    if isinstance(space, spaces.Box):
        named["actor.head.log_std"] = policy.log_std
    assert len(named) == len(list(policy.parameters()))
    with torch.no_grad():
        for name, p in ppo.network.named_parameters():
            named[name].copy_(p)
        value = lambda key, t: policy.predict_values(batch[key][t])[:, 0]  # noqa: E731
        for t in range(T):
            # As SB3 does while collecting: a time limit adds the final value to the reward.
            cut = batch["truncated"][t] & ~batch["terminated"][t]
            reward = batch["rewards"][t] + c.gamma * value("next_observations", t) * cut
            given = batch["observations"], batch.get("draws", batch["actions"]), batch["starts"]
            observations, actions, starts = (x[t].numpy() for x in given)
            model.rollout_buffer.add(
                *(observations, actions, reward.numpy(), starts),
                *(value("observations", t), batch["logprobs"][t]),
            )
        ended = (batch["terminated"] | batch["truncated"])[-1].numpy()
        model.rollout_buffer.compute_returns_and_advantage(value("next_observations", -1), ended)
    return model, named


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_the_loss_and_gradients_are_sb3s(space, backend):
    ppo, batch = ours_and_a_stale_batch(space, epochs=1, minibatch_size=T * B, max_grad_norm=None)
    model, named = sb3_twin(ppo, batch, space)
    model.train()
    with backends.use(backend):
        metrics = ppo.update(batch)
    logged = model.logger.name_to_value
    assert 0 < metrics["clip_fraction"] < 1
    for ours, theirs in {
        "loss": logged["train/loss"],
        "policy_loss": logged["train/policy_gradient_loss"],
        "value_loss": logged["train/value_loss"],
        "entropy": -logged["train/entropy_loss"],
        "approx_kl": logged["train/approx_kl"],
        "explained_variance": logged["train/explained_variance"],
    }.items():
        assert metrics[ours] == pytest.approx(theirs, rel=1e-5, abs=1e-6), ours
    # After one step, Adam's first moment is a tenth of the gradient.
    moments = ppo.state_dict()["optimizer"]["moments"]
    gradients = {name: 10 * moment["exp_avg"] for name, moment in moments.items()}
    expected = {name: p.grad for name, p in named.items()}
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_several_clipped_steps_end_at_sb3s_weights(space):
    ppo, batch = ours_and_a_stale_batch(space, epochs=5, minibatch_size=T * B, lr=1e-3)
    model, named = sb3_twin(ppo, batch, space)
    model.train()
    assert ppo.update(batch)["grad_norm"] > ppo.config.max_grad_norm
    torch.testing.assert_close(dict(ppo.network.named_parameters()), named, rtol=0, atol=1e-5)


def test_a_torchrl_loss_takes_our_batch_and_agrees():
    ppo, batch = ours_and_a_stale_batch(SPACES["discrete"], epochs=1, minibatch_size=T * B)
    actor = ProbabilisticActor(
        TensorDictModule(ppo.actor.tower.mlp, ["observation"], ["logits"]),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = TensorDictModule(ppo.network.critic.mlp, ["observation"], ["state_value"])
    loss = ClipPPOLoss(
        actor,
        critic,
        entropy_coeff=0.03,
        critic_coeff=0.7,
        loss_critic_type="l2",
        normalize_advantage=True,
    )
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.93, lmbda=0.85)
    theirs = loss(to_torchrl(batch))
    total = theirs["loss_objective"] + theirs["loss_critic"] + theirs["loss_entropy"]
    assert ppo.update(to_tensordict(batch))["loss"] == pytest.approx(total.item(), rel=1e-5)


@pytest.mark.parametrize("convert", [to_tensordict, to_torchrl])
def test_conversions_share_memory_and_come_back(convert):
    _, batch = ours_and_a_stale_batch(spaces.Dict(SPACES))
    converted = convert(batch)
    assert converted.shape == ((T, B) if convert is to_tensordict else (B, T))
    back = from_tensordict(converted)
    assert type(back) is type(back["actions"]) is dict
    torch.testing.assert_close(back, batch, rtol=0, atol=0)
    for ours, theirs in ((batch, back), (batch["actions"], back["actions"])):
        tensors = [key for key, x in ours.items() if isinstance(x, torch.Tensor)]
        assert all(ours[key].data_ptr() == theirs[key].data_ptr() for key in tensors)
