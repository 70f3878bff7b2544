"""`rl-engine train ALGORITHM`: flags over a config file over the recipe's presets and defaults."""

import argparse
import dataclasses
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import tyro

from rl_engine import recipes
from rl_engine.cli._config_file import read_config_file
from rl_engine.cli._counts import spelt_out, whole
from rl_engine.cli._menu import choose
from rl_engine.cli._parsing import parse_flags
from rl_engine.errors import UserError
from rl_engine.recipes._setup import check_stored
from rl_engine.runs import trust

TRUST_HELP = "Let a run folder that came from elsewhere run the code that it names."
_FILE_HELP = "JSON, TOML or YAML file that holds any of these options; flags win."


def main(argv: list[str]) -> int:
    algorithm = choose("rl-engine train", "algorithm", recipes.ALGORITHMS, argv)
    with trust.granted("--trust" in argv):  # Reading the settings may open a teacher's run.
        inputs, config = parse(algorithm, argv[1:])
        return recipes.load(algorithm).train(inputs, config)


def parse(algorithm: str, argv: list[str]) -> tuple[Any, Any]:
    """The recipe's `Inputs` and its checked settings, whose fields together are the flags."""
    recipe = recipes.load(algorithm)
    kinds = [recipe.Inputs, *recipe.sections.values()]
    hints = {name: hint for kind in kinds for name, hint in typing.get_type_hints(kind).items()}
    counts = {name for name, hint in hints.items() if hint in (int, int | None)}
    named = named_flags(argv)
    if "store" in named:
        check_stored(algorithm)
    repeated = [n for n, hint in hints.items() if hint == tuple[str, ...] and named.count(n) > 1]
    program = f"rl-engine train {algorithm}"
    file, argv = _take_file(program, gather(program, repeated, spelt_out(argv, counts)))
    names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    written = read_config_file(file, names) if file else {}
    written |= {name: whole(written[name]) for name in counts & written.keys()}
    defaults = _take_inputs(recipe.Inputs, written, file)
    inputs, flags = _read_flags(algorithm, defaults, recipe.sections, argv)
    try:
        return inputs, recipe.configure(inputs, written | flags)
    except UserError as error:
        if str(error).split()[0] in written.keys() - flags.keys():
            raise UserError(f"{file}: {error}") from None
        raise


def _read_flags(
    algorithm: str, inputs: Any, sections: Mapping[str, type], argv: list[str]
) -> tuple[Any, dict[str, Any]]:
    """The inputs, and only those settings that `argv` names."""
    sections = {title.replace("-", "_"): kind for title, kind in sections.items()}
    # A flag may be valid only beside the file's or the preset's settings, so none is checked yet.
    unchecked = {
        title: type(kind.__name__, (kind,), {"__post_init__": lambda self: None, "__doc__": ""})
        for title, kind in sections.items()
    }
    path = tyro.conf.arg(metavar="FILE", help=_FILE_HELP)
    fields = [
        ("inputs", Annotated[type(inputs), tyro.conf.arg(name="")]),
        ("config", Annotated[Path | None, path]),
        ("trust", Annotated[bool, tyro.conf.arg(help=TRUST_HELP), tyro.conf.FlagCreatePairsOff]),
        *unchecked.items(),
    ]
    flags = dataclasses.make_dataclass("Flags", fields)
    parsed: Any = parse_flags(
        flags,
        argv,
        default=flags(inputs, None, False, *(kind() for kind in unchecked.values())),
        prog=f"rl-engine train {algorithm}",
        description=recipes.ALGORITHMS[algorithm],
        config=(tyro.conf.OmitArgPrefixes,),
    )
    named = set(named_flags(argv))
    values = {name: v for title in sections for name, v in vars(getattr(parsed, title)).items()}
    return parsed.inputs, {name: v for name, v in values.items() if {name, f"no_{name}"} & named}


def named_flags(argv: list[str]) -> list[str]:
    return [word[2:].partition("=")[0].replace("-", "_") for word in argv if word[:2] == "--"]


def _parser(program: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(program, f"{program} --help", add_help=False, allow_abbrev=False)


def _take_file(program: str, argv: list[str]) -> tuple[Path | None, list[str]]:
    """Take `--config` out of `argv`."""
    parser = _parser(program)
    parser.add_argument("--config", type=Path)
    found, rest = parser.parse_known_args(argv)
    return found.config, rest


def gather(program: str, repeated: list[str], argv: list[str]) -> list[str]:
    """Join the values of each list whose flag is repeated."""
    parser = _parser(program)
    for name in repeated:
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        parser.add_argument(*spellings, dest=name, action="extend", nargs="+")
    found, rest = parser.parse_known_args(argv)
    for name in repeated:
        if values := getattr(found, name):
            rest += [f"--{name.replace('_', '-')}", *values]
    return rest


def _take_inputs(inputs: type, written: dict[str, Any], file: Path | None) -> Any:
    """Move the file's inputs out of `written`, to stand as their flags' defaults."""
    given: dict[str, Any] = {
        field.name: tyro.MISSING if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(inputs)
    }
    for name in given.keys() & written.keys():
        if (value := written.pop(name)) is None:
            continue
        several = name in _lists(inputs)
        values = value if several and isinstance(value, list) else [value]
        kind, wanted = (bool, "true or false") if isinstance(given[name], bool) else (str, "text")
        if not all(isinstance(item, kind) for item in values):
            raise UserError(f"{file}: {name} must be {wanted}, got {value!r}")
        given[name] = tuple(values) if several else value
    return inputs(**given)


def _lists(inputs: type) -> list[str]:
    hints = typing.get_type_hints(inputs)
    return [name for name, hint in hints.items() if typing.get_origin(hint) is tuple]
