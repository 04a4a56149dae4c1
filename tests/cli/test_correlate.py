from pathlib import Path

import pandas as pd
import pytest

from lightning_softentropy.cli.console import UserError
from lightning_softentropy.cli.io.outputs import OutputFolder
from lightning_softentropy.cli.io.scores import read_numbers

SCORES = "model,QNLI\na,0.5\nb,0.6\nc,0.7\nd,0.75\ne,0.8\n"


def write_csv(table, path):
    OutputFolder(path.parent).write_table(path.name, table)


@pytest.fixture
def correlate(run):
    rising = [0.1, 0.2, 0.3, 0.4, 0.5]
    columns = {f"disentanglement/{name}": rising for name in ("token", "bigram", "trigram")}
    columns |= {"variation/token": rising[::-1], "entropy": [0.2, 0.1, 0.3, 0.5, 0.4], "coverage/token": 0.9}
    write_csv(pd.DataFrame({"model": list("abcde"), **columns}), Path("study/summary.csv"))

    def correlate(scores, *options):
        Path("scores.csv").write_text(scores)
        return run("correlate", "study", "scores.csv", *options)

    return correlate


def table() -> pd.DataFrame:
    return pd.read_csv("study/correlations/correlations.csv", index_col="measure")


def test_correlations_with_exact_and_corrected_p_values(correlate):
    outcome = correlate(SCORES.replace("QNLI", "=cost $x_$"))
    assert outcome.code == 0
    assert table().loc["variation/token", ["n", "rho"]].tolist() == pytest.approx([5, -1])
    assert table().at["entropy", "rho"] == pytest.approx(0.8)
    # Six tests: the constant column is not one, and the paper's sum over levels is.
    assert table().loc["disentanglement/sum", ["p", "p_holm"]].tolist() == pytest.approx([2 / 120, 6 * 2 / 120])
    assert "5 of 6 tests have p < 0.05, and 0 after" in outcome.out
    assert set(table()["task"]) == {"'=cost $x_$"}
    assert Path("study/correlations/scatter-1-cost-x.png").read_bytes().startswith(b"\x89PNG")


def test_choosing_measures_narrows_the_correction(correlate, undrawn):
    correlate(SCORES, "--measure", "*/sum", "--measure", "entropy")
    assert list(table().index) == ["disentanglement/sum", "entropy"]
    assert table().at["disentanglement/sum", "p_holm"] == pytest.approx(2 * 2 / 120)
    assert "matches no column" in correlate(SCORES, "--measure", "beauty").error


def test_whatever_is_left_out_is_named(correlate, undrawn):
    outcome = correlate("model,QNLI,notes\nd,0.75,x\nb,0.6,\nc,n/a,\na,0.5,\nE,0.8,\n")
    warnings = [line for line in outcome.err.splitlines() if line.startswith("Warning")]
    assert [name in line for name, line in zip(["'notes'", "'e'", "'E'", "'c'"], warnings, strict=True)] == [True] * 4
    assert table().loc["variation/token", ["n", "rho"]].tolist() == pytest.approx([3, -1])


def test_only_its_own_earlier_files_are_replaced(correlate, undrawn):
    correlate(SCORES)
    folder = Path("study/correlations")
    (folder / "scatter-1-final.png").touch()
    correlate(SCORES.replace("QNLI", "Précision"))
    assert {file.stem for file in folder.glob("*.png")} == {"scatter-1-final", "scatter-1-Précision"}
    (folder / "correlations.csv").write_text("mine")
    assert "softentropy did not write it" in correlate(SCORES).error


def test_unusable_input_gets_one_line(correlate, run):
    assert "2 model(s) are in both files" in correlate("model,QNLI\na,1\nb,2\nx,3").error
    assert "Nothing to correlate" in correlate("model,QNLI\na,1\nb,1\nc,1").error
    assert "missing.csv: No such file" in run("correlate", "study", "missing.csv").error


@pytest.mark.parametrize(
    "content",
    [
        "model,QNLI\na,0.5\nb,-1200\n",
        "\ufeffMODEL ;QNLI;\r\na; 0.5;\r\n;;\r\nb;-1.2e3;\r\n",
        'GLUE results,\n,\n"QNLI","Model"\n"50%","a/"\n\n"\u2212120000%","b"',
        "model;QNLI\na;0,500\nb;-1,2E+03",
        "sep=\t\nmodel\tQNLI\ra\t.5\r  \rb\t-1200.0\r",
    ],
)
def test_scores_as_people_save_them(content):
    Path("scores.csv").write_bytes(content.encode())
    assert read_numbers(Path("scores.csv")).to_dict() == {"QNLI": {"a": 0.5, "b": -1200}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("model,QNLI\n", "no rows"),
        ("name,QNLI\na,1", "no column 'model'.*--model-column"),
        ("model;QNLI;RTE\na;1,500;1\nb;950;2", "line 2, column 'QNLI': '1,500'.*decimal point"),
        ("model;QNLI\na;0,5\nb;1.200", "line 2, column 'QNLI': '0,5'.*decimal point"),
        ("model,QNLI\na,91.2%\nb,50", "line 2 has '91.2%' and line 3 has '50'"),
        ("model;steps\na;950\nb;5.000", "line 3.*may separate thousands"),
        ("model,QNLI\na,0,5", "line 2: 3 fields"),
        ("model,QNLI\na,0.5\nb,#DIV/0!", "line 3.*#DIV/0!"),
        ("model,QNLI\na,0.5\nb,inf", "line 3.*not a finite number"),
        ("model,QNLI\na,0.5\na,0.6", "'a' is on lines 2 and 3"),
        ("model,QNLI,QNLI\na,0.5,0.6", "two columns named 'QNLI'"),
        ("model,notes\na,good", "no column of numbers"),
        ("```\nmodel,QNLI\na,1\n```", "code fence"),
    ],
)
def test_ambiguous_scores_name_the_cause(content, message):
    Path("scores.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_numbers(Path("scores.csv"))


def test_names_that_look_like_formulas_are_escaped_and_read_back():
    names = ["=1+1", "@a", "-b", "'=c", "'d"]
    write_csv(pd.DataFrame({"model": names, "+x": -1.0}), Path("a.csv"))
    assert Path("a.csv").read_text().splitlines()[:2] == ["model,'+x", "'=1+1,-1.0"]
    assert read_numbers(Path("a.csv")).to_dict() == {"+x": dict.fromkeys(names, -1.0)}


@pytest.mark.parametrize("label", ["d\r=1+1", "a;=1", "a\t=1"])
def test_text_that_could_start_another_cell_is_quoted(label):
    write_csv(pd.DataFrame({"label": [label], "count": 3}), Path("a.csv"))
    assert f'"{label}",3'.encode() in Path("a.csv").read_bytes()
