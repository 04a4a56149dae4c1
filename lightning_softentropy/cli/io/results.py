"""The output folder of ``softentropy analyze``: its settings, one saved result a model, and the tables made of them."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...analysis.report import Report
from ..console import UserError, note
from .outputs import OutputFolder

FORMAT_VERSION = 2  # format 1 has the same files, with the plain keys as 0.1.0 defined them
_MODEL_FACTS = ("model", "family", "run", "step", "parameters", "depth", "width", "max_length")
_LABELS_AT_EACH_END = 20
_SAVED = "models/*-" + "[0-9a-f]" * 8 + ".json"
OLD_PREFIX = "0.1.0/"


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
    format_version: int = FORMAT_VERSION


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
        self.files = OutputFolder(path)
        self._header: dict[str, Any] = {"format_version": FORMAT_VERSION, "data": data, "settings": dict(settings)}
        if (path / "settings.json").exists():
            self._check_settings()
        elif self.num_saved():
            raise UserError(
                f"{path / 'models'} holds results, and there is no settings.json to say how they were measured. "
                "Use another --out."
            )
        self.files.check([*_TABLES, _MODEL_TABLE])
        path.mkdir(parents=True, exist_ok=True)

    def _check_settings(self) -> None:
        saved = _read_json(self.path / "settings.json")
        old, changes = saved.get("settings", {}), []
        if saved["format_version"] == 1 and self._header["settings"]["scale"] is None and old.get("scale") == "100.0":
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

    def check_can_save(self, models: Iterable[str]) -> None:
        self.files.check(map(_file_name, models))

    def num_saved(self) -> int:
        return len(list(self.path.glob(_SAVED)))

    def load(self, model: str) -> Result | None:
        file = self.path / _file_name(model)
        if not file.exists():
            return None
        self._check_settings()
        saved = _read_json(file)
        try:
            report = _replace(saved.pop("report"), lambda value: value is None, math.nan)
            report.pop("spreads", None)  # of format 1
            return Result(**saved, report=Report(**report))
        except (KeyError, TypeError):
            raise UserError(f"{file} is damaged. Delete it to measure {model} again.") from None

    def save(self, result: Result) -> None:
        try:  # another job may have claimed the folder since it was opened
            self.files.create("settings.json", (json.dumps(self._header, indent=2) + "\n").encode())
        except FileExistsError:
            self._check_settings()
        saved = {"format_version": result.format_version, **asdict(result)}
        saved = _replace(saved, lambda value: isinstance(value, float) and math.isnan(value), None)  # JSON has no NaN
        self.files.write(_file_name(result.model), (json.dumps(saved) + "\n").encode())

    def write_tables(self, results: Sequence[Result]) -> None:
        newest = max(result.format_version for result in results)
        results = [result if result.format_version == newest else _set_apart(result) for result in results]
        for name, rows_of in _TABLES.items():
            rows = [row for result in results for row in rows_of(result)]
            self.files.write_table(name, pd.DataFrame(rows or {"model": []}))
        self.files.write_table(_MODEL_TABLE, model_table(results).reset_index())


def _file_name(model: str) -> str:
    """A readable name, and a hash to keep apart the models whose names differ only in punctuation or case."""
    stem = re.sub(r"[^A-Za-z0-9]+", "-", model)[-80:].strip("-")
    digest = hashlib.sha256(model.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"models/{stem}-{digest}.json"


def of_newest_definition(results: Sequence[Result]) -> list[Result]:
    """The results whose plain keys can be compared: all of them, unless only some are from 0.1.0."""
    newest = max(result.format_version for result in results)
    return [result for result in results if result.format_version == newest]


def _set_apart(result: Result) -> Result:
    """Rename the plain keys of a result of 0.1.0, so that no column mixes two definitions."""

    def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
        same = ("set", "label", "count")
        return {key if "plugin/" in key or key in same else OLD_PREFIX + key: value for key, value in values.items()}

    report = replace(
        result.report,
        summary=renamed(result.report.summary),
        stderr=renamed(result.report.stderr),
        layers=list(map(renamed, result.report.layers)),
        layer_stderr=list(map(renamed, result.report.layer_stderr)),
    )
    return replace(result, report=report, extreme_labels=list(map(renamed, result.extreme_labels)))


def note_definition(folder: Path) -> None:
    """Say so if a folder holds values of 0.1.0."""
    with suppress(OSError, UserError):  # a table of the user's own has no such files beside it
        versions = {_read_json(file)["format_version"] for file in folder.glob(_SAVED)}
        if versions == {1}:
            note(f"{folder} holds values of 0.1.0's definition, which depend on the width.")
        elif 1 in versions:
            note(
                f"{folder} also holds results of 0.1.0's definition. In a table with newer ones, their plain keys "
                f"start with {OLD_PREFIX}, and they are left out of the figures. The plugin/ keys can be compared."
            )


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
