import pandas as pd
import pytest

from lightning_softentropy.reporting.statistics import curve_trends, mean_curves
from lightning_softentropy.reporting.studies import curves_figure, scaling_figure


def test_scaling_joins_a_family_in_order_of_size_with_error_bars():
    models = pd.DataFrame({"family": ["gpt", "gpt", "bert"], "width": [512, 128, 256]}, index=list("abc"))
    summary = pd.DataFrame({"entropy": [0.0] * 3, "plugin/entropy": [0.9, 0.5, 0.7]}, index=models.index)
    [ax] = scaling_figure(models, summary, summary * 0 + 0.01, "width", plugin=True).axes

    gpt, bert = ax.containers
    assert gpt.lines[0].get_xydata().tolist() == [[128, 0.5], [512, 0.9]]
    assert bert.lines[2][0].get_segments()[0][:, 1] == pytest.approx([0.69, 0.71])
    assert ax.get_legend().get_texts()[0].get_text().endswith("= 1.00)")


def test_curves_show_a_users_label_set_literally():
    runs = [pd.DataFrame({"disentanglement/$a_$": {0: 0.1, 1: value, 4: 0.2}}) for value in (0.5, 0.7)]
    curves = mean_curves(runs)
    figure = curves_figure(curves, curve_trends(curves))
    figure.draw_without_rendering()  # as mathtext, the name would be a syntax error
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx([0.1, 0.6, 0.2])
    assert figure.axes[0].get_ylim() == pytest.approx((-0.05, 1.05))  # two runs' band is far wider
