"""Pictures of a run's history."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from torch import Tensor

from ..analysis.plots import literal, paired_orders, planes
from ..functional.labels import input_ngrams
from ..tracking.findings import Finding
from ..tracking.history import History

COLORS = {"token": "#0072B2", "bigram": "#E69F00", "trigram": "#009E73", "residual": "#CCCCCC"}
_MORE_COLORS = ("#CC79A7", "#D55E00", "#56B4E9")
PROBLEM, MILESTONE = "#C1121F", "#1B6B3A"
_BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
_MOST_CONTEXT = 0.25  # the top of the colour scale of an n-gram's share


def pixels(figure: Figure) -> np.ndarray:
    """Render a figure to ``(height, width, 3)`` bytes."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def panel(figure: Figure, box: tuple[float, float, float, float]) -> Axes:
    """Add axes whose labels are placed by hand. matplotlib would measure every tick twice more to place them."""
    axes = figure.add_axes(box)
    width, height = figure.get_size_inches() * box[2:]
    axes.xaxis.set_label_coords(0.5, -0.27 / height)
    axes.yaxis.set_label_coords(-0.42 / width, 0.5)
    axes.set_title("", y=1)
    return axes


def ngram_shares(names: list[str], values: Callable[[str], Tensor]) -> dict[str, np.ndarray]:
    """Return what each input n-gram set adds to the disentanglement of the one before."""
    totals = [values(f"disentanglement/{name}").numpy() for name in input_ngrams(names)]
    return dict(zip(input_ngrams(names), np.diff(totals, axis=0, prepend=0), strict=True))


def _label_ticks(axis: Any, labels: list[str], most: int) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda i, _: literal(labels[int(i)]) if 0 <= i < len(labels) else ""))


def along_steps(axes: Axes, history: History) -> None:
    """Give a panel an axis of steps. It is logarithmic, since structure forms early, and yet has a place for 0."""
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlim=(history.steps[0], max(history.steps[-1], history.steps[0] + 1)), xlabel="step")


def mark(axes: Axes, history: History, findings: Sequence[Finding], labelled: bool = True) -> None:
    """Draw a line at each finding's step, and where the definition of the values changed."""
    marks: list[tuple[int, str, str]] = [
        (finding.step, finding.kind, PROBLEM if finding.is_problem else MILESTONE) for finding in findings
    ]
    if 0 < history.num_outdated < len(history.steps):
        marks.append((history.steps[history.num_outdated], "new definition", "black"))
    for number, (step, name, color) in enumerate(marks):
        axes.axvline(step, color=color, linestyle="--", linewidth=1.5, clip_on=False)
        if labelled:
            is_late = np.log1p(step) > (np.log1p(history.steps[0]) + np.log1p(history.steps[-1])) / 2
            place: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "ha": "right" if is_late else "left"}
            axes.text(
                step, 0.6 - 0.09 * number, f" {name} ", color=color, size=9, weight="bold", bbox=_BACKING, **place
            )


def heat_maps(history: History, findings: Sequence[Finding] = ()) -> Figure:
    """Draw layer against step: the entropy, each n-gram's share, and each other set's disentanglement."""
    names = history.label_sets
    panels = {"entropy": history.by_layer("entropy").numpy()}
    panels |= {f"share: {name}": values for name, values in ngram_shares(names, history.by_layer).items()}
    for name in names:
        if not input_ngrams([name.removeprefix("next_")]):
            panels[f"disentanglement: {name}"] = history.by_layer(f"disentanglement/{name}").numpy()
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.6 * columns, 2.8 * rows), dpi=100)
    layers = [name if len(name) <= 9 else "\N{HORIZONTAL ELLIPSIS}" + name[-8:] for name in history.layers]
    for index, (title, values) in enumerate(panels.items()):
        row, column = divmod(index, columns)
        left, bottom = column / columns, 1 - (row + 1) / rows  # placed by hand, as layout engines draw twice
        axes = panel(figure, (left + 0.16 / columns, bottom + 0.18 / rows, 0.68 / columns, 0.7 / rows))
        top = _MOST_CONTEXT if title.startswith("share") and index > 1 else 1.0  # the same in every run
        image = axes.imshow(values.T, aspect="auto", origin="lower", vmin=0, vmax=top, interpolation="nearest")
        bar = panel(figure, (left + 0.86 / columns, bottom + 0.18 / rows, 0.03 / columns, 0.7 / rows))
        figure.colorbar(image, bar, ticks=[0, top])
        axes.set_title(literal(title), y=1)
        axes.set(xlabel="step (one column a measurement)", ylabel="layer" if max(map(len, layers)) < 4 else "")
        _label_ticks(axes.xaxis, [f"{step:,}" for step in history.steps], 5)
        _label_ticks(axes.yaxis, layers, 7)
        _mark_cells(axes, history, findings)
    return figure


def _mark_cells(axes: Axes, history: History, findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.step in history.steps and str(finding.layer) in history.layers:
            cell = history.steps.index(finding.step), history.layers.index(str(finding.layer))
            color = PROBLEM if finding.is_problem else MILESTONE
            axes.plot(*cell, "X" if finding.is_problem else "o", color=color, markeredgecolor="white", markersize=9)
    if 0 < history.num_outdated < len(history.steps):
        axes.axvline(history.num_outdated - 0.5, color="white", linewidth=3)
        axes.set_xlabel("step (left of the white line: 0.1.0's definition)")


def stack_shares(axes: Axes, history: History) -> None:
    """Draw the shares of the n-gram sets and the residual, stacked over the run."""
    shares = {name: values.clip(min=0) for name, values in ngram_shares(history.label_sets, history.curve).items()}
    shares["residual"] = (1 - sum(shares.values(), np.zeros(1))).clip(min=0)
    steps = history.steps if len(history.steps) > 1 else [history.steps[0], history.steps[0] + 1]
    colors = [COLORS.get(name, _MORE_COLORS[index % 3]) for index, name in enumerate(shares)]
    axes.stackplot(steps, *(np.resize(v, len(steps)) for v in shares.values()), labels=list(shares), colors=colors)
    axes.set_ylim(0, 1)


def stacked_shares(history: History, findings: Sequence[Finding] = ()) -> Figure:
    """Draw the shares by themselves."""
    figure = Figure(figsize=(7.2, 4), dpi=100)
    axes = panel(figure, (0.09, 0.13, 0.72, 0.78))
    axes.set_title("What the states encode", y=1)
    axes.set_ylabel("share of the entropy")
    stack_shares(axes, history)
    along_steps(axes, history)
    mark(axes, history, findings)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, reverse=True)
    return figure


def information_path(history: History, findings: Sequence[Finding] = ()) -> Figure:
    """Draw the model's path through the information plane over a run."""
    history = history.since(min(history.num_outdated, len(history.steps) - 1))
    return planes(
        paired_orders(history.label_sets),
        {"": history.curve},
        f"From step {history.steps[0]:,} (ring) to {history.steps[-1]:,}",
    )
