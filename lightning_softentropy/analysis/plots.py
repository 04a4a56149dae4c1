"""Pictures of one measurement."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..functional.labels import input_ngrams


class Measured(Protocol):
    """What the pictures need of a Report."""

    summary: dict[str, float]
    layers: list[dict[str, float]]
    layer_stderr: list[dict[str, float]]
    layer_names: list[str]

    def table(self) -> Any: ...


def literal(text: str) -> str:
    """Keep a user's text from being read as mathtext, or from hiding in a legend."""
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def paired_orders(names: Iterable[str]) -> list[str]:
    """Return the n-gram sets that were measured together with their ``next_`` set."""
    names = list(names)
    return [name for name in input_ngrams(names) if f"next_{name}" in names]


def planes(orders: list[str], tracks: Mapping[str, Callable[[str], Any]], title: str) -> Figure:
    """Draw each track through the information plane of each order, with a ring around its start."""
    if not orders:
        raise ValueError('The information plane needs both sides of an n-gram, as in labels=["token", "next_token"].')
    figure = Figure(figsize=(3.6 * len(orders) + 1.6, 3.8 + 0.12 * len(tracks)), dpi=100, layout="constrained")
    for axes, order in zip(figure.subplots(1, len(orders), squeeze=False)[0], orders, strict=True):
        for name, values in tracks.items():
            x, y = values(f"information/{order}"), values(f"information/next_{order}")
            (line,) = axes.plot(x, y, "o-", markersize=3, linewidth=1, label=literal(name))
            axes.plot(x[0], y[0], "o", markersize=9, fillstyle="none", color=line.get_color())
        axes.axline((0, 0), slope=1, color="grey", linestyle=":", linewidth=1)
        axes.set(xlabel=f"information: {order}", ylabel=f"information: next {order}")
    figure.suptitle(f"{title}\ndotted: optimality 1", fontsize=11)
    _legend(figure, tracks)
    return figure


def information_plane(reports: Mapping[str, Measured]) -> Figure:
    """Draw each named model's layers in the plane of input against next n-gram information."""
    keys = next(iter(reports.values())).summary
    orders = paired_orders(key.removeprefix("information/") for key in keys if key.startswith("information/"))
    tracks = {name: report.table().to_dict("list").__getitem__ for name, report in reports.items()}
    return planes(orders, tracks, "Adjusted values, from the first layer (ring) to the last")


def layer_profiles(reports: Mapping[str, Measured]) -> Figure:
    """Draw each named model's entropy and shares against its layers, with standard errors."""
    first = next(iter(reports.values()))
    keys = ["entropy", *(key for key in first.summary if key.startswith("share/") and "/next_" not in key)]
    columns = min(len(keys), 3)
    rows = -(-len(keys) // columns)
    figure = Figure(figsize=(3.7 * columns, 2.9 * rows + 0.8), dpi=100, layout="constrained")
    for index, key in enumerate(keys):
        axes = figure.add_subplot(rows, columns, index + 1, title=literal(key), xlabel="layer")
        for name, report in reports.items():
            numbered = all(layer.isdigit() for layer in report.layer_names)
            places = [int(layer) if numbered else slot for slot, layer in enumerate(report.layer_names)]
            values, errors = ([layer[key] for layer in table] for table in (report.layers, report.layer_stderr))
            axes.errorbar(places, values, np.nan_to_num(errors), marker="o", markersize=3, label=literal(name))
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, 0), max(high, 0.05))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.suptitle("Adjusted values of whole layers, with standard errors", fontsize=11)
    _legend(figure, reports)
    return figure


def _legend(figure: Figure, names: Mapping[str, Any]) -> None:
    if any(names):
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
