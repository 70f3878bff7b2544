"""`rl-engine train ALGORITHM`: flags over a config file over the recipe's presets and defaults."""

import dataclasses
import gc
import importlib
import sys
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import tyro

from rl_engine.cli.config_file import read_config_file
from rl_engine.cli.flags import (
    TRUST_HELP,
    choose,
    expand_counts,
    join_repeated,
    named_flags,
    parse_flags,
    take_flag,
)
from rl_engine.errors import UserError
from rl_engine.recipes import registry
from rl_engine.runs import trust
from rl_engine.settings import field_types

_MENU = {name: entry.summary for name, entry in registry.METHODS.items()}
_MENU["FILE.py:Class"] = "Train with your own subclass of Algorithm or Objective."
_FILE_HELP = "JSON, TOML or YAML file that holds any of these options; flags win."


def main(argv: list[str]) -> int:
    if not (argv and argv[0][:1] != "-" and (":" in argv[0] or argv[0].endswith(".py"))):
        choose("rl-engine train", "algorithm", _MENU, argv)
    if "torch" not in sys.modules:
        _import_recipes()
    with trust.granted("--trust" in argv):  # Reading the settings may open a teacher's run.
        inputs, config = parse(argv[0], argv[1:])
        return _recipe(argv[0]).train(inputs, config)


def parse(algorithm: str, argv: list[str]) -> tuple[Any, Any]:
    """Return the recipe's `Inputs` and its checked settings, whose fields are the flags."""
    method, recipe = registry.find(algorithm), _recipe(algorithm)
    kinds = [recipe.Inputs, *recipe.sections.values()]
    hints = {name: hint for kind in kinds for name, hint in field_types(kind).items()}
    counts = {name for name, hint in hints.items() if hint in (int, int | None)}
    named = named_flags(argv)
    if "store" in named:
        from rl_engine.recipes.settings import check_takes_store

        check_takes_store(method)
    repeated = [n for n, hint in hints.items() if hint == tuple[str, ...] and named.count(n) > 1]
    program = f"rl-engine train {algorithm}"
    file, argv = take_flag(
        program, "config", join_repeated(program, repeated, expand_counts(argv, counts))
    )
    names = [field.name for kind in kinds for field in dataclasses.fields(kind)]
    written = read_config_file(Path(file), names) if file else {}
    written |= {name: _whole(written[name]) for name in counts & written.keys()}
    defaults = _take_inputs(recipe.Inputs, written, file)
    inputs, flags = _read_flags(program, method.summary, defaults, recipe.sections, argv)
    try:
        return inputs, recipe.configure(inputs, written | flags)
    except UserError as error:
        if str(error).split()[0] in written.keys() - flags.keys():
            raise UserError(f"{file}: {error}") from None
        raise


def _import_recipes() -> None:
    """Load torch and the recipes without searching them for garbage, which takes a fifth longer."""
    gc.disable()
    try:
        importlib.import_module("rl_engine.recipes.training")
    finally:
        gc.freeze()
        gc.enable()


def _recipe(algorithm: str) -> Any:
    from rl_engine.recipes.training import recipe_for  # It loads torch, which the menu must not.

    return recipe_for(registry.find(algorithm))


def _read_flags(
    program: str, summary: str, inputs: Any, sections: Mapping[str, type], argv: list[str]
) -> tuple[Any, dict[str, Any]]:
    """Return the inputs, and only those settings that `argv` names."""
    unchecked = _unchecked(sections)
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
        prog=program,
        description=summary,
        config=(tyro.conf.OmitArgPrefixes,),
    )
    named = set(named_flags(argv))
    values = {
        name: v for title in reversed(unchecked) for name, v in vars(getattr(parsed, title)).items()
    }
    return parsed.inputs, {name: v for name, v in values.items() if {name, f"no_{name}"} & named}


def _unchecked(sections: Mapping[str, type]) -> dict[str, type]:
    """Return subclasses of the configs for tyro, in which a setting that two have is one flag.

    They check nothing, since a flag may be valid only beside the file's or the preset's settings.
    """
    found: dict[str, type] = {}
    seen: set[str] = set()
    for title, config in sections.items():
        own = dataclasses.fields(config)
        repeated = [
            (x.name, Annotated[Any, tyro.conf.Suppress], None) for x in own if x.name in seen
        ]
        seen.update(x.name for x in own)
        name = title.replace("-", "_")
        while name in (*found, "inputs", "config", "trust"):  # A user's class may have any name.
            name += "_"
        found[name] = dataclasses.make_dataclass(
            config.__name__,
            repeated,
            bases=(config,),
            namespace={"__post_init__": lambda self: None},
            frozen=True,
            kw_only=True,
        )
        found[name].__doc__ = ""
    return found


def _whole(value: Any) -> Any:
    """Return a config file's `1e6`, which its parser has made a float, as an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _take_inputs(inputs: type, written: dict[str, Any], file: str | None) -> Any:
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
