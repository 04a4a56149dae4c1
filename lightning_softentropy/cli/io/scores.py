"""Reading a table of numbers with one row a model, such as task scores."""

import math
import re
import unicodedata
from pathlib import Path

import pandas as pd

from ..console import UserError, warn
from .tables import read_rows, unescape

_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_LOCAL_NUMBER = re.compile(r"[-+]?\d[\d\s.,']*%?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


def read_numbers(path: Path, model_column: str = "model") -> pd.DataFrame:
    """A table of one row a model, as floats indexed by model name. Whatever is left out is named in a warning."""
    header, key, rows = read_rows(path, [model_column], "--model-column")
    found: dict[str, tuple[int, list[str]]] = {}
    for number, cells in rows:
        name = unicodedata.normalize("NFC", unescape(cells[key])).rstrip("/")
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
    _check_one_form(
        path, title, cells, {number: value for number, value in values.items() if value and not math.isnan(value)}
    )
    return [value for value in values.values() if value is not None]


def _check_one_form(path: Path, title: str, cells: dict[int, str], nonzero: dict[int, float]) -> None:
    """Refuse a column whose order depends on how it is read."""
    percent = [number for number in nonzero if cells[number].endswith("%")]
    bare = [number for number, value in nonzero.items() if abs(value) > 1 and not cells[number].endswith("%")]
    if percent and bare:
        raise UserError(
            f"{path}, column {title!r}: line {percent[0]} has {cells[percent[0]]!r} and line {bare[0]} has "
            f"{cells[bare[0]]!r}. Put % on all the numbers, or on none."
        )
    dotted = [number for number in nonzero if "." in cells[number]]
    hundreds = any(re.fullmatch(r"[-+]?[1-9]\d\d", cell) for cell in cells.values())
    if dotted and hundreds and all(_THOUSANDS.fullmatch(cells[number]) for number in dotted):
        raise UserError(
            f"{path}, line {dotted[0]}, column {title!r}: the point in {cells[dotted[0]]!r} may separate thousands. "
            "Remove it if so, or else write every number of the column with a decimal point."
        )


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
