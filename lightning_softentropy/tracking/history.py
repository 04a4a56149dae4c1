"""Every measurement of a run, by step and layer."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from ..analysis.report import DEFINITION, Report, in_summary

if TYPE_CHECKING:
    from pandas import DataFrame


def _nothing(*shape: int) -> Tensor:
    return torch.full(shape, math.nan, dtype=torch.float32, device="cpu")


@dataclass
class History:
    """What the pictures, the findings and ``monitor.history()`` are made of. Each list has an entry for each step."""

    layers: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    values: Tensor = field(default_factory=lambda: _nothing(0, 0, 0))  # (steps, layers, keys)
    errors: Tensor = field(default_factory=lambda: _nothing(0, 0))  # (steps, keys), of the means over layers
    losses: list[float] = field(default_factory=list)  # the recent training loss, or NaN
    definitions: list[int] = field(default_factory=list)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo :meth:`state_dict`. Format 1 has only the values of some keys, as 0.1.0 defined them."""
        count = len(state["steps"])
        older: dict[str, Any] = {
            "errors": _nothing(count, len(state["keys"])),
            "losses": [math.nan] * count,
            "definitions": [1] * count,
        }
        return cls(**older | state)

    def state_dict(self) -> dict[str, Any]:
        """Return the fields, as tensors and plain values."""
        return {name: list(value) if isinstance(value, list) else value for name, value in vars(self).items()}

    def add(self, step: int, report: Report, loss: float = math.nan) -> None:
        """Record a measurement. A layer or a key that only some steps have is NaN at the others."""
        layers = list(dict.fromkeys([*self.layers, *report.layer_names]))
        keys = list(dict.fromkeys([*self.keys, *report.summary]))
        values, errors = _nothing(len(self.steps) + 1, len(layers), len(keys)), _nothing(len(self.steps) + 1, len(keys))
        if self.steps:
            values[:-1, : len(self.layers), : len(self.keys)], errors[:-1, : len(self.keys)] = self.values, self.errors
        for name, layer in zip(report.layer_names, report.layers, strict=True):
            values[-1, layers.index(name)] = values.new_tensor([layer.get(key, math.nan) for key in keys])
        errors[-1] = errors.new_tensor([report.stderr.get(key, math.nan) for key in keys])
        self.layers, self.keys, self.values, self.errors = layers, keys, values, errors
        self.steps.append(step)
        self.losses.append(loss)
        self.definitions.append(DEFINITION)

    def since(self, index: int) -> "History":
        """Return the measurements from the one at ``index`` on."""
        return self._part(slice(index, None))

    def until(self, step: int) -> "History":
        """Return the measurements up to and including a step."""
        return self._part(slice(sum(earlier <= step for earlier in self.steps)))

    def _part(self, which: slice) -> "History":
        by_step = {name: value[which] for name, value in vars(self).items() if name not in ("layers", "keys")}
        return History(self.layers, self.keys, **by_step)

    @property
    def num_outdated(self) -> int:
        """How many of the first measurements are of an earlier definition."""
        return len(self.steps) - self.definitions.count(DEFINITION)

    @property
    def label_sets(self) -> list[str]:
        return [key.removeprefix("information/") for key in self.keys if key.startswith("information/")]

    def by_layer(self, key: str) -> Tensor:
        """Return ``(steps, layers)``."""
        return self.values[..., self.keys.index(key)]

    def curve(self, key: str) -> Tensor:
        """Return the model's figure at each step."""
        return self.by_layer(key)[:, in_summary(self.layers)].mean(1)

    def error(self, key: str) -> Tensor:
        """Return the standard error of the model's figure at each step."""
        return self.errors[:, self.keys.index(key)]

    def layer(self, slot: int) -> int | str:
        """Return a layer as users know it: by its index, or by its name if any layer has one."""
        return int(self.layers[slot]) if all(map(str.isdigit, self.layers)) else self.layers[slot]

    def table(self, with_definition: bool | None = None) -> "DataFrame":
        """Return a row for each step and layer. A run that began with another definition has a column that says so."""
        import pandas as pd

        table = pd.DataFrame(self.values.flatten(0, 1).double().numpy(), columns=self.keys)
        table.insert(0, "step", [step for step in self.steps for _ in self.layers])
        table.insert(1, "layer", [self.layer(slot) for slot in range(len(self.layers))] * len(self.steps))
        if self.num_outdated if with_definition is None else with_definition:
            table["definition"] = [definition for definition in self.definitions for _ in self.layers]
        return table
