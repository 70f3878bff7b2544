"""The algorithm and the loop of a run. Each family has a module here, with its own `make_job`."""

from contextlib import ExitStack
from importlib import import_module

from rl_engine.loops._driver import Job
from rl_engine.nn.entities import entity_sets
from rl_engine.recipes._jobs.materials import Materials


def make_job(given: Materials, stack: ExitStack) -> Job:
    """Whatever the job opens is closed with `stack`."""
    _check_entity_masks(given)
    own = import_module(f"{__name__}.{given.setup.family}").make_job
    if given.setup.store:
        return import_module(f"{__name__}.store").make_job(given, stack, own)
    if "ray" in given.setup.further:
        return import_module(f"{__name__}.ray").make_job(given, stack, own)
    return own(given, stack)


def _check_entity_masks(given: Materials) -> None:
    """Refuse to start a run whose empty slots might count as filled. One that exists goes on."""
    config, space = given.setup.algorithm, given.task.observation_space
    exists = given.out is not None and (given.out.expanduser() / "config.json").exists()
    if exists or not getattr(config, "entities", ()):
        return
    teams = getattr(given.task, "teams", None)
    for observed in [space[team] for team in teams] if teams else [space]:  # type: ignore[index]
        entity_sets(observed, config, strict=True)
