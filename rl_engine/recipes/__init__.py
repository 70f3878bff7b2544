"""A recipe assembles a run from names and paths. Each is a module that fits `Recipe`."""

from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from rl_engine.errors import UserError
from rl_engine.runs import read_config

__all__ = ["ALGORITHMS", "Recipe", "Report", "load", "of_run"]

ALGORITHMS = {
    "grpo": "Fine-tune a language model with group relative policy optimisation.",
}


class Report(NamedTuple):
    """An evaluation: of which weights, on what, and a few fields of each sample."""

    step: int
    data: str
    metrics: dict[str, float]
    samples: list[dict[str, Any]]


class Recipe(Protocol):
    """Importing a recipe loads no torch. `train` and `resume` return the exit code."""

    Inputs: type
    """A dataclass of what the run reads and where it writes."""
    Config: type
    """A dataclass of its settings, each with a default."""

    def train(self, inputs: Any, config: Any) -> int: ...

    def resume(self, run: Path, steps: int | None) -> int: ...

    def evaluate(self, run: Path, data: str | None, device: str | None) -> Report: ...


def load(algorithm: str) -> Recipe:
    return cast(Recipe, import_module(f"{__name__}.{algorithm.replace('-', '_')}"))


def of_run(run: Path) -> Recipe:
    """The recipe that a run was made with."""
    algorithm = str(read_config(run).get("algorithm"))
    if algorithm not in ALGORITHMS:
        raise UserError(
            f"{run} is a run of {algorithm!r}; this rl-engine has only {', '.join(ALGORITHMS)}"
        )
    return load(algorithm)
