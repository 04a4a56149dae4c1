"""Whether recipes differ by more than their seeds do, and a picture of them together."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from ..analysis.plots import literal
from .statistics import holm, mean_curves
from .studies import grid, step_axis

MEAN = "mean"  # stands for the model's figure, among the layers
COLUMNS = ["a", "b", "key", "layer", "step", "last_step", "mean_a", "mean_b", "difference", "p", "p_holm"]
_SPANS = 3  # early, middle and late: fewer tests on less noisy means find more than one test a step
_LEVEL = 0.05
_LEAST_DIFFERENCE = 0.01
_ROUNDING = 1e-4

Recipes = Mapping[str, Sequence[pd.DataFrame]]  # each run has a row for each (step, layer), and a column for each key


def compared_keys(runs: Sequence[pd.DataFrame]) -> list[str]:
    """Return the keys that all runs have and that no others determine."""
    shared = [key for key in runs[0] if all(key in run for run in runs)]
    keys = [key for key in shared if key in ("entropy", "variation/token", "mean_cosine", "effective_rank")]
    keys += [key for key in shared if key.startswith("share/") and key != "share/residual"]
    others = [key for key in shared if key.startswith("disentanglement/")]
    return keys + [key for key in others if key.replace("disentanglement/", "share/") not in keys]


def differences(recipes: Recipes) -> pd.DataFrame:
    """Test each pair of recipes in each key, layer and span of steps, by Student's t on their runs' means.

    Only the steps at which all of a pair's runs have values count. ``p_holm`` is corrected over the whole table.
    """
    rows = []
    for (a, runs_a), (b, runs_b) in combinations(recipes.items(), 2):
        runs = [*runs_a, *runs_b]
        keys = compared_keys(runs)
        values = pd.concat([run[keys] for run in runs], axis=1, keys=range(len(runs)), join="inner").dropna()
        steps = np.sort(values.index.unique("step"))
        for span in np.array_split(steps, min(_SPANS, len(steps))) if len(steps) else []:
            means = values[values.index.isin(span, level="step")].groupby("layer", sort=False).mean()
            for layer, row in means.iterrows():
                for key, by_run in row.unstack(level=0).iterrows():
                    one, other = np.split(by_run.to_numpy(), [len(runs_a)])
                    place = [a, b, key, layer, span[0], span[-1]]
                    rows.append([*place, one.mean(), other.mean(), other.mean() - one.mean(), _p_value(one, other)])
    table = pd.DataFrame(rows, columns=COLUMNS[:-1])
    return table.assign(p_holm=holm(table["p"]))


def _p_value(one: np.ndarray, other: np.ndarray) -> float:
    freedom = len(one) + len(other) - 2
    if freedom < 1:
        return math.nan
    deviation = max(math.sqrt((len(one) * one.var() + len(other) * other.var()) / freedom), _ROUNDING)
    t = (other.mean() - one.mean()) / deviation / math.sqrt(1 / len(one) + 1 / len(other))
    return float(2 * stats.t.sf(abs(t), freedom))


def significant(table: pd.DataFrame) -> pd.DataFrame:
    """Return the differences that chance does not explain, and that are large enough to see."""
    return table[(table["p_holm"] < _LEVEL) & (table["difference"].abs() >= _LEAST_DIFFERENCE)]


def comparison_figure(recipes: Recipes, found: pd.DataFrame) -> Figure:
    """Overlay the recipes' mean curves with their bands, and shade the steps in which some layer differs."""
    keys = compared_keys([run for runs in recipes.values() for run in runs])
    figure, axes = grid(len(keys), columns=3)
    curves = {name: mean_curves([run.xs(MEAN, level="layer")[keys] for run in runs]) for name, runs in recipes.items()}
    for ax, key in zip(axes, keys, strict=True):
        for name, table in curves.items():
            curve = table[table["key"] == key].sort_values("step")
            (line,) = ax.plot(curve["step"], curve["mean"], label=literal(f"{name} ({len(recipes[name])})"))
            ax.fill_between(curve["step"], curve["low"], curve["high"], color=line.get_color(), alpha=0.2, linewidth=0)
        means = pd.concat(table.loc[table["key"] == key, "mean"] for table in curves.values())
        if len(means):  # the bands of two runs can be many times the whole range
            room = max(0.2 * (means.max() - means.min()), 0.03)
            ax.set_ylim(means.min() - room, means.max() + room)
        for first, last in set(found.loc[found["key"] == key, ["step", "last_step"]].itertuples(index=False)):
            ax.axvspan(first, last, color="black", alpha=0.08, linewidth=0)
        step_axis(ax)
        ax.set(title=literal(key), xlabel="step")
        ax.margins(x=0)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("Means over layers and (runs), with 95% bands. Grey: some layer differs beyond chance.", wrap=True)
    return figure
