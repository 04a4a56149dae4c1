"""Reading a table's column as numbers, and refusing one that could be read in two ways."""

import math
import re
from collections.abc import Collection
from pathlib import Path

from ..console import UserError

_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
_LOCAL_NUMBER = re.compile(r"[-+]?\d[\d\s.,']*%?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_WITH_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?\d+,\d+([eE][-+]?\d+)?%?")


def parse_column(path: Path, title: str, cells: dict[int, str]) -> list[float] | None:
    """The column's numbers, or None if it is a column of text. A mixture of the two is a mistake.

    ``cells`` are by line number.
    """
    if _has_decimal_commas(cells.values()):
        cells = {number: cell.replace(",", ".") for number, cell in cells.items()}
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


def _has_decimal_commas(cells: Collection[str]) -> bool:
    """Whether no cell has a point, and some cell has a comma that cannot separate thousands, as in 0,91."""
    if any("." in cell for cell in cells):
        return False
    return any(
        _WITH_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell.replace(",", ".").rstrip("%")) for cell in cells
    )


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
