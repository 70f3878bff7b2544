"""Envs on a device. A meta tensor has no values, so any read by the host would raise."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from rl_engine import envs
from rl_engine.envs import EnvConfig, Step, validation
from rl_engine.errors import UserError
from rl_engine.nested import apply, leaves
from tests.envs.batches import TensorCounter, TensorVector, assert_same, play
from tests.gpu import standin

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
KINDS = ["protocol", *AutoresetMode]


def everything(kind, device):
    restarts = kind in ("protocol", AutoresetMode.DISABLED)
    config = EnvConfig(
        **({"frame_skip": 2, "max_episode_steps": 3} if restarts else {}),
        **{"frame_stack": 3, "normalize_observations": True, "normalize_rewards": True},
        **{"reward_scale": 0.5, "reward_clip": 1.0},
    )

    def factory():
        return TensorCounter(2, device, True) if kind == "protocol" else TensorVector(kind, device)

    return envs.EpisodeStatistics(envs.wrap(envs.make(factory, config), config, gamma=0.9))


@pytest.mark.parametrize("kind", KINDS)
def test_no_step_touches_the_host(kind, spy):
    env = everything(kind, "meta")
    actions = torch.zeros(2, dtype=torch.int64, device="meta")
    env.load_state_dict(env.state_dict())
    env.reset(0)
    with spy:
        step = env.step(actions)
    results = [result for *_, result in spy.calls if isinstance(result, torch.Tensor)]
    assert len(results) > 20
    assert all(x.is_meta for x in results)
    assert step.observations.shape == step.next_observations.shape == (2, 3)
    assert all(x.is_meta for part in step if part is not None for x in leaves(part))


def test_rescaled_actions_stay_on_the_device():
    inner = TensorCounter(2, "meta")
    inner.action_space = spaces.Box(2, 6, (3,))
    assert envs.RescaleActions(inner).step(torch.zeros(2, 3, device="meta")).rewards.is_meta


class Spoiled(TensorCounter):
    """Gives NaN on its second step alone."""

    calls = 0

    def step(self, actions):
        self.calls += 1
        step = super().step(actions)
        return step._replace(rewards=step.rewards * (torch.nan if self.calls == 2 else 1))


def test_a_fault_on_a_device_is_raised_before_the_next_checkpoint():
    env = envs.make(Spoiled)
    env._late, env._checker._on_host = validation._DeviceFindings(env.name), False  # as on a GPU
    play(env, 1)
    env.state_dict()
    play(env, 5)
    with pytest.raises(UserError, match="env Spoiled gave a reward that is NaN"):
        env.state_dict()


class Scoring(TensorVector):
    """Reports a return of 7 at each end, and shows its counts times 100 as if they were bytes."""

    def __init__(self):
        super().__init__(AutoresetMode.SAME_STEP, "cuda:0")
        self.single_observation_space = spaces.Box(0, 255, (1,), np.uint8)

    def step(self, actions):
        counts, rewards, ended, never, info = super().step(actions)
        info["episode"] = {"r": torch.full_like(rewards, 7)}
        return 100 * counts, rewards, ended, never, info


def test_returns_and_dtypes_are_read_on_a_stand_in_device_without_waiting():
    with standin.cuda():
        env, actions = envs.make(Scoring), torch.zeros(2, dtype=torch.int64, device="cuda")
        env = envs.EpisodeStatistics(env)
        env.reset(0)
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(4):
            env.step(actions)
        torch.cuda.set_sync_debug_mode("default")
        assert env.returns.tolist() == [7, 7]
        with pytest.raises(UserError, match="observations that the dtype uint8 cannot hold"):
            env.state_dict()


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gives_the_cpus_steps_and_never_waits(kind):
    env = everything(kind, "cuda")
    steps = [
        Step._make(x if x is None else apply(torch.Tensor.cpu, x) for x in s) for s in play(env, 20)
    ]
    assert_same(steps, play(everything(kind, "cpu"), 20), 1e-5)
    actions = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(100):
            env.step(actions)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_fault_on_a_gpu_is_raised_a_little_late():
    with pytest.raises(UserError, match="env Spoiled gave a reward that is NaN"):
        play(envs.make(lambda: Spoiled(2, "cuda")), 200)
