"""Reading the monitor's curves back from TensorBoard event files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import pandas as pd
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from ...tracking.jobs import TAG, Job
from ..console import UserError, note, quoted, warn

_GROUPS = {"": "", "_plugin": "plugin/", "_subspace": "subspace/", "_stderr": "stderr/"}


@dataclass(eq=False)
class _Part:
    """What one call of ``fit`` or ``validate`` logged."""

    folder: Path
    time: float
    job: Job
    columns: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))


def read_runs(logdirs: Sequence[Path], prefix: str) -> dict[str, pd.DataFrame]:
    """Every run under ``logdirs``, as a table with one row a step and one column a key or its ``stderr/``.

    A run is its latest job with those that it descends from, wherever they were logged.
    """
    folders: dict[Path, list[_Part]] = {}
    for logdir in logdirs:
        if not logdir.is_dir():
            raise UserError(f"{logdir} is not a folder. Give the folders that hold the runs' event files.")
        found = {file.parent.resolve(): file.parent for file in sorted(logdir.rglob("*tfevents*"))}
        if not found:
            raise UserError(f"{logdir} holds no TensorBoard event file.")
        folders |= {key: _read_folder(folder, prefix) for key, folder in found.items() if key not in folders}
        if not any(part.columns for key in found for part in folders[key]):
            raise UserError(f"{logdir} has no tag that starts with '{prefix}/'. Give the monitor's prefix as --prefix.")

    parts = sorted((part for parts in folders.values() for part in parts), key=lambda part: part.time)
    runs: dict[str, pd.DataFrame] = {}
    for line in _lines(parts):
        names = (f"{line[0].folder}{f' (run {number})' if number > 1 else ''}" for number in count(1))
        name = next(name for name in names if name not in runs)
        runs[name] = _joined(name, line)
    for name in [name for name, table in runs.items() if len(table) == 1]:
        note(f"{name} is a single measurement, as trainer.validate makes, and is left out.")
    return {name: table for name, table in sorted(runs.items()) if len(table) > 1}


def check_definitions(jobs: Mapping[str, Job]) -> None:
    """Refuse runs whose plain keys mean different things, and say so if all mean what they did in 0.1.0."""
    old = [name for name, job in jobs.items() if job.definition == 1]
    if old and len(old) < len(jobs):
        raise UserError(
            f"{quoted(old)} hold values of 0.1.0's definition, which cannot be compared with the other runs'. Give "
            "these by themselves, or measure their checkpoints again with `softentropy analyze`."
        )
    if old:
        note("These are values of 0.1.0's definition, which depend on the width.")


def _lines(parts: list[_Part]) -> list[list[_Part]]:
    """Return each run's jobs, from its first to its latest."""
    lines: dict[_Part, list[_Part]] = {}
    latest: dict[_Part, list[_Part]] = {}  # by first job
    for index, part in enumerate(parts):
        parent = _parent(part.job, parts[:index])
        lines[part] = line = [part] if parent is None else [*lines[parent], part]
        if not part.columns:
            continue
        for abandoned in set(latest.get(line[0], [])) - set(line):
            note(f"{abandoned.folder} is left out, since a later job resumed its run from another checkpoint.")
        latest[line[0]] = line
    return list(latest.values())


def _parent(job: Job, earlier: list[_Part]) -> _Part | None:
    if job.parent_point is not None:
        step, entropy = job.parent_point
        matches = [p for p in earlier if abs(p.columns.get("entropy", {}).get(step, float("nan")) - entropy) < 2e-6]
    else:  # if the parent's files are gone, the run's other jobs may still be there
        matches = [part for part in earlier if part.job.id == job.parent]
        matches = matches or [part for part in earlier if part.job.run == job.run]
    return matches[-1] if matches else None


def _joined(name: str, line: list[_Part]) -> pd.DataFrame:
    table = pd.DataFrame(line[0].columns)
    for before, part in pairwise(line):
        more = pd.DataFrame(part.columns)
        kept = table[table.index <= min([part.job.step, *(more.index - 1)])]
        if part.job.definition != before.job.definition:
            warn(f"{name} is left out before step {part.job.step}, where 0.1.0 logged values of its own definition.")
            table = more
            continue
        replaced = f", in place of {lost} later measurement(s)" if (lost := len(table) - len(kept)) else ""
        note(f"{part.folder} continues {name} from step {part.job.step}{replaced}.")
        table = pd.concat([kept, more])
    table.attrs["job"] = line[-1].job
    return table.rename_axis("step")


def _read_folder(folder: Path, prefix: str) -> list[_Part]:
    """A part begins with the monitor's note of a job or, in files that have none, where the steps go back."""
    parts: list[_Part] = []
    for time, step, item in _events(folder, prefix):
        if isinstance(item, Job):
            parts.append(_Part(folder, time, item))
            continue
        key, value = item
        if not parts or step <= next(reversed(parts[-1].columns.get(key, {})), -1):
            parts.append(_Part(folder, time, Job(step, definition=1)))
        parts[-1].columns[key][step] = value
    return parts


def _events(folder: Path, prefix: str) -> Iterator[tuple[float, int, Job | tuple[str, float]]]:
    for file in sorted(folder.glob("*tfevents*"), key=_started):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if item := _item(value, prefix):
                    yield event.wall_time, event.step, item


def _item(value: Any, prefix: str) -> Job | tuple[str, float] | None:
    if value.HasField("simple_value"):
        for suffix, key_prefix in _GROUPS.items():
            if value.tag.startswith(group := f"{prefix}{suffix}/"):
                return key_prefix + value.tag.removeprefix(group), value.simple_value
    # A logger's own prefix comes before the tags of scalars, and not before those of text.
    elif value.tensor.string_val and f"{prefix}/{TAG}/text_summary".endswith(value.tag):
        return Job.from_json(value.tensor.string_val[0].decode())
    elif value.tensor.string_val and f"{prefix}/resumed/text_summary".endswith(value.tag):  # the sentence of 0.1.0
        step, entropy, known_step = re.findall(r"(?:step|entropy) (\S+)", value.tensor.string_val[0].decode())
        return Job(int(step), definition=1, parent_point=(int(known_step), float(entropy)))
    return None


def _started(file: Path) -> float:
    return next((event.wall_time for event in LegacyEventFileLoader(str(file)).Load()), 0.0)
