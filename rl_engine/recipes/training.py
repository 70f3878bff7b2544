"""Chooses the recipe for a method, and `rl_engine.train`."""

import os
import signal
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError, as_path
from rl_engine.recipes import registry
from rl_engine.recipes.env import EnvRecipe
from rl_engine.recipes.recipe import Recipe
from rl_engine.runs import trust as trusting


def recipe_for(method: registry.Method) -> Recipe:
    if method.for_language_models:
        from rl_engine.recipes.llm import LLMRecipe  # Runs in envs need none of it.

        return LLMRecipe(method)
    return EnvRecipe(method)


def recipe_of_run(run: Path, algorithm: str | None = None) -> Recipe:
    """Return the recipe of a saved run. `algorithm` says where a user's class is now."""
    return recipe_for(registry.of_run(run, algorithm))


def train(
    algorithm: str | type,
    env: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    preset: bool | str = True,
    module: Any = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Any,
) -> Any:
    """Train in an env and return the final `Policy`, or a language model and return its trainer.

    SIGINT and SIGTERM first save the run, and then take their usual effect.

    Args:
        algorithm: a name such as "ppo" or "grpo", or a subclass of `Algorithm` or `Objective`.
        env: an id or a factory. With `data` or a `teacher`, by default the one that they name.
        out: the run folder. Without it, a run in an env saves nothing.
        resume: continue the run in `out` if there is one, with its settings where none are given.
        preset: whether to apply the env's tuned settings; for GRPO, the name of a variant.
        module: a network of your own for an env: an `nn.Module`, a factory or `file.py:factory`.
        quiet: print no progress.
        trust: let a run from elsewhere, to resume or to start from, run the code that it names.
        **settings: the flags of `rl-engine train`. A language model takes `model`, `data`,
            `rewards` and the other arguments of its trainer here too.
    """
    folder = None if out is None else as_path(out, "out")
    if resume and folder is None:
        raise UserError("resume=True needs out, the folder of the run")
    inputs = {"env": env, "module": module}
    with trusting.granted(trust):
        recipe = recipe_for(registry.find(algorithm))
        result, stopped_by = recipe.train_from_python(
            folder,
            {name: value for name, value in inputs.items() if value is not None} | settings,
            resume=resume,
            preset=preset,
            quiet=quiet,
        )
    if stopped_by:  # Otherwise a script's loop over seeds would go on to the next.
        signal.raise_signal(stopped_by)
    return result
