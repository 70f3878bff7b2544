"""A policy's episodes, written as a Minari dataset."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rl_engine import envs, nn, ops, secrets
from rl_engine.collect.selection import ActionBuffer
from rl_engine.datasets import writing
from rl_engine.datasets.header import OWN_KEY
from rl_engine.envs import space_layout
from rl_engine.envs.episode_stats import advance, scores_of
from rl_engine.envs.source import resolve
from rl_engine.envs.transforms.transform import where_rows
from rl_engine.errors import UserError, as_path
from rl_engine.loops.agent_policy import AgentPolicy
from rl_engine.loops.config import RecordConfig
from rl_engine.loops.evaluation import Evaluation, _check_spaces, _opened
from rl_engine.loops.policy import Policy
from rl_engine.nested import Nested, apply
from rl_engine.runs.seeds import derive_seed


def record(policy: Policy, env: Any, out: str | os.PathLike[str], **settings: Any) -> Evaluation:
    """Play in `env`, an id or a factory, and write the episodes to the new folder `out`.

    `settings` are those of `RecordConfig`. Episode `i` begins with `reset(seed=seed + i)`. The
    observations and rewards are the env's own, and the actions are those that it was given.
    """
    config, folder = RecordConfig(**settings), as_path(out, "out")
    if not isinstance(policy, Policy):
        raise UserError(f"policy must be a trained Policy; got a {type(policy).__name__}")
    if isinstance(policy, AgentPolicy):
        raise UserError("a Minari dataset holds one agent's episodes, and this policy has several")
    writing.check_free(folder)
    source = resolve(env)
    made = policy.env_config
    returns: list[float] = []
    lengths: list[int] = []
    cut_short = 0

    def episodes() -> Iterator[writing.RecordedEpisode]:
        nonlocal cut_short
        for first in range(0, config.episodes, batch.num_envs):
            for episode, score, unfinished in _play(policy, batch, config, first):
                returns.append(score)
                lengths.append(len(episode.rewards))
                cut_short += unfinished
                yield episode

    with _opened(env, policy, config.episodes, config.seed) as batch:
        _check_spaces(policy, batch)
        notes = {**dataclasses.asdict(config), "env": batch.name, "frame_skip": made.frame_skip}
        metadata = {"algorithm_name": "rl-engine", OWN_KEY: notes}
        metadata["description"] = f"A policy's episodes in {batch.name}, recorded by rl-engine."
        spaces = batch.observation_space, batch.action_space
        writing.write(folder, episodes(), spaces, _spec(source.spec, made), metadata)
    return Evaluation(returns, lengths, cut_short)


def _spec(spec: EnvSpec | None, config: envs.EnvConfig) -> EnvSpec | None:
    """What Minari can make the same env from."""
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    limit = config.max_episode_steps or spec.max_episode_steps
    kwargs = spec.kwargs | json.loads(secrets.conceal(config.env_kwargs))
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)


def _play(
    policy: Policy, env: envs.Env, config: RecordConfig, first: int
) -> Iterator[tuple[writing.RecordedEpisode, float, bool]]:
    """Episodes `first` and on, one in each row, with the return of each and whether `max_steps` cut
    it short. An episode is a whole game, however many lives that has."""
    seed, numbers = config.seed + first, first + np.arange(env.num_envs)
    actor = policy._fork(derive_seed(seed, "recording"))
    random = np.random.default_rng(derive_seed(seed, "recording", "random"))
    # Spread evenly, so that any stretch of the episodes has its share of random ones.
    due = np.floor(np.stack([numbers, numbers + 1]) * config.random_episodes + 0.5)
    chances = np.where(due[1] > due[0], 1.0, config.random_actions)
    head = nn.ActionHead(env.action_space)
    draft = ActionBuffer.blank(head.layout, env.num_envs)

    step = env.reset(seed)
    policy._require_masks(step.action_masks, env.name)
    returns = torch.zeros(env.num_envs, dtype=torch.float64, device=env.device)
    counted = torch.ones_like(returns, dtype=torch.bool)
    seen, masks = [_copy(step.observations)], [_copy(step.action_masks)]
    steps: list[Any] = []
    playing = numbers < config.episodes
    lengths = np.zeros(env.num_envs, np.int64)
    while playing.any() and len(steps) < config.max_steps:
        actions = actor.decide(
            step.observations, not config.stochastic, step.action_masks, step.starts
        )
        actions = apply(lambda x: x.cpu(), actions)
        if (replaced := random.random(env.num_envs) < chances).any():
            draft.randomize(random, head.allowed(step.action_masks))
            choices, reals = torch.from_numpy(draft.choices), torch.from_numpy(draft.controls)
            drawn = head.actions(ops.SampledActions(choices, reals, reals, reals))
            actions = where_rows(torch.from_numpy(replaced), drawn, actions)
        taken = space_layout.per_part(
            env.action_space, envs.spaces.to_numpy(env.action_space, actions), ""
        )
        step = env.step(apply(lambda x: x.to(env.device), actions))
        so_far, ended = advance(returns, step)
        rewards = step.rewards if step.raw_rewards is None else step.raw_rewards
        # An env that counts its own return on every step gives the true rewards by that.
        counted &= ~scores_of(step)[1].isnan()
        rewards = (so_far - returns).float().where(counted, rewards)
        returns = so_far.where(torch.as_tensor(playing, device=env.device), returns)
        flags = {"terminated": step.terminated & ended, "truncated": step.truncated & ended}
        steps.append(_copy({"rewards": rewards, **flags}) | {"actions": taken})
        seen.append(_copy(where_rows(ended, step.next_observations, step.observations)))
        masks.append(_copy(_masks_after(step, ended)))
        lengths += playing
        playing &= ~ended.numpy(force=True)

    for row, length in enumerate(lengths[lengths > 0]):
        columns = _of_row(steps[:length], row)
        if not playing[row] and not (columns["terminated"][-1] or columns["truncated"][-1]):
            columns["terminated"][-1] = True  # A vector env told of the end only as it reset.
        columns["truncated"][-1] |= playing[row]
        allowed = None if masks[0] is None else _of_row(masks[: length + 1], row)
        observations = _of_row(seen[: length + 1], row)
        episode = writing.RecordedEpisode(seed + row, observations, masks=allowed, **columns)
        yield episode, float(returns[row]), bool(playing[row])


def _masks_after(step: envs.Step, ended: torch.Tensor) -> Nested | None:
    if step.action_masks is None:
        return None
    finals = step.next_action_masks
    finals = apply(torch.ones_like, step.action_masks) if finals is None else finals
    return where_rows(ended, finals, step.action_masks)


def _copy(values: Nested | None) -> Nested:
    return None if values is None else apply(lambda x: x.numpy(force=True).copy(), values)


def _of_row(steps: list[Nested], row: int) -> Nested:
    return apply(lambda *column: np.stack([x[row] for x in column]), *steps)
