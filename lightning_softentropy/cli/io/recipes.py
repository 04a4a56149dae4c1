"""Reading a folder of runs with their values by layer, and telling which runs are not alike."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ...reporting.comparison import MEAN
from ...reporting.history_file import JOB_SUFFIX, SUFFIX
from ...tracking.jobs import Job
from ...tracking.options import RunOptions
from ..console import UserError, first_line, quoted
from .events import read_runs
from .histories import read_history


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
        job = _read_job(note)
        if history.exists() and (job.run not in latest or job.started > latest[job.run][0].started):
            latest[job.run] = (job, history)
    runs = {str(path).removesuffix(f"/{stem}{SUFFIX}"): Run(job, read_history(path)) for job, path in latest.values()}
    if not runs or any(not any(file.parent.glob(f"{stem}{SUFFIX}")) for file in folder.rglob("*tfevents*")):
        for name, table in read_runs([folder], prefix).items():
            if (job := table.attrs["job"]).run not in latest:
                runs[name] = Run(job, table.assign(layer=MEAN).set_index("layer", append=True))
    if not runs:
        raise UserError(f"{folder} holds no run with more than one measurement.")
    return runs


def _read_job(path: Path) -> Job:
    try:
        return Job.from_json(path.read_text(encoding="utf-8-sig"))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not as the monitor wrote it: {first_line(error)}") from None


def unlike(jobs: Mapping[str, Job], with_models: bool) -> list[str]:
    """Return a sentence for each thing that the values depend on and in which the runs differ."""
    facts: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, job in jobs.items():
        if job.options is not None:
            facts["probe"][name] = job.probe
            for option, value in RunOptions.from_text(job.options)._asdict().items():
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
