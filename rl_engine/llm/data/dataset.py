"""Load and check a data set in TRL's forms, from a file, the hub, memory or a built-in task."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.cells import folded, spellings
from rl_engine.llm.data.images import ImageFinder, ImageIndex, folder_of, unshown_columns
from rl_engine.llm.data.readers.detect import open_held_out, open_rows
from rl_engine.llm.data.readers.protocol import MemoryRows, Rows
from rl_engine.llm.data.rows import Kind, RowForm
from rl_engine.llm.data.tasks import TASKS

_ROWS_SAMPLED = 16


class PromptSet:
    """Checked rows of one kind. Make one with `load_prompts`.

    Attributes:
        columns: every row's keys, in the order first seen.
        fingerprint: a hash of the rows, their order and their images, the same in every process.
        images: the rows' checked images, or None if they have none.
        source: what `load_prompts` would need in another process: an absolute path, the name of a
            data set or a task, or None for rows that live only in memory.
    """

    def __init__(self, rows: Rows, form: RowForm, source: str | None) -> None:
        self.source = source
        self._rows, self._form = rows, form
        layouts: dict[tuple[str, ...], None] = {}
        digest = hashlib.sha256()
        self._finder = ImageFinder(form.outputs)
        self.images: ImageIndex | None = None
        for index, row in rows.scan(digest.update):
            try:
                layouts[layout := tuple(row := form(row))] = None
                self._finder.note(row, layout)
            except UserError as error:
                raise UserError(f"{rows.where(index)}: {error}") from None
        if not len(rows):
            raise UserError(f"{rows.name} holds no prompts")
        columns = dict.fromkeys(column for layout in layouts for column in layout)
        self._aliases = _column_aliases(columns, layouts)
        self.columns = tuple(column for column in columns if column not in self._aliases)
        self.fingerprint = digest.hexdigest()
        self._finder.rename(self._aliases)
        if self._finder.found:
            self.look_for_images()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a fresh copy of a row, with None for the columns that only other rows have."""
        return self._with_all_columns(self._rows[index])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def where(self, index: int) -> str:
        """Say where the user can find a row, as in "train.jsonl line 7"."""
        return self._rows.where(index)

    @property
    def doubtful_columns(self) -> set[str]:
        """The columns that are named like those of images, and hold text not known to name any."""
        return set() if self.images else self._finder.possible

    def unshown_columns(self) -> list[str]:
        """Return the columns of other names that plainly hold images, if the data shows none.

        Only the first rows are looked at, and as many from all over the data.
        """
        others = {*self.columns} - {*self._form.outputs, *self._form.columns}
        others -= self._finder.possible
        if self.images or not others:
            return []
        every = range(len(self))
        sampled = {*every[:_ROWS_SAMPLED], *every[:: -(len(self) // _ROWS_SAMPLED + 1)]}
        return unshown_columns((self[i] for i in sampled), others, folder_of(self._rows))

    def look_for_images(self) -> None:
        """Check the images, taking doubtful text in an `image` column for some if it names any.

        Loading does this if it has met an image. Otherwise it is only for a model that takes them.
        """
        if self.images is not None:
            return
        self._finder.look_closer(iter(self), folder_of(self._rows))
        if not self._finder.found:
            return
        images = ImageIndex(self._rows, self._with_all_columns, self._finder)
        if images.facts:
            self.images = images
            self.fingerprint = hashlib.sha256(self.fingerprint.encode() + images.hash()).hexdigest()

    def _with_all_columns(self, given: Any) -> dict[str, Any]:
        row = self._form(given)
        for column in self._aliases.keys() & row.keys():
            row[self._aliases[column]] = row[column]
        return {column: row.get(column) for column in self.columns}


def _column_aliases(columns: Iterable[str], layouts: Collection[tuple[str, ...]]) -> dict[str, str]:
    """Map each other spelling of a column, such as `Answer` for `answer`, to the one that is kept.

    Two spellings are two columns if any row has both.
    """
    names: dict[str, str] = {}
    for group in spellings(columns):
        if all(sum(name in layout for name in group) < 2 for layout in layouts):
            kept = folded(group[0]) if folded(group[0]) in group else group[0]
            names |= {name: kept for name in group if name != kept}
    return names


def load_prompts(
    data: Any, config: TrainerConfig | None = None, kind: Kind = "prompts"
) -> PromptSet:
    """Load a file, a data set or its name, a built-in task's name or a list of dicts.

    `config` gives `prompt_column`, `chat` and `system_prompt`. By `kind`, each row has:

    - "prompts": a `prompt`, as text or as messages.
    - "completions": `prompt` and `completion`, both text or both messages; `messages`; or `text`.
    - "preferences": `prompt`, `chosen` and `rejected`, all text or all messages.

    A row may also have `images`, or one `image`. Each is decoded once here, as a check.
    """
    form = RowForm(config, kind)
    if isinstance(data, PromptSet):
        same = config is None or data._form.settings == form.settings
        return data if same else PromptSet(data._rows, form, data.source)
    if isinstance(data, str) and data in TASKS:
        return PromptSet(MemoryRows(TASKS[data].train(), data), form, data)
    if (rows := open_rows(data, form.columns)) is None:
        raise UserError(
            f"there is no data file {os.fspath(data)}. Give a JSON Lines, JSON, CSV, TSV, "
            "Parquet or .txt file, a data set on the hub as OWNER/NAME, or a built-in task "
            f"({', '.join(TASKS)})"
        )
    return PromptSet(rows, form, rows.source)


def load_eval_prompts(
    data: Any, config: TrainerConfig | None = None, kind: Kind = "prompts"
) -> PromptSet | None:
    """Load the held-out split of a built-in task, or of a data set named without a split.

    Return None for any other data.
    """
    form = RowForm(config, kind)
    name = data.source if isinstance(data, PromptSet) else data
    if isinstance(name, str) and name in TASKS:
        return PromptSet(MemoryRows(TASKS[name].held_out(), f"{name} (held out)"), form, None)
    named = isinstance(data, (str, os.PathLike))
    rows = open_held_out(os.fspath(data), form.columns) if named else None
    return None if rows is None else PromptSet(rows, form, rows.source)
