"""The Metric that the monitor and ``analyze`` measure with."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..functional.assignments import cosine_tiles, flatten_positions, joined_tiles
from ..functional.calibration import isotropic_gap
from ..functional.geometry import geometry as geometry_of
from ..functional.geometry import moments
from ..functional.labels import flatten_labels
from ..functional.numerics import sum_dtype, to_device
from ..functional.points import unit
from ..functional.repeats import first_occurrences_in
from ..functional.structure import averaged, both_forms, check_min_count, structure_of_cosines
from ..functional.tables.adjusted import Gaps, adjusted_measures, label_variation, read_gaps
from ..functional.tables.chance import REPLICATES
from ..functional.tables.plan import Plan, arrays
from ..functional.tables.plugin import plugin_measures
from ..functional.tables.rows import Rows, accumulate, new_table, read_rows
from .base import EstimatorMetric


class FixedTextStructure(EstimatorMetric):
    """Every measure, for a text whose labels are known ahead. Its state has a fixed shape, and syncs by a sum.

    The labels are grouped once, however often the text is measured. Between resets, each position must be given once,
    in any order and on any rank.

    >>> ids = torch.randint(20, (4096,))
    >>> z = torch.randn(20, 64)[ids]
    >>> metric = FixedTextStructure(64, {"token": ids})
    >>> metric.update(z[:1000])
    >>> metric.update(z[1000:], start=1000)
    >>> bool(metric.compute()["disentanglement/token"] > 0.5)
    True

    Args:
        dim: Width of the vectors.
        labels: ``{name: (positions,) or (positions, columns)}``, or another such Metric's ``plan``, to share it.
        points: One set of points, or several sets whose values are averaged.
        min_count: Labels seen less often stay out of variation and regularity.
        geometry: Also give ``mean_cosine`` and ``effective_rank``.
        average: With False, a ``plugin/`` key has a value for each slice and set of points. A plain key has a row of
            these, and then 32 rows of what they might have been on other text.
        options: The estimator's options, and those of any torchmetrics Metric.
    """

    _on_cpu = ("seen", "signature")
    table: Tensor  # see functional.tables.rows
    moments: Tensor  # see functional.geometry
    seen: Tensor  # how many positions were given

    def __init__(
        self,
        dim: int,
        labels: Mapping[str, Tensor] | Plan,
        *,
        points: Tensor | Sequence[Tensor] | None = None,
        min_count: int = 1,
        geometry: bool = False,
        average: bool = True,
        **options: Any,
    ) -> None:
        sets = [points] if points is None or isinstance(points, Tensor) else list(points)
        super().__init__(dim, points=sets[0], **options)
        self.plan = labels if isinstance(labels, Plan) else _plan(labels, self.estimator.seed, min_count)
        self.geometry = geometry
        self.average = average
        self.num_draws = len(sets)
        drawn = self.estimator.points_for(torch.empty(0, dim, dtype=torch.float32, device="cpu"))
        others = [unit(more.detach().cpu().float()) for more in sets[1:] if more is not None]
        self.points = torch.cat([drawn.detach(), *others], -1)  # (slices, slice width, draws * num_points)
        self.scales = self.estimator.factors(drawn)
        self._by_slice = self.points.unflatten(2, (self.num_draws, -1)).transpose(1, 2).flatten(0, 1)
        self._unit = isotropic_gap(self._by_slice, self.scales[1])
        self._add_signature(repr((self.scales, geometry)).encode() + self.plan.digest() + self.points.numpy().tobytes())
        # The sums are made on first use, so that a Metric that has been reset takes no memory.
        for name in ("table", "moments"):
            self.add_state(name, torch.zeros(0, dtype=sum_dtype(self.device)), dist_reduce_fx="sum")
        self.add_state("seen", torch.zeros((), dtype=torch.long, device="cpu"), dist_reduce_fx="sum")
        self._read: tuple[Rows, Gaps, dict[str, Tensor]] | None = None  # by the latest compute

    def _check(self, z: Tensor, start: int = 0) -> tuple[Tensor, slice]:
        z, _ = flatten_positions(z, None, self.dim)
        if not 0 <= start <= self.plan.num_positions - len(z):
            raise ValueError(f"The text has {self.plan.num_positions} positions, so not {len(z)} from start={start}.")
        return z, slice(start, start + len(z))

    def _allocate(self) -> None:
        if not len(self.table):
            slices, num_points = self.shape
            self.table = new_table(self.plan, slices * self.num_draws, num_points, self.device)
            self.moments = self.table.new_zeros((self.dim + 1, self.dim) if self.geometry else 0)

    @torch.compiler.disable
    def update(self, z: Tensor, start: int = 0) -> None:
        """Add the ``(..., dim)`` vectors of the positions from ``start`` on. It makes no host sync."""
        z, positions = self._check(z, start)
        z = z.detach().to(self.device)
        self._allocate()
        self.points = to_device(self.points, self.device)
        routes = self.plan.routes(positions, self.device)
        for tile, cosines in cosine_tiles(z, self.points, draws=self.num_draws):
            accumulate(self.table, routes, tile, cosines, self.scales)
        if self.geometry:
            self.moments += moments(z)
        self.seen += len(z)

    def forward(self, z: Tensor, start: int = 0) -> dict[str, Tensor]:
        """Add vectors to the state, and return the differentiable measures of their positions alone."""
        self.update(z, start)
        z, positions = self._check(z, start)
        cosines = joined_tiles(cosine_tiles(z, self.points.to(z.device), draws=self.num_draws))
        labels = {name: rows[positions] for name, rows in self.plan.labels.items()}
        return structure_of_cosines(cosines, self._by_slice, labels, None, self.estimator, self.plan.min_count)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        if len(incoming_state["table"]):
            self._allocate()
            super()._reduce_states(incoming_state)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        self._allocate()
        super()._sync_dist(dist_sync_fn, process_group)

    def _sum_over_ranks(self, state: Tensor, dist_sync_fn: Any, process_group: Any) -> Tensor:
        if state.numel():  # in place, where gathering would make a copy of the table for each rank
            dist.all_reduce(state, group=process_group)
        return state

    def compute(self) -> dict[str, Tensor]:
        """Return ``{key: value}`` for the whole text."""
        if int(self.seen) != self.plan.num_positions:
            raise ValueError(
                f"The text has {self.plan.num_positions} positions, and {int(self.seen)} were given. "
                "Give each once, and call reset() before the next pass."
            )
        rows = read_rows(self.table)
        gaps = read_gaps(self.plan, self.table, rows, self._unit, 0 if self.average else REPLICATES)
        values = both_forms(plugin_measures(self.plan, rows), adjusted_measures(self.plan, gaps))
        self._read = (rows, gaps, values)
        values = averaged(values, self.result_dtype) if self.average else dict(values)
        if self.geometry:
            exact = geometry_of(self.moments, self.plan.num_positions)
            values |= {key: self.table.new_tensor(value) for key, value in exact.items()}
        return values

    def label_variation(self, name: str) -> Tensor:
        """After ``compute``, return the count, variation and plug-in variation of a set's repeated labels."""
        if self._read is None:
            raise ValueError("Call compute() before label_variation().")
        (rows, gaps, values), block = self._read, self.plan.blocks[self.plan.sets[name]]
        adjusted = label_variation(block, gaps, values[f"variation/{name}"][0])
        variations = torch.stack([adjusted, rows.entropy[block.plugin]]).mean(2).cpu().double()
        return torch.cat([block.counts[None], variations])[:, block.weights == 1]

    def reset(self) -> None:
        """Forget the vectors, and keep the labels."""
        super().reset()
        self._read = None


def _plan(labels: Mapping[str, Tensor], seed: int, min_count: int) -> Plan:
    check_min_count(min_count)
    if not labels:
        raise ValueError("labels is empty. For the entropy alone, use SoftEntropy.")
    num_positions = len(next(iter(labels.values())))
    rows = {name: tensor.cpu() for name, tensor in flatten_labels(labels, [num_positions]).items()}
    return Plan(rows, num_positions, counted=first_occurrences_in(arrays(rows)), seed=seed, min_count=min_count)
