"""Statistics across runs and models: mean curves with bands, rank correlations, and Holm's correction."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

LEVELS = ("token", "bigram", "trigram")
_MOST_FOR_EXACT_P = 9


class Correlation(NamedTuple):
    n: int
    rho: float
    p: float


def spearman(x: ArrayLike, y: ArrayLike) -> Correlation:
    """Spearman's rho over the pairs without NaN, and its two-sided p-value.

    Up to nine pairs, p counts every permutation: the usual t approximation, which serves larger samples, gives p = 0
    for three models that happen to be in order. Both are NaN for under three pairs or a constant variable.

    >>> spearman([1, 2, 3, 4], [10, 20, 30, 50]).p == 2 / 24
    True
    """
    pairs = np.array([x, y], dtype=np.float64)
    pairs = pairs[:, ~np.isnan(pairs).any(axis=0)]
    n = pairs.shape[1]
    # Values that differ only by rounding, as one mean does over different numbers of layers, have no order.
    if n < 3 or np.isclose(pairs, pairs[:, :1], rtol=1e-12, atol=0).all(axis=1).any():
        return Correlation(n, math.nan, math.nan)
    rho, p = stats.spearmanr(*pairs)
    if n <= _MOST_FOR_EXACT_P:
        first, second = stats.rankdata(pairs, axis=1) - (n + 1) / 2  # multiples of a half, so products are exact
        p = np.mean(_permuted_products(tuple(sorted(first)), tuple(sorted(second))) >= abs(first @ second))
    elif abs(rho) > 1 - 1e-12:
        p = 2 * math.exp(-math.lgamma(n + 1))  # no result is rarer than one ordering and its reverse
    return Correlation(n, float(rho), float(p))


@lru_cache(maxsize=16)
def _permuted_products(first: tuple[float, ...], second: tuple[float, ...]) -> np.ndarray:
    return np.abs(np.array(list(permutations(second))) @ first)


def holm(p_values: ArrayLike) -> np.ndarray:
    """Holm's step-down correction. NaN marks a test that was not made, and does not count.

    >>> holm([0.01, 0.04, 0.03]).tolist()
    [0.03, 0.06, 0.06]
    """
    p = np.asarray(p_values, dtype=np.float64)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]  # NaN sorts last
    corrected = np.full_like(p, np.nan)
    corrected[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


def with_level_sums(measures: pd.DataFrame) -> pd.DataFrame:
    """Add the rows of the paper's table 1: each measure summed over token, bigram and trigram, as ``<measure>/sum``."""
    sums = {}
    for key in measures:
        stem, _, level = key.rpartition("/")
        parts = [f"{stem}/{name}" for name in LEVELS]
        in_table = stem.endswith(("regularity", "disentanglement", "variation"))
        if in_table and level == LEVELS[0] and set(parts) <= set(measures) and f"{stem}/sum" not in measures:
            sums[f"{stem}/sum"] = measures[parts].sum(axis=1, skipna=False)
    return pd.concat([measures, pd.DataFrame(sums, index=measures.index)], axis=1)


def correlations(measures: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """One row for each task and measure, with ``n``, ``rho``, ``p``, and ``p_holm`` corrected over the whole table."""
    scores = scores.reindex(measures.index)
    rows = [(task, key, *spearman(measures[key], scores[task])) for task in scores for key in measures]
    table = pd.DataFrame(rows, columns=["task", "measure", *Correlation._fields])
    return table.assign(p_holm=holm(table["p"]))


def mean_curves(runs: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """The ``mean`` over runs of each ``key`` at each ``step``, and its 95% Student interval, ``low`` to ``high``.

    Each run has a row a step and a column a key. Only what all runs measured counts, so that no curve jumps because
    a run has ended. A step with any NaN is left out whole: coverage, which depends only on the text, never turns NaN.
    """
    finite = [run.dropna().rename_axis(index="step", columns="key").unstack() for run in runs]
    values = pd.concat(finite, axis=1).dropna()
    mean = values.mean(axis=1)
    margin = values.sem(axis=1) * stats.t.ppf(0.975, len(runs) - 1) if len(runs) > 1 else math.nan
    return pd.DataFrame({"mean": mean, "low": mean - margin, "high": mean + margin, "runs": len(runs)}).reset_index()


def curve_trends(curves: pd.DataFrame) -> pd.DataFrame:
    """For each key of :func:`mean_curves`: its first, last and highest values, and Spearman's rho against step.

    There is no p-value, since the points of a curve are not independent.
    """
    rows = {}
    for key, curve in curves.sort_values("step", kind="stable").groupby("key", sort=False):
        steps, means = curve["step"].to_numpy(), curve["mean"].to_numpy()
        peak = means.argmax()
        rows[key] = {
            "first": means[0],
            "last": means[-1],
            "peak": means[peak],
            "peak_step": steps[peak],
            "rho": spearman(steps, means).rho,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("key")
