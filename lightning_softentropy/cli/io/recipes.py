"""Reading a folder of runs with their values by layer, and telling which runs are not alike."""

import ast
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ...analysis.report import DEFINITION
from ...reporting.comparison import MEAN
from ...reporting.history_file import JOB_SUFFIX, SUFFIX
from ...tracking.jobs import Job
from ..console import UserError, first_line, quoted
from .events import read_runs
from .tables import read_rows

_INDEX = ["step", "layer"]
_OPTIONS = (
    "labels context num_tokens submodule decoder layers num_points scale subspace_dim seed points num_draws min_count"
)


class Run(NamedTuple):
    """A run's latest job, and a row of its values for each step and layer."""

    job: Job
    table: pd.DataFrame


def read_recipe(folder: Path, prefix: str) -> dict[str, Run]:
    """Return the runs under a folder. One that has only event files has only its means over layers."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give one folder for each recipe, with its runs inside.")
    stem = prefix.replace("/", "_")
    latest: dict[str, tuple[Job, Path]] = {}
    for note in sorted(folder.rglob(f"{stem}{JOB_SUFFIX}*")):
        history = note.with_name(note.name.replace(JOB_SUFFIX, SUFFIX))
        job = _read(note, lambda path: Job.from_json(path.read_text(encoding="utf-8")))
        if history.exists() and (job.run not in latest or job.started > latest[job.run][0].started):
            latest[job.run] = (job, history)
    runs = {
        str(path).removesuffix(f"/{stem}{SUFFIX}"): Run(job, _read(path, _history)) for job, path in latest.values()
    }
    if not runs or any(not any(file.parent.glob(f"{stem}{SUFFIX}")) for file in folder.rglob("*tfevents*")):
        for name, table in read_runs([folder], prefix).items():
            if (job := table.attrs["job"]).run not in latest:
                runs[name] = Run(job, table.assign(layer=MEAN).set_index("layer", append=True))
    if not runs:
        raise UserError(f"{folder} holds no run with more than one measurement.")
    return runs


def _read(path: Path, read: Any) -> Any:
    try:
        return read(path)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not as the monitor wrote it: {first_line(error)}") from None


def _history(path: Path) -> pd.DataFrame:
    header, _, rows = read_rows(path, ["step"], "the header step")
    table = pd.DataFrame(
        [cells for _, cells in rows], columns=[name.lower() if name.lower() in _INDEX else name for name in header]
    )
    table = table.drop(columns="", errors="ignore").replace("", "nan")
    table["step"] = pd.to_numeric(table["step"]).astype(int)
    if table["layer"].str.fullmatch(r"\d+\.0").all():  # as a spreadsheet may write whole numbers
        table["layer"] = table["layer"].str.removesuffix(".0")
    table = table.set_index(_INDEX).astype(float)
    if table.empty or "entropy" not in table:
        raise ValueError("it has no values of entropy.")
    if "definition" in table:
        table = table[table.pop("definition") == DEFINITION]
    layers = table.index.get_level_values("layer")
    counted = table[layers != "0"] if (layers != "0").any() else table
    mean = counted.groupby("step").mean().mask(counted.isna().groupby("step").any())
    mean = mean.assign(layer=MEAN).set_index("layer", append=True)
    return pd.concat([mean, table])


def unlike(jobs: Mapping[str, Job], with_models: bool) -> list[str]:
    """Return a sentence for each thing that the values depend on and in which the runs differ."""
    facts: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, job in jobs.items():
        if job.options is not None:
            facts["probe"][name] = job.probe
            for option, value in zip(
                _OPTIONS.split(), ast.literal_eval(job.options.replace("inf,", "1e999,")), strict=True
            ):
                facts[f"monitor's {option}"][name] = repr(value)
            if with_models:
                facts["model's widths"][name] = repr(job.widths)
    sentences = []
    for fact, values in facts.items():
        groups: dict[Any, list[str]] = defaultdict(list)
        for name, value in values.items():
            groups[value].append(name)
        if len(groups) > 1:
            labels = [""] * len(groups) if fact == "probe" else [f"{value} in " for value in groups]
            sides = [label + quoted(names) for label, names in zip(labels, groups.values(), strict=True)]
            sentences.append(f"the runs differ in the {fact}: {' against '.join(sides)}.")
    return sentences
