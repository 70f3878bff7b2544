"""`rl-engine train ALGORITHM`: flags over a config file over the recipe's defaults."""

import argparse
import dataclasses
import typing
from pathlib import Path
from typing import Annotated, Any

import tyro

from rl_engine import recipes
from rl_engine.cli._config_file import read_config_file
from rl_engine.cli._menu import choose
from rl_engine.errors import UserError

_FILE_HELP = "JSON, TOML or YAML file that holds any of these options; flags win."


def main(argv: list[str]) -> int:
    algorithm = choose("rl-engine train", "algorithm", recipes.ALGORITHMS, argv)
    recipe = recipes.load(algorithm)
    inputs, config = parse(algorithm, argv[1:])
    return recipe.train(inputs, config)


def parse(algorithm: str, argv: list[str]) -> tuple[Any, Any]:
    """The recipe's `Inputs` and `Config`, whose fields together are the flags."""
    recipe, program = recipes.load(algorithm), f"rl-engine train {algorithm}"
    file, argv = _gather(program, recipe.Inputs, argv)
    inputs, config = _defaults(recipe.Inputs, recipe.Config, file)
    flat, path = tyro.conf.arg(name=""), tyro.conf.arg(metavar="FILE", help=_FILE_HELP)
    flags = dataclasses.make_dataclass(
        "Flags",
        [
            ("inputs", Annotated[recipe.Inputs, flat]),
            ("config", Annotated[Path | None, path]),
            ("settings", Annotated[recipe.Config, flat]),
        ],
    )
    parsed: Any = tyro.cli(
        flags,
        args=argv,
        default=flags(inputs, None, config),
        prog=program,
        description=recipes.ALGORITHMS[algorithm],
    )
    return parsed.inputs, parsed.settings


def _gather(program: str, inputs: type, argv: list[str]) -> tuple[Path | None, list[str]]:
    """Take `--config` out of `argv`, and join the repeats of each input that is a list."""
    parser = argparse.ArgumentParser(
        program, f"{program} --help", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--config", type=Path)
    for name in _lists(inputs):
        parser.add_argument(f"--{name}", action="extend", nargs="+")
    found, rest = parser.parse_known_args(argv)
    for name in _lists(inputs):
        if values := getattr(found, name):
            rest += [f"--{name}", *values]
    return found.config, rest


def _defaults(inputs: type, config: type, file: Path | None) -> tuple[Any, Any]:
    given = {
        field.name: tyro.MISSING if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(inputs)
    }
    names = [*given, *(field.name for field in dataclasses.fields(config))]
    settings = read_config_file(file, names) if file else {}
    try:
        for name in given.keys() & settings.keys():
            if (value := settings.pop(name)) is None:
                continue
            several = name in _lists(inputs)
            values = value if several and isinstance(value, list) else [value]
            if not all(isinstance(item, str) for item in values):
                raise UserError(f"{name} must be text, got {value!r}")
            given[name] = tuple(values) if several else value
        return inputs(**given), config(**settings)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _lists(inputs: type) -> list[str]:
    hints = typing.get_type_hints(inputs)
    return [name for name, hint in hints.items() if typing.get_origin(hint) is tuple]
