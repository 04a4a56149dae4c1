"""Reading the monitor's curves back from TensorBoard event files."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from tensorboard.backend.event_processing import event_accumulator

from .console import UserError

_GROUPS = {"": "", "_plugin": "plugin/", "_subspace": "subspace/"}


def read_runs(logdirs: Sequence[Path], prefix: str) -> dict[str, pd.DataFrame]:
    """Every run under ``logdirs``, as a table with one row a step and one column a key.

    A folder of event files is a run, unless it starts later than the others under its log directory: it then
    continues a run, as a resumed Lightning job does in a new ``version_N``.
    """
    runs: dict[str, pd.DataFrame] = {}
    seen: set[Path] = set()
    for logdir in logdirs:
        if not logdir.is_dir():
            raise UserError(f"{logdir} is not a folder. Give the folders that hold the runs' event files.")
        folders = dict.fromkeys(file.parent for file in sorted(logdir.rglob("*tfevents*"), key=lambda file: file.name))
        if not folders:
            raise UserError(f"{logdir} holds no TensorBoard event file.")
        parts = {folder: table for folder in folders if not (table := _read_folder(folder, prefix)).empty}
        if not parts:
            raise UserError(f"{logdir} has no tag that starts with '{prefix}/'. Give the monitor's prefix as --prefix.")
        for folder, table in sorted(_joined(parts).items()):
            if folder.resolve() not in seen:
                seen.add(folder.resolve())
                runs[str(folder)] = table
    return runs


def _read_folder(folder: Path, prefix: str) -> pd.DataFrame:
    # 0 keeps every scalar; by default only a sample of 10,000 is kept.
    sizes = {event_accumulator.SCALARS: 0, event_accumulator.IMAGES: 1}
    events = event_accumulator.EventAccumulator(str(folder), size_guidance=sizes).Reload()
    columns = {}
    for tag in events.Tags()["scalars"]:
        for suffix, key_prefix in _GROUPS.items():
            if tag.startswith(group := f"{prefix}{suffix}/"):
                # Of several values at one step, the last written stands.
                columns[key_prefix + tag.removeprefix(group)] = {item.step: item.value for item in events.Scalars(tag)}
    return pd.DataFrame(columns).sort_index().rename_axis("step")


def _joined(parts: dict[Path, pd.DataFrame]) -> dict[Path, pd.DataFrame]:
    start = min(table.index[0] for table in parts.values())
    runs = {folder: table for folder, table in parts.items() if table.index[0] == start}
    for folder, table in parts.items():
        if folder in runs:
            continue
        if len(runs) > 1:
            raise UserError(
                f"{folder} starts at step {table.index[0]} and could continue any of {len(runs)} runs. "
                "Give each run a log directory of its own, and name each."
            )
        [(first, earlier)] = runs.items()
        runs[first] = pd.concat([earlier[earlier.index < table.index[0]], table])
    return runs
