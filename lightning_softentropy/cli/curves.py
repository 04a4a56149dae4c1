"""``softentropy curves``: the paper's figure 2, from the event files of several runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .console import UserError, note, show, show_table, warn

_PEAK_KEY = "disentanglement/token"


def curves(
    logdirs: Annotated[list[Path], Argument(metavar="LOGDIR...", help="Folders with event files, at any depth.")],
    out: Annotated[Path, Option(help="Folder for the tables and figures.")] = Path("curves"),
    prefix: Annotated[str, Option(help="The monitor's tag prefix.")] = "structure",
) -> None:
    """Average the monitor's curves over runs, with 95% bands and trends."""
    from ..reporting.statistics import curve_trends, mean_curves
    from ..reporting.studies import curves_figure, save_figure
    from .io.events import check_definitions, read_runs
    from .io.tables import write_csv

    runs = read_runs(logdirs, prefix)
    check_definitions(runs)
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

    trends = curve_trends(means)
    write_csv(means, out / "curves.csv")
    write_csv(trends.reset_index(), out / "trends.csv")
    save_figure(curves_figure(means, trends), out / "curves.png")
    (out / "curves_plugin.png").unlink(missing_ok=True)
    if trends.index.str.startswith("plugin/").any():
        save_figure(curves_figure(means, trends, plugin=True), out / "curves_plugin.png")

    shown = trends.index.str.match(r"(plugin/)?(entropy|variation|regularity|disentanglement|share)")
    show(f"\nMean of {len(runs)} run(s); rho is Spearman's, against step")
    show_table(trends[shown].rename_axis(None))
    for key in (_PEAK_KEY, f"plugin/{_PEAK_KEY}"):
        if key in trends.index:
            each = ", ".join(str(run[key].idxmax()) for run in runs.values())
            step = trends.at[key, "peak_step"]
            remark = " That is the last step, so it may still be rising." if step == max(shared) else ""
            show(f"{key} peaks at step {step} (each run: {each}).{remark}")
    note(f"Wrote the tables and figures to {out}.")
