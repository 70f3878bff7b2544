"""Read Parquet files and `datasets` data sets, which stay in Arrow and are checked by column."""

import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError, missing
from rl_engine.llm.data.cells import MAX_DEPTH, TOO_DEEP, folded
from rl_engine.llm.data.image_files import MAX_BYTES, MODE
from rl_engine.llm.data.messages import ROLES, SUPPORTED, image_columns, media_columns
from rl_engine.llm.data.readers.protocol import MAX_ROW_CHARACTERS, TOO_LONG, Rows
from rl_engine.llm.data.rows import SHAPE_COLUMNS, TEMPLATE_COLUMNS

_BATCH, _BATCH_WITH_IMAGES = 10_000, 16
_JSON = "extension<arrow.json>"
_MAY_BE_JSON = r"""^\s*(\[\s*["']?)?\{"""
_MEDIA_FEATURES = ("Image", "Video", "Audio")


class ArrowRows:
    """Rows that are stored in Arrow.

    `table(a, b)` must return rows `a` to `b` as an Arrow table, and `rows(a, b)` as dicts.
    """

    def __init__(
        self,
        length: int,
        table: Callable[[int, int], Any],
        rows: Callable[[int, int], list[Any]],
        columns: Sequence[str],
        name: str,
        source: str | None,
    ) -> None:
        self.name, self.source = name, source
        self._length, self._table, self._rows = length, table, rows
        self._read = set(map(folded, columns))
        for_model = self._read.union(TEMPLATE_COLUMNS, SHAPE_COLUMNS)
        self._nested = [
            (field.name, field.type)
            for field in table(0, 1).schema
            if field.type.num_fields and folded(field.name) in for_model
        ]
        schema = table(0, 1).schema
        kinds = [field.type for field in schema if image_columns([field.name])]
        kinds += [kind for _, kind in self._nested]
        self._holds_images = any("binary" in str(kind) for kind in kinds)
        self._with_modes = _features_with_modes(schema)

    def scan(self, digest: Callable[[bytes], None]) -> Iterator[tuple[int, Any]]:
        import pyarrow as pa

        size = _BATCH_WITH_IMAGES if self._holds_images else _BATCH
        for start in range(0, len(self), size):
            table = self._table(start, start + size)
            # `take` makes new buffers, whose bytes do not depend on how the rows were stored.
            table = table.take(pa.array(range(len(table)))).combine_chunks()
            self._check_limits(table, start)
            digest(str(table.column_names).encode())
            for batch in table.to_batches():
                digest(batch.serialize())
            count = 1 if self._all_alike(table) else len(table)
            yield from enumerate(self._get(start, start + count), start)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return self._get(index, index + 1)[0]

    def where(self, index: int) -> str:
        return f"{self.name} row {index}"

    def _get(self, start: int, stop: int) -> list[Any]:
        rows = self._rows(start, stop)
        for name, kind in self._nested:
            for row in rows:
                row[name] = _without_filled_keys(row[name], kind)
        for name, feature in self._with_modes.items():
            for row in rows:
                _mark_modes(row.get(name), feature)
        return rows

    def _check_limits(self, table: Any, start: int) -> None:
        import pyarrow as pa

        if len(set(table.column_names)) < table.num_columns:
            raise UserError(f"{self.name}: two of the columns {table.column_names} share a name")
        if any(_depth(field.type) >= MAX_DEPTH for field in table.schema):
            raise UserError(f"{self.where(start)}: {TOO_DEEP}")
        most, too_long = MAX_ROW_CHARACTERS, TOO_LONG
        if self._holds_images:
            most, too_long = MAX_BYTES, f"the row and its images are over {MAX_BYTES:,} bytes"
        spans = [(0, len(table))]
        while spans:  # Bisect a part that is too large or invalid, to find the row.
            first, count = spans.pop()
            part, problem = table.slice(first, count), None
            try:
                part.validate(full=True)
            except pa.ArrowInvalid:
                problem = "the row holds text that is not UTF-8, or is damaged"
            if problem := too_long if part.nbytes > most else problem:
                if count == 1:
                    raise UserError(f"{self.where(start + first)}: {problem}")
                spans += [(first + count // 2, count - count // 2), (first, count // 2)]

    def _all_alike(self, table: Any) -> bool:
        """Return whether every row is sure to pass the checks if the first does."""
        import pyarrow.compute as pc

        columns = {folded(name): table[name] for name in table.column_names}
        unusual = [*map(folded, media_columns(table.column_names)), *TEMPLATE_COLUMNS]
        if any(columns[name].null_count < len(table) for name in unusual if name in columns):
            return False
        read = self._read & columns.keys()
        if len(columns) < table.num_columns:
            return False
        # Where a preference's prompt ends may depend on what its two sides say.
        if "chosen" in self._read and not (read == self._read and _is_text(columns["chosen"])):
            return False
        if read <= {"completion"}:  # the rest of the row is then in another shape
            return False
        for column in (columns[name] for name in read):
            lengths = pc.binary_length if _is_text(column) else pc.list_value_length
            if not (_is_text(column) or _is_chat(column)) or not pc.min(lengths(column)).as_py():
                return False
            if _is_text(column) and pc.any(pc.match_substring_regex(column, _MAY_BE_JSON)).as_py():
                return False
        return True


def from_parquet(path: Path, columns: Sequence[str]) -> ArrowRows:
    """Read a Parquet file."""
    parquet = _import("pyarrow.parquet", f"reading {path}")
    try:
        table = parquet.ParquetFile(path).read()
    except Exception as error:  # Arrow's own, the system's and Thrift's
        cause = str(error).partition("\n")[0]
        raise UserError(f"{path} is cut short, damaged or not Parquet: {cause:.200}") from None
    return _from_table(table, columns, str(path), str(path.absolute()))


def from_object(
    data: Any, columns: Sequence[str], name: str = "data", source: str | None = None
) -> ArrowRows | None:
    """Wrap an Arrow table, or a `Dataset` with no custom format. Return None for anything else."""
    if _is_a(data, "pyarrow", "Table"):
        return _from_table(data, columns, name, source)
    if not _is_a(data, "datasets", "Dataset") or data.format["type"] == "custom":
        return None
    arrow, plain = data.with_format("arrow"), data.with_format(None)
    media = {column: set(_media_in(feature)) for column, feature in data.features.items()}
    read = [x for x in media if image_columns([x]) or folded(x) in map(folded, columns)]
    has_images = any(media[column] for column in read)
    for column, kinds in media.items():
        if kinds - {"Image"} or (kinds and not has_images):
            raise UserError(
                f"{name}: the column {column!r} holds images, video or sound. {SUPPORTED}"
            )
    if has_images:  # `datasets` would decode every image that it meets, and fetch any URL.
        return _from_table(arrow, columns, name, source)

    def rows(start: int, stop: int) -> list[Any]:
        batch = plain[start:stop]
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    return ArrowRows(len(data), lambda a, b: arrow[a:b], rows, columns, name, source)


def _media_in(feature: Any) -> Iterator[str]:
    """Yield the kinds of media in a feature of a `Dataset`, at any depth."""
    if type(feature).__name__ in _MEDIA_FEATURES:
        yield type(feature).__name__
    elif isinstance(feature, dict):
        for inner in feature.values():
            yield from _media_in(inner)
    elif hasattr(feature, "feature"):
        yield from _media_in(feature.feature)


def _features_with_modes(schema: Any) -> dict[str, Any]:
    """Return the features that give an image a `mode`. `datasets` keeps them in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}
    return {name: feature for name, feature in features if '"mode": "' in json.dumps(feature)}


def _mark_modes(value: Any, feature: Any) -> None:
    """Write its feature's `mode` into each stored image in `value`."""
    if isinstance(feature, list):  # `datasets` once wrote a list's feature so.
        feature = {"feature": feature[0], "_type": "List"}
    if not isinstance(feature, dict):
        return
    if isinstance(value, list):
        for item in value:
            _mark_modes(item, feature.get("feature", feature))
    elif isinstance(value, dict) and feature.get("_type") == "Image":
        if feature.get("mode") and feature.get("decode", True) and any(value.values()):
            value[MODE] = feature["mode"]
    elif isinstance(value, dict):
        for key, item in value.items():
            _mark_modes(item, feature.get(key))


def _import(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise missing(f"{purpose} needs {package}", "llm") from None


def _from_table(table: Any, columns: Sequence[str], name: str, source: str | None) -> ArrowRows:
    # A `Dataset` parses its columns of Arrow's JSON type, and a bare table does not.
    schema = table[0:1].schema
    as_json = [(field.name, field.type) for field in schema if _JSON in str(field.type)]

    def rows(start: int, stop: int) -> list[Any]:
        found = table[start:stop].to_pylist()
        for column, kind in as_json:
            for row in found:
                try:
                    row[column] = _with_json_parsed(row[column], kind)
                except (ValueError, RecursionError):
                    raise UserError(f"{name}: the column {column!r} holds invalid JSON") from None
        return found

    return ArrowRows(len(table), lambda a, b: table[a:b], rows, columns, name, source)


def _is_a(data: Any, module: str, kind: str) -> bool:
    """Test `isinstance` without an import. No such object can exist until its module has loaded."""
    return isinstance(data, getattr(sys.modules.get(module), kind, ()))


def _is_text(column: Any) -> bool:
    return str(column.type) in ("string", "large_string") and not column.null_count


def _is_chat(column: Any) -> bool:
    """Return whether a column holds lists of messages with a usual role, text and nothing else."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not isinstance(column.type, (pa.ListType, pa.LargeListType)) or column.null_count:
        return False
    messages = pc.list_flatten(column)
    if not pa.types.is_struct(messages.type):
        return False
    fields = dict(zip((field.name for field in messages.type), messages.flatten(), strict=True))
    if fields.keys() != {"role", "content"} or not all(map(_is_text, fields.values())):
        return False
    return set(fields["role"].unique().to_pylist()) <= set(ROLES)


def _depth(kind: Any) -> int:
    return max((1 + _depth(kind.field(i).type) for i in range(kind.num_fields)), default=0)


def _with_json_parsed(value: Any, kind: Any) -> Any:
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json_parsed(item, kind[key].type) for key, item in value.items()}
    return json.loads(value) if isinstance(value, str) and str(kind) == _JSON else value


def _without_filled_keys(value: Any, kind: Any) -> Any:
    """Remove the null keys that Arrow adds to objects, which a chat template would print.

    Nothing is added to what is stored as JSON, so its nulls stay.
    """
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_without_filled_keys(item, kind.value_type) for item in value]
    if isinstance(value, dict) and kind.num_fields:
        kept = (pair for pair in value.items() if pair[1] is not None)
        return {key: _without_filled_keys(item, kind[key].type) for key, item in kept}
    return value


_SPEC = re.compile(r"(.+?)(?::([^:@/]+))?(?:@([^:@/]+))?", re.S)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE = re.compile(r"\.((nd)?jsonl?|[ct]sv|tab|txt|parquet|arrow|xlsx?|gz|zst|zip)$", re.I)
_HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def open_dataset(spec: str, columns: Sequence[str], *, held_out: bool) -> Rows | None:
    """Open a data set on the Hugging Face hub or in a folder, named as `NAME[:SUBSET][@SPLIT]`.

    Return None if `spec` names no data set, or if `held_out` and there is no split to choose.
    """
    name, subset, split = spec, None, None
    if not os.path.exists(os.path.expanduser(spec)) and (parts := _SPEC.fullmatch(spec)):
        name, subset, split = parts.groups()
    folder = Path(os.path.expanduser(name))
    local = bool(name) and os.path.isdir(folder)
    if not (local or _is_hub_name(name)) or (held_out and split):
        return None
    saved = local and any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json"))
    if local and not saved and not (folder / "README.md").exists():
        # `datasets` would take any files here, and read a CSV's 007 as 7.
        files = sorted(file.name for file in folder.iterdir() if _FILE.search(file.name))
        such_as = f", such as {folder / files[0]}" if files else ""
        raise UserError(f"{name} is a folder, and no saved data set. Give a file{such_as}")

    datasets = _import("datasets", f"reading {spec}")
    source = str(folder.absolute()) if local else name
    with _loading(spec, local):
        found = datasets.load_from_disk(source) if saved else datasets.load_dataset(source, subset)
    source += f":{subset}" if subset else ""
    if isinstance(found, dict):
        split = _choose_split(split, list(found), spec, held_out)
        found, source = found[split], f"{source}@{split}"
    elif split:
        raise UserError(f"{name} has no splits, so leave out @{split}")
    elif held_out:
        return None
    return from_object(found, columns, source, source)


def _is_hub_name(name: str) -> bool:
    """Return whether `name` is like OWNER/NAME. A mistyped path must not be sent to the hub."""
    like_a_path = _FILE.search(name) or os.path.isdir(name.partition("/")[0])
    return bool(_HUB_NAME.fullmatch(name)) and not like_a_path


def _choose_split(split: str | None, splits: list[str], spec: str, held_out: bool) -> str:
    usual = _HELD_OUT_SPLITS if held_out else ("train",)
    for candidate in [split] if split else usual:
        if candidate in splits:
            return candidate
    if len(splits) == 1 and not split and not held_out:
        return splits[0]
    raise UserError(
        f"{spec} has no split {split or usual[0]!r}. Add one of these to its name: "
        + ", ".join(f"@{name}" for name in splits)
    )


@contextmanager
def _loading(spec: str, local: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client, the builders and Arrow each have theirs
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        advice = ". Name a subset as NAME:SUBSET" if "config" in cause.lower() else ""
        what = spec if local else f"{spec}, which is no file here, from the Hugging Face hub"
        raise UserError(f"cannot load {what}: {cause:.400}{advice}") from error
