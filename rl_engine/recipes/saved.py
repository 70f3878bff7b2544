"""Reads a saved run in an env back: its settings, its task, and its policy to use or score."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium import Space

from rl_engine.algorithms.league.loop import SelfPlayLoop, player_weights, read_standings
from rl_engine.envs import AgentSpaces, EnvConfig, ObservationPipeline, spaces
from rl_engine.envs.space_layout import leaf_spaces
from rl_engine.errors import UserError, as_path
from rl_engine.fingerprint import fingerprint
from rl_engine.loops import AgentPolicy, Policy, evaluation, export_onnx, policy_file, recording
from rl_engine.loops.actor_check import check_actor
from rl_engine.loops.evaluation import FIRST_SEED, PlayConfig
from rl_engine.loops.loop import RunSettings, pick_device
from rl_engine.loops.offline import NO_ENV
from rl_engine.recipes import registry
from rl_engine.recipes.recipe import Report
from rl_engine.recipes.settings import from_flat
from rl_engine.runs import dependencies, seed_everything
from rl_engine.runs import trust as trusting
from rl_engine.runs.disk import check_target
from rl_engine.runs.folder import read_description
from rl_engine.runs.memory import check_fits
from rl_engine.runs.seeds import own_generators
from rl_engine.user_code import absolute_spec, is_spec, source_files

_NEEDED = {
    "config": dict,
    "env": str | None,
    "env_name": str,
    "custom": dict,
    "backends": dict,
    "observation_space": dict,
    "action_space": dict,
    "masked": list,
    "num_envs": int,
    "schedule_horizon": int,
    "preset": dict,
    "versions": dict,
}
TASK_SETTINGS = ("env_kwargs", "max_episode_steps", "frame_skip", "action_masks")
"""The settings that make an env a particular task."""


def load(
    run: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str = "cpu",
    module: Any = None,
    player: str | None = None,
    trust: bool = False,
    algorithm: str | type | None = None,
) -> Policy:
    """Load the policy of a run in an env.

    It needs neither the env nor the checkpoints, and the run may still be training.

    Args:
        run: the run's folder.
        best: take the best policy of the run's periodic evaluations, not the latest.
        device: the torch device to put it on.
        module: the same kind of module as the run was given, if that lived in memory.
        player: in self-play, the name of a past policy or of another learner.
        trust: let a run from elsewhere run the module or the algorithm's class that it names.
        algorithm: the run's own class or its `file.py:Class`, if that lived in memory or has moved.
    """
    folder = as_path(run, "run")
    with trusting.granted(trust), own_generators():
        return load_with_counts(
            folder, best=best, device=device, module=module, player=player, algorithm=algorithm
        )[0]


def load_with_counts(
    run: Path,
    *,
    best: bool,
    device: str,
    module: Any = None,
    player: str | None = None,
    algorithm: Any = None,
) -> tuple[Policy, dict[str, int]]:
    """Return the policy, and the `step` and `env_steps` at which it was saved."""
    saved, settings = read_env_run(run), saved_settings(run, algorithm)
    if player is not None and not _is_self_play(settings):
        raise UserError(
            f"only self-play has several players, and {run} is a run of {settings.name}"
        )
    if player is not None and best:
        raise UserError("give best or player, not both: each says which weights to take")
    if algorithm is None:
        dependencies.report_changes(saved, saved, "algorithm")
    if module is None:
        admit(saved, run, "module")
        if custom := saved["custom"].get("module"):
            raise UserError(
                f"this run's network ({custom}) lived only in the memory of the script that "
                f"started it. Load it with rl_engine.load({str(run)!r}, module=...)"
            )
    elif "module" in settings.flat:
        spec, module = (module, None) if isinstance(module, str) else (None, module)
        settings = from_flat(settings.method, {**settings.flat, "module": spec})
    file = _weights_file(run, best, evaluated=settings.run.eval_every > 0)
    policy = _blank_policy(settings, saved, module)
    tensors, counts = policy_file.read(file)
    if player is not None:
        tensors |= player_weights(run, player)
    policy_file.load_into(policy, tensors)
    check_actor(policy)
    policy.to(pick_device(device, "cpu"))
    return policy, counts


def read_env_run(run: Path) -> dict[str, Any]:
    """Return the run's `config.json`, checked to be that of a run in an env."""
    saved = read_description(run)
    name, outside = saved.get("algorithm"), "algorithm_class" in saved
    if not isinstance(name, str) or not (outside or name in registry.METHODS):
        raise UserError(f"{run} holds a run of {name!r}, which this rl-engine cannot load")
    if "model" in saved if outside else not registry.METHODS[name].in_env:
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


def saved_settings(run: Path, algorithm: Any = None) -> RunSettings:
    """Return the run's settings. `algorithm` says where a user's class is now."""
    saved, method = read_env_run(run), registry.of_run(run, algorithm)
    try:
        return from_flat(method, saved["config"])
    except UserError as error:
        raise UserError(f"{run / 'config.json'}: {error}") from None


def evaluate_run(
    run: Path,
    device: str = "cpu",
    episodes: int = 100,
    seed: int | None = None,
    best: bool = False,
    stochastic: bool = False,
    env: str | None = None,
    num_envs: int | None = None,
    max_steps: int | None = None,
    gif: Path | None = None,
    player: str | None = None,
    opponent: str | None = None,
) -> Report:
    """Score a run's policy, as `rl-engine eval` does."""
    saved, settings = read_env_run(run), saved_settings(run)
    if env is None and saved["env_name"] == NO_ENV:
        raise UserError("this run learned from its data with no env. Name one with --env")
    source = saved["env"] if env is None else env
    if source is None:
        raise UserError(
            f"{run} does not say how to make its env ({saved['env_name']}), which came from a "
            "script's memory or through a store. Name it with --env file.py:factory"
        )
    if env is None:
        admit(saved, run, "env")
    check_fits("--episodes", episodes, 64)
    check_fits("--num-envs", min(num_envs or 0, episodes), 256)
    if opponent is not None and not _is_self_play(settings):
        raise UserError(f"--opponent does not apply to a run of {settings.name}")
    trial = PlayConfig(
        episodes=episodes,
        seed=FIRST_SEED if seed is None else seed,
        deterministic=not stochastic,
        max_steps=settings.run.eval_max_steps if max_steps is None else max_steps,
    )
    config = settings.env
    if num_envs is not None:
        workers = max(min(config.workers, num_envs), 0)
        config = dataclasses.replace(config, num_envs=num_envs, workers=workers)
    if gif:
        check_target(gif, ".gif")
    policy, counts = load_with_counts(run, best=best, device=device, player=player)
    policy.env_config = config

    name = saved["env_name"] if env is None else env
    play: Any = evaluation.play_episodes
    evaluate: Any = evaluation.evaluate
    details, text = dict[str, Any](), ""
    if _is_self_play(settings):  # Against itself it would score 0 whatever it had learned.
        rules = {key: getattr(settings.algorithm, key) for key in ("side", "draw_margin")}
        rules["opponent"] = _opponent(run, opponent, device)
        play, evaluate = partial(evaluation.play_games, **rules), partial(evaluation.duel, **rules)
        name += f" as {player}" if player else ""
        name += f" against {opponent if rules['opponent'] else 'a random player'}"
        details, text = read_standings(run)
    seed_everything(trial.seed)  # for an env that draws from the global generators
    if gif:
        recording.record_gif(policy, source, trial, gif, play)
        seed_everything(trial.seed)
    result = evaluate(policy, source, **dataclasses.asdict(trial))
    label = f"{name}, seeds {trial.seed} to {trial.seed + episodes - 1}"
    metrics = {**result.metrics, **{name: n for name, n in counts.items() if name != "step"}}
    return Report(counts["step"], label, metrics, [], details, text)


def export_run(
    run: Path, out: Path, *, best: bool, step: int | None, dtype: str | None = None
) -> str:
    """Write a run's policy as ONNX, and return what to tell the user."""
    if step is not None:
        raise UserError("--step applies only to a language model; give --best, or neither")
    if dtype is not None:
        raise UserError(
            "--dtype applies only to a language model; an env's policy is written in fp32"
        )
    if "agents" in (saved := read_env_run(run)):
        raise UserError(
            f"export writes a single agent's policy, and this is a run of {saved['algorithm']}. "
            f"Use it from Python, with rl_engine.load({str(run)!r})"
        )
    check_target(out, ".onnx")
    if os.path.lexists(out.expanduser()):
        raise UserError(f"{out} already exists. Name a new file, or delete that one")
    policy, counts = load_with_counts(run, best=best, device="cpu")

    ports = export_onnx(policy, out)
    count = counts.get("updates", counts["env_steps"])
    head = f"wrote {out}: the policy at {count:,} steps, checked in onnxruntime"
    lines = [f"  {side[:-1]:<7} {port}" for side in ports for port in ports[side]]
    return "\n".join([head, *lines])


def _blank_policy(settings: RunSettings, saved: Mapping[str, Any], module: Any) -> Policy:
    """Return a policy that the run's weights can be put into."""
    algorithm, masked = settings.algorithm_class, tuple(saved["masked"])
    # A user's actor may hold a random tensor that is in no state dict, so the seed matters.
    options = {"seed": settings.run.seed, "horizon": saved["schedule_horizon"]}
    if module is not None:
        options["module"] = module
    if algorithm.multi_agent:
        raw = AgentSpaces.from_json(saved.get("agents", {}))
        seen: Any = ObservationPipeline(raw.observation_space, settings.env).observation_space
        agents = dataclasses.replace(raw, observation_space=seen)
        actor = algorithm.blank_actor(agents, settings.algorithm, **options)
        return AgentPolicy(actor, raw, settings.env, masked=masked)
    observations, actions = (
        spaces.from_json(saved[f"{x}_space"]) for x in ("observation", "action")
    )
    seen = ObservationPipeline(observations, settings.env).observation_space
    actor = algorithm.blank_actor(seen, actions, settings.algorithm, **options)
    return Policy(actor, observations, actions, settings.env, masked=masked)


def _is_self_play(settings: RunSettings) -> bool:
    return issubclass(settings.algorithm_class.loop, SelfPlayLoop)


def _opponent(run: Path, name: str | None, device: str) -> Any:
    """Return a player of this run, the policy of another, or a script. None plays at random."""
    if name is None or name == "random":
        return None
    if is_spec(name) and not Path(name).is_dir():
        return name
    if "/" in name or (Path(name) / "config.json").exists():
        return load(name, device=device)
    return load(run, device=device, player=name)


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


def task_settings(settings: RunSettings) -> dict[str, Any]:
    return {name: getattr(settings.env, name) for name in TASK_SETTINGS}


def is_same_env(saved: Mapping[str, Any], env: Any) -> bool:
    """Return whether `env`, a name or a factory, is that of the run with this `config.json`.

    Envs are compared by name, so a file may have been edited or moved, and may now be given as its
    module or its function. Where a name says too little, their hashes decide.
    """
    if isinstance(env, str):
        return _is_same_spec(saved, env)
    function = getattr(env, "func", env)  # of a functools.partial
    name = getattr(function, "__name__", type(function).__name__)
    # The name of a lambda, a closure, a partial or an instance leaves out the values that it holds.
    holds_values = "<" in getattr(env, "__qualname__", "<")
    if holds_values and (known := (saved.get("fingerprints") or {}).get("env")):
        return fingerprint(env) == known
    return name != "<lambda>" and _is_same_id(saved["env_name"].rpartition(":")[2], name)


def _is_same_spec(saved: Mapping[str, Any], spec: str) -> bool:
    """Compare `[module:]Id[-vN]` or `file.py:factory`, which must agree in all that both give."""
    (place, _, name), (new_place, _, new) = (x.rpartition(":") for x in (saved["env_name"], spec))
    if not _is_same_id(name, new):
        return False
    if not (place and new_place):
        return True
    known = (saved.get("files") or {}).get("env")
    if known and known == dependencies.hash_of(spec):
        return True
    files = [source_files(absolute_spec(x))[:1] for x in (saved.get("env") or "", spec)]
    if all(files):
        return files[0][0].samefile(files[1][0])
    modules = (os.path.basename(x).removesuffix(".py").split(".") for x in (place, new_place))
    return all(a == b for a, b in zip(*map(reversed, modules), strict=False))


def _is_same_id(name: str, other: str) -> bool:
    return re.sub(r"-v\d+$", "", name) == other or name in (other, re.sub(r"-v\d+$", "", other))


def overridden(inherited: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` over `inherited`. `env_kwargs` merge by key, and an empty one clears them."""
    settings = {**inherited, **given}
    if "env_kwargs" in inherited and "env_kwargs" in given:
        old, new = (
            json.loads(EnvConfig(env_kwargs=x["env_kwargs"]).env_kwargs) for x in (inherited, given)
        )
        settings["env_kwargs"] = json.dumps(old | new if new else {})
    return settings


def check_order(kind: str, trained: Space[Any], wanted: Space[Any]) -> None:
    """Raise unless two Dict spaces have one order, which a network's inputs and outputs follow."""
    theirs, ours = ([name for name, _ in leaf_spaces(x, f"{kind}s")] for x in (trained, wanted))
    if theirs != ours:
        raise UserError(
            f"its network has the parts {', '.join(theirs)} in that order, and the env has "
            f"{', '.join(ours)}. Give the env's {kind} space the network's order"
        )
