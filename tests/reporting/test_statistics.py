import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from lightning_softentropy.reporting.statistics import holm, mean_curves, spearman, with_level_sums


def test_small_samples_get_the_permutation_p_value_also_with_ties():
    x, y = [1, 2, 2, 4, 5, 6], [2, 1, 4, 4, 9, 7]
    reference = stats.permutation_test(
        [x], lambda x: abs(stats.spearmanr(x, y).statistic), permutation_type="pairings", alternative="greater"
    )
    assert spearman(x, y) == pytest.approx((6, reference.statistic, reference.pvalue))


def test_large_samples_follow_scipy_and_skip_missing_pairs():
    x, y = np.random.default_rng(0).normal(size=(2, 25))
    assert spearman([*x, math.nan], [*y, 1]) == pytest.approx((25, *stats.spearmanr(x, y)))
    assert spearman(range(10), range(10)).p == pytest.approx(2 / math.factorial(10))


@pytest.mark.parametrize(("x", "y"), [([1, 2], [1, 2]), ([0.3, 0.1 + 0.2, 0.3], [1, 2, 3]), ([], [])])
def test_too_little_to_rank_gives_nan(x, y):
    assert np.isnan(spearman(x, y)[1:]).all()


def test_holm_is_monotone_capped_and_ignores_tests_not_made():
    corrected = holm([0.04, math.nan, 0.01, 0.035, 0.6, 0.7])
    assert corrected == pytest.approx([0.14, math.nan, 0.05, 0.14, 1, 1], nan_ok=True)


def test_level_sums_need_all_three_levels():
    columns = {f"plugin/variation/{name}": [0.25, math.nan] for name in ("token", "bigram", "trigram")}
    table = with_level_sums(pd.DataFrame({**columns, "regularity/token": [1.0, 1.0]}))
    assert list(table.columns[4:]) == ["plugin/variation/sum"]
    assert table["plugin/variation/sum"].tolist() == pytest.approx([0.75, math.nan], nan_ok=True)


def test_one_run_has_no_band():
    curves = mean_curves([pd.DataFrame({"entropy": {0: 0.5, 10: 0.75}})])
    assert curves["mean"].tolist() == [0.5, 0.75]
    assert curves[["low", "high"]].isna().all(axis=None)
