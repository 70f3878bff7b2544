"""Batched envs of tensors, and the means to play any env and compare what it gave."""

from itertools import pairwise

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rl_engine.envs import Step
from rl_engine.envs.conformance import random_actions
from rl_engine.nested import apply


class TensorCounter:
    """Row `i` counts to `3 + i`, as `toys.Counter` does, and always writes to the same tensors."""

    def __init__(self, num_envs=2, device="cpu", masked=False):
        self.num_envs, self.device = num_envs, torch.device(device)
        self.observation_space = spaces.Box(0, 100, (1,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.lengths = 3 + torch.arange(num_envs, device=device)
        self.counts, self.finals = torch.zeros(2, num_envs, 1, device=device)
        self.rewards = torch.zeros(num_envs, device=device)
        self.starts, self.ended, self.never = torch.zeros(3, num_envs, device=device).bool()
        self.masks = torch.ones(num_envs, 2, device=device).bool() if masked else None

    def _report(self):
        flags = self.ended, self.never
        return Step(self.counts, self.starts, self.rewards, *flags, self.finals, self.masks)

    def reset(self, seed=None):
        return self.restart(~self.never)

    def restart(self, rows):
        self.starts.copy_(rows)
        self.finals.copy_(self.counts.masked_fill_(self.starts[:, None], 0))
        self.rewards.zero_()
        self.ended.zero_()
        return self._report()

    def step(self, actions):
        self.finals.copy_(self.counts + 1)
        self.rewards.copy_(0.35 * self.finals[:, 0])
        self.starts.copy_(self.ended.copy_(self.finals[:, 0] >= self.lengths))
        self.counts.copy_(self.finals.masked_fill(self.ended[:, None], 0))
        return self._report()

    def state_dict(self):
        return {"counts": self.counts.clone()}

    def load_state_dict(self, state):
        self.counts.copy_(state["counts"])
        return self.restart(self.never)

    def close(self):
        pass


class TensorVector(VectorEnv):
    """`TensorCounter` behind Gymnasium's vector API."""

    def __init__(self, mode, device="cpu"):
        self.inner, self.num_envs = TensorCounter(2, device), 2
        self.metadata, self.mode = {"autoreset_mode": mode}, mode
        self.single_observation_space = self.inner.observation_space
        self.single_action_space = self.inner.action_space
        self.due = self.inner.never

    def reset(self, *, seed=None, options=None):
        self.due = self.inner.never
        rows = options["reset_mask"] if options else ~self.inner.never
        return self.inner.restart(rows).observations, {}

    def step(self, actions):
        assert actions.device == self.inner.device
        step = self.inner.step(actions)
        results = step.rewards, step.terminated, step.truncated
        if self.mode is AutoresetMode.SAME_STEP:
            return step.observations, *results, {"final_obs": step.next_observations}
        if self.mode is AutoresetMode.NEXT_STEP:  # whose reward on a reset step is left as junk
            self.inner.counts.masked_fill_(self.due[:, None], 0)
            self.inner.finals.masked_fill_(self.due[:, None], 0)
            self.due = step.terminated.clone()
        return step.next_observations, *results, {}


def copied(step):
    return Step._make(None if x is None else apply(torch.clone, x) for x in step)


def play(env, count, step=None, seed=0):
    """Copies of the first step, by default a reset, and of `count` more under random actions."""
    generator = np.random.default_rng(seed)
    steps = [copied(step or env.reset(seed))]
    for _ in range(count):
        actions = random_actions(env.action_space, steps[-1].action_masks, env.num_envs, generator)
        steps.append(copied(env.step(apply(lambda x: x.to(env.device), actions))))
    return steps


def column(steps, field, row=0):
    """One row's values of a field over time, as plain numbers."""
    return [getattr(step, field)[row].squeeze().tolist() for step in steps]


def episodes(steps, row):
    """A counter's whole episodes, each a list of (count before, reward / 0.35, count after)."""
    whole, current = [], []
    for before, step in pairwise(steps):
        if step.valid is not None and not step.valid[row]:
            assert not any(x[row] for x in (step.rewards, step.terminated, step.truncated))
            continue
        assert bool(before.starts[row]) == (not current)
        reward = round(step.rewards[row].item() / 0.35, 4)
        current.append(
            (before.observations[row].item(), reward, step.next_observations[row].item())
        )
        if step.terminated[row] or step.truncated[row]:
            whole.append(current)
            current = []
    return whole


def assert_same(ours, theirs, tolerance=0.0):
    torch.testing.assert_close(
        [x._asdict() for x in ours], [x._asdict() for x in theirs], rtol=tolerance, atol=tolerance
    )
