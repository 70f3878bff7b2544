"""A sampler's life: it joins the run in a store, and sends trajectories or scores weights."""

import logging
import math
import secrets
import uuid
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from rl_engine.distributed.store import schema
from rl_engine.distributed.store.connection import Backoff
from rl_engine.distributed.store.protocol import check_size
from rl_engine.distributed.store.sampler import BestWeights, Replaced, SamplerClient, Stopped
from rl_engine.distributed.store.schema import key_of
from rl_engine.errors import UserError
from rl_engine.recipes import _launch, _stored
from rl_engine.recipes._sample_config import REPLAYED_STEPS, SampleConfig
from rl_engine.recipes._setup import Setup
from rl_engine.runs import printable
from rl_engine.user_code import load_object

if TYPE_CHECKING:
    from rl_engine.distributed.env_runner import EnvRunner
    from rl_engine.distributed.messages import PolicyWeights

_log = logging.getLogger(__name__)


def sample(config: SampleConfig) -> None:
    """Returns when the run has stopped. If a new run takes its name, the sampler joins that."""
    from rl_engine.envs.source import resolve

    resolve(config.env)
    if config.module is not None:
        load_object(config.module, "module")
    with closing(_stored.opened(config)) as store:
        while True:
            try:
                return _serve(SamplerClient(store, _say), config)
            except Replaced:
                _say("another run has taken the name")
            except Stopped:
                return _say("the run has stopped")


def _serve(member: SamplerClient, config: SampleConfig) -> None:
    description = member.description
    setup = _settings(description, config)

    from rl_engine.distributed.env_runner import EnvRunner
    from rl_engine.recipes._jobs._remote import blueprint

    _launch.check_backend()
    steps = config.trajectory_steps or (REPLAYED_STEPS if "replay" in setup.further else None)
    plan = blueprint(setup, config.env, description["schedule_horizon"], steps=steps)
    seed = secrets.randbelow(2**31) if config.seed is None else config.seed
    name = f"{member.run.id}-{uuid.uuid4().hex[:12]}"
    with closing(EnvRunner(plan, name=name, seed=seed)) as sampler:
        task = sampler.task
        _check_env(task, description)
        doing = "validating" if config.validate else f"sampling with seed {seed}"
        _say(f"{doing} in {task.num_envs} x {task.name}, for {setup.name}")
        if config.validate:
            _validate(member, sampler, config, setup)
        else:
            _send(member, sampler, config.steps or math.inf)


def _settings(description: Mapping[str, Any], config: SampleConfig) -> Setup:
    run = _stored.settings(description, {})
    if bool(description["custom"].get("module")) != (config.module is not None):
        raise UserError(
            "the run has no network of its own, so leave out --module"
            if config.module
            else "the run has a network of its own. Name it with --module file.py:factory; a "
            "sampler runs no code that the database names"
        )
    theirs = description["config"].get("env_kwargs", "{}")
    if config.env_kwargs is None and theirs != "{}":
        raise UserError(
            f"the run's env has the arguments {theirs!s:.300}. Give this one's with --env-kwargs, "
            "or '{}' for none; a sampler takes none from the database"
        )
    if config.explored and not hasattr(run.algorithm, "exploration"):
        raise UserError(f"{run.name} explores by its policy alone, so only its seed can differ")
    count = config.num_envs or max(run.env.num_envs, config.workers)
    if config.validate:
        count = min(count, config.episodes or run.run.eval_episodes)
    own = {
        **{"module": config.module, "env_kwargs": config.env_kwargs or "{}", "num_envs": count},
        "workers": min(config.workers, count) if config.validate else config.workers,
        # As `rl-engine eval` does, so that the two give one score.
        "native_env": config.native_env and run.env.native_env and not config.validate,
    }
    if ways := getattr(run.algorithm, "exploration", ()):
        own["exploration"] = ways[:count]
    return _stored.settings(description, own | config.explored)


def _check_env(task: Any, description: Mapping[str, Any]) -> None:
    import gymnasium

    from rl_engine.envs import spaces
    from rl_engine.nested import named_leaves

    for kind in ("observation", "action"):
        ours, theirs = getattr(task, f"{kind}_space"), description[f"{kind}_space"]
        if spaces.to_json(ours) != theirs:
            raise UserError(
                f"{task.name} has the {kind} space {ours}, and the run's {description['env_name']} "
                f"has {spaces.from_json(theirs)}"
            )
    masks = task.reset(0).action_masks
    if ([] if masks is None else list(named_leaves(masks, "masks"))) != description["masked"]:
        raise UserError(f"{task.name} does not give the action masks that the run's env does")
    if task.name != description["env_name"]:
        # A factory may have another name on this machine, but an id means the same everywhere.
        if description.get("env") and task.name in gymnasium.registry:
            raise UserError(f"this env is {task.name}, and the run's is {description['env_name']}")
        _log.warning(printable(f"this env is {task.name}, the run's {description['env_name']}"))


def _newer(member: SamplerClient, known: int | None) -> "PolicyWeights | None":
    from rl_engine.distributed.messages import PayloadError, PolicyWeights

    if (found := member.weights(known)) is None:
        return None
    try:
        return PolicyWeights.decode(found[1])
    except PayloadError as error:
        raise UserError(f"cannot read the weights in the store: {error}") from None


def _load(member: SamplerClient, sampler: "EnvRunner", weights: "PolicyWeights") -> None:
    try:
        sampler.load(weights)
    except UserError:
        member.attend(now=True)  # they may be those of a run that has just taken the name
        raise


def _send(member: SamplerClient, sampler: "EnvRunner", most: float) -> None:
    sent = steps = 0
    version, idle = None, Backoff(0.05, 1)
    try:
        while steps < most:
            member.attend()
            if weights := _newer(member, version):
                _load(member, sampler, weights)
                version = weights.version
            if version is None:
                idle.sleep()
                continue
            trajectory = sampler.collect()
            payload = trajectory.encode()
            try:
                check_size("a trajectory", payload)
            except UserError as error:
                raise UserError(f"{error}. Lower --trajectory-steps or --num-envs") from None
            member.deliver(key_of(trajectory.sampler, trajectory.sequence), payload)
            starts, valid = trajectory.batch["starts"], trajectory.batch.get("valid")
            sent, steps = sent + 1, steps + int(starts.numel() if valid is None else valid.sum())
        member.attend(now=True)
    finally:
        again = f", and {member.resent} of them again" if member.resent else ""
        _say(f"sent {sent} trajectories of {steps} steps in all{again}")


def _validate(
    member: SamplerClient, sampler: "EnvRunner", config: SampleConfig, setup: Setup
) -> None:
    from rl_engine.loops import evaluate, policy_file

    podium, idle = BestWeights(member.store, config.keep_best), Backoff(0.05, 0.5)
    episodes, cap = config.episodes or setup.run.eval_episodes, setup.run.eval_max_steps
    version = scored = None
    newest: PolicyWeights | None = None

    def score(weights: "PolicyWeights") -> None:
        _load(member, sampler, weights)
        policy = sampler.policy()
        mean = evaluate(policy, sampler.task, episodes=episodes, max_steps=cap).mean
        when = {"step": weights.version, "env_steps": weights.env_steps}
        entry = (
            schema.ValidationScore(mean, weights.env_steps),
            policy_file.encode(policy_file.policy_tensors(policy), when),
        )
        kept = math.isfinite(mean) and member.outages.outlast(podium.enter, *entry)
        _say(f"{weights.env_steps:,} steps: {mean:,.2f}{', kept' if kept else ''}")

    try:
        while True:
            member.attend()
            if found := _newer(member, version):
                newest, version = found, found.version
                member.attend(now=True)  # so they are this run's
            if newest and (
                scored is None or abs(newest.env_steps - scored) >= config.validate_every
            ):
                score(newest)
                scored, newest = newest.env_steps, None
                idle.reset()
            else:
                member.outages.outlast(podium.mend)
                idle.sleep()
    except Stopped:  # the last weights are often the best
        if last := _newer(member, version) or newest:
            score(last)
        raise


def _say(text: str) -> None:
    print(printable(text), flush=True)
