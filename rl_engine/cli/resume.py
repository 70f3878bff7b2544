"""`rl-engine resume DIR`. Its flags are the settings that may change, taken from the configs."""

import dataclasses
import inspect
import linecache
import re
import sys
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import tyro

from rl_engine.cli.flags import (
    TRUST_HELP,
    expand_counts,
    join_repeated,
    named_flags,
    parse_flags,
    take_flag,
)
from rl_engine.errors import UserError
from rl_engine.recipes import registry
from rl_engine.recipes.recipe import Recipe
from rl_engine.recipes.settings import how_to_allow
from rl_engine.recipes.training import recipe_for, recipe_of_run
from rl_engine.runs import read_config, trust

_PROGRAM = "rl-engine resume"
_DESCRIPTION = (
    "Continue a run from its newest checkpoint. Settings that are left out keep their saved values."
)
# The inputs, and the settings whose meaning differs between runs or from that at the start.
_OWN: dict[str, tuple[Any, str]] = {
    "steps": (int, "A new total for the whole run, not a number of further steps."),
    "schedule_steps": (int, "Stretch the schedules over this many steps."),
    "lr": (float, "A new peak learning rate."),
    "device": (str, "A torch device such as cpu or cuda:1, or auto."),
    "algorithm": (str, "Where the file.py:Class of your own algorithm or objective is now."),
    "env": (str, "Where the env is now."),
    "module": (str, "Where the network's file.py:factory is now."),
    "model": (str, "Where the language model that the run began with is now."),
    "data": (tuple[str, ...], "Where the data is now."),
    "eval_data": (str, "Where the held-out data is now, or other held-out data."),
    "reward": (tuple[str, ...], "Where the rewards are now, or others."),
    "tool": (tuple[str, ...], "Where the tools are now."),
    "environment": (str, "Where the language model's environment is now."),
    "teacher": (str, "Where the teacher's run is now."),
    "store": (str, "The database's URL, since no password is saved."),
    "env_kwargs": (str, "The env's arguments again, since no secret among them is saved."),
    "eval_every": (int, "Steps between evaluations; with 0 there are none."),
    "checkpoint_every": (int | None, "Steps between checkpoints."),
    "collectors": (int, "A new number of Ray's workers that collect, or 0 for none."),
}


def main(argv: list[str]) -> int:
    with trust.granted("--trust" in argv):
        algorithm, argv = take_flag(_PROGRAM, "algorithm", argv)
        named = named_flags(argv)
        # A user's class can have flags of its own, so the run is opened before they are read.
        first = Path(argv[0] if argv else "-")
        recipe = _open(first, algorithm) if (first.expanduser() / "config.json").is_file() else None
        if recipe and (advice := how_to_allow(recipe.sections.values(), named)):
            raise UserError(f"cannot resume with other settings{advice}")
        flags = _flags([recipe] if recipe else [])
        if not recipe or any(
            {name, name.removeprefix("no_")}.isdisjoint({"trust", *flags}) for name in named
        ):
            flags = _flags(recipe_for(registry.find(name)) for name in registry.METHODS) | flags
        counts = {name for name, (hint, _) in flags.items() if hint in (int, int | None)}
        lists = [name for name, (hint, _) in flags.items() if hint == tuple[str, ...]]
        repeated = [name for name in lists if named.count(name) > 1]
        parsed = _parse(flags, join_repeated(_PROGRAM, repeated, expand_counts(argv, counts)))
        given = {name: getattr(parsed, name) for name in flags if {name, f"no_{name}"} & {*named}}
        recipe = recipe or _open(parsed.run, algorithm)
        if foreign := sorted(given.keys() - _changeable(recipe).keys()):
            flag, name = foreign[0].replace("_", "-"), read_config(parsed.run)["algorithm"]
            raise UserError(f"--{flag} does not apply to resuming a run of {name}")
        return recipe.resume(parsed.run, given)


def _open(run: Path, algorithm: str | None) -> Recipe:
    try:
        return recipe_of_run(run, algorithm)
    except UserError as error:
        if (run.expanduser() / "config.json").exists():
            raise
        raise UserError(
            f"{error}. A run that was killed before its first step, as while its model was "
            "loading, has left nothing to resume: repeat its `rl-engine train` command"
        ) from None


def _changeable(recipe: Recipe) -> dict[str, type]:
    """Return each input and setting that may change, and the dataclass that has it."""
    kinds = [recipe.Inputs, *recipe.sections.values()]
    homes = {field.name: kind for kind in kinds for field in dataclasses.fields(kind)}
    return {name: kind for name, kind in homes.items() if name in recipe.changeable}


def _flags(recipes: Iterable[Recipe]) -> dict[str, tuple[Any, str]]:
    """Return the type and the help of each flag that one of these recipes takes."""
    flags = dict(_OWN)
    for recipe in recipes:
        for name, kind in _changeable(recipe).items():
            if name not in flags:
                flags[name] = typing.get_type_hints(kind)[name], _docstring(kind, name)
    return flags


def _docstring(kind: type, name: str) -> str:
    """Return the string under a field. A class that was made in memory has no source to read."""
    owner = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
    source = "".join(linecache.getlines(getattr(sys.modules.get(owner.__module__), "__file__", "")))
    found = re.search(rf'(?s)class {owner.__name__}\b.*?\n    {name}: .*?"""(.*?)"""', source)
    return " ".join(found[1].split()) if found else ""


def _parse(flags: dict[str, tuple[Any, str]], argv: list[str]) -> Any:
    def annotated(hint: Any, text: str, *markers: Any) -> Any:
        return Annotated[hint, tyro.conf.arg(help=text, help_behavior_hint=""), *markers]

    fields: list[Any] = [
        ("run", annotated(Path, "The run's folder.", tyro.conf.Positional)),
        ("trust", annotated(bool, TRUST_HELP, tyro.conf.FlagCreatePairsOff), False),
    ]
    # The defaults are never used, since only the flags that are named count.
    for name, (hint, text) in flags.items():
        fields.append((name, annotated(hint, text), _placeholder(hint)))
    kind = dataclasses.make_dataclass("Flags", fields)
    return parse_flags(kind, argv, prog=_PROGRAM, description=_DESCRIPTION)


def _placeholder(hint: Any) -> Any:
    """Return any value of the type `hint`."""
    options = typing.get_args(hint)
    if type(None) in options:
        return None
    return options[0] if typing.get_origin(hint) is typing.Literal else hint()
