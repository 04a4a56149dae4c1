"""The result of a measurement."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..functional.labels import ngram_order
from ..functional.tables.chance import REPLICATES

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

DEFINITION = 2  # of the plain keys; 1 is that of 0.1.0
_MARGIN = 1.2  # fitted: labels that share a row of text are not independent, and a few draws understate noise


@dataclass
class Report:
    """A model's measures. Every field is plain data, so ``dataclasses.asdict`` can be saved as JSON.

    Attributes:
        summary: Each key's mean over the layers, without layer 0 (the embeddings) unless there is no other.
        stderr: The standard error of each mean: from the text, the shuffles and the points, or for ``plugin/`` keys
            from the points alone. NaN with ``num_draws=1``.
        layers: Each layer's values, from layer 0.
        layer_stderr: Their standard errors.
        layer_names: Each layer's index or module name.
        num_positions: How many positions of text were measured.
        label_values: What :meth:`label_variation` reads.
    """

    summary: dict[str, float]
    stderr: dict[str, float]
    layers: list[dict[str, float]] = field(repr=False)
    layer_stderr: list[dict[str, float]] = field(repr=False)
    layer_names: list[str]
    num_positions: int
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
            raise ValueError(f"No values by label for {name!r}. There are some for {list(self.label_values)}.")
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


class Reading(NamedTuple):
    """One layer's values in one view."""

    values: dict[str, Tensor]  # (sets of points,), or for a plain key (1 + replicates, sets of points)
    geometry: dict[str, float]
    label_variation: dict[str, Tensor]  # (2, labels): adjusted and plug-in


def summarise(
    names: list[str], views: Sequence[Mapping[str, Reading]], num_positions: int, fixed: Collection[str]
) -> Report:
    """Average each layer's ``{prefix: reading}``. The views in ``fixed`` have the user's own points."""
    report = Report({}, {}, [{} for _ in names], [{} for _ in names], names, num_positions)
    used = in_summary(names)
    for prefix, first in views[0].items():
        for form in (False, True):
            keys = [key for key in first.values if key.startswith("plugin/") == form]
            shape = (len(keys), 1 if form else 1 + REPLICATES, -1)
            tables = [torch.stack([own[prefix].values[key] for key in keys]).reshape(shape) for own in views]
            keys = [prefix + key for key in keys]
            for slot, table in enumerate(tables):
                _add(report.layers[slot], report.layer_stderr[slot], keys, [table], prefix in fixed)
            _add(report.summary, report.stderr, keys, [tables[slot] for slot in used], prefix in fixed)
    for key in views[0][""].geometry:
        for slot, own in enumerate(views):
            report.layers[slot][key], report.layer_stderr[slot][key] = own[""].geometry[key], 0.0
        report.summary[key], report.stderr[key] = sum(report.layers[s][key] for s in used) / len(used), 0.0
    return report


def _add(
    values: dict[str, float], errors: dict[str, float], keys: list[str], layers: list[Tensor], fixed: bool
) -> None:
    """Note the mean and the standard error of some layers' ``(keys, 1 + replicates, sets of points)``.

    Each layer has points of its own, so their errors are independent. A replicate is the same text in every layer.
    """
    means = torch.stack([layer.mean(2) for layer in layers]).mean(0)
    has_replicates, sets = means.shape[1] > 1, min(layer.shape[2] for layer in layers)
    if sets > 1:
        variance = sum(layer[:, 0].var(1) / layer.shape[2] for layer in layers) / len(layers) ** 2
    else:
        variance = torch.full_like(means[:, 0], 0.0 if fixed and has_replicates else math.nan)
    if has_replicates:
        variance = _MARGIN**2 * (variance + (means[:, 1:] - means[:, :1]).square().mean(1))
    values.update(zip(keys, means[:, 0].tolist(), strict=True))
    errors.update(zip(keys, (variance**0.5).tolist(), strict=True))
