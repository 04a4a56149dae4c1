"""Reading CSV files as people save them, and writing ones that are safe to open in a spreadsheet."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from .console import UserError, quoted, warn

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_HEADER_SEARCH_LINES = 30
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_LOCAL_NUMBER = re.compile(r"[-+]?\d[\d\s.,']*%?")
_FORMULA_START = r"(?='*[=+\-@\t\r])"


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, whatever its line ends."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from None


def find_column(names: Sequence[str], wanted: Sequence[str]) -> int | None:
    """Where the first of ``wanted`` stands in ``names``, ignoring letter case and surrounding spaces."""
    folded = [name.strip().casefold() for name in names]
    return next((folded.index(key) for name in wanted if (key := name.strip().casefold()) in folded), None)


def missing_column(source: object, names: Sequence[str], wanted: Sequence[str], option: str) -> UserError:
    return UserError(f"{source} has no column {wanted[0]!r}; it has {quoted(names)}. Name the right one with {option}.")


def read_rows(path: Path, wanted: Sequence[str], option: str) -> tuple[list[str], int, Iterator[tuple[int, list[str]]]]:
    """Open a table whose header is the first line that holds a ``wanted`` column, which ``option`` lets users name.

    Returns:
        The header, the wanted column's index, and a stream of (line number, cells) without the empty rows.
    """
    csv.field_size_limit(2**31 - 1)
    lines = read_lines(path)
    top = list(islice(lines, _HEADER_SEARCH_LINES))
    widest: list[str] = []
    for number, line in enumerate(top, start=1):
        if line.startswith("```"):
            raise UserError(f"{path}, line {number}: remove the code fence (```) around the table.")
        splits = {sep: next(csv.reader([line], delimiter=sep, skipinitialspace=True), []) for sep in _SEPARATORS}
        for separator, cells in sorted(splits.items(), key=lambda split: -len(split[1])):
            header = [_unescape(cell.strip()) for cell in cells]
            if (column := find_column(header, wanted)) is not None:
                # In a table of one column, a comma is part of the text.
                separator = separator if len(header) > 1 else _NO_SEPARATOR
                return header, column, _cells(path, chain(top[number:], lines), separator, len(header), number)
            if number == 1 or not widest:
                widest = max(widest, [name for name in header if name], key=len)
    if not widest:
        raise UserError(f"{path} is empty.")
    raise missing_column(path, widest, wanted, option)


def _cells(path: Path, lines: Iterator[str], separator: str, width: int, start: int) -> Iterator[tuple[int, list[str]]]:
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


def read_numbers(path: Path, model_column: str = "model") -> pd.DataFrame:
    """A table of one row a model, as floats indexed by model name. Whatever is left out is named in a warning."""
    header, key, rows = read_rows(path, [model_column], "--model-column")
    found: dict[str, tuple[int, list[str]]] = {}
    for number, cells in rows:
        name = unicodedata.normalize("NFC", _unescape(cells[key])).rstrip("/")
        if not name:
            warn(f"{path}, line {number} has no model name and is left out.")
        elif name in found:
            raise UserError(
                f"{path}: {name!r} is on lines {found[name][0]} and {number}. "
                "Give one row a model and one column a task, and average repeated runs."
            )
        else:
            found[name] = number, cells
    if not found:
        raise UserError(f"{path} has a header but no rows.")

    columns: dict[str, list[float]] = {}
    for index, title in enumerate(header):
        cells_by_line = {number: cells[index] for number, cells in found.values()}
        if index == key or not (title or any(cells_by_line.values())):
            continue
        if not title:
            warn(f"{path}: column {index + 1} has no name and is left out.")
        elif title in columns:
            raise UserError(f"{path} has two columns named {title!r}. Rename one.")
        elif (values := _parse_column(path, title, cells_by_line)) is None:
            warn(f"{path}: column {title!r} holds no numbers and is left out.")
        else:
            columns[title] = values
    if not columns:
        raise UserError(f"{path} has no column of numbers beside {header[key]!r}.")
    return pd.DataFrame(columns, index=list(found))


def _parse_column(path: Path, title: str, cells: dict[int, str]) -> list[float] | None:
    """The column's numbers, or None if it is a column of text. A mixture of the two is a mistake."""
    values = {number: _parse_number(cell) for number, cell in cells.items()}
    has_numbers = any(value is not None and not math.isnan(value) for value in values.values())
    if not has_numbers and not any(_LOCAL_NUMBER.fullmatch(cell) for cell in cells.values()):
        return None
    for number, value in values.items():
        if value is None:
            raise UserError(
                f"{path}, line {number}, column {title!r}: {cells[number]!r} is not a finite number. "
                "Write it like 1234.5, with a decimal point and no thousands separator, or leave the cell empty."
            )
    return [value for value in values.values() if value is not None]


def _parse_number(cell: str) -> float | None:
    if cell.casefold() in _MISSING:
        return math.nan
    try:
        value = float(cell.removesuffix("%").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    if not math.isfinite(value):
        return None
    return value / 100 if cell.endswith("%") else value


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table without its index. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = table.rename(columns=_escape)
    for name in safe.select_dtypes(exclude="number"):
        safe[name] = safe[name].map(_escape)
    write_text(safe.to_csv(index=False, lineterminator="\n"), path)


def write_text(text: str, path: Path) -> None:
    """Replace a file in one step, so that an interrupted command leaves the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    partial.replace(path)


def _escape(value: object) -> object:
    return re.sub("^" + _FORMULA_START, "'", value) if isinstance(value, str) else value


def _unescape(text: str) -> str:
    return re.sub("^'" + _FORMULA_START, "", text)
