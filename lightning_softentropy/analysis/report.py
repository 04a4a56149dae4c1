"""The result of a measurement."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..functional.geometry import GEOMETRY
from ..functional.labels import ngram_order

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass
class Report:
    """A model's measures. Every field is plain data, so ``dataclasses.asdict`` can be saved as JSON.

    Attributes:
        summary: Each key's mean over the layers, without layer 0 (the embeddings) unless there is no other.
        stderr: The standard error that the choice of points gives each mean. NaN with a single set of points.
        layers: Each layer's values, from layer 0.
        layer_stderr: Their standard errors.
        layer_names: Each layer's index or module name.
        num_positions: How many positions of text were measured.
        spreads: Each layer's entropy minus the mean entropy of single assignments, over the most that its width and
            the scale allow. It is 0 if all vectors point one way.
        label_values: What :meth:`label_variation` reads.
    """

    summary: dict[str, float]
    stderr: dict[str, float]
    layers: list[dict[str, float]] = field(repr=False)
    layer_stderr: list[dict[str, float]] = field(repr=False)
    layer_names: list[str]
    num_positions: int
    spreads: list[float] = field(default_factory=list, repr=False)
    label_values: dict[str, dict[str, list[Any]]] = field(default_factory=dict, repr=False)

    def table(self) -> "DataFrame":
        """Return a row for each layer and a column for each key."""
        import pandas as pd

        return pd.DataFrame(self.layers, index=pd.Index(self.layer_names, name="layer"))

    def label_variation(self, name: str = "token", tokenizer: Any = None, min_count: int = 10) -> "DataFrame":
        """Return a set's labels, from the one whose vectors vary most to the one that varies least.

        Only labels seen ``min_count`` times are listed: past the memory budget, only the commonest. With a tokenizer,
        n-grams are decoded, in reading order.
        """
        import pandas as pd

        if name not in self.label_values:
            raise ValueError(f"No values by label for {name!r}. analyze() gave them for {list(self.label_values)}.")
        table = pd.DataFrame(self.label_values[name])
        table = table[table["count"] >= min_count].sort_values("variation", ascending=False, ignore_index=True)
        if tokenizer is not None and ngram_order(name):
            table["label"] = [tokenizer.decode(ids) for ids in table["label"]]
        return table

    def plot_layers(self) -> "Figure":
        """Draw the main measures against depth."""
        from .plots import layer_profiles  # here, since matplotlib is slow to import

        return layer_profiles({"": self})

    def plot_information_plane(self) -> "Figure":
        """Draw input against next n-gram information. It needs ``next_`` label sets beside the input ones."""
        from .plots import information_plane

        return information_plane({"": self})


def in_summary(names: Sequence[str]) -> list[int]:
    """Return which of the layers a model's figure is the mean of."""
    return [slot for slot, name in enumerate(names) if name != "0"] or [0]


def summarise(
    names: list[str], views: Sequence[Mapping[str, Mapping[str, Tensor]]], num_positions: int, spreads: list[float]
) -> Report:
    """Average each layer's ``{prefix: {key: a value for each set of points}}``."""
    layers: list[dict[str, float]] = [{} for _ in names]
    errors: list[dict[str, float]] = [{} for _ in names]
    for layer, error, own in zip(layers, errors, views, strict=True):
        for prefix, values in own.items():
            keys = [key for key in values if key not in GEOMETRY]
            draws = torch.stack([values[key].reshape(-1) for key in keys]).cpu()
            count = draws.shape[1]
            spread = draws.std(1) / math.sqrt(count) if count > 1 else draws[:, 0] * math.nan
            layer.update(zip([prefix + key for key in keys], draws.mean(1).tolist(), strict=True))
            error.update(zip([prefix + key for key in keys], spread.tolist(), strict=True))
        exact = {key: float(value) for key, value in own[""].items() if key in GEOMETRY}
        layer.update(exact)
        error.update(dict.fromkeys(exact, 0.0))
    used = in_summary(names)
    summary = {key: sum(layers[slot][key] for slot in used) / len(used) for key in layers[0]}
    # Each layer has points of its own, so their errors are independent.
    stderr = {key: math.hypot(*(errors[slot][key] for slot in used)) / len(used) for key in layers[0]}
    return Report(summary, stderr, layers, errors, names, num_positions, spreads)
