"""``softentropy compare``: whether two or more recipes differ, and where."""

from __future__ import annotations

from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .console import UserError, note, show, warn

if TYPE_CHECKING:
    import pandas as pd


def compare(
    folders: Annotated[list[Path], Argument(metavar="A B...", help="A folder for each recipe, with its seeds inside.")],
    out: Annotated[Path, Option(help="Folder for the table and the figure.")] = Path("comparison"),
    prefix: Annotated[str, Option(help="The monitor's tag prefix.")] = "structure",
) -> None:
    """Say in which measures, layers and steps some recipes differ by more than their seeds do."""
    from ..reporting.comparison import comparison_figure, differences, significant
    from .io.events import check_definitions
    from .io.outputs import OutputFolder
    from .io.recipes import read_recipe, unlike

    if len({folder.resolve() for folder in folders}) < max(len(folders), 2):
        raise UserError("Give two or more different folders, one for each recipe.")
    recipes = {str(folder): read_recipe(folder, prefix) for folder in folders}
    runs = {name: run for recipe in recipes.values() for name, run in recipe.items()}
    if len(runs) < sum(map(len, recipes.values())):
        raise UserError("One of the folders lies inside another. Give each recipe a folder of its own.")
    jobs = {name: run.job for name, run in runs.items()}
    check_definitions(jobs)
    for sentence in unlike(jobs, with_models=False):
        warn(f"{sentence} That alone can make their values differ.")
    for name, run in runs.items():
        if run.table["entropy"].isna().any():
            warn(f"{name} is NaN from step {run.table.index[run.table['entropy'].isna()][0][0]}, which is left out.")
    for name, recipe in recipes.items():
        note(f"{name}: {len(recipe)} run(s)")

    tables = {name: [run.table for run in recipe.values()] for name, recipe in recipes.items()}
    table = differences(tables)
    if table.empty:
        raise UserError("The runs have no step in common. Measure them with the same every_n_train_steps.")
    found = significant(table)
    output = OutputFolder(out)
    output.check(["differences.csv", "comparison.png"])
    output.write_table("differences.csv", table)
    output.write_figure("comparison.png", comparison_figure(tables, found))
    for a, b in combinations(recipes, 2):
        _say(a, b, table[(table["a"] == a) & (table["b"] == b)], found, min(len(recipes[a]), len(recipes[b])))
    note(f"Wrote {out / 'differences.csv'} and {out / 'comparison.png'}.")


def _say(a: str, b: str, tests: pd.DataFrame, found: pd.DataFrame, fewest_runs: int) -> None:
    found = found[found.index.isin(tests.index)]
    if tests.empty:
        show(f"{a} and {b} have no step in common.")
    elif tests["p"].isna().all():
        show(f"{a} and {b} have one run each, so chance cannot be judged. The figure shows their curves.")
    elif found.empty:
        more = " With under three seeds a side, only a very large one would show." if fewest_runs < 3 else ""
        show(f"No difference between {a} and {b} beyond chance, in {len(tests)} tests with Holm's correction.{more}")
    else:
        show(f"{b} differs from {a}, in {len(found)} of {len(tests)} tests after Holm's correction:")
        for (key, is_higher), rows in found.groupby(["key", found["difference"] > 0], sort=False):
            layers = sorted(set(rows["layer"]), key=lambda layer: (len(layer), layer))
            named = [layer for layer in layers if layer != "mean"]
            where = f"layer{'s' if len(named) > 1 else ''} {', '.join(named)}" if named else "the mean over layers"
            size, steps = rows["difference"].abs().max(), f"{rows['step'].min():,} to {rows['last_step'].max():,}"
            show(f"  {key} is {'higher' if is_higher else 'lower'} by up to {size:.3f} in {where}, at steps {steps}.")
