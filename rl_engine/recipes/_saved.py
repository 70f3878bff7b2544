"""Reading a run in an env back: its settings and its policy."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_engine.errors import UserError, as_path
from rl_engine.recipes import ALGORITHMS, IN_ENVS, MULTI_AGENT, _agents, _launch, _setup, _standings
from rl_engine.runs import dependencies
from rl_engine.runs import trust as trusting
from rl_engine.runs.folder import read_description
from rl_engine.runs.seeds import own_generators

if TYPE_CHECKING:
    from rl_engine.loops import Policy

_NEEDED = {
    **{"config": dict, "env": str | None, "env_name": str, "custom": dict, "backends": dict},
    **{"observation_space": dict, "action_space": dict, "masked": list},
    **{"num_envs": int, "schedule_horizon": int, "preset": dict, "versions": dict},
}


def load(
    run: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str = "cpu",
    module: Any = None,
    player: str | None = None,
    trust: bool = False,
) -> "Policy":
    """The latest policy of a run, or with `best` the best of its periodic evaluations.

    It needs neither the env nor the checkpoints, and the run may still be training. A run that was
    given a `module` in memory needs the same kind of module here. In self-play, `player` names a
    past policy or another learner. `trust` lets a run from elsewhere run the module that it names.
    """
    folder = as_path(run, "run")
    with trusting.granted(trust), own_generators():
        return load_with_counts(folder, best=best, device=device, module=module, player=player)[0]


def load_with_counts(
    run: Path, *, best: bool, device: str, module: Any = None, player: str | None = None
) -> tuple["Policy", dict[str, int]]:
    """The policy, and the `step` and `env_steps` at which it was saved."""
    saved = description(run)
    setup = settings(saved, run)
    if player is not None and setup.family != "self_play":
        raise UserError(f"only self-play has several players, and {run} is a run of {setup.name}")
    if player is not None and best:
        raise UserError("give best or player, not both: each says which weights to take")
    if module is None:
        admit(saved, run, "module")
    elif not isinstance(module, str):
        setup = _setup.exact(setup.name, {**setup.flat, "module": None})
    if isinstance(module, str):
        setup, module = _setup.exact(setup.name, {**setup.flat, "module": module}), None
    elif saved["custom"].get("module") and module is None:
        raise UserError(
            f"this run's network ({saved['custom']['module']}) lived only in the memory of the "
            f"script that started it. Load it with rl_engine.load({str(run)!r}, module=...)"
        )
    file = _weights_file(run, best, evaluated=setup.run.eval_every > 0)

    from rl_engine.envs import ObservationPipeline, spaces
    from rl_engine.loops import Policy, policy_file

    if setup.family in MULTI_AGENT:
        policy: Policy = _agents.blank_policy(setup, saved, module)
    else:
        observations, actions = (
            spaces.from_json(saved[f"{x}_space"]) for x in ("observation", "action")
        )
        seen = ObservationPipeline(observations, setup.env).observation_space
        actor = setup.algorithm_class.blank_actor(seen, actions, setup.algorithm, module=module)
        policy = Policy(actor, observations, actions, setup.env, masked=tuple(saved["masked"]))
    tensors, counts = policy_file.read(file)
    if player is not None:
        tensors |= _standings.weights_of(run, player)
    policy_file.load_into(policy, tensors)
    policy.to(_launch.pick_device(device, "cpu"))
    return policy, counts


def description(run: Path) -> dict[str, Any]:
    """The run's `config.json`, checked to be that of a run in an env."""
    saved = read_description(run)
    algorithm = saved.get("algorithm")
    if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
        raise UserError(f"{run} holds a run of {algorithm!r}, which this rl-engine cannot load")
    if algorithm not in IN_ENVS:
        raise UserError(
            f"{run} holds a language model, not a policy for an env. Load {run / 'model'} with "
            "transformers"
        )
    if bad := [key for key, kind in _NEEDED.items() if not isinstance(saved.get(key, ...), kind)]:
        raise UserError(f"{run / 'config.json'} lacks a valid {', '.join(bad)}")
    return saved


def admit(saved: Mapping[str, Any], run: Path, *roles: str) -> None:
    """Check that the run may run its code in these roles, and name any that has changed."""
    trusting.check(saved, run, *roles)
    dependencies.report_changes(saved, saved, *roles)


def settings(saved: Mapping[str, Any], run: Path) -> _setup.Setup:
    try:
        return _setup.exact(saved["algorithm"], saved["config"])
    except UserError as error:
        raise UserError(f"{run / 'config.json'}: {error}") from None


def _weights_file(run: Path, best: bool, *, evaluated: bool) -> Path:
    file = run.expanduser() / ("best.safetensors" if best else "policy.safetensors")
    if file.exists():
        return file
    if best and not evaluated:
        raise UserError(f"{run} has no best policy, since it was trained without --eval-every")
    raise UserError(
        f"{run} has no {file.name} yet. It is written with each checkpoint, and by "
        f"`rl-engine resume {run}`"
    )
