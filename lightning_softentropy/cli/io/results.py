"""The output folder of ``softentropy analyze``: its settings, one saved result a model, and the tables made of them."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...analysis.report import Report
from ..console import UserError, note
from .tables import write_csv, write_text

FORMAT_VERSION = 2  # format 1 has the same files, with the plain keys as 0.1.0 defined them
_MODEL_FACTS = ("model", "family", "run", "step", "parameters", "depth", "width", "max_length")
_LABELS_AT_EACH_END = 20


@dataclass
class Result:
    """One model's report, with what the figures and a rerun need to know about the model."""

    model: str
    fingerprint: str
    family: str
    run: str
    step: int | None
    parameters: int
    depth: int
    width: int
    max_length: int
    report: Report
    extreme_labels: list[dict[str, Any]]


# The rows that one result adds to each table.
_TABLES: dict[str, Callable[[Result], list[dict[str, Any]]]] = {
    "summary.csv": lambda result: [{"model": result.model, **result.report.summary}],
    "stderr.csv": lambda result: [{"model": result.model, **result.report.stderr}],
    "layers.csv": lambda result: _layer_rows(result, result.report.layers),
    "layers_stderr.csv": lambda result: _layer_rows(result, result.report.layer_stderr),
    "labels.csv": lambda result: [{"model": result.model, **row} for row in result.extreme_labels],
}
_MODEL_TABLE = "models.csv"


class ResultFolder:
    """Opening a folder checks that whatever it already holds was measured with the same ``settings``.

    ``data`` is recorded but not compared: the settings identify the text by its content.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], data: str) -> None:
        self.path = path
        self.version = FORMAT_VERSION
        self._header: dict[str, Any] = {"format_version": FORMAT_VERSION, "data": data, "settings": dict(settings)}
        if path.exists() and not path.is_dir():
            raise UserError(f"--out {path} is a file. Give a folder.")
        outputs = (*_TABLES, _MODEL_TABLE, "models/*.json", "figures/*.png")
        if (path / "settings.json").exists():
            self._check_settings()
        elif taken := [file for pattern in outputs for file in path.glob(pattern)]:
            raise UserError(
                f"{path} holds {taken[0].relative_to(path)}, which results could overwrite, and no settings.json to "
                "say that it is one of them. Use another --out."
            )
        path.mkdir(parents=True, exist_ok=True)

    def _check_settings(self) -> None:
        saved = _read_json(self.path / "settings.json")
        old, changes = saved.get("settings", {}), []
        self.version = saved["format_version"]
        if self.version == 1 and self._header["settings"]["scale"] is None and old.get("scale") == "100.0":
            old["scale"] = None  # the default of its time
        for key, value in self._header["settings"].items():
            if old.get(key) == value:
                continue
            if key == "text_sha256":
                changes.append(f"another text, or another amount of it, from {saved.get('data')}")
            else:
                changes.append(f"--{key.replace('_', '-')} was {old.get(key)} and is now {value}")
        if changes:
            raise UserError(
                f"{self.path} holds results with other settings ({'; '.join(changes)}). "
                "Use the same settings, or another --out."
            )

    def check_can_add(self, model: str) -> None:
        """Refuse to put today's values beside those of another definition."""
        if self.version != FORMAT_VERSION:
            raise UserError(
                f"{self.path} holds values of 0.1.0's definition, which those of {model} could not be compared with. "
                "Measure all the models into another --out."
            )

    def num_saved(self) -> int:
        return len(list(self.path.glob("models/*.json")))

    def load(self, model: str) -> Result | None:
        file = self._file(model)
        if not file.exists():
            return None
        self._check_settings()
        saved = _read_json(file)
        try:
            del saved["format_version"]
            report = _replace(saved.pop("report"), lambda value: value is None, math.nan)
            report.pop("spreads", None)  # of format 1
            return Result(**saved, report=Report(**report))
        except (KeyError, TypeError):
            raise UserError(f"{file} is damaged. Delete it to measure {model} again.") from None

    def save(self, result: Result) -> None:
        try:  # another job may have claimed the folder since it was opened
            with (self.path / "settings.json").open("x", encoding="utf-8") as file:
                file.write(json.dumps(self._header, indent=2) + "\n")
        except FileExistsError:
            self._check_settings()
        self.check_can_add(result.model)
        saved = {"format_version": FORMAT_VERSION, **asdict(result)}
        saved = _replace(saved, lambda value: isinstance(value, float) and math.isnan(value), None)  # JSON has no NaN
        write_text(json.dumps(saved) + "\n", self._file(result.model))

    def write_tables(self, results: Sequence[Result]) -> None:
        for name, rows_of in _TABLES.items():
            rows = [row for result in results for row in rows_of(result)]
            write_csv(pd.DataFrame(rows or {"model": []}), self.path / name)
        write_csv(model_table(results).reset_index(), self.path / _MODEL_TABLE)

    def _file(self, model: str) -> Path:
        """A readable name, and a hash to keep apart the models whose names differ only in punctuation or case."""
        stem = re.sub(r"[^A-Za-z0-9]+", "-", model)[-80:].strip("-")
        digest = hashlib.sha256(model.encode(errors="backslashreplace")).hexdigest()[:8]
        return self.path / "models" / f"{stem}-{digest}.json"


def note_definition(folder: Path) -> None:
    """Say so if a folder holds the values of 0.1.0."""
    with suppress(OSError, UserError):  # a table of the user's own has no settings
        if _read_json(folder / "settings.json")["format_version"] == 1:
            note(f"{folder} holds values of 0.1.0's definition, which depend on the width.")


def model_table(results: Sequence[Result]) -> pd.DataFrame:
    """What each model is, and how much text it was measured on."""
    rows = [
        {name: getattr(result, name) for name in _MODEL_FACTS} | {"positions": result.report.num_positions}
        for result in results
    ]
    return pd.DataFrame(rows).astype({"step": "Int64"}).set_index("model")


def extreme_labels(report: Report, tokenizer: Any, tag_names: Sequence[str]) -> list[dict[str, Any]]:
    """Each set's labels whose vectors vary most and least, as text."""
    rows = []
    for name in report.label_values:
        table = report.label_variation(name, tokenizer)
        if name == "pos":
            table["label"] = [tag_names[np.ravel(tag)[0]] for tag in table["label"]]
        ends = table[(table.index < _LABELS_AT_EACH_END) | (table.index >= len(table) - _LABELS_AT_EACH_END)]
        rows += [{"set": name, **row} for row in ends.to_dict("records")]
    return rows


def _layer_rows(result: Result, layers: Sequence[Mapping[str, float]]) -> list[dict[str, Any]]:
    return [
        {"model": result.model, "layer": index, "layer_name": name, **values}
        for index, (name, values) in enumerate(zip(result.report.layer_names, layers, strict=True))
    ]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        version = saved["format_version"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or was not written by softentropy. Use another --out.") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {version}, and this softentropy reads up to {FORMAT_VERSION}. "
            "Upgrade it, or use another --out."
        )
    return saved


def _replace(tree: Any, matches: Callable[[Any], bool], replacement: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _replace(value, matches, replacement) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_replace(value, matches, replacement) for value in tree]
    return replacement if matches(tree) else tree
