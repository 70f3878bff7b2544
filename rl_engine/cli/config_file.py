"""`--config FILE`: a flat table of flags in JSON, TOML or YAML."""

import re
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.settings import with_suggestion
from rl_engine.text_files import JSON, open_text, unique_keys


def read_config_file(path: Path, known: Collection[str]) -> dict[str, Any]:
    """Read the file's settings. Its keys may have hyphens for underscores, and must be `known`.

    The text "None" clears a setting, as it does on the command line. TOML has no other way to.
    """
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise UserError(f"{path}: a config file must end in {', '.join(_PARSERS)}")
    with open_text(path.expanduser()) as file:
        text = file.read()
    try:
        table = parse(text)
        if not isinstance(table, dict):
            raise UserError(f"it must hold names and their values, not a {type(table).__name__}")
        settings = unique_keys([(str(key).replace("-", "_"), item) for key, item in table.items()])
    except (ValueError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if unknown := [with_suggestion(key, known) for key in settings if key not in known]:
        raise UserError(f"{path}: unknown setting {', '.join(unknown)}")
    return {key: None if value == "None" else value for key, value in settings.items()}


def _toml(text: str) -> Any:
    try:
        return tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        if not (repeated := re.search(r"overwrite a value \(at line (\d+)", str(error))):
            raise
        key = text.split("\n")[int(repeated[1]) - 1].partition("=")[0].strip()
        raise ValueError(f"the key {key!r:.60} is given more than once") from None


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Refuses repeated keys, and reads numbers as YAML 1.2 does.

        To PyYAML, `1e-6` is text and `010` is 8.
        """

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            unique_keys([(key.value, None) for key, _ in node.value if key.id == "scalar"])
            return super().construct_mapping(node, deep)

        def construct_integer(self, node: Any) -> int:
            decimal = re.fullmatch(r"[-+]?\d+", node.value)
            return int(node.value) if decimal else self.construct_yaml_int(node)

    exponent = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, list("-+.0123456789"))
    Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), ["0"])
    Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_integer)
    try:
        table = yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a secret.
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
    return {} if table is None else table


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".json": JSON.decode,
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
}
