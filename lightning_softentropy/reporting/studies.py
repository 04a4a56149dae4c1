"""The figures of the paper's three studies: structure over training, against model size, and against task scores."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from ..analysis.plots import literal
from ..functional.labels import ngram_order
from .figures import COLORS
from .statistics import spearman

_RHO = "\N{GREEK SMALL LETTER RHO}"
_MARKERS = "os^Dv<>PX"
_OTHER_COLORS = ("tab:purple", "tab:brown", "tab:pink", "tab:olive", "tab:cyan")
_MOST_TICKS = 7


def curves_figure(
    curves: pd.DataFrame, trends: pd.DataFrame, *, plugin: bool = False, peak: int | None = None
) -> Figure:
    """The paper's figure 2, from the tables of ``mean_curves`` and ``curve_trends``, with any peak's step."""
    prefix = "plugin/" if plugin else ""
    measures = ("disentanglement", "share", "regularity", "variation", "entropy")
    panels = [(measure, lines, True) for measure in measures if (lines := _lines(trends.index, prefix, measure))]
    # A logarithmic axis hides how much of a run comes after the peak, so the first panel is also drawn without one.
    panels += [(f"{measure}, linear steps", lines, False) for measure, lines, _ in panels[:1]]
    figure, axes = grid(len(panels), columns=3)
    for ax, (title, lines, logarithmic) in zip(axes, panels, strict=True):
        for key, (name, color) in lines.items():
            curve = curves[curves["key"] == key].sort_values("step")
            ax.plot(curve["step"], curve["mean"], color=color, label=_with_rho(name, trends.at[key, "rho"]))
            ax.fill_between(curve["step"], curve["low"], curve["high"], color=color, alpha=0.2, linewidth=0)
            if key == f"{prefix}disentanglement/token" and peak is not None:
                ax.plot(peak, trends.at[key, "peak"], "v", color=color, zorder=3)
        means = curves.loc[curves["key"].isin(lines), "mean"]
        low, high = ax.get_ylim()  # the bands of two runs can be many times the whole range
        ax.set_ylim(max(low, min(means.min(), 0) - 0.05), min(high, max(means.max(), 1) + 0.05))
        if logarithmic:
            step_axis(ax)
        ax.set(xlabel="step", xlim=(curves["step"].min(), curves["step"].max()))
        _heading(ax, title, ax.get_legend_handles_labels()[0])
    runs = curves["runs"].max()
    figure.suptitle(f"{_form(plugin)} values: " + (f"mean of {runs} runs, 95% bands" if runs > 1 else "one run"))
    return figure


def scaling_figure(
    models: pd.DataFrame, summary: pd.DataFrame, stderr: pd.DataFrame, axis: str, *, plugin: bool = False
) -> Figure:
    """The paper's figures 3 and 4: shares, disentanglement and entropy against the column ``axis`` of ``models``.

    All three tables have a row a model. Lines join the models of one ``family``, or against step, of one ``run``.
    """
    models = models.dropna(subset=axis).astype({axis: float}).sort_values(axis, kind="stable")
    series = dict(list(models.groupby("run" if axis == "step" else "family", sort=False)[axis]))
    markers = {name: _MARKERS[index % len(_MARKERS)] for index, name in enumerate(series)}
    views = {"layers": ""} | ({"subspaces": "subspace/"} if "subspace/entropy" in summary else {})
    panels = [
        (f"{measure}, {view}", _lines(summary.columns, prefix + ("plugin/" if plugin else ""), measure))
        for view, prefix in views.items()
        for measure in ("share", "disentanglement", "entropy")
    ]
    panels = [(title, lines) for title, lines in panels if lines]
    figure, axes = grid(len(panels), columns=len(panels) // len(views))
    for ax, (title, lines) in zip(axes, panels, strict=True):
        handles = []
        for key, (name, color) in lines.items():
            for group, x in series.items():
                errors = stderr.reindex(index=x.index, columns=[key])[key].fillna(0)
                style = markers[group] + ("-" if x.is_unique else "")
                ax.errorbar(x, summary.loc[x.index, key], errors, fmt=style, color=color, markersize=4, capsize=2)
            rho = spearman(models[axis], summary.loc[models.index, key]).rho
            handles.append(Line2D([], [], color=color, label=_with_rho(name, rho)))
        _heading(ax, title, handles)
        ax.set_xlabel("parameters, without the head" if axis == "parameters" else axis)
        _model_axis(ax, axis, sorted(set(models[axis])))
    if 1 < len(series) <= len(_MARKERS):
        keys = [Line2D([], [], color="gray", marker=marker) for marker in markers.values()]
        names = [literal(name) for name in markers]
        figure.legend(keys, names, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{_form(plugin)} values; bars are standard errors; {_RHO} is over all models", wrap=True)
    return figure


def scores_figure(measures: pd.DataFrame, scores: pd.Series, rows: pd.DataFrame) -> Figure:
    """The paper's figure 5: one task's scores against the measure of each of ``rows``, taken from ``correlations``."""
    figure, axes = grid(len(rows), columns=3)
    for ax, row in zip(axes, rows.itertuples(), strict=True):
        hue = row.measure.replace("disentanglement/", "variation/")
        if hue != row.measure and hue in measures and measures[hue].notna().all():
            dots = ax.scatter(measures[row.measure], scores, c=measures[hue], cmap="coolwarm", edgecolors="gray")
            figure.colorbar(dots, ax=ax, label="variation")
        else:
            ax.scatter(measures[row.measure], scores, color="gray")
        ax.set_title(f"{_RHO} = {row.rho:.2f}, p = {row.p:.2g}, Holm p = {row.p_holm:.2g}", fontsize="medium")
        ax.set(xlabel=literal(row.measure), ylabel=literal(str(scores.name)))
        ax.xaxis.set_major_locator(MaxNLocator(4))
        ax.ticklabel_format(useOffset=False)
    return figure


def grid(panels: int, columns: int) -> tuple[Figure, list[Axes]]:
    columns = max(1, min(panels, columns))
    rows = max(1, math.ceil(panels / columns))
    figure = Figure(figsize=(max(4.0 * columns, 6.5), 3.4 * rows + 0.4), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _heading(ax: Axes, title: str, handles: Sequence[Artist]) -> None:
    """The title and the legend stand above the panel, where they cover no line."""
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0, "columnspacing": 1}
    ax.legend(handles=handles, title=title, title_fontsize="large", fontsize="small", ncols=2, frameon=False, **place)


def _lines(keys: pd.Index, prefix: str, measure: str) -> dict[str, tuple[str, str]]:
    """The name and colour of each key's line in a measure's panel. Next n-grams belong to the information plane."""
    if measure == "entropy":
        return {prefix + measure: (measure, "black")} if prefix + measure in keys else {}
    start = f"{prefix}{measure}/"
    names = [key.removeprefix(start) for key in keys if key.startswith(start) and not key.startswith(start + "next_")]
    if measure == "share":  # only these add up to 1
        names = [name for name in names if ngram_order(name) or name == "residual"]
    others = [name for name in names if name not in COLORS]
    colors = COLORS | {"residual": "gray"}  # its usual colour suits an area, and is too faint for a line
    colors |= {name: _OTHER_COLORS[index % len(_OTHER_COLORS)] for index, name in enumerate(others)}
    return {start + name: (name, color) for name, color in colors.items() if name in names}


def step_axis(ax: Axes) -> None:
    """Logarithmic, since structure forms in the first steps, and yet with a place for step 0."""
    ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def _model_axis(ax: Axes, axis: str, values: list[float]) -> None:
    if axis == "step":
        if values[-1] > 30 * max(values[0], 1):
            step_axis(ax)
        return
    if axis != "depth":
        ax.set_xscale("log")
    if axis == "parameters":
        ax.xaxis.set_major_formatter(lambda value, _: EngFormatter(sep="")(float(f"{value:.2g}")))
    else:
        ax.xaxis.set_major_formatter("{x:.0f}")
    # Tick the models themselves, passing over any whose label would run into the last.
    ticks, span = values[:1], math.log(values[-1] / values[0]) if values[0] else 0
    for value in values[1:]:
        if not span or math.log(value / ticks[-1]) > span / _MOST_TICKS:
            ticks.append(value)
    ax.set_xticks(ticks)
    ax.xaxis.set_minor_locator(NullLocator())


def _with_rho(name: str, rho: float) -> str:
    return literal(name) if math.isnan(rho) else f"{literal(name)} ({_RHO} = {rho:.2f})"


def _form(plugin: bool) -> str:
    return "Plug-in" if plugin else "Adjusted"
