"""What the jobs share whose envs are stepped in other processes."""

from typing import Any

from rl_engine.distributed.env_runner import WorkerSpec
from rl_engine.recipes._setup import Setup


def blueprint(
    setup: Setup, source: Any, horizon: int, module: Any = None, steps: int | None = None
) -> WorkerSpec:
    """The samplers of a run, with `steps` of each env in a trajectory if not its rollout's."""
    config, steps = setup.algorithm, steps or setup.algorithm.rollout_steps
    kind, replayed = setup.algorithm_class, "replay" in setup.further
    return WorkerSpec(source, setup.env, kind, config, horizon, steps, replayed, module)
