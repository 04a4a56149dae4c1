"""Each layer's values through a run, at a bounded size."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..analysis.report import Report, in_summary

MAX_STEPS = 128


@dataclass
class History:
    """What the monitor's pictures show."""

    layers: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    values: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.float32))  # (steps, layers, keys)

    def add(self, step: int, report: Report) -> None:
        """Record a measurement, in place of any at that step or later."""
        keys = [key for key in report.summary if key.split("/")[0] in ("entropy", "disentanglement", "information")]
        same = (self.layers, self.keys) == (report.layer_names, keys)
        earlier = sum(other < step for other in self.steps) if same else 0
        row = torch.tensor(
            [[[layer[key] for key in keys] for layer in report.layers]], dtype=torch.float32, device="cpu"
        )
        self.layers, self.keys, self.steps = report.layer_names, keys, [*self.steps[:earlier], step]
        self.values = torch.cat([self.values[:earlier], row]) if earlier else row
        if len(self.steps) > MAX_STEPS:
            # Drop the step whose neighbours are closest on a square-root axis, which spares the early ones.
            drop = min(range(1, MAX_STEPS), key=lambda i: self.steps[i + 1] ** 0.5 - self.steps[i - 1] ** 0.5)
            del self.steps[drop]
            self.values = torch.cat([self.values[:drop], self.values[drop + 1 :]])

    @property
    def label_sets(self) -> list[str]:
        return [key.removeprefix("information/") for key in self.keys if key.startswith("information/")]

    def by_layer(self, key: str) -> Tensor:
        """Return ``(steps, layers)``."""
        return self.values[..., self.keys.index(key)]

    def curve(self, key: str) -> Tensor:
        """Return the model's figure at each step."""
        return self.by_layer(key)[:, in_summary(self.layers)].mean(1)

    def state_dict(self) -> dict[str, Any]:
        """Return the constructor's arguments."""
        return asdict(self)
