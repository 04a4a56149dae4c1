"""Pictures of a run's history."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from torch import Tensor

from ..analysis.plots import literal, paired_orders, planes
from ..functional.labels import input_ngrams
from ..tracking.history import History

COLORS = {"token": "#0072B2", "bigram": "#E69F00", "trigram": "#009E73", "residual": "#CCCCCC"}
_MORE_COLORS = ("#CC79A7", "#D55E00", "#56B4E9")


def pixels(figure: Figure) -> np.ndarray:
    """Render a figure to ``(height, width, 3)`` bytes."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def _shares(names: list[str], values: Callable[[str], Tensor]) -> dict[str, np.ndarray]:
    """Return what each input n-gram set adds to the disentanglement of the one before."""
    totals = [values(f"disentanglement/{name}").numpy() for name in input_ngrams(names)]
    return dict(zip(input_ngrams(names), np.diff(totals, axis=0, prepend=0), strict=True))


def _label_ticks(axis: Any, labels: list[str], most: int) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda i, _: literal(labels[int(i)]) if 0 <= i < len(labels) else ""))


def heat_maps(history: History) -> Figure:
    """Draw layer against step: the entropy, each n-gram's share, and each other set's disentanglement."""
    names = history.label_sets
    panels = {"entropy": history.by_layer("entropy").numpy()}
    panels |= {f"share: {name}": values for name, values in _shares(names, history.by_layer).items()}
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
        axes = figure.add_axes((left + 0.16 / columns, bottom + 0.18 / rows, 0.68 / columns, 0.7 / rows))
        # A floor under the top of the scale keeps noise around 0 from looking like structure.
        top = 1.0 if title == "entropy" else max(0.05, float(np.nan_to_num(values).max()))
        image = axes.imshow(values.T, aspect="auto", origin="lower", vmin=0, vmax=top, interpolation="nearest")
        figure.colorbar(
            image, figure.add_axes((left + 0.86 / columns, bottom + 0.18 / rows, 0.03 / columns, 0.7 / rows))
        )
        axes.set(title=literal(title), xlabel="step (one column a measurement)", ylabel="layer")
        _label_ticks(axes.xaxis, [f"{step:,}" for step in history.steps], 5)
        _label_ticks(axes.yaxis, layers, 7)
    return figure


def stacked_shares(history: History) -> Figure:
    """Draw the shares of the n-gram sets and the residual, stacked over the run."""
    shares = {name: values.clip(min=0) for name, values in _shares(history.label_sets, history.curve).items()}
    shares["residual"] = (1 - sum(shares.values(), np.zeros(1))).clip(min=0)
    steps = history.steps if len(history.steps) > 1 else [history.steps[0], history.steps[0] + 1]
    figure = Figure(figsize=(7.2, 4), dpi=100)
    axes = figure.add_axes((0.09, 0.13, 0.72, 0.78))
    colors = [COLORS.get(name, _MORE_COLORS[index % 3]) for index, name in enumerate(shares)]
    axes.stackplot(steps, *(np.resize(v, len(steps)) for v in shares.values()), labels=list(shares), colors=colors)
    axes.set_xscale("symlog", linthresh=1, linscale=0.3)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
    axes.set(xlim=(steps[0], steps[-1]), ylim=(0, 1), xlabel="step", ylabel="share of the entropy")
    axes.set_title("What the representations encode")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, reverse=True)
    return figure


def information_path(history: History) -> Figure:
    """Draw the model's path through the information plane over a run."""
    return planes(
        paired_orders(history.label_sets),
        {"": history.curve},
        f"From step {history.steps[0]:,} (ring) to {history.steps[-1]:,}",
    )
