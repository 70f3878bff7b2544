"""Find the images of a data set in TRL's form, check them, and match them to their places."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from rl_engine.errors import UserError
from rl_engine.llm.data.cells import located, parse_literal
from rl_engine.llm.data.image_files import (
    MODE,
    Facts,
    ImageFile,
    begins_as_image,
    has_signature,
    is_base64,
    path_of,
)
from rl_engine.llm.data.messages import holds_media, image_columns
from rl_engine.llm.data.readers.protocol import Rows

MAX_IMAGES = 64
"""The most images in one row."""

_CHECKED_TOGETHER = 256
_THREADS = 8
_RARER_SUFFIX = re.compile(r"\.(avif|hei[cf]|jfif|jp2|jxl|p[bgpn]m|svg)$", re.I)
_NAMES_AN_IMAGE = re.compile(r"^data:image/|\S\.(png|jpe?g|gif|webp|bmp|tiff?|avif)(\?\S*)?$", re.I)
_IMAGE_WORD = re.compile("image|img|picture|photo|pixel|screenshot", re.I)
_LONGEST_NAME = 2048
_PROMPTS = ("prompt", "messages")


class RowImages:
    """The images of one row, in the order in which its prompt shows them. None is decoded yet."""

    def __init__(self, files: list[ImageFile], facts: tuple[Facts, ...]) -> None:
        self._files, self.facts = files, facts

    def __len__(self) -> int:
        return len(self._files)

    def first(self, count: int) -> "RowImages":
        return RowImages(self._files[:count], self.facts[:count])

    @property
    def key(self) -> str:
        """A hash of their content and their order."""
        return hashlib.sha256("".join(x.digest for x in self.facts).encode()).hexdigest()

    @property
    def names(self) -> list[str]:
        """The path of each, or the hash of one that has no file."""
        pairs = zip(self._files, self.facts, strict=True)
        return [str(x.source) if isinstance(x.source, Path) else y.digest for x, y in pairs]

    def read(self) -> list[Image.Image]:
        images = []
        for file, facts in zip(self._files, self.facts, strict=True):
            image, digest = file.read()
            if digest != facts.digest:
                raise UserError(f"{file} has changed since the run began. Restore it")
            images.append(image)
        return images


class ImageFinder:
    """Tells from a data set's rows whether it has images. `chats` names the columns of messages.

    A column named `image` may hold something else, such as the name of a container.

    Attributes:
        columns: those that surely hold images.
        possible: those whose text may turn out to name some.
    """

    def __init__(self, chats: tuple[str, ...]) -> None:
        self.chats, self._has_parts, self._has_places = chats, False, False
        self._named: dict[tuple[str, ...], list[str]] = {}
        self.columns: set[str] = set()
        self.possible: set[str] = set()

    @property
    def found(self) -> bool:
        return bool(self.columns) or self._has_parts

    def note(self, row: Mapping[str, Any], layout: tuple[str, ...]) -> None:
        """Look at a checked row, whose keys are `layout`."""
        if (named := self._named.get(layout)) is None:
            named = self._named[layout] = image_columns(layout)
        for column in named:
            if holds_media(cell := row[column]):
                self.columns.add(column)
            elif _listed(cell) and not isinstance(cell, int | float):
                self.possible.add(column)
        for name in self.chats:
            for message in chat if type(chat := row.get(name)) is list else ():
                if type(message["content"]) is list:
                    _check_place(name, message)
                    self._has_parts = True
                    self._has_places |= any("image" not in x for x in _image_parts([message]))

    def rename(self, aliases: Mapping[str, str]) -> None:
        """Give each column the one spelling that the data set keeps."""
        self.columns = {aliases.get(name, name) for name in self.columns}
        self.possible = {aliases.get(name, name) for name in self.possible}

    def look_closer(self, rows: Iterator[Mapping[str, Any]], folder: Path) -> None:
        """Count a possible column if a cell lists images as JSON, or names a file that is one."""
        while (doubtful := self.possible - self.columns) and (row := next(rows, None)):
            for column in doubtful:
                if any(_names_an_image(item, folder) for item in _listed(row[column])):
                    self.columns.add(column)

    def image_columns(self) -> set[str]:
        """Return the columns to take images from. Placeholders leave no doubt about any."""
        return self.columns or (self.possible if self._has_places else set())


class ImageIndex:
    """The checked images of a data set. It holds their hashes and sizes, and no pixels.

    Attributes:
        facts: for each row that has images, theirs.
        in_text: the rows with images whose prompt is plain text.
    """

    def __init__(
        self, rows: Rows, form: Callable[[Any], dict[str, Any]], finder: ImageFinder
    ) -> None:
        self._folder, self._in_file = folder_of(rows), rows.source is not None
        self._columns = finder.image_columns()
        self._chats = [name for name in _PROMPTS if name in finder.chats]
        self.facts: dict[int, tuple[Facts, ...]] = {}
        self.in_text: list[int] = []
        threads = min(_THREADS, os.cpu_count() or 1)
        known: dict[Any, Future[Facts]] = {}
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            ThreadPoolExecutor(threads) as pool,
        ):
            for start in range(0, len(rows), _CHECKED_TOGETHER):
                checks = {}
                for index in range(len(rows))[start : start + _CHECKED_TOGETHER]:
                    with located(rows.where(index)):
                        files = self._checked_files(index, given := rows[index], form(given))
                    checks[index] = [_check(file, pool, known) for file in files]
                for index in filter(checks.get, checks):
                    with located(rows.where(index)):
                        self.facts[index] = tuple(check.result() for check in checks[index])

    def hash(self) -> bytes:
        listed = [(index, [x.digest for x in facts]) for index, facts in self.facts.items()]
        return hashlib.sha256(repr(listed).encode()).digest()

    def of(self, index: int, row: Mapping[str, Any]) -> RowImages:
        return RowImages(self._files(row), self.facts.get(index, ()))

    def placed(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row with a part for each image. Unplaced ones open the first user's turn."""
        name, chat = self._chat(row)
        if not (count := len(self._cells(row))) or not chat or any(_image_parts(chat)):
            return dict(row)
        at = next(i for i, message in enumerate(chat) if message["role"] == "user")
        content = [*[{"type": "image"}] * count, {"type": "text", "text": chat[at]["content"]}]
        return {**row, name: [*chat[:at], {**chat[at], "content": content}, *chat[at + 1 :]]}

    def for_user(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row as rewards and environments get it, with images that they can open."""

        def opened(cell: Any) -> Any:
            return ImageFile(cell, self._folder).for_user(absolute=self._in_file)

        def shown(part: Mapping[str, Any]) -> Any:
            return {**part, "image": opened(part["image"])} if "image" in part else part

        result = dict(row)
        for name in self._columns & row.keys():
            if not _listed(row[name]):  # A table spells an empty cell as text.
                result[name] = [] if _is_list(_parsed(row[name])) else None
        if column := self._column(row):
            images = list(map(opened, _listed(row[column])))
            result[column] = images if _is_list(_parsed(row[column])) else images[0]
        for column, cell in result.items():  # `datasets` decodes its other columns of images too.
            if (
                isinstance(cell, dict)
                and cell.keys() - {MODE} == {"bytes", "path"}
                and cell["bytes"]
            ):
                result[column] = opened(cell)
        name, chat = self._chat(row)
        if chat:
            result[name] = [
                {**m, "content": [*map(shown, m["content"])]} if type(m["content"]) is list else m
                for m in chat
            ]
        return result

    def _chat(self, row: Mapping[str, Any]) -> tuple[str, list[Any]]:
        chats = ((name, row[name]) for name in self._chats if isinstance(row.get(name), list))
        return next(chats, ("", []))

    def _column(self, row: Mapping[str, Any]) -> str | None:
        """Return the column that holds the row's images. As in TRL, `images` comes first."""
        filled = [name for name in sorted(self._columns) if _listed(row.get(name))]
        return max(filled, key=lambda name: len(name.strip()), default=None)

    def _cells(self, row: Mapping[str, Any]) -> list[Any]:
        return _listed(row[column]) if (column := self._column(row)) else []

    def _files(self, row: Mapping[str, Any]) -> list[ImageFile]:
        cells, parts = self._cells(row), list(_image_parts(self._chat(row)[1]))
        if parts:
            order = _order([part.get("index") for part in parts if "image" not in part], len(cells))
            rest = iter([cells[i] for i in order])
            cells = [part["image"] if "image" in part else next(rest) for part in parts]
        if len(cells) > MAX_IMAGES:
            raise UserError(f"the row has {len(cells)} images, where the limit is {MAX_IMAGES}")
        return [ImageFile(cell, self._folder) for cell in cells]

    def _checked_files(self, index: int, given: Any, row: Mapping[str, Any]) -> list[ImageFile]:
        files, (_, chat) = self._files(row), self._chat(row)
        if files and not chat:
            if row.get("prompt") is None:
                raise UserError(
                    'a "text" is trained on from its start, so it cannot have images. Give '
                    '"prompt" and "completion", or "messages"'
                )
            self.in_text.append(index)
        elif files and not any(_image_parts(chat)) and not _takes_unplaced(given, chat):
            raise _miscount(len(files), 0)
        return files


def folder_of(rows: Rows) -> Path:
    """Return where relative paths start: at the data's file or folder, or at the working one."""
    if rows.source is not None:
        if os.path.isfile(rows.source):
            return Path(rows.source).parent
        if os.path.isdir(saved := re.sub(r"(:[^:@/]+)?(@[^:@/]+)?$", "", rows.source)):
            return Path(saved).absolute()
    return Path.cwd()


def unshown_columns(
    rows: Iterable[Mapping[str, Any]], columns: set[str], folder: Path
) -> list[str]:
    """Return those of `columns` in which one of these rows plainly holds or names an image."""
    found: set[str] = set()
    for row in rows:
        for column in columns - found:
            cell = row[column]
            if isinstance(cell, str) and len(cell) > _LONGEST_NAME:
                cell = cell[:_LONGEST_NAME]
            hinted = bool(_IMAGE_WORD.search(column))
            if any(_is_plainly_an_image(item, folder, hinted=hinted) for item in _few(cell)):
                found.add(column)
    return sorted(found)


def _few(cell: Any) -> list[Any]:
    """Return a few of a cell's items. A list that is spelt as text is cut after its last one."""
    if isinstance(cell, str):
        return [cell.strip().removesuffix("]").rstrip("\"' ")]
    if isinstance(cell, Mapping):
        return [cell.get(key) for key in ("bytes", "path", "url")]
    return [x for item in cell[:2] for x in _few(item)] if _is_list(cell) else [cell]


def _is_plainly_an_image(item: Any, folder: Path, *, hinted: bool) -> bool:
    """In a column whose name has `hinted` at images, any URL, image file or array counts too."""
    if isinstance(item, bytes):
        return has_signature(item)
    if not isinstance(item, str):
        return isinstance(item, Image.Image) or (hinted and getattr(item, "ndim", 0) > 1)
    if is_base64(item) or ("\n" not in item and _NAMES_AN_IMAGE.search(item)):
        return True
    return hinted and _names_an_image(item, folder)


def counted(images: int) -> str:
    return f"{images} image" if images == 1 else f"{images} images"


def _check(
    file: ImageFile, pool: ThreadPoolExecutor, known: dict[Any, Future[Facts]]
) -> Future[Facts]:
    """Start checking an image, unless that path or that object has been met before."""
    if isinstance(file.source, bytes):
        return pool.submit(file.check)
    key = (file.source, file.mode) if isinstance(file.source, Path) else id(file.source)
    if key not in known:
        known[key] = pool.submit(file.check)
    return known[key]


def _names_an_image(item: Any, folder: Path) -> bool:
    if not isinstance(item, str):
        return holds_media(item)
    if holds_media(name := item.strip()) or _RARER_SUFFIX.search(name) or is_base64(name):
        return True
    return begins_as_image(path_of(name, folder))


def _check_place(column: str, message: Mapping[str, Any]) -> None:
    if column not in _PROMPTS:
        raise UserError(f'"{column}" holds an image, but images can only be in the prompt')
    if message["role"] == "assistant":
        raise UserError("an assistant's message holds an image, but the model can only write text")


def _image_parts(chat: list[Any]) -> Iterator[Mapping[str, Any]]:
    for message in chat:
        if type(message["content"]) is list:
            yield from (part for part in message["content"] if part["type"] == "image")


def _takes_unplaced(given: Mapping[str, Any], chat: list[Any]) -> bool:
    """Return whether a user's message was given as plain text. Parts must place their images."""
    messages = (m for cell in given.values() if isinstance(cell, list) for m in cell)
    said = [m.get("content") for m in messages if isinstance(m, dict) and m.get("role") == "user"]
    if said:
        return any(isinstance(content, str) for content in said)
    return any(message["role"] == "user" for message in chat)


def _order(indices: list[int | None], images: int) -> list[int]:
    """Return which of a row's images each placeholder shows, given the `index` of each."""
    if all(index in (None, place) for place, index in enumerate(indices)):
        if len(indices) != images:
            raise _miscount(images, len(indices))
        return list(range(images))
    if set(indices) != set(range(images)):
        raise UserError(
            f'the row has {counted(images)}, but its placeholders have the "index" '
            f"{indices!r:.80}. Give each placeholder one, counting from 0 over the whole row and "
            "naming every image, or give none"
        )
    return [index for index in indices if index is not None]


def _miscount(images: int, places: int) -> UserError:
    return UserError(
        f'the row has {counted(images)}, but its messages have {places} {{"type": "image"}} '
        f"placeholder{'' if places == 1 else 's'}. The two counts must be equal"
    )


def _parsed(cell: Any) -> Any:
    """Parse a list or an object that a table holds as text."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        return cell if (parsed := parse_literal(cell)) is None else parsed
    return cell


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", None) == 1


def _listed(cell: Any) -> list[Any]:
    """Return the images in a cell, which holds one, several or none."""
    if _is_list(cell := _parsed(cell)):
        return list(cell)
    if isinstance(cell, Mapping):
        return [cell] if any(item is not None for item in cell.values()) else []
    if isinstance(cell, str):
        return [cell] if cell.strip() else []
    return [] if cell is None or (isinstance(cell, float) and cell != cell) else [cell]
