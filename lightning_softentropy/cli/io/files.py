"""Opening a file that may be compressed, and reading it as UTF-8 text."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ..console import UserError, first_line

LONGEST_RECORD = 100_000_000  # characters. A row or a JSON value is parsed whole, so it has to fit in memory.
_CHUNK = 65_536  # characters
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # what the error handler "surrogateescape" puts in place of one
_SAVE_AS_UTF8 = "Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8')."


def _open_with_arrow(codec: str, path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression=codec)


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(_open_with_arrow, "zstd"),
    ".zstd": partial(_open_with_arrow, "zstd"),
    ".lz4": partial(_open_with_arrow, "lz4"),
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _DECOMPRESSORS


def format_suffix(path: Path) -> str:
    """The extension that tells the format, such as ``.jsonl`` for ``a.JSONL.gz``."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file, and decompress it as its extension says."""
    if not is_compressed(path):
        with path.open("rb") as file:
            yield file
        return
    try:
        with _DECOMPRESSORS[path.suffix.lower()](path) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read as a {path.suffix} file: {first_line(error)}") from None


def read_chunks(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, whatever its line ends. A long line comes in parts, of which the last has its end."""
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding="utf-8-sig", errors="surrogateescape") as file:
        number = 1
        while chunk := file.readline(_CHUNK):
            if number == 1 and "\0" in chunk:  # UTF-16 without its mark is also valid UTF-8
                raise UserError(
                    f"{path}, line 1 is not UTF-8 text: it has a zero byte, as UTF-16 and archives do. {_SAVE_AS_UTF8}"
                )
            if bad := _BAD_BYTE.search(chunk):
                raise UserError(
                    f"{path}, line {number} is not UTF-8 text: it has the byte {ord(bad[0]) - 0xDC00:#x} after "
                    f"{chunk[: bad.start()][-20:]!r}. {_SAVE_AS_UTF8}"
                )
            yield chunk
            number += chunk.endswith("\n")


def whole_lines(chunks: Iterator[str], path: Path) -> Iterator[str]:
    """Join the parts of long lines, for the formats whose parsers need a whole record."""
    parts: list[str] = []
    number = 1
    for chunk in chunks:
        parts.append(chunk)
        if len(parts) > 1 and sum(map(len, parts)) > LONGEST_RECORD:
            raise too_long(f"{path}, line {number}")
        if chunk.endswith("\n"):
            yield "".join(parts)
            parts, number = [], number + 1
    if parts:
        yield "".join(parts)


def read_lines(path: Path) -> Iterator[str]:
    return whole_lines(read_chunks(path), path)


def too_long(place: object) -> UserError:
    return UserError(
        f"{place} is longer than {LONGEST_RECORD:,} characters, which is the most that is parsed at once. "
        "Save it with one record on each line, or as plain text, which has no such limit."
    )
