import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from lightning_softentropy import StructureMonitor
from lightning_softentropy.cli.console import UserError
from lightning_softentropy.cli.io.histories import read_history
from lightning_softentropy.cli.io.recipes import read_recipe
from lightning_softentropy.reporting.comparison import differences, significant
from lightning_softentropy.reporting.dashboard import Dashboard
from tests import zoo
from tests.cli.test_curves import log


def train(folder, seed, lr=1e-3, **options):
    torch.manual_seed(seed)
    model, monitor = zoo.tiny(n_layer=2), StructureMonitor(zoo.loader(96, 48), **options)
    monitor.attach(model, optimizer := torch.optim.Adam(model.parameters(), lr), folder)
    for batch in zoo.loader(64, 8, seed):
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    monitor.close()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    top = tmp_path_factory.mktemp("recipes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dashboard, "draw", lambda *args, **kwargs: None)
        for seed in range(9):
            train(top / ["slow", "same", "fast"][seed // 3] / f"seed{seed}", seed, 1e-3 if seed < 6 else 3e-2)
        train(top / "other", 9, num_points=20, num_tokens=500)
    return top


@pytest.fixture
def recipes(trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def test_recipes_differ_and_seeds_do_not(run, recipes):
    outcome = run("compare", "slow", "same", "fast", "--out", "out")
    assert "No difference between slow and same" in outcome.out and "Warning" not in outcome.err
    assert "fast differs from slow" in outcome.out and "entropy is lower by up to" in outcome.out
    table = pd.read_csv("out/differences.csv")
    assert set(table["layer"]) == {"mean", "0", "1", "2"} and (table["p_holm"] >= table["p"]).all()
    row = table.query("a == 'slow' and b == 'fast' and key == 'entropy' and layer == '2'").iloc[-1]
    sides = [
        [
            pd.read_csv(path).query(f"layer == 2 and {row.step} <= step <= {row.last_step}")["entropy"].mean()
            for path in Path(name).rglob("*history.csv")
        ]
        for name in ("slow", "fast")
    ]
    assert row.p == pytest.approx(stats.ttest_ind(*sides).pvalue, rel=1e-4)
    assert Path("out/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_one_run_a_side_and_other_options_are_named(run, recipes, undrawn):
    outcome = run("compare", "slow/seed0", "other")
    assert "chance cannot be judged" in outcome.out and pd.read_csv("comparison/differences.csv")["p"].isna().all()
    assert (
        "differ in the probe" in outcome.err and "num_points: 50 in 'slow/seed0' against 20 in 'other'" in outcome.err
    )


def test_a_history_saved_from_a_spreadsheet_reads_the_same(recipes):
    file = next(Path().rglob("structure_history.csv"))
    expected = read_recipe(file.parent, "structure")
    table = pd.read_csv(file).astype(float).rename(columns=str.title)
    file.write_text("My run\n" + table.to_csv(sep=";", decimal=",", index=False) + ";;\n")
    for name, found in read_recipe(file.parent, "structure").items():
        pd.testing.assert_frame_equal(found.table, expected[name].table)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("5,1,#DIV/0!", "line 3, column 'entropy'"),
        ("0,1,0.6", "line 3 repeats"),
        (",1,0.6", "line 3 needs a whole number"),
        ("1.000,1,0.6", "line 3 needs a whole number"),
    ],
)
def test_a_bad_row_of_a_history_is_located(row, message):
    Path("history.csv").write_text(f"step,layer,entropy\n0,1,0.5\n{row}")
    with pytest.raises(UserError, match=message):
        read_history(Path("history.csv"))


def test_a_layer_that_is_nan_makes_the_mean_nan():
    Path("history.csv").write_text("step,layer,entropy\n0,0,9\n0,1,0.5\n0,2,0.7\n5,1,\n5,2,0.7")
    means = read_history(Path("history.csv"))["entropy"].xs("mean", level="layer")
    assert means.tolist() == pytest.approx([0.6, np.nan], nan_ok=True)


def test_event_files_alone_give_the_means(run, recipes, undrawn):
    for path in Path().rglob("structure_*"):
        path.unlink()
    assert "in the mean over layers" in run("compare", "slow", "fast").out


def test_curves_says_when_its_runs_are_not_one_recipe(run, recipes, undrawn):
    assert "one recipe" not in run("curves", "slow", "same").err
    for folders in (["slow", "fast"], ["slow", "other"]):
        assert "may not be seeds of one recipe" in run("curves", *folders).err


def test_the_two_definitions_are_never_mixed(run, recipes, undrawn):
    log("old")
    for command in ("compare", "curves"):
        assert "0.1.0's definition" in run(command, "slow", "old").error


def test_bad_input_gets_one_line(run, recipes, undrawn):
    assert "two or more" in run("compare", "slow").error and "not a folder" in run("compare", "slow", "none").error
    assert "inside another" in run("compare", "slow", "slow/seed0").error
    Path("slow/seed0/structure_history.csv").write_text("step;layer\n")
    assert "not as the monitor wrote it" in run("compare", "slow", "same").error


def test_seeds_alone_rarely_differ():
    generator, index = (
        np.random.default_rng(0),
        pd.MultiIndex.from_product([range(6), ["0", "1"]], names=["step", "layer"]),
    )

    def seeds():
        return [pd.DataFrame({"entropy": generator.normal(0.5, 0.1, 12)}, index) for _ in range(3)]

    assert sum(not significant(differences({"a": seeds(), "b": seeds()})).empty for _ in range(100)) <= 9
