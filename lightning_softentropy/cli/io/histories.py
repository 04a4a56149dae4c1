"""Reading the monitor's history file, which may have been through a spreadsheet."""

from pathlib import Path

import pandas as pd

from ...analysis.report import DEFINITION
from ...functional.labels import ngram_order
from ...reporting.comparison import MEAN
from ..console import UserError
from .numbers import parse_column
from .tables import read_rows

_INDEX = ["step", "layer"]


def read_history(path: Path) -> pd.DataFrame:
    """A row of values for each step and layer, and for each step's mean over the layers."""
    table = _table(path)
    if "definition" in table:
        table = table[table.pop("definition") == DEFINITION]
    layers = table.index.get_level_values("layer")
    counted = table[layers != "0"] if (layers != "0").any() else table
    mean = counted.groupby("step").mean().mask(counted.isna().groupby("step").any())  # NaN if any layer is
    return pd.concat([mean.assign(layer=MEAN).set_index("layer", append=True), table])


def _table(path: Path) -> pd.DataFrame:
    header, _, stream = read_rows(path, ["step"], "the header step")
    rows, names = dict(stream), [_key(title) for title in header]
    if not rows or not {"layer", "entropy"} <= set(names):
        raise UserError(f"{path} is not as the monitor wrote it: it needs rows with a step, a layer and an entropy.")
    table = pd.DataFrame(index=list(rows))  # by line number
    for index, name in enumerate(names):
        cells = {number: row[index] for number, row in rows.items()}
        if name in table:
            raise UserError(f"{path} has two columns named {name!r}. Remove one.")
        if name in _INDEX:  # a spreadsheet may write 2 as 2.0, but 2.000 may be two thousand
            table[name] = pd.Series(cells).str.replace(r"^(\d+)[.,]00?$", r"\1", regex=True)
        elif name:
            table[name] = pd.Series(parse_column(path, name, cells), index=table.index, dtype=float)

    if (is_unplaced := ~table["step"].str.fullmatch("[0-9]{1,18}") | (table["layer"] == "")).any():
        raise UserError(
            f"{path}, line {is_unplaced.idxmax()} needs a whole number as its step, with no thousands separator, "
            "and a layer."
        )
    table = table.astype({"step": "int64"})
    if (is_repeat := table.duplicated(_INDEX)).any():
        raise UserError(f"{path}, line {is_repeat.idxmax()} repeats the step and layer of an earlier line.")
    return table.set_index(_INDEX)


def _key(title: str) -> str:
    """Undo a change of letter case. A label set of the user's own keeps the case that they gave it."""
    measure, slash, label_set = title.rpartition("/")
    is_own_set = slash and not ngram_order(label_set.lower()) and label_set.lower() not in ("residual", "entropy")
    return f"{measure.lower()}/{label_set}" if is_own_set else title.lower()
