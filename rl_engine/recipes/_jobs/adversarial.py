"""Imitation on the on-policy loop: the env gives the steps, and a discriminator their rewards."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_engine import datasets, envs
from rl_engine.algorithms import GAIL
from rl_engine.datasets.loading import FingerprintCheck
from rl_engine.datasets.transforms import EpisodeTransforms
from rl_engine.envs.transforms import NormalizeObservations
from rl_engine.envs.transforms.normalization import DeferredNormalizer
from rl_engine.loops import on_policy
from rl_engine.loops._driver import Job, Stateful
from rl_engine.nested import Nested
from rl_engine.nn.devices import to_device
from rl_engine.recipes import _init_from, _launch
from rl_engine.recipes._jobs.materials import (
    Materials,
    make_collector,
    make_policy,
    nearest_folder,
)
from rl_engine.runs.seeds import derive_seed

Batch = Mapping[str, Nested]


def make_job(given: Materials, stack: ExitStack) -> Job:
    setup, task = given.setup, given.task
    config, gamma, named = setup.env, setup.algorithm.gamma, setup.further["data"]
    spaces = task.observation_space, task.action_space
    data = datasets.Dataset(
        named.data, *spaces, action_masks=False, clip_actions=named.clip_actions
    )
    stacking = envs.EnvConfig(frame_stack=config.frame_stack)
    # The expert's steps are kept raw, since the statistics that the policy sees through move on.
    replay = datasets.load_replay(
        data,
        seed=derive_seed(setup.run.seed, "demonstrations"),
        device=_launch.pick_device(setup.run.device, task.device),
        folder=nearest_folder(given.out),
        history=config.frame_stack,
        prepare=EpisodeTransforms(data, task.observation_space, stacking, gamma),
    )
    env, sample = task, partial(replay.sample, copy=False)
    if config.normalize_observations:
        env = NormalizeObservations(task, config.observation_clip)
        sample = _standardizing(sample, env, config)
    env = envs.wrap(env, stacking, gamma=gamma)

    of_rewards = dataclasses.replace(config, normalize_observations=False, frame_stack=1)
    relay = _Relay(task)
    scaled = envs.wrap(relay, of_rewards, gamma=gamma)
    transform = None if scaled is relay else partial(_transformed, scaled)
    algorithm = GAIL(
        env.observation_space,
        env.action_space,
        setup.algorithm,
        demonstrations=sample,
        transform=transform,
        horizon=given.horizon,
        seed=setup.run.seed,
        device=replay.device,
        module=given.module,
    )
    notes = _init_from.apply(given, env, algorithm, scaled)
    collector = make_collector(given, env, algorithm.act, reuse=False, algorithm=algorithm)
    parts: dict[str, Stateful] = {
        "data": FingerprintCheck("the data", data.fingerprint),
        "collector": collector,
        "demonstrations": replay.sampler,
        "rewards": scaled,
    }
    loop = partial(on_policy, collector=collector)
    policy = make_policy(given, algorithm, collector)
    return Job(algorithm=algorithm, loop=loop, parts=parts, policy=policy, notes=notes)


def _standardizing(
    sample: Callable[[int], Batch], normalizer: NormalizeObservations, config: envs.EnvConfig
) -> Any:
    follower = DeferredNormalizer(normalizer.env, config.observation_clip, config.frame_stack)

    def its_sample(count: int) -> Batch:
        follower.load(normalizer.save())
        rows = sample(count)
        return {**rows, "observations": follower.standardize(rows["observations"])}

    return its_sample


class _Relay:
    """An env that reports the step that it is handed, to put other rewards through transforms."""

    def __init__(self, like: envs.Env) -> None:
        self.name, self.num_envs, self.device = like.name, like.num_envs, like.device
        self.observation_space, self.action_space = like.observation_space, like.action_space

    def reset(self, seed: int | None = None) -> envs.Step:
        none = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        return envs.Step(None, none, none.float(), none, none, None)

    def step(self, actions: envs.Step) -> envs.Step:
        return actions

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> envs.Step:
        return self.reset()

    def close(self) -> None:
        pass


def _transformed(scaled: envs.Env, batch: Batch) -> Tensor:
    read = ("rewards", "terminated", "truncated", "valid")
    batch = to_device({key: batch[key] for key in read if key in batch}, scaled.device)
    ended, rewards = batch["terminated"] | batch["truncated"], torch.empty_like(batch["rewards"])
    valid = batch.get("valid", [None] * len(ended))
    columns = ended, batch["rewards"], batch["terminated"], batch["truncated"]
    for t, row in enumerate(zip(*columns, strict=True)):
        rewards[t] = scaled.step(envs.Step(None, *row, None, None, valid[t])).rewards
    return rewards
