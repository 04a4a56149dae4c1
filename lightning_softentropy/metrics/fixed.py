"""The Metric for a text that is measured again and again."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..functional.assignments import cosine_tiles
from ..functional.geometry import geometry as geometry_of
from ..functional.labels import flatten_labels
from ..functional.repeats import first_occurrences_in
from ..functional.structure import averaged, check_min_count, measures_of, structure_of_cosines
from ..functional.tables.adjusted import read_gaps
from ..functional.tables.plan import Plan, arrays
from ..functional.tables.rows import Rows
from .tables import TextTables


class FixedTextStructure(TextTables):
    """Every measure, for a text whose labels are known ahead. Its state has a fixed shape, and syncs by a sum.

    The labels are grouped once, however often the text is measured. Between resets, each position must be given once,
    in any order and on any rank.

    >>> import torch
    >>> ids = torch.randint(20, (4096,))
    >>> z = torch.randn(20, 64)[ids]
    >>> metric = FixedTextStructure(64, {"token": ids})
    >>> metric.update(z[:1000])
    >>> metric.update(z[1000:], start=1000)
    >>> bool(metric.compute()["disentanglement/token"] > 0.5)
    True

    Args:
        dim: Width of the vectors.
        labels: ``{name: (positions,) or (positions, columns)}``.
        points: One set of points, or several sets whose values are averaged.
        min_count: Labels seen less often stay out of variation and regularity.
        geometry: Also give ``mean_cosine`` and ``effective_rank``.
        seed: Seed of the points and the shuffles.
        options: ``num_points``, ``scale`` and ``subspace_dim``, and the options of any torchmetrics Metric.
    """

    def __init__(
        self,
        dim: int,
        labels: Mapping[str, Tensor],
        *,
        points: Tensor | Sequence[Tensor] | None = None,
        min_count: int = 1,
        geometry: bool = False,
        seed: int = 0,
        **options: Any,
    ) -> None:
        check_min_count(min_count)
        if not labels:
            raise ValueError("labels is empty. For the entropy alone, use SoftEntropy.")
        num_positions = len(next(iter(labels.values())))
        rows = {name: tensor.cpu() for name, tensor in flatten_labels(labels, [num_positions]).items()}
        plan = Plan(rows, num_positions, counted=first_occurrences_in(arrays(rows)), seed=seed, min_count=min_count)
        sets = [points] if points is None or isinstance(points, Tensor) else list(points)
        super().__init__(dim, plan, [sets], geometry=geometry, seed=seed, **options)
        self._label_rows = rows

    def forward(self, z: Tensor, start: int = 0) -> dict[str, Tensor]:
        """Add vectors to the state, and return the differentiable measures of their positions alone."""
        self.update(z, start)
        z = self._check(z, start)
        chunks = [cosines for _, cosines in cosine_tiles(z, self.points[0].to(z.device), draws=self.num_draws)]
        labels = {name: rows[start : start + len(z)] for name, rows in self._label_rows.items()}
        return structure_of_cosines(chunks, self.points_by_slice, labels, None, self.estimator, self.plan.min_count)

    def compute(self) -> dict[str, Tensor]:
        """Return ``{key: scalar}`` for the whole text."""
        rows = Rows.of(self._rows())
        gaps = read_gaps(self.plan, rows, self.unit, self.shape[1])
        values = averaged(measures_of(self.plan, rows, gaps), self.result_dtype)
        if self.geometry:
            exact = geometry_of(self.moments[0], self.plan.num_positions)
            values |= {key: self.totals.new_tensor(value) for key, value in exact.items()}
        return values
