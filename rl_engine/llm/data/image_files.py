"""Read one image from a file, from bytes or from memory, as a person would see it."""

import base64
import hashlib
import io
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from rl_engine.errors import UserError

MAX_PIXELS = 60_000_000
MAX_BYTES = 128 << 20
MODE = "decode_as"
"""The key under which a stored image has the `mode` of its `datasets` feature."""
# Pillow reads more, but some of the others run another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_URL = re.compile(r"\s*(data:|[a-z][a-z0-9+.-]+://)", re.I)
_BASE64 = re.compile(r"""\s*(?:b['"])?([A-Za-z0-9+/_-]{48})""")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Facts(NamedTuple):
    """What is remembered of an image that has been checked. Its size is the upright one."""

    digest: str
    height: int
    width: int


class ImageFile:
    """An image as a cell of the data gives it. A relative path starts from `folder`.

    Attributes:
        source: a path, the bytes of a file, or a PIL image.
        mode: the Pillow mode that a file is converted to before anything else, or None.
    """

    def __init__(self, cell: Any, folder: Path) -> None:
        self._cell = value = cell
        self.mode: str | None = cell.get(MODE) if isinstance(cell, Mapping) else None
        if isinstance(cell, Mapping):  # `datasets` stores an image as its bytes and its path.
            value = cell.get("bytes") or cell.get("path") or cell.get("url") or cell
        if isinstance(value, str) and _URL.match(value):
            raise UserError(
                f"the image {value!r:.80} is a URL, and none is ever opened. Save the image, and "
                "give its path"
            )
        if isinstance(value, str) and is_base64(value) and not os.path.exists(folder / value):
            raise UserError(
                f"the image {value!r:.30} is base64 text, which is not read. Give its decoded "
                "bytes, or save it and give its path"
            )
        if isinstance(value, str | os.PathLike):
            value = path_of(value, folder)
        elif not isinstance(value, bytes | Image.Image):
            raise UserError(
                'an image must be a path, a PIL image, or an object with "bytes" or "path"; got '
                f"{cell!r:.60}"
            )
        self.source: Path | bytes | Image.Image = value

    def __str__(self) -> str:
        return f"the image {self.source}" if isinstance(self.source, Path) else "the image"

    def check(self) -> Facts:
        """Decode the image to its end, as cheaply as its format allows, and keep no pixels."""
        if isinstance(self.source, Image.Image) or self.mode:
            image, digest = self.read()
            return Facts(digest, image.height, image.width)
        with self._naming_faults():
            content = self._content()
            self._open(content).verify()  # Decoding ignores a PNG's checksums.
            image = self._open(content)
            size = image.size
            is_reduced = image.draft(None, (1, 1))  # A JPEG then decodes at an eighth of its size.
            image.load()
            width, height = size if is_reduced else image.size
            if _orientation(image) in (5, 6, 7, 8):
                width, height = height, width
        return Facts(hashlib.sha256(content).hexdigest(), height, width)

    def read(self) -> tuple[Image.Image, str]:
        """Return the image upright and in RGB, and the hash of its content."""
        with self._naming_faults():
            if isinstance(self.source, Image.Image):
                image = _as_seen(self._within_limits(self.source))
                content = f"{image.size}".encode() + image.tobytes()
            else:
                image = self._open(content := self._content())
                if self.mode:
                    self._open(content).verify()
                    image, content = self._decoded(image), self.mode.encode() + content
                image = _as_seen(image)
        return image, hashlib.sha256(content).hexdigest()

    def for_user(self, *, absolute: bool) -> Any:
        """Return what a reward gets: a path as it was given or made `absolute`, or a PIL image."""
        if isinstance(self._cell, str | os.PathLike):
            return str(self.source) if absolute else self._cell
        with self._naming_faults():
            if isinstance(self.source, Image.Image):
                return self.source.copy()
            return self._decoded(self._open(self._content()))

    def _decoded(self, image: Image.Image) -> Image.Image:
        """Return an opened file as `datasets` gives it."""
        image = ImageOps.exif_transpose(image)
        return image.convert(self.mode) if self.mode not in (None, image.mode) else image

    def _content(self) -> bytes:
        source = self.source
        assert not isinstance(source, Image.Image)
        if isinstance(source, Path) and not source.is_file():
            raise UserError(f"{self} {'is not a file' if source.exists() else 'does not exist'}")
        if (size := source.stat().st_size if isinstance(source, Path) else len(source)) > MAX_BYTES:
            raise UserError(f"{self} is too large, {size:,} bytes where the limit is {MAX_BYTES:,}")
        return source.read_bytes() if isinstance(source, Path) else source

    def _open(self, content: bytes) -> Image.Image:
        return self._within_limits(Image.open(io.BytesIO(content), formats=_known_formats()))

    def _within_limits(self, image: Image.Image) -> Image.Image:
        if not image.width or not image.height:
            raise UserError(f"{self} has no pixels")
        if image.width * image.height > MAX_PIXELS:
            raise self._too_large(f"{image.width} by {image.height} pixels")
        return image

    def _too_large(self, size: str) -> UserError:
        return UserError(
            f"{self} is too large, {size} where the limit is {MAX_PIXELS:,} pixels. Scale it down"
        )

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise self._too_large(f"over {Image.MAX_IMAGE_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            formats = ", ".join(_known_formats())
            raise UserError(f"{self} is damaged, or in none of the formats {formats}") from None
        except Exception as error:  # each decoder has its own
            if isinstance(error, OSError) and error.strerror:
                raise UserError(f"cannot read {self}: {error.strerror}") from None
            raise UserError(f"{self} is damaged or cut short: {error!s:.200}") from None


def path_of(name: str | os.PathLike[str], folder: Path) -> Path:
    """Return the file that a cell names. macOS and Linux may spell its accents in other ways."""
    name = os.path.expanduser(os.fspath(name).strip())
    if name.isascii():
        return folder / name
    spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
    return folder / next((x for x in spellings if os.path.exists(folder / x)), name)


def begins_as_image(path: Path) -> bool:
    """Return whether there is a file at `path`, and it has the header of an image."""
    try:
        if path.is_file():
            Image.open(path, formats=_known_formats()).close()
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        pass
    return False


def has_signature(content: bytes) -> bool:
    """Return whether `content` starts as a file in one of the formats does."""
    tests = (Image.OPEN[name][1] for name in _known_formats())
    return len(content) > 16 and any(accepts and accepts(content[:16]) for accepts in tests)


def is_base64(text: str) -> bool:
    """Return whether `text` starts as an image's file does in base64."""
    start = _BASE64.match(text)
    return start is not None and has_signature(base64.urlsafe_b64decode(start[1]))


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _orientation(image: Image.Image) -> Any:
    return image.getexif().get(ExifTags.Base.Orientation)


def _as_seen(image: Image.Image) -> Image.Image:
    """Return a copy that is upright and in 8-bit RGB, with white behind what is transparent."""
    image.load()
    turn = _TURNS.get(_orientation(image))
    if image.mode[0] in "IF":
        image = _in_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # A processor would turn it a second time.
    return image if turn is None else image.transpose(turn)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey to 8 bits, where Pillow would clip it.

    32-bit integers and floats declare no range, so theirs is the first usual one that holds them.
    """
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    ranges = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
    white = next((top for top in ranges if values.max() <= top), 65535)
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if (hidden := image.info.get("transparency")) is not None:
        grey[values == hidden] = 255
    return Image.fromarray(grey)
