"""Reading a table of numbers with one row a model, such as task scores."""

import unicodedata
from pathlib import Path

import pandas as pd

from ..console import UserError, warn
from .numbers import parse_column
from .tables import read_rows, unescape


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
        elif (values := parse_column(path, title, cells_by_line)) is None:
            warn(f"{path}: column {title!r} holds no numbers and is left out.")
        else:
            columns[title] = values
    if not columns:
        raise UserError(f"{path} has no column of numbers beside {header[key]!r}.")
    return pd.DataFrame(columns, index=list(found))
