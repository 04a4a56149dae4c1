"""Recognising the commands' files in a folder that has no record of them, as 0.1.0 kept none."""

import re
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

_KEYS = r"(,(entropy|mean_cosine|effective_rank|\w+(/\w+)+))*"
_FIGURE = r"\x89PNG\r\n\x1a\n.{0,64}tEXtSoftware\x00Matplotlib"

# For each command, how each of its files starts, without quotes. The others count only if the first is there.
_COMMANDS = [
    {
        "settings.json": r"\{\s*format_version: [12],\s*data:",
        "summary.csv": rf"model{_KEYS}\n",
        "stderr.csv": rf"model{_KEYS}\n",
        "layers.csv": rf"model,layer,layer_name{_KEYS}\n",
        "layers_stderr.csv": rf"model,layer,layer_name{_KEYS}\n",
        "labels.csv": r"model(,set,label,count,variation,plugin/variation)?\n",
        "models.csv": r"model,family,run,step,parameters,depth,width,max_length,positions\n",
        "models/*.json": r"\{format_version: [12], model:",
        "figures/*.png": _FIGURE,
    },
    {
        "curves.csv": r"key,step,mean,low,high,runs\n",
        "trends.csv": r"key,first,last,peak,peak_step,rho\n",
        "curves.png": _FIGURE,
        "curves_plugin.png": _FIGURE,
    },
    {"correlations.csv": r"task,measure,n,rho,p,p_holm\n"},
]


def earlier_outputs(folder: Path) -> list[str]:
    """The names of the files that stand where 0.1.0 put its own, and start as those did."""
    names = []
    for starts in _COMMANDS:
        found = {pattern: _starting_with(folder, pattern, start) for pattern, start in starts.items()}
        if next(iter(found.values())):
            names += [name for files in found.values() for name in files]
    if "correlations.csv" in names:
        table = pd.read_csv(folder / "correlations.csv", dtype=str, keep_default_na=False)
        for name in scatter_names(table["task"].unique()):
            names += _starting_with(folder, name, _FIGURE)
    return names


def scatter_names(tasks: Iterable[str]) -> list[str]:
    """The names of the figures of ``softentropy correlate``."""
    stems = [re.sub(r"[\W_]+", "-", task).strip("-")[:50] for task in tasks]
    return [f"scatter-{number}-{stem}.png" for number, stem in enumerate(stems, start=1)]


def _starting_with(folder: Path, pattern: str, start: str) -> list[str]:
    return [
        file.relative_to(folder).as_posix()
        for file in folder.glob(pattern)
        if file.is_file() and re.match(start.encode(), file.read_bytes().replace(b'"', b""), re.DOTALL)
    ]
