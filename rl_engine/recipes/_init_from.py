"""Starting a run from another's policy: the settings that this takes, and then the weights."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_engine import secrets
from rl_engine.algorithms.dqn import DQNConfig
from rl_engine.algorithms.sac import SoftConfig
from rl_engine.algorithms.td_learning import TDConfig
from rl_engine.errors import UserError
from rl_engine.nn.config import NetworkConfig
from rl_engine.recipes import _init_critic, _saved, _setup, _task
from rl_engine.recipes._offline_config import StartConfig

if TYPE_CHECKING:
    from gymnasium import Space
    from torch import Tensor

    from rl_engine import envs
    from rl_engine.loops import Policy
    from rl_engine.recipes._jobs.materials import Materials

_FREE = ("critic", "orthogonal_init", "log_std_init")
_GAUSSIAN = ("squash", "state_dependent_std")
_NETWORK = {f.name: f.default for f in dataclasses.fields(NetworkConfig) if f.name not in _FREE}
_PLAIN = {**_NETWORK, "flow_layers": 0, "dueling": False, "privileged": ()}
_SEEN = ("frame_stack", "normalize_observations", "observation_clip")
_SINGLE_AGENT = ("on_policy", "off_policy", "cloning", "offline", "adversarial")
_CRITIC_WARMUP = 1000
_SETTLED = 2.0**62  # A normaliser that has counted this many observations no longer moves.


def with_inherited(name: str, env: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` over the settings that a run of `name` in `env` takes from its source."""
    if "start" not in (sections := _setup.sections(name)):
        return dict(given)  # to be refused as any unknown setting is
    start = StartConfig(**{k: given[k] for k in ("init_from", "init_best") if k in given})
    run = Path(str(start.init_from))
    saved = _saved.description(run)
    source = _saved.settings(saved, run)
    if source.family not in _SINGLE_AGENT:
        raise UserError(f"{name} cannot start from {run}, which is a run of {source.name}")
    if "module" not in given:
        _saved.admit(saved, run, "module")
    own = {f.name: f.default for kind in sections.values() for f in dataclasses.fields(kind)}
    needed = _shape_of(source, saved["action_space"])
    if issubclass(sections[name], TDConfig):
        if needed.pop("squash", True) is False:
            raise UserError(
                f"{name} brings its actions within their bounds by tanh, and the policy in {run} "
                f"clips them. Train that with --squash, or distil it with: "
                f"rl-engine train bc --teacher {run}"
            )
        needed.pop("state_dependent_std", None)
    if name == "dqn" or source.name == "dqn":
        plain = _plain_values(source)
        if name == "dqn" and source.name != "dqn":
            raise UserError(f"dqn needs values, and the {source.name} run in {run} gives a policy")
        if name == "dqn":
            needed |= _init_critic.value_settings(source)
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
    wanted = _setup.exact(name, needed).flat
    both = _setup.exact(name, {**needed, **given}).flat
    if wrong := [key for key in needed if both[key] != wanted[key]]:
        changes = "; ".join(f"{key} {wanted[key]!r}, not {both[key]!r}" for key in wrong)
        raise UserError(
            f"to start from {run}, the policy needs its {changes}. Leave out "
            f"{', '.join(map(_flag, wrong))}, or train the source in that way"
        )
    if given.get("keep_std") and "log_std_init" in given:
        raise UserError("keep_std takes the source's std, so it cannot go with log_std_init")
    defaults = _defaults(name, source, given)
    same_env = _task.is_same_env(saved, env)
    if same_env:
        defaults |= _task.settings_of(source)
    if same_env or name == "dqn":  # DQN's actor is its values, in those units.
        defaults |= _init_critic.return_settings(source, name)
    if given.get("keep_critic", True):
        defaults |= _init_critic.critic_settings(source, name, given)
    return _task.overridden({key: x for key, x in defaults.items() if key in own} | needed, given)


def _defaults(name: str, source: _setup.Setup, given: Mapping[str, Any]) -> dict[str, Any]:
    """What keeps the source's skill through the first steps. The user may set them otherwise."""
    defaults: dict[str, Any] = {"frame_skip": source.env.frame_skip, "random_warmup": False}
    defaults["critic_warmup"] = _CRITIC_WARMUP
    defaults["keep_std"] = "log_std_init" not in given
    if name == "dqn" and "exploration" not in given:
        defaults["epsilon"] = DQNConfig.final_epsilon
    return defaults


def _shape_of(source: _setup.Setup, action_space: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that say what function a policy's weights stand for."""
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
    elif shape.get("squash") and source.name == "bc":
        from rl_engine.algorithms.bc import can_squash
        from rl_engine.envs import spaces

        shape["squash"] = can_squash(spaces.from_json(action_space))
    return shape


def _plain_values(source: _setup.Setup) -> bool:
    c = source.algorithm
    return not isinstance(c, DQNConfig) or (
        (c.value_head, c.discount_heads, c.dueling) == ("scalar", 1, False)
    )


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def apply(
    given: "Materials", env: "envs.Env", algorithm: Any, rewards: "envs.Env | None" = None
) -> tuple[str, ...]:
    """Give `algorithm` the source's networks, and the wrapped `env` its statistics.

    `rewards` holds the transforms of the rewards, if `env` does not. Returns the lines to print.
    """
    start = given.setup.further.get("start")
    if not (start and start.init_from) or _has_checkpoint(given.out):
        return ()
    from rl_engine.loops.evaluation import check_spaces
    from rl_engine.loops.policy_inputs import visible_space

    run = Path(start.init_from)
    saved = _saved.description(run)
    custom, before = saved["custom"].get("module"), _saved.settings(saved, run)
    if bool(custom) != (given.module is not None):
        raise UserError(
            f"the policy in {run} has {f'the module {custom}' if custom else 'no module'} from "
            f"Python, so give rl_engine.train {'the same kind of' if custom else 'no'} module"
        )
    module = given.setup.algorithm.module if given.module is None else given.module
    source = _saved.load(run, best=start.init_best, module=module)
    try:
        check_spaces(source, given.task)
        check_order("action", source.action_space, given.task.action_space)
        observed = visible_space(source.actor, given.task.observation_space)
        check_order("observation", source.observation_space, observed)
    except UserError as error:
        raise UserError(f"cannot start from {run}: {error}") from None
    _copy_actor(source.actor, algorithm.actor, run, keeps_std=start.keep_std)
    for name, network in getattr(algorithm, "networks", {}).items():
        if name in ("target", "target_actor"):
            network.load_state_dict(algorithm.actor.tower.state_dict())
    wrapped = [env] if rewards is None else [env, rewards]
    taken = _init_critic.carry_over(run, before, source.actor, given.setup, algorithm, wrapped)
    _copy_normalizer(source, env)
    env_change = None if _task.is_same_env(saved, given.source) else saved["env_name"]
    return f"starting from {run}: {taken}", *_differences(before, given, env_change)


def _differences(before: _setup.Setup, given: "Materials", old_env: str | None) -> list[str]:
    """A line of the task's settings that are the source's, and one of those that are not."""
    setup = given.setup
    old, new, defaults = before.flat, setup.flat, _setup.exact(setup.name, {}).flat
    task = [key for key in (*_task.SETTINGS, *_init_critic.RETURNS) if key in old]
    own = dataclasses.fields(setup.algorithm) if before.name == setup.name else ()
    compared = dict.fromkeys([*task, *(field.name for field in own)])
    kept = [f"{key} {new[key]}" for key in task if old[key] == new[key] != defaults[key]]
    changed = [f"env {given.task.name} (was {old_env})"] if old_env else []
    changed += [f"{key} {new[key]} (was {old[key]})" for key in compared if old[key] != new[key]]
    lines = {"kept from it": kept, "changed from it": changed}
    return [secrets.starred(f"{title}: {', '.join(x)}") for title, x in lines.items() if x]


def check_order(kind: str, trained: "Space[Any]", wanted: "Space[Any]") -> None:
    """Dicts are equal in any order, but a network's inputs and outputs follow theirs."""
    from rl_engine.envs.space_layout import leaf_spaces

    theirs, ours = ([name for name, _ in leaf_spaces(x, f"{kind}s")] for x in (trained, wanted))
    if theirs != ours:
        raise UserError(
            f"its network has the parts {', '.join(theirs)} in that order, and the env has "
            f"{', '.join(ours)}. Give the env's {kind} space the network's order"
        )


def _has_checkpoint(out: Path | None) -> bool:
    """Then the run is being resumed, and its source may be long gone."""
    folder = None if out is None else out.expanduser() / "checkpoints"
    return bool(folder and folder.is_dir() and any(x[0] != "." for x in os.listdir(folder)))


def _copy_actor(source: Any, actor: Any, run: Path, *, keeps_std: bool) -> None:
    """Copy all but a shared critic's outputs. The two may differ in where the std comes from."""
    from rl_engine.nn import ActionHead

    theirs, ours = source.state_dict(), {k: x.cpu().clone() for k, x in actor.state_dict().items()}
    head, mlp = actor.head, actor.tower.mlp
    last = [] if mlp is None else [f"tower.mlp.{x[-1]}" for x in (mlp._weights, mlp._biases)]
    log_std: Tensor | None = theirs.pop("head.log_std", None)
    # A deterministic policy has a std only in name.
    if not keeps_std or (log_std is not None and not source.head.log_std.requires_grad):
        log_std = None
    layers = [x for x in (source, actor) if x.tower.mlp is not None]
    shared = min(
        (x.tower.mlp.sizes[-1] - _init_critic.shared_value_rows(x) for x in layers), default=0
    )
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


def _copy_normalizer(source: "Policy", env: Any) -> None:
    from rl_engine import envs
    from rl_engine.envs import space_layout
    from rl_engine.envs.transforms.normalization import can_normalize

    while isinstance(env, envs.Transform) and not isinstance(env, envs.NormalizeObservations):
        env = env.env
    if isinstance(env, envs.NormalizeObservations):
        leaves = space_layout.leaf_spaces(source.observation_space, "observations")
        names = [name for name, leaf in leaves if can_normalize(leaf)]
        for name, part in zip(names, source.pipeline.statistics, strict=True):
            env.moments[name].load_state_dict({**part.state_dict(), "count": _SETTLED})
