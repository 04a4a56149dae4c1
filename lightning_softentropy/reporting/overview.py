"""The picture that comes first: a run at a glance."""

import math
import textwrap
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from ..analysis.plots import literal
from ..functional.labels import input_ngrams
from ..tracking.findings import Finding
from ..tracking.history import History
from .figures import COLORS, MILESTONE, PROBLEM, along_steps, mark, ngram_shares, panel, stack_shares

_WIDTH, _PANEL, _LINE = 11.0, 3.0, 0.21  # inches
_BANNER = 0.6  # large enough to be read in TensorBoard's thumbnail
_LEGEND = {"frameon": True, "framealpha": 0.85, "edgecolor": "none", "fontsize": 9}


def overview(history: History, findings: Sequence[Finding]) -> Figure:
    """Draw the findings in words, and below them the shares, the loss, the context and the entropy over the run."""
    ngrams = input_ngrams(history.label_sets)
    panels: dict[tuple[str, str], Callable[[Axes, History], None]] = {}
    if ngrams:
        panels["What the states encode", "Healthy: the token's share rises, peaks, and gives way to context."] = _shares
    if not all(map(math.isnan, history.losses)):
        panels["Training loss", "Averaged over recent steps. A broken run can have a low loss."] = _loss
    if len(ngrams) > 1:
        panels["Context", "What the tokens before explain. Healthy: it leaves 0 and rises."] = _context
    panels["Entropy of each layer", "0 is one direction, 1 is all. Healthy: any early dip recovers."] = _entropy

    lines = _messages(findings)
    rows, top = math.ceil(len(panels) / 2), _BANNER + 0.2 + _LINE * len(lines)
    height = top + rows * _PANEL
    figure = Figure(figsize=(_WIDTH, height), dpi=100)
    verdict, color = _verdict(history, findings)
    figure.add_artist(Rectangle((0, 1 - _BANNER / height), 1, _BANNER / height, color=color, zorder=0))
    figure.text(0.015, 1 - _BANNER / 2 / height, verdict, color="white", weight="bold", size=22, va="center")
    for number, (text, color) in enumerate(lines):
        figure.text(0.015, 1 - (_BANNER + 0.25 + _LINE * number) / height, literal(text), color=color, size=10.5)
    for index, ((title, caption), draw) in enumerate(panels.items()):
        row, column = divmod(index, 2)
        bottom = (rows - 1 - row) * _PANEL + 0.45  # placed by hand, as layout engines draw twice
        axes = panel(figure, (0.058 + column / 2, bottom / height, 0.425, (_PANEL - 1.05) / height))
        draw(axes, history)
        along_steps(axes, history)
        mark(
            axes, history, findings, labelled=draw is _context or (draw is _entropy and _context not in panels.values())
        )
        axes.set_title(title, loc="left", weight="bold", size=11, y=1.11)
        axes.text(0, 1.035, caption, transform=axes.transAxes, size=9, color="#444444")
    return figure


def _verdict(history: History, findings: Sequence[Finding]) -> tuple[str, str]:
    """Return the banner's words and colour."""
    if problems := [finding.kind for finding in findings if finding.is_problem]:
        return f"Problem: {', '.join(problems)}", PROBLEM
    return f"No problem found up to step {history.steps[-1]:,}", MILESTONE


def _messages(findings: Sequence[Finding]) -> list[tuple[str, str]]:
    """Return the lines below the banner, each with its colour. Problems come first."""
    return [
        (line, PROBLEM if finding.is_problem else "black")
        for finding in sorted(findings, key=lambda finding: not finding.is_problem)
        for line in textwrap.wrap(finding.message, 138, subsequent_indent="    ")
    ]


def _shares(axes: Axes, history: History) -> None:
    stack_shares(axes, history)
    axes.legend(loc="lower left", ncols=4, columnspacing=1, handlelength=1, **_LEGEND)


def _loss(axes: Axes, history: History) -> None:
    axes.plot(history.steps, history.losses, ".-", color="black")
    axes.axhline(0, color="grey", linewidth=0.8)  # which also leaves room above the curve
    axes.set_ylim(bottom=min(0, np.nanmin(history.losses)))


def _context(axes: Axes, history: History) -> None:
    shares = ngram_shares(history.label_sets, history.curve)
    for name, share in list(shares.items())[1:]:
        key = f"share/{name}"
        margin = 2 * history.error(key).numpy() if key in history.keys else 0
        (line,) = axes.plot(history.steps, share, ".-", color=COLORS.get(name), label=f"{name} share")
        axes.fill_between(history.steps, share - margin, share + margin, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.axhline(0, color="grey", linewidth=0.8)
    low, high = axes.get_ylim()
    axes.set_ylim(max(min(low, -0.02), -0.1), max(high, 0.15))
    axes.legend(loc="upper left", **_LEGEND)


def _entropy(axes: Axes, history: History) -> None:
    count = len(history.layers)
    named = set(np.linspace(0, count - 1, min(count, 5)).round().astype(int))
    for slot, values in enumerate(history.by_layer("entropy").T.numpy()):
        label = literal(f"layer {history.layers[slot][-12:]}") if slot in named else None
        axes.plot(history.steps, values, ".-", color=colormaps["viridis"](0.9 * slot / max(count - 1, 1)), label=label)
    axes.set_ylim(-0.22, 1.05)  # with room for the legend
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    axes.legend(loc="lower left", ncols=5, columnspacing=0.8, handlelength=1, borderpad=0.1, **_LEGEND)
