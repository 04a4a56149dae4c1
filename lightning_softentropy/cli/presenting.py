"""What ``softentropy analyze`` shows of its results: a printed table and a folder of figures."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..analysis.plots import information_plane, layer_profiles
from ..reporting.studies import scaling_figure
from .console import note, quoted, show, show_table, warn
from .io.outputs import OutputFolder
from .io.results import Result, model_table

_AXES = {"size": "parameters", "depth": "depth", "width": "width", "step": "step"}
_FEWEST_POSITIONS = 4096  # below this, too few n-grams repeat
_MOST_PROFILES = 10  # as many as have colours of their own
FIGURES = [
    *(f"figures/{name}{suffix}.png" for name in _AXES for suffix in ("", "_plugin")),
    "figures/layers.png",
    "figures/information_plane.png",
]


def show_summary(results: Sequence[Result]) -> None:
    """The headline measures, one row a model, in each view."""
    summary = pd.DataFrame({result.model: result.report.summary for result in results}).T
    for title, prefix in (("Layers", ""), ("Subspaces", "subspace/")):
        if prefix + "entropy" not in summary:
            continue
        columns = {("", "entropy"): summary[prefix + "entropy"]}
        for measure in ("disentanglement", "share"):
            for key in summary.columns[summary.columns.str.startswith(f"{prefix}{measure}/")]:
                name = key.rpartition("/")[2]
                if not name.startswith("next_") and (measure, name) not in (("share", "token"), ("share", "pos")):
                    columns[measure, name] = summary[key]
        show(f"\n{title} (adjusted; summary.csv has the plug-in values too)")
        show_table(pd.DataFrame(columns))
    if broken := list(summary.index[summary["entropy"].isna()]):
        warn(f"the hidden states of {quoted(broken)} are not finite: the weights have diverged, or --dtype overflows.")
    if (fewest := min(result.report.num_positions for result in results)) < _FEWEST_POSITIONS:
        warn(f"on only {fewest:,} positions the values are noisy. Give 16,000 tokens or more.")


def draw_figures(results: Sequence[Result], folder: OutputFolder) -> None:
    """Draw what these models and label sets allow, and remove figures left by an earlier choice of models."""
    for name in FIGURES:
        folder.remove(name)
    models = model_table(results)
    summary = pd.DataFrame({result.model: result.report.summary for result in results}).T
    stderr = pd.DataFrame({result.model: result.report.stderr for result in results}).T
    for name, axis in _AXES.items():
        # Checkpoints of one size belong on the step axis; a lone model is still worth a picture.
        varies = models[axis].nunique() > 1 or (name == "size" and models["step"].nunique() < 2)
        if varies:
            folder.write_figure(f"figures/{name}.png", scaling_figure(models, summary, stderr, axis))
            folder.write_figure(
                f"figures/{name}_plugin.png", scaling_figure(models, summary, stderr, axis, plugin=True)
            )
    if len(results) > _MOST_PROFILES:
        note(f"The per-layer figures show {_MOST_PROFILES} of the {len(results)} models; layers.csv has them all.")
        results = [results[index] for index in np.linspace(0, len(results) - 1, _MOST_PROFILES).round().astype(int)]
    names = _short_names([result.model for result in results])
    reports = {name: result.report for name, result in zip(names, results, strict=True)}
    folder.write_figure("figures/layers.png", layer_profiles(reports))
    if summary.columns.str.startswith("optimality/").any():
        folder.write_figure("figures/information_plane.png", information_plane(reports))


def _short_names(names: list[str]) -> list[str]:
    """Names for a legend, without the parts of their paths that all of them share."""
    parts = [name.split("/") for name in names]
    shared = set(parts[0]).intersection(*parts)
    short = ["/".join(part for part in path if part not in shared) for path in parts]
    return short if all(short) and len(set(short)) == len(names) else names
