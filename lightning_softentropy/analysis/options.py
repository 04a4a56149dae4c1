"""What to measure: the options that the monitor and ``analyze`` share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..capture.calls import ForwardFn
from ..capture.layout import Layers
from ..functional.estimator import Estimator, EstimatorOptions
from ..functional.labels import NGRAMS, Context, check_name, ngram_order
from ..functional.structure import check_min_count

LabelSource = str | int | Callable[[Any], Any]
Labels = Sequence[str | Mapping[str, LabelSource]] | Mapping[str, LabelSource] | str


class ModelOptions(EstimatorOptions, total=False):
    """The estimator's options, and those that say how to read the model."""

    submodule: str | None
    decoder: bool
    pad_token_id: int | None


class MeasureOptions(ModelOptions, total=False):
    """The keyword arguments of :class:`Settings` that no signature spells out."""

    context: Context
    num_draws: int
    min_count: int
    geometry: bool
    memory_budget: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings(Estimator):
    """The options of a measurement, which ``StructureMonitor`` describes. ``subspace_dim`` adds a second view."""

    labels: Labels = NGRAMS
    layers: Layers | None = None
    forward_fn: ForwardFn | None = None
    submodule: str | None = None
    decoder: bool = False
    pad_token_id: int | None = None
    context: Context = "left"
    num_draws: int = 4
    min_count: int = 1
    geometry: bool = False
    memory_budget: int = 10**9

    def __post_init__(self) -> None:
        super().__post_init__()
        self.views()  # each view checks its own options
        check_min_count(self.min_count)
        for name in self.label_sources():
            check_name(name)
        if self.context not in ("left", "right"):
            raise ValueError(f'context must be "left" or "right", got {self.context!r}.')
        if self.num_draws < 1 or self.memory_budget < 1:
            raise ValueError(
                f"num_draws and memory_budget must be positive: got {self.num_draws}, {self.memory_budget}."
            )

    def views(self) -> dict[str, Estimator]:
        """Return each view's estimator, by the prefix of its keys. Given points serve the view that they fit."""
        layer = Estimator(num_points=self.num_points, scale=self.scale, seed=self.seed, points=self.points)
        if self.subspace_dim is None:
            return {"": layer}
        if self.points is not None and len(self.points) > 1:
            return {"": replace(layer, points=None), "subspace/": replace(layer, subspace_dim=self.subspace_dim)}
        return {"": layer, "subspace/": replace(layer, points=None, subspace_dim=self.subspace_dim)}

    def label_sources(self) -> dict[str, LabelSource]:
        """Return ``{name: where its labels come from}``."""
        sources: dict[str, LabelSource] = {}
        for entry in [self.labels] if isinstance(self.labels, str | Mapping) else self.labels:
            sources.update(entry if isinstance(entry, Mapping) else {entry: entry})
        return sources

    def ngram_names(self) -> list[str]:
        """Return the label sets that are made from the token ids."""
        return [name for name, source in self.label_sources().items() if source == name and ngram_order(name)]
