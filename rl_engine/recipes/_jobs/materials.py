"""What a job is made from, and the parts that most jobs make in the same way."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import Space

from rl_engine import envs
from rl_engine.collect import Bonus, Collector
from rl_engine.loops import Policy
from rl_engine.nested import named_leaves
from rl_engine.recipes import _launch
from rl_engine.recipes._setup import Setup
from rl_engine.runs.seeds import derive_seed


class Materials(NamedTuple):
    setup: Setup
    source: Any
    task: envs.Env
    """What `source` makes, with no learning transform."""
    module: Any
    horizon: int
    out: Path | None
    """The run's folder, which may not exist yet."""
    remote: Callable[[Any, envs.Env, Bonus | None], Any] | None = None
    """Takes the algorithm, the wrapped task and the bonus, and gives a collector of steps that are
    made in other processes."""


def make_algorithm(given: Materials, observation_space: Space[Any]) -> Any:
    setup = given.setup
    return setup.algorithm_class(
        observation_space,
        given.task.action_space,
        setup.algorithm,
        horizon=given.horizon,
        seed=setup.run.seed,
        device=_launch.pick_device(setup.run.device, given.task.device),
        module=given.module,
    )


def make_collector(
    given: Materials, env: envs.Env, act: Any, *, reuse: bool, algorithm: Any = None
) -> Collector:
    setup, seed, bonus = given.setup, given.setup.run.seed, None
    if (config := setup.further.get("bonus")) and config.bonus != "none":
        device = _launch.pick_device(setup.run.device, env.device)
        space = env.observation_space
        bonus = Bonus(space, config, horizon=given.horizon, seed=seed, device=device)
    if given.remote:
        return given.remote(algorithm, env, bonus)
    # Env i gets this seed plus i, so with the run's own, seeds 0 and 1 would share their envs.
    first = derive_seed(seed, "envs") % 2**30
    steps = setup.algorithm.rollout_steps
    return Collector(env, act, steps=steps, seed=first, bonus=bonus, reuse=reuse)


def make_policy(given: Materials, algorithm: Any, collector: Collector) -> Callable[[], Policy]:
    task = given.task
    masks = (task.reset(0) if given.remote else collector.latest).action_masks
    masked = () if masks is None else tuple(named_leaves(masks, "masks"))

    def policy() -> Policy:
        spaces, state = (
            (task.observation_space, task.action_space),
            envs.pipeline_state(collector.env),
        )
        return Policy(algorithm.actor, *spaces, given.setup.env, state, masked=masked)

    return policy


def nearest_folder(out: Path | None) -> Path | None:
    """A folder that exists, on the disk where the run will be."""
    if out is None:
        return None
    out = out.expanduser().absolute()
    return next(folder for folder in (out, *out.parents) if folder.is_dir())
