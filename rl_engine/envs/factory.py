"""Makes a batch of envs from an id or a factory."""

import numbers
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from rl_engine.envs.agents.adapters import is_pettingzoo
from rl_engine.envs.batch import close_all, describe_failure
from rl_engine.envs.buffered import AgentEnvs, GymnasiumEnvs
from rl_engine.envs.config import EnvConfig
from rl_engine.envs.native import NativeEnvs, native_task
from rl_engine.envs.observation_statistics import refuse_observation_statistics
from rl_engine.envs.source import EnvSource, resolve
from rl_engine.envs.space_layout import check_supported
from rl_engine.envs.transforms import FrameSkip, StepLimit
from rl_engine.envs.validation import REQUIRED_ATTRIBUTES, CheckedEnv
from rl_engine.envs.vector import VectorEnvs
from rl_engine.errors import UserError


def make(
    source: str | Callable[..., Any],
    config: EnvConfig | None = None,
    *,
    render_mode: str | None = None,
) -> Any:
    """Make a batch of envs, with its step limit and frame skip. `wrap` adds the other transforms.

    `source` is a Gymnasium id, `module:Id`, `file.py:factory` or a callable. A factory returns a
    `gymnasium.Env`, a Gymnasium vector env or an `Env`. The result is an `Env` that also has
    `native`, and `render()` for its first copy. With a `render_mode` it is never native and has no
    workers.

    A PettingZoo env, from a factory or a module such as `mpe2.simple_spread_v4`, gives an `Env`
    with an agent axis, whose `spaces` are its `AgentSpaces`.
    """
    config = EnvConfig() if config is None else config
    found = resolve(source)
    task = None if render_mode else native_task(found, config)
    made = found.build(config, render_mode)
    if task:
        made.close()
        return NativeEnvs(found.name, task, made, config)
    try:
        refuse_observation_statistics(found.name, made)
        if not is_pettingzoo(made):
            if not isinstance(made, gymnasium.Env):
                return _adapt_batch(found, made, config)
            _check_spaces(found.name, made)
    except BaseException:
        if callable(getattr(made, "close", None)):
            close_all([made])
        raise
    if is_pettingzoo(made):
        return AgentEnvs(found, config, made, renders=bool(render_mode))
    return GymnasiumEnvs(found, config, made, renders=bool(render_mode))


def _adapt_batch(source: EnvSource, made: Any, config: EnvConfig) -> Any:
    """Return a checked `Env` for a factory's vector env or `Env`."""
    name, is_vector = source.name, isinstance(made, VectorEnv)
    if not is_vector and (missing := [x for x in REQUIRED_ATTRIBUTES if not hasattr(made, x)]):
        raise UserError(
            f"env {name} made a {type(made).__name__}, which is not a gymnasium.Env or a "
            f"gymnasium.vector.VectorEnv, and as an rl_engine.envs.Env lacks {', '.join(missing)}"
        )
    if config.workers:
        raise UserError(f"env {name} is a whole batch, which workers cannot share; use --workers 0")
    count = getattr(made, "num_envs", None)
    if not isinstance(count, numbers.Integral) or int(count) < 1:
        raise UserError(f"env {name} must have a num_envs of at least 1, got {count!r}")
    _check_spaces(name, made, "single_" if is_vector else "")
    try:
        inner = VectorEnvs(name, made, config.action_masks) if is_vector else made
        env: Any = CheckedEnv(inner, name, config.action_masks)
    except Exception as error:
        raise UserError(f"env {name}: setting it up {describe_failure(error)}") from error
    if config.max_episode_steps is not None and source.spec is None:
        env = StepLimit(env, config.max_episode_steps)
    return FrameSkip(env, config.frame_skip) if config.frame_skip > 1 else env


def _check_spaces(name: str, env: Any, prefix: str = "") -> None:
    for kind in ("observation", "action"):
        space = getattr(env, f"{prefix}{kind}_space", None)
        check_supported(space, f"env {name}: its {kind} space")
