"""Reading the monitor's curves back from TensorBoard event files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pandas as pd
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from ..reporting.loggers import Resumed
from .console import UserError, note

_GROUPS = {"": "", "_plugin": "plugin/", "_subspace": "subspace/"}


@dataclass
class _Part:
    """What one call of ``fit`` or ``validate`` logged."""

    folder: Path
    time: float
    resumed: Resumed | None
    columns: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))


def read_runs(logdirs: Sequence[Path], prefix: str) -> dict[str, pd.DataFrame]:
    """Every run under ``logdirs``, as a table with one row a step and one column a key.

    A resumed job is joined to the run that its monitor names, wherever the two were logged.
    """
    folders: dict[Path, list[_Part]] = {}
    for logdir in logdirs:
        if not logdir.is_dir():
            raise UserError(f"{logdir} is not a folder. Give the folders that hold the runs' event files.")
        found = {file.parent.resolve(): file.parent for file in sorted(logdir.rglob("*tfevents*"))}
        if not found:
            raise UserError(f"{logdir} holds no TensorBoard event file.")
        folders |= {key: _read_folder(folder, prefix) for key, folder in found.items() if key not in folders}
        if not any(folders[key] for key in found):
            raise UserError(f"{logdir} has no tag that starts with '{prefix}/'. Give the monitor's prefix as --prefix.")

    runs: dict[str, pd.DataFrame] = {}
    for part in sorted((part for parts in folders.values() for part in parts), key=lambda part: part.time):
        table = pd.DataFrame(part.columns).rename_axis("step")
        if part.resumed and (name := _run_behind(part.resumed, runs)):
            kept = runs[name][runs[name].index <= min(part.resumed.step, table.index[0] - 1)]
            replaced = f", in place of {lost} later measurement(s)" if (lost := len(runs[name]) - len(kept)) else ""
            note(f"{part.folder} continues {name} from step {part.resumed.step}{replaced}.")
            runs[name] = pd.concat([kept, table])
        else:
            names = (f"{part.folder}{f' (run {number})' * (number > 1)}" for number in count(1))
            runs[next(name for name in names if name not in runs)] = table
    for name in [name for name, table in runs.items() if len(table) == 1]:
        note(f"{name} is a single measurement, as trainer.validate makes, and is left out.")
        del runs[name]
    return dict(sorted(runs.items()))


def _run_behind(resumed: Resumed, runs: dict[str, pd.DataFrame]) -> str | None:
    for name, table in reversed(runs.items()):
        if abs(table.get("entropy", {}).get(resumed.known_step, float("nan")) - resumed.entropy) < 2e-6:
            return name
    return None


def _read_folder(folder: Path, prefix: str) -> list[_Part]:
    """A part begins with the monitor's note that it resumes, or where the steps go back."""
    parts: list[_Part] = []
    for time, step, item in _events(folder, prefix):
        if isinstance(item, Resumed):
            parts.append(_Part(folder, time, item))
            continue
        key, value = item
        if not parts or step <= next(reversed(parts[-1].columns[key]), -1):
            parts.append(_Part(folder, time, None))
        parts[-1].columns[key][step] = value
    return [part for part in parts if part.columns]


def _events(folder: Path, prefix: str) -> Iterator[tuple[float, int, Resumed | tuple[str, float]]]:
    for file in sorted(folder.glob("*tfevents*"), key=_started):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                # A logger's own prefix comes before the tags of scalars, and not before those of text.
                if value.tensor.string_val and f"{prefix}/{Resumed.TAG}/text_summary".endswith(value.tag):
                    yield event.wall_time, event.step, Resumed.parse(value.tensor.string_val[0].decode())
                for suffix, key_prefix in _GROUPS.items() if value.HasField("simple_value") else ():
                    if value.tag.startswith(group := f"{prefix}{suffix}/"):
                        yield event.wall_time, event.step, (key_prefix + value.tag[len(group) :], value.simple_value)


def _started(file: Path) -> float:
    return next((event.wall_time for event in LegacyEventFileLoader(str(file)).Load()), 0.0)
