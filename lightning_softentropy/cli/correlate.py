"""``softentropy correlate``: the paper's table 1 and figure 5, for any models and scores."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .console import UserError, note, quoted, show, show_table, warn

if TYPE_CHECKING:
    import pandas as pd

_FEWEST_MODELS = 3
_SHOWN_PER_TASK = 8
_PLOTTED_PER_TASK = 6


def correlate(
    summary: Annotated[Path, Argument(help="summary.csv from `softentropy analyze`, or its folder.")],
    scores: Annotated[Path, Argument(help="A CSV file with a model column and one column a task.")],
    out: Annotated[Path | None, Option(help="Default: the folder `correlations` beside the summary.")] = None,
    measure: Annotated[
        list[str] | None, Option(help="A key or pattern such as 'disentanglement/*'; repeatable. Default: all.")
    ] = None,
    model_column: Annotated[str, Option(help="The column of model names in SCORES.")] = "model",
) -> None:
    """Correlate each measure with each task's score, across models."""
    import pandas as pd

    from ..reporting.statistics import correlations, with_level_sums
    from ..reporting.studies import scores_figure
    from .io.outputs import OutputFolder
    from .io.results import note_definition
    from .io.scores import read_numbers
    from .io.unrecorded import scatter_names

    summary = summary / "summary.csv" if summary.is_dir() else summary
    out = out or summary.parent / "correlations"
    note_definition(summary.parent)
    measures, tasks = _matched(read_numbers(summary), read_numbers(scores, model_column), summary, scores)
    measures = _selected(with_level_sums(measures), measure or ["*"])

    table = correlations(measures, tasks)
    tested = table.dropna(subset="p")
    if tested.empty:
        raise UserError(f"Nothing to correlate: no measure and task both vary over {_FEWEST_MODELS} or more models.")
    folder, pictures = OutputFolder(out), scatter_names(tasks)
    folder.check(["correlations.csv", *pictures])
    folder.write_table("correlations.csv", table)
    folder.remove("scatter-*.png")
    for task, picture in zip(tasks, pictures, strict=True):
        rows = tested[tested["task"] == task].sort_values("p", kind="stable")
        if rows.empty:
            warn(f"{task!r} is constant, or has under {_FEWEST_MODELS} scores, so it has no correlations.")
            continue
        show(f"\n{task}: the {min(len(rows), _SHOWN_PER_TASK)} strongest of {len(rows)} measures")
        shown = rows.head(_SHOWN_PER_TASK).drop(columns="task")
        show_table(
            shown.assign(p=shown["p"].map("{:.2g}".format), p_holm=shown["p_holm"].map("{:.2g}".format)), index=False
        )
        # The panels of the paper's figure 5, then the strongest of the rest.
        in_paper = rows["measure"].str.fullmatch("disentanglement/(token|bigram|trigram)")
        plotted = pd.concat([rows[in_paper].sort_index(), rows[~in_paper]])
        repeats = measures[plotted["measure"]].T.round(9).duplicated()  # share/token is disentanglement/token
        plotted = plotted[~repeats.to_numpy()].head(_PLOTTED_PER_TASK)
        folder.write_figure(picture, scores_figure(measures, tasks[task], plotted))
    show(
        f"\n{(tested['p'] < 0.05).sum()} of {len(tested)} tests have p < 0.05, "
        f"and {(tested['p_holm'] < 0.05).sum()} after Holm's correction for all {len(tested)}."
    )
    if not measure:
        note("Choosing measures beforehand, with --measure, makes the correction less severe.")
    note(f"Wrote {out / 'correlations.csv'}, with the scatter plots beside it.")


def _matched(
    measures: pd.DataFrame, tasks: pd.DataFrame, summary: Path, scores: Path
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows of the models in both files. Every model that loses a row or a cell is named."""
    for here, there, path, other in ((measures, tasks, summary, scores), (tasks, measures, scores, summary)):
        if len(alone := here.index.difference(there.index, sort=False)):
            warn(f"left out, being in {path} but not in {other}: {quoted(alone)}.")
    shared = measures.index.intersection(tasks.index, sort=False)
    if len(shared) < _FEWEST_MODELS:
        raise UserError(
            f"{len(shared)} model(s) are in both files, and a correlation needs {_FEWEST_MODELS}. "
            f"Spell the names in {scores} as they are in {summary}."
        )
    measures, tasks = measures.loc[shared], tasks.loc[shared]
    for task, values in tasks.items():
        if values.isna().any():
            warn(f"left out of {task!r}, having no score: {quoted(shared[values.isna()])}.")
    if (incomplete := measures.isna().any(axis=1)).any():
        warn(f"left out of the measures for which {summary} has no value: {quoted(shared[incomplete])}.")
    return measures, tasks


def _selected(measures: pd.DataFrame, patterns: Sequence[str]) -> pd.DataFrame:
    keys = []
    for pattern in patterns:
        matches = [key for key in measures if fnmatchcase(key.casefold(), pattern.casefold())]
        if not matches:
            raise UserError(f"--measure {pattern!r} matches no column. The first are {quoted(measures.columns[:5])}.")
        keys += matches
    return measures[list(dict.fromkeys(keys))]
