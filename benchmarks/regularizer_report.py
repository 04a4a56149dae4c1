"""The tables and the picture of the regulariser study."""

from matplotlib.figure import Figure
from timing import table


def print_tables(runs):
    """Print a table for each kind of run. A cell is a mean over seeds, and the loss has its standard deviation."""
    kinds = runs.setting.astype(str).str.split(", ").str[-1]
    for _, rows in runs.groupby(kinds, sort=False):
        row = table("Model", "Term", "Seeds", "Loss, or its change", "Mean cosine", "Rank", "Probe", "Neighbour")
        for (setting, term, weight), arm in rows.groupby(["setting", "term", "weight"], observed=True):
            is_first = term == "none"
            loss = f"{arm.loss.mean():.3f}" if is_first else f"{arm.change.mean():+.3f}"
            if len(arm) > 1 and not is_first:
                loss += f" ± {arm.change.std():.3f}"
            row(
                setting.split(",")[0] if is_first else "",
                term if is_first else f"{term} {weight:g}",
                str(len(arm)),
                loss,
                f"{arm.cosine.mean():.3f}",
                f"{arm['rank'].mean():.0f}",
                f"{arm.probe.mean():.3f}",
                f"{arm.neighbour.mean():.3f}",
            )


def draw(runs, picture):
    """Draw the change in loss against the mean cosine, for each term and weight that was tried."""
    settings = runs.groupby("setting", observed=True)
    figure = Figure(figsize=(4 * len(settings), 4.2), layout="constrained")
    panels = figure.subplots(1, len(settings), squeeze=False)[0]
    for axes, (setting, shown) in zip(panels, settings, strict=True):
        for index, (term, rows) in enumerate(shown.sort_values("weight").groupby("term", observed=True)):
            color = f"C{index - 1}" if index else "black"
            axes.plot(rows.cosine, rows.change, "o-", color=color, label=term)
            for point in rows[rows.weight > 0].itertuples():
                place = (point.cosine, point.change)
                axes.annotate(f"{point.weight:g}", place, (4, 4), textcoords="offset points", color=color, fontsize=8)
        axes.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        axes.set(title=setting, xlabel="mean cosine", xscale="log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.set_xticks([0.01, 0.03, 0.1, 0.3, 1])
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("change in validation loss (nats)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(picture, dpi=110)
