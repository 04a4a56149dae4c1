"""Reading CSV files as people save them, and marking text that a spreadsheet would run as a formula."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path

from ..console import UserError, quoted
from .files import LONGEST_RECORD, read_lines

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEADER_SEARCH_LINES = 30
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_FORMULA_START = r"(?='*[=+\-@\t\r])"


class NoSuchTable(UserError):
    """The file is empty, or lacks the column that was asked for."""


def find_column(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    """Where the first of ``wanted`` stands in ``names``, ignoring letter case and surrounding spaces."""
    folded = [name.strip().casefold() for name in names]
    return next((folded.index(key) for name in wanted if (key := name.strip().casefold()) in folded), None)


def missing_column(source: object, names: Sequence[str], wanted: Sequence[str], option: str) -> NoSuchTable:
    return NoSuchTable(
        f"{source} has no column {wanted[0]!r}; it has {quoted(names)}. Name the right one with {option}."
    )


def read_rows(
    path: Path, wanted: Sequence[str], option: str, *, free_text: bool = False
) -> tuple[list[str], int, Iterator[tuple[int, list[str]]]]:
    """Open a table whose header is the first line that holds a ``wanted`` column, which ``option`` lets users name.

    In ``free_text`` any cell may hold that name by chance, so nothing above the header may look like a header too.

    Returns:
        The header, the wanted column's index, and a stream of (line number, cells) without the empty rows.
    """
    csv.field_size_limit(LONGEST_RECORD)
    lines = read_lines(path)
    top = list(islice(lines, _HEADER_SEARCH_LINES))
    widest: list[str] = []
    for number, line in enumerate(top, start=1):
        if line.startswith("```"):
            raise UserError(f"{path}, line {number}: remove the code fence (```) around the table.")
        splits = {sep: _split(line, sep) for sep in _SEPARATORS}
        for separator, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            header = [unescape(cell.strip()) for cell in cells]
            if (column := find_column(header, wanted)) is not None:
                if free_text:
                    above = [_split(earlier, separator) for earlier in top[: number - 1]]
                    _check_no_header_above(path, above, header, column, option)
                # In a table of one column, a comma is part of the text.
                separator = separator if len(header) > 1 else _NO_SEPARATOR
                return header, column, _cells(path, chain(top[number:], lines), separator, len(header), number)
            if number == 1 or not widest:
                widest = max(widest, [name for name in header if name], key=len)
    if not widest:
        raise NoSuchTable(f"{path} is empty.")
    raise missing_column(path, widest, wanted, option)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _check_no_header_above(path: Path, above: list[list[str]], header: list[str], column: int, option: str) -> None:
    for number, row in enumerate(above, start=1):
        if sum(map(bool, row)) >= max(sum(map(bool, header)), 2):
            raise UserError(
                f"{path} has no column {header[column]!r} on line {number}, which has {quoted(row)}. "
                f"Name the right one with {option} or, if line {len(above) + 1} is the header, delete those above."
            )


def _with_literal_quotes(lines: Iterable[str], width: int) -> Iterator[str]:
    """Many tab-separated files quote nothing, so a quote that opens a cell there may be part of its text.

    It is, if it does not enclose the cell and the line is a whole record. A record of several lines shares its tabs
    among them, so a line is whole if it and both its neighbours have all their cells.
    """
    before = True
    for line, following in pairwise(chain(lines, ["\t" * (width - 1)])):
        full = line.count("\t") == width - 1
        if '"' in line and before and full and following.count("\t") == width - 1:
            cells = [cell.strip() for cell in line.split("\t")]
            line = "\t".join(c if _QUOTED.fullmatch(c) else '"' + c.replace('"', '""') + '"' for c in cells) + "\n"
        before = full
        yield line


def _cells(path: Path, lines: Iterator[str], separator: str, width: int, start: int) -> Iterator[tuple[int, list[str]]]:
    lines = _with_literal_quotes(lines, width) if separator == "\t" else lines
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = start + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                raise UserError(
                    f"{path}, line {number}: {len(cells)} fields under a header of {width}. "
                    f"Put quotes around values that contain {separator!r}."
                )
            if any(cells):
                yield number, cells[:width] + [""] * (width - len(cells))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}. Quote the whole value and double the quotes in it.") from None


def escape(value: object) -> object:
    return re.sub("^" + _FORMULA_START, "'", value) if isinstance(value, str) else value


def unescape(text: str) -> str:
    """Remove the apostrophe that :func:`escape` puts before a formula."""
    return re.sub("^'" + _FORMULA_START, "", text)
