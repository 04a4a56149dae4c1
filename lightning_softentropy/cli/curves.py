"""``softentropy curves``: the paper's figure 2, from the event files of several runs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .console import UserError, note, show, show_table, warn

if TYPE_CHECKING:
    import pandas as pd

_PEAK_KEY = "disentanglement/token"
_ONSET_KEY = "share/bigram"
_FAR_APART = 0.08  # seeds of one recipe have a smaller standard deviation at most steps


def curves(
    logdirs: Annotated[list[Path], Argument(metavar="LOGDIR...", help="Folders with event files, at any depth.")],
    out: Annotated[Path, Option(help="Folder for the tables and figures.")] = Path("curves"),
    prefix: Annotated[str, Option(help="The monitor's tag prefix.")] = "structure",
) -> None:
    """Average the monitor's curves over runs, with 95% bands and trends."""
    from ..reporting.statistics import curve_trends, mean_curves
    from ..reporting.studies import curves_figure
    from .io.events import check_definitions, read_runs
    from .io.outputs import OutputFolder

    logged = read_runs(logdirs, prefix)
    check_definitions({name: run.attrs["job"] for name, run in logged.items()})
    runs = {name: run.loc[:, ~run.columns.str.startswith("stderr/")] for name, run in logged.items()}
    for name, run in runs.items():
        note(f"{name}: {len(run)} measurements, steps {run.index[0]} to {run.index[-1]}")
        if run.isna().any(axis=None):
            warn(f"{name} has NaN or missing values from step {run.index[run.isna().any(axis=1)][0]}.")
    if not runs or (means := mean_curves(list(runs.values())))["step"].nunique() < 2:
        raise UserError("A curve needs at least two steps at which every run was measured. Compare runs of one recipe.")
    shared = set(means["step"])
    if unshared := {step for run in runs.values() for step in run.index} - shared:
        warn(f"{len(unshared)} step(s) that some run lacks are left out of the means, the first being {min(unshared)}.")
    if len(runs) == 1:
        note("One run gives no band: give several seeds for that.")

    _warn_unless_one_recipe(logdirs, runs)

    trends = curve_trends(means)
    mean = sum(run.loc[sorted(shared)] for run in logged.values()) / len(runs)
    peaks = {key: _milestone(mean, key) for key in (_PEAK_KEY, f"plugin/{_PEAK_KEY}") if key in trends.index}
    folder = OutputFolder(out)
    figures = {"curves.png": curves_figure(means, trends, peak=peaks.get(_PEAK_KEY))}
    if trends.index.str.startswith("plugin/").any():
        figures["curves_plugin.png"] = curves_figure(means, trends, plugin=True, peak=peaks.get(f"plugin/{_PEAK_KEY}"))
    folder.check(["curves.csv", "trends.csv", *figures])
    folder.write_table("curves.csv", means)
    folder.write_table("trends.csv", trends.reset_index())
    folder.remove("curves_plugin.png")
    for name, figure in figures.items():
        folder.write_figure(name, figure)

    shown = trends.index.str.match(r"(plugin/)?(entropy|variation|regularity|disentanglement|share)")
    show(f"\nMean of {len(runs)} run(s); rho is Spearman's, against step")
    show_table(trends[shown].rename_axis(None))
    for key, step in peaks.items():
        each = ", ".join(str(_milestone(run, key) or "none") for run in logged.values())
        verdict = "has no peak beyond its error bars" if step is None else f"peaks at step {step}"
        show(f"{key} {verdict} (each run: {each}).")
    if _ONSET_KEY in trends.index and (step := _milestone(mean, _ONSET_KEY)) is not None:
        show(f"Context counts from step {step}.")
    note(f"Wrote the tables and figures to {out}.")


def _milestone(run: pd.DataFrame, key: str) -> int | None:
    """Return the step of the token's peak or of the onset of context, by the monitor's own rules."""
    from ..tracking.milestones import context_onset, token_peak

    values = run[key].dropna()
    errors = run.reindex(index=values.index, columns=[f"stderr/{key.removeprefix('plugin/')}"]).fillna(0).iloc[:, 0]
    index = (context_onset if key == _ONSET_KEY else token_peak)(values, errors)
    return None if index is None else int(values.index[index])


def _warn_unless_one_recipe(logdirs: list[Path], runs: dict[str, pd.DataFrame]) -> None:
    import pandas as pd

    from ..reporting.comparison import MEAN, compared_keys, differences, significant
    from .io.recipes import unlike

    reasons = unlike({name: run.attrs["job"] for name, run in runs.items()}, with_models=True)
    for key in set(compared_keys(list(runs.values()))) - {"effective_rank"}:
        values = pd.concat([run[key] for run in runs.values()], axis=1, join="inner").dropna()
        late = values.iloc[len(values) // 2 :]
        if (apart := late.std(axis=1).dropna().median()) > _FAR_APART:
            reasons.append(f"their {key} has a standard deviation of {apart:.2f}.")
    tables = {name: run.assign(layer=MEAN).set_index("layer", append=True) for name, run in runs.items()}
    groups = {str(top): [t for name, t in tables.items() if Path(name).is_relative_to(top)] for top in logdirs}
    for row in significant(differences({name: group for name, group in groups.items() if len(group) > 1})).itertuples():
        reasons.append(f"{row.a} and {row.b} differ in {row.key} by more than their runs do.")
    if reasons:
        warn(
            f"these may not be seeds of one recipe, since {reasons[0]} `softentropy compare` is for different recipes."
        )
