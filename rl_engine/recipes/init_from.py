"""Starts a run from another's policy: first the settings that this takes, then the weights."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from rl_engine import envs, secrets
from rl_engine.algorithms.actor_critic import ActorCriticConfig
from rl_engine.algorithms.bc import can_squash
from rl_engine.algorithms.critics import ActorAndCriticsConfig
from rl_engine.algorithms.dqn import DQNConfig
from rl_engine.algorithms.sac import SoftConfig
from rl_engine.algorithms.td_learning import TDConfig
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.envs import space_layout, spaces
from rl_engine.envs.transforms.normalization import can_normalize
from rl_engine.errors import UserError
from rl_engine.loops import Policy
from rl_engine.loops.config import StartConfig
from rl_engine.loops.evaluation import check_spaces
from rl_engine.loops.imitation import Adversarial
from rl_engine.loops.loop import Loop, RunSettings
from rl_engine.loops.policy_inputs import visible_space
from rl_engine.nn import ActionHead, Actor
from rl_engine.nn.config import NetworkConfig
from rl_engine.nn.q_networks import QTower
from rl_engine.nn.values import ValueConfig
from rl_engine.recipes.registry import Method
from rl_engine.recipes.saved import (
    TASK_SETTINGS,
    admit,
    check_order,
    is_same_env,
    load,
    overridden,
    read_env_run,
    saved_settings,
    task_settings,
)
from rl_engine.recipes.settings import builtin_ancestor, from_flat, sections
from rl_engine.runs import read_checkpoint

_FREE = ("critic", "orthogonal_init", "log_std_init")
_GAUSSIAN = ("squash", "state_dependent_std")
_NETWORK = {f.name: f.default for f in dataclasses.fields(NetworkConfig) if f.name not in _FREE}
_PLAIN = {**_NETWORK, "flow_layers": 0, "dueling": False, "privileged": ()}
_SEEN = ("frame_stack", "normalize_observations", "observation_clip")
_CRITIC_WARMUP = 1000
_SETTLED = 2.0**62  # A normaliser that has counted this many observations no longer moves.
_RETURNS = ("gamma", "normalize_rewards", "reward_scale", "reward_clip")
"""The settings that say what a value stands for."""
_DISCRIMINATOR = ("reward_form", "absorbing", "discriminator_sizes")
_TEMPERATURE = ("alpha", "tune_alpha", "target_entropy")
_CRITIC_PARTS = ("critic", "critics", "target_critics", "value_head")


def with_inherited(method: Method, env: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` over the settings that a run of `method` in `env` takes from its source."""
    if "start" not in (classes := sections(method)):
        return dict(given)  # to be refused as any unknown setting is
    start = StartConfig(**{k: given[k] for k in ("init_from", "init_best") if k in given})
    run = Path(str(start.init_from))
    saved = read_env_run(run)
    source = saved_settings(run)
    name, kind, source_kind = method.name, builtin_ancestor(method), builtin_ancestor(source.method)
    if source_kind in (None, "dreamer") or source.algorithm_class.multi_agent:
        raise UserError(f"{name} cannot start from {run}, which is a run of {source.name}")
    if "module" not in given:
        admit(saved, run, "module")
    own = {f.name: f.default for kind in classes.values() for f in dataclasses.fields(kind)}
    needed = _shape_of(source, saved["action_space"])
    if issubclass(method.cls.Config, TDConfig):
        if needed.pop("squash", True) is False:
            raise UserError(
                f"{name} brings its actions within their bounds by tanh, and the policy in {run} "
                f"clips them. Train that with --squash, or distil it with: "
                f"rl-engine train bc --teacher {run}"
            )
        needed.pop("state_dependent_std", None)
    if kind == "dqn" or source_kind == "dqn":
        plain = _plain_values(source)
        if kind == "dqn" and source_kind != "dqn":
            raise UserError(f"dqn needs values, and the {source.name} run in {run} gives a policy")
        if kind == "dqn":
            needed |= _value_settings(source)
        elif not plain:
            raise UserError(
                f"the values in {run} are not one number for each action. Distil it first: "
                f"rl-engine train bc --teacher {run}"
            )
    for key, value in list(needed.items()):
        if key not in own and needed.pop(key) != _PLAIN[key]:
            raise UserError(
                f"the policy in {run} has {key} {value!r}, which {name} does not offer. Train it "
                f"without {_flag(key)}, or start another algorithm from it"
            )
    if needed.get("module") and given.get("module"):  # The weights must fit it in any case.
        needed["module"] = given["module"]
    wanted = from_flat(method, needed).flat
    both = from_flat(method, {**needed, **given}).flat
    if wrong := [key for key in needed if both[key] != wanted[key]]:
        changes = "; ".join(f"{key} {wanted[key]!r}, not {both[key]!r}" for key in wrong)
        raise UserError(
            f"to start from {run}, the policy needs its {changes}. Leave out "
            f"{', '.join(map(_flag, wrong))}, or train the source in that way"
        )
    if given.get("keep_std") and "log_std_init" in given:
        raise UserError("keep_std takes the source's std, so it cannot go with log_std_init")
    defaults = _defaults(kind, source, given)
    same_env = is_same_env(saved, env)
    if same_env:
        defaults |= task_settings(source)
    if same_env or kind == "dqn":  # DQN's actor is its values, in those units.
        defaults |= _return_settings(source, method)
    if given.get("keep_critic", True):
        defaults |= _critic_settings(source, method, given)
    return overridden({key: x for key, x in defaults.items() if key in own} | needed, given)


def _defaults(kind: str | None, source: RunSettings, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that keep the source's skill through the first steps."""
    defaults: dict[str, Any] = {"frame_skip": source.env.frame_skip, "random_warmup": False}
    defaults["critic_warmup"] = _CRITIC_WARMUP
    defaults["keep_std"] = "log_std_init" not in given
    if kind == "dqn" and "exploration" not in given:
        defaults["epsilon"] = DQNConfig.final_epsilon
    return defaults


def _shape_of(source: RunSettings, action_space: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that say what function a policy's weights stand for."""
    config = source.algorithm
    shape = {key: getattr(config, key, plain) for key, plain in _PLAIN.items()}
    shape |= {key: getattr(source.env, key) for key in _SEEN}
    for switch, details in (
        (shape["normalize_observations"], ["observation_clip"]),
        (shape["recurrent"] != "none", ["memory_size"]),
        (shape["entities"], ["entity_size", "entity_heads", "entity_layers"]),
        ("'Box'" in repr(action_space), _GAUSSIAN),
    ):
        for key in () if switch else details:
            del shape[key]
    if "squash" in shape and isinstance(config, TDConfig):
        shape |= {"squash": True, "state_dependent_std": isinstance(config, SoftConfig)}
    elif shape.get("squash") and builtin_ancestor(source.method) == "bc":
        shape["squash"] = can_squash(spaces.from_json(action_space))
    return shape


def _plain_values(source: RunSettings) -> bool:
    c = source.algorithm
    return not isinstance(c, DQNConfig) or (
        (c.value_head, c.discount_heads, c.dueling) == ("scalar", 1, False)
    )


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def take_weights(loop: Loop) -> tuple[str, ...]:
    """Give a loop that has been built the source's networks and statistics.

    Returns the lines to print.
    """
    env, algorithm = loop.env, loop.algorithm
    start = loop.settings.configs.get("start")
    if not (start and start.init_from) or _has_checkpoint(loop.out):
        return ()
    run = Path(start.init_from)
    saved = read_env_run(run)
    custom, before = saved["custom"].get("module"), saved_settings(run)
    if bool(custom) != (loop.module is not None):
        raise UserError(
            f"the policy in {run} has {f'the module {custom}' if custom else 'no module'} from "
            f"Python, so give rl_engine.train {'the same kind of' if custom else 'no'} module"
        )
    module = loop.settings.algorithm.module if loop.module is None else loop.module
    source = load(run, best=start.init_best, module=module)
    try:
        check_spaces(source, loop.task)
        check_order("action", source.action_space, loop.task.action_space)
        observed = visible_space(source.actor, loop.task.observation_space)
        check_order("observation", source.observation_space, observed)
    except UserError as error:
        raise UserError(f"cannot start from {run}: {error}") from None
    _copy_actor(source.actor, algorithm.actor, run, keeps_std=start.keep_std)
    for name, network in getattr(algorithm, "networks", {}).items():
        if name in ("target", "target_actor"):
            network.load_state_dict(algorithm.actor.tower.state_dict())
    wrapped = [env, loop.reward_transforms] if isinstance(loop, Adversarial) else [env]
    taken = _take_critic(run, before, source.actor, loop.settings, algorithm, wrapped)
    _copy_normalizer(source, env)
    env_change = None if is_same_env(saved, loop.source) else saved["env_name"]
    return f"starting from {run}: {taken}", *_differences(before, loop, env_change)


def _differences(before: RunSettings, loop: Loop, old_env: str | None) -> list[str]:
    """Return a line of the task's settings that are the source's, and one of those that are not."""
    settings = loop.settings
    old, new, defaults = before.flat, settings.flat, from_flat(settings.method, {}).flat
    task = [key for key in (*TASK_SETTINGS, *_RETURNS) if key in old]
    own = dataclasses.fields(settings.algorithm) if before.name == settings.name else ()
    compared = dict.fromkeys([*task, *(field.name for field in own)])
    kept = [f"{key} {new[key]}" for key in task if old[key] == new[key] != defaults[key]]
    changed = [f"env {loop.task.name} (was {old_env})"] if old_env else []
    changed += [f"{key} {new[key]} (was {old[key]})" for key in compared if old[key] != new[key]]
    lines = {"kept from it": kept, "changed from it": changed}
    return [secrets.starred(f"{title}: {', '.join(x)}") for title, x in lines.items() if x]


def _has_checkpoint(out: Path | None) -> bool:
    """Return whether the run is being resumed, in which case its source may be long gone."""
    folder = None if out is None else out.expanduser() / "checkpoints"
    return bool(folder and folder.is_dir() and any(x[0] != "." for x in os.listdir(folder)))


def _copy_actor(source: Any, actor: Any, run: Path, *, keeps_std: bool) -> None:
    """Copy all but a shared critic's outputs. The two may differ in where the std comes from."""
    theirs, ours = source.state_dict(), {k: x.cpu().clone() for k, x in actor.state_dict().items()}
    head, mlp = actor.head, actor.tower.mlp
    last = [] if mlp is None else [f"tower.mlp.{x[-1]}" for x in (mlp._weights, mlp._biases)]
    log_std: Tensor | None = theirs.pop("head.log_std", None)
    # A deterministic policy has a std only in name.
    if not keeps_std or (log_std is not None and not source.head.log_std.requires_grad):
        log_std = None
    layers = [x for x in (source, actor) if x.tower.mlp is not None]
    shared = min((x.tower.mlp.sizes[-1] - _shared_value_rows(x) for x in layers), default=0)
    rows = list(range(shared))
    if not keeps_std and type(head) is ActionHead:  # Any outputs for the std stay new.
        del rows[head.layout.width() : head.width]
    for key in ours.keys() - {"head.log_std"} | theirs.keys():
        shapes = [list(side[key].shape) if key in side else None for side in (theirs, ours)]
        if shapes[0] == shapes[1] and key not in last:
            ours[key] = theirs[key]
        elif key in last and shapes[0] and shapes[1] and shapes[0][1:] == shapes[1][1:]:
            ours[key][rows] = theirs[key][rows]
        else:
            raise UserError(
                f"cannot start from {run}: its actor's {key} has the shape {shapes[0]}, where this "
                f"one's has {shapes[1]}. Both need the same network and the same module"
            )
    if log_std is not None and head.log_std is None:
        ours[last[0]][shared : head.width], ours[last[1]][shared : head.width] = 0.0, log_std
    elif log_std is not None and head.log_std.requires_grad:
        ours["head.log_std"] = log_std
    actor.load_state_dict(ours)


def _copy_normalizer(source: Policy, env: Any) -> None:
    while isinstance(env, envs.Transform) and not isinstance(env, envs.NormalizeObservations):
        env = env.env
    if isinstance(env, envs.NormalizeObservations):
        leaves = space_layout.leaf_spaces(source.observation_space, "observations")
        names = [name for name, leaf in leaves if can_normalize(leaf)]
        for name, part in zip(names, source.pipeline.statistics, strict=True):
            env.moments[name].load_state_dict({**part.state_dict(), "count": _SETTLED})


def _return_settings(source: RunSettings, method: Method) -> dict[str, Any]:
    """Return the source's discount, and its reward transforms if `method` has its rewards."""
    if "gamma" not in source.flat:
        return {}
    same_rewards = (builtin_ancestor(source.method) == "gail") == (
        builtin_ancestor(method) == "gail"
    )
    return {key: source.flat[key] for key in (_RETURNS if same_rewards else ("gamma",))}


def _value_settings(source: RunSettings) -> dict[str, Any]:
    """Return the settings of the source's value head, without those that it leaves unused."""
    config = source.algorithm if isinstance(source.algorithm, ValueConfig) else ValueConfig()
    used = {
        "atoms": config.value_head != "scalar",
        "value_range": config.value_head == "categorical",
        "hyperbolic_k": config.discount_heads > 1,
    }
    names = [field.name for field in dataclasses.fields(ValueConfig)]
    return {name: getattr(config, name) for name in names if used.get(name, True)}


def _critic_settings(
    source: RunSettings, method: Method, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the defaults with which a run of `method` has a critic like the source's."""
    if _kind_of_critic(source) != _kind_of_critic(from_flat(method, {})):
        return {}
    names = ["critic", *_DISCRIMINATOR, *_TEMPERATURE]
    names += (
        ["critics", "baseline"]
        if builtin_ancestor(method) == builtin_ancestor(source.method)
        else []
    )
    settings = {key: source.flat[key] for key in names if key in source.flat}
    values = _value_settings(source)
    if any(given.get(key, values[key]) != values[key] for key in ("value_head", "discount_heads")):
        return settings
    return settings | values


def _take_critic(
    run: Path,
    before: RunSettings,
    source_actor: Any,
    settings: RunSettings,
    algorithm: Any,
    wrapped: Sequence[envs.Env],
) -> str:
    """Give `algorithm` the critic of the source in `run`, and the `wrapped` envs its statistics.

    Returns what was taken, in words, with the reason if the critic stays new.
    """
    if builtin_ancestor(settings.method) == "dqn":
        _load_statistics(wrapped, _statistics(_latest_state(run)))
        return "its Q-network"
    if not getattr(settings.algorithm, "baseline", True):
        return "its actor"
    obstacle = _critic_obstacle(before, settings)
    if obstacle is None:
        obstacle = _copy_critic(
            _latest_state(run), source_actor, before, settings, algorithm, wrapped
        )
    if obstacle:
        return f"its actor, with a new critic, since {obstacle}"
    if settings.configs["start"].init_best and not _shared_value_rows(algorithm.actor):
        return "its best actor, and its latest critic"
    return "its actor and its critic"


def _shared_value_rows(actor: Any) -> int:
    """Return how many of the last outputs of the actor's MLP belong to a critic that shares it."""
    if type(actor) is not Actor or isinstance(actor.tower, QTower) or actor.tower.mlp is None:
        return 0
    return actor.tower.mlp.sizes[-1] - getattr(actor.head, "features", actor.head.width)


def _kind_of_critic(settings: RunSettings) -> str | None:
    config = settings.algorithm
    if isinstance(config, ActorAndCriticsConfig):
        return "of actions"
    if isinstance(config, ActorCriticConfig) and getattr(config, "baseline", True):
        return "of imitation" if builtin_ancestor(settings.method) == "gail" else "of states"
    return None


def _critic_obstacle(before: RunSettings, settings: RunSettings) -> str | None:
    """Return why the settings rule the source's critic out, if they do."""
    if not settings.configs["start"].keep_critic:
        return "keep_critic is off"
    if _kind_of_critic(before) != _kind_of_critic(settings):
        return f"that {before.name} run has none that {settings.name} can use"
    old, new = (
        {key: x.flat.get(key) for key in (*_RETURNS, *_DISCRIMINATOR)} | _value_settings(x)
        for x in (before, settings)
    )
    changed = [key for key in old if key in new and old[key] != new[key]]
    return f"{changed[0]} has changed" if changed else None


def _copy_critic(
    state: Mapping[str, Any],
    source_actor: Any,
    before: RunSettings,
    settings: RunSettings,
    algorithm: Any,
    wrapped: Sequence[envs.Env],
) -> str | None:
    """Copy the critic from the checkpoint's `state`, or else return why that cannot be done."""
    saved, statistics = state.get("algorithm", {}), _statistics(state)
    learner, learned = getattr(algorithm, "ppo", algorithm), saved.get("ppo", saved)
    holder = "networks" if hasattr(learner, "networks") else "network"
    networks, weights = getattr(learner, holder), learned.get(holder, {})
    ours, theirs = _critic_in(networks.state_dict()), _critic_in(weights)
    rows = _shared_value_rows(algorithm.actor)
    if not state and (ours or builtin_ancestor(settings.method) == "gail"):
        return "that run has no checkpoint to read it from"
    if settings.env.normalize_rewards and "returns" not in statistics:
        return "that run has not saved the statistics of its rewards"
    shapes = [{key: x.shape for key, x in side.items()} for side in (ours, theirs)]
    if shapes[0] != shapes[1] or rows != _shared_value_rows(source_actor):
        return "that run's has another shape"

    soft = all(isinstance(x.algorithm, SoftConfig) for x in (before, settings))
    if (
        soft
        and settings.algorithm.tune_alpha
        and settings.algorithm.alpha == before.algorithm.alpha
    ):
        theirs["log_alpha.0"] = weights["log_alpha.0"]  # The values count the entropy at this.
    networks.load_state_dict(theirs, strict=False)
    for part in ("weights", "biases") if rows else ():
        own, given = (getattr(x.tower.mlp, part)[-1].data for x in (algorithm.actor, source_actor))
        own[-rows:].copy_(given[-rows:])
    if (
        builtin_ancestor(settings.method) == "gail"
    ):  # Its critic values the discriminator's rewards.
        algorithm.discriminator.load_state_dict(saved["discriminator"])
        algorithm._moments.load_state_dict(saved["moments"])
    _load_statistics(wrapped, statistics)
    return None


def _critic_in(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: x for key, x in weights.items() if key.partition(".")[0] in _CRITIC_PARTS}


def _latest_state(run: Path) -> Mapping[str, Any]:
    """Return the source's newest checkpoint, or nothing if it has no whole one."""
    try:
        found = read_checkpoint(run)
    except UserError:
        return {}
    return found[1] if found else {}


def _statistics(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's normaliser statistics, including keys that only a critic sees."""
    collector = state.get("collector", {})
    found = collector.get("statistics") or SharedMoments.saved_in(collector.get("env", {}))
    return found | SharedMoments.saved_in(state.get("rewards", {}))


def _load_statistics(wrapped: Sequence[envs.Env], saved: Mapping[str, Any]) -> None:
    for moments in map(SharedMoments, wrapped):
        moments.load_state_dict({**moments.state_dict(), **saved})
