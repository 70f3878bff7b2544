"""Computes a goal env's rewards from goals, which hindsight replay needs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict
from gymnasium.vector import SyncVectorEnv
from torch import Tensor

from rl_engine.envs import space_layout, spaces
from rl_engine.envs.batch import close_all
from rl_engine.envs.buffered import GymnasiumEnvs
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.protocol import Env
from rl_engine.envs.source import resolve
from rl_engine.envs.transforms import Transform
from rl_engine.envs.vector import VectorEnvs
from rl_engine.errors import UserError
from rl_engine.nested import Nested, leaves
from rl_engine.user_code import describe

_GOALS = ("achieved_goal", "desired_goal")


def goal_rewards(
    env: Env, source: Any, config: EnvConfig, stack: ExitStack
) -> Callable[[Nested, Nested], Tensor | tuple[Tensor, Tensor]]:
    """Return a function from `[N, ...]` achieved and desired goals to rewards `[N]`.

    The rewards are scaled and clipped as `config` says. If the env has `compute_terminated`, the
    function returns the terminations too. `env` is `make(source, config)`. `stack` closes the
    further copy that Gymnasium's envs need.
    """
    space = _goal_space(env, config)
    owner, takes_tensors = _reward_owner(env, source, config, stack)
    reward, ended = (_method(owner, f"compute_{name}") for name in ("reward", "terminated"))
    if reward is None:
        raise UserError(
            f"hindsight needs a compute_reward(achieved_goal, desired_goal, info), which env "
            f"{env.name} lacks"
        )

    def ask(method: Callable[..., Any], goals: list[Nested], like: Tensor) -> Tensor:
        name, count = getattr(method, "__name__", "compute_reward"), len(like)
        try:
            answer = method(*goals, {})
            answer = answer if isinstance(answer, Tensor) else torch.as_tensor(np.array(answer))
        except Exception as error:
            raise UserError(
                f"env {env.name}: {name} of a batch of {count} goals, with an empty info, raised "
                f"{describe(error)}"
            ) from error
        if answer.shape not in ((count,), (count, 1)):
            raise UserError(
                f"env {env.name}: {name} must take a batch, but for {count} goals it gave the "
                f"shape {list(answer.shape)}"
            )
        return answer.reshape(count).to(like.device)

    def compute(achieved: Nested, desired: Nested) -> Tensor | tuple[Tensor, Tensor]:
        goals, like = [achieved, desired], leaves(achieved)[0]
        if takes_tensors:
            goals = [space_layout.as_given(space, x, lambda _, y: y.to(env.device)) for x in goals]
        else:
            goals = [spaces.to_numpy(space, x) for x in goals]
        rewards = ask(reward, goals, like).float() * config.reward_scale
        if config.reward_clip is not None:
            rewards = rewards.clamp(-config.reward_clip, config.reward_clip)
        return rewards if ended is None else (rewards, ask(ended, goals, like).bool())

    return compute


def _goal_space(env: Env, config: EnvConfig) -> Any:
    space = env.observation_space
    if not isinstance(space, Dict) or not all(key in space.spaces for key in _GOALS):
        raise UserError(
            f"hindsight needs a Dict observation with {' and '.join(_GOALS)}, but that of env "
            f"{env.name} is {space!s:.200}"
        )
    for name, off in (("frame_skip", 1), ("normalize_rewards", False)):
        if getattr(config, name) != off:
            raise UserError(
                f"hindsight cannot be used with {name}: a step's reward would no longer follow "
                "from its goals"
            )
    return space["achieved_goal"]


def _reward_owner(env: Any, source: Any, config: EnvConfig, stack: ExitStack) -> tuple[Any, bool]:
    """Return the object that has `compute_reward`, and whether it takes tensors."""
    if isinstance(env, GymnasiumEnvs):  # Its own copies may be in other processes
        copy = resolve(source).build(config)
        stack.callback(close_all, [copy])
        try:
            copy.reset(seed=0)  # Its methods may use what only a reset sets.
        except Exception as error:
            raise UserError(f"env {env.name}: reset() raised {describe(error)}") from error
        return copy, False
    while isinstance(env, Transform) and not hasattr(env, "compute_reward"):
        env = env.env
    if not isinstance(env, VectorEnvs):
        return env, True
    vector = env._env.unwrapped
    return vector.envs[0] if isinstance(vector, SyncVectorEnv) else vector, env._takes_tensors


def _method(owner: Any, name: str) -> Callable[..., Any] | None:
    if not hasattr(owner, "get_wrapper_attr"):
        return getattr(owner, name, None)
    try:
        return owner.get_wrapper_attr(name)
    except AttributeError:
        return None
