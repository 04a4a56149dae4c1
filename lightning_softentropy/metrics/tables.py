"""The state of a fixed text's measures, for any number of layers side by side."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..functional.assignments import cosine_tiles, flatten_positions, joined_tiles
from ..functional.calibration import isotropic_gap
from ..functional.geometry import add_moments
from ..functional.numerics import sum_dtype, to_device
from ..functional.points import unit
from ..functional.tables.plan import Plan
from ..functional.tables.rows import DEFAULT_AT_ONCE, Table, accumulate, at_once, read_rows
from .base import EstimatorMetric


class TextTables(EstimatorMetric):
    """Sums of assignments by label, of a fixed shape, which sync by a sum. ``compute`` gives each row's entropies.

    Layers that come one after another, with the same positions, are added in one go, so that a deep model costs few
    device operations.

    Args:
        dim: Width of the vectors of every layer.
        points: For each layer, its sets of points. ``None`` stands for those of the seed.
        geometry: Also keep the sums that ``mean_cosine`` and ``effective_rank`` are read from.
        replicates: How many of the text to make, for error bars.
        most: How many numbers to work on at once.
    """

    _on_cpu = ("seen", "signature")
    totals: Tensor  # see functional.tables.rows
    labels: Tensor
    moments: Tensor  # of each layer; see functional.geometry
    seen: Tensor  # how many positions each layer was given

    def __init__(
        self,
        dim: int,
        plan: Plan,
        points: Sequence[Sequence[Tensor | None]],
        *,
        geometry: bool = False,
        replicates: int = 0,
        most: int = DEFAULT_AT_ONCE,
        **options: Any,
    ) -> None:
        super().__init__(dim, points=points[0][0], **options)
        self.plan = plan
        self.geometry = geometry
        self.replicates = replicates
        self.most = most
        self.num_layers, self.num_draws = len(points), len(points[0])
        self.slices = self.shape[0] * self.num_draws  # of one layer

        drawn = self.estimator.points_for(torch.empty(0, dim, dtype=torch.float32, device="cpu"))
        sets = [[drawn if one is None else unit(one.detach().cpu().float()) for one in own] for own in points]
        self.points = torch.stack([torch.cat(own, -1) for own in sets])  # (layers, slices, slice width, draws * B)
        self.points_by_slice = self.points.unflatten(3, (self.num_draws, -1)).transpose(2, 3).flatten(0, 2)
        self.scales = self.estimator.factors(drawn)
        self.unit = isotropic_gap(self.points_by_slice, self.scales[1])
        self._add_signature(repr((self.scales, geometry)).encode() + plan.digest() + self.points.numpy().tobytes())
        # The sums are made on first use, so that a Metric that has been reset takes no memory.
        self.add_state("totals", torch.zeros(0, dtype=sum_dtype(self.device)), dist_reduce_fx="sum")
        self.add_state("labels", torch.zeros(0, dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("moments", torch.zeros(0, dtype=sum_dtype(self.device)), dist_reduce_fx="sum")
        self.add_state("seen", torch.zeros(self.num_layers, dtype=torch.long, device="cpu"), dist_reduce_fx="sum")
        self._waiting: list[Tensor] = []  # the cosines of consecutive layers, which are not yet in the table
        self._waiting_at = (range(0), 0)  # their positions, and the first of those layers

    def _check(self, z: Tensor, start: int = 0) -> Tensor:
        z, _ = flatten_positions(z, None, self.dim)
        if not 0 <= start <= self.plan.num_positions - len(z):
            raise ValueError(f"The text has {self.plan.num_positions} positions, so not {len(z)} from start={start}.")
        return z

    def _allocate(self) -> None:
        if not len(self.totals):
            slices = self.num_layers * self.slices
            self.totals, self.labels = Table.empty(self.plan, slices, self.shape[1], torch.float32, self.device)
            self.moments = self.totals.new_zeros((self.num_layers, self.dim + 1, self.dim) if self.geometry else 0)

    @torch.compiler.disable
    def update(self, z: Tensor, start: int = 0, layer: int = 0) -> None:
        """Add the ``(..., dim)`` vectors of the positions from ``start`` on. It makes no host sync."""
        z = self._check(z, start).detach().to(self.device)
        self._allocate()
        self.points = to_device(self.points, self.device)
        size = max(self.most // (self.slices * self.shape[1]), 1)
        for first in range(0, len(z), size):
            part = z[first : first + size]
            tiles = cosine_tiles(part, self.points[layer], draws=self.num_draws, most=6 * self.most)
            self._add(joined_tiles(tiles).float(), range(start + first, start + first + len(part)), layer)
        if self.geometry:
            for part in z.split(max(self.most // self.dim, 1)):
                add_moments(self.moments[layer], part)
        self.seen[layer] += len(z)

    def _add(self, cosines: Tensor, run: range, layer: int) -> None:
        if self._waiting_at != (run, layer - len(self._waiting)):
            self._add_waiting()
            self._waiting_at = (run, layer)
        self._waiting.append(cosines)
        has_room = (len(self._waiting) + 1) * cosines.numel() <= at_once(self.most, self.device)
        if layer == self.num_layers - 1 or not has_room:
            self._add_waiting()

    def _add_waiting(self) -> None:
        if self._waiting:
            cosines = self._waiting[0] if len(self._waiting) == 1 else torch.cat(self._waiting, 1)
            self._waiting = []
            run, first_layer = self._waiting_at
            table, route = Table(self.totals, self.labels), self.plan.route(run, self.device)
            accumulate(table, route, cosines, self.scales, self.most, first_layer * self.slices)

    def _reduce_states(self, incoming_state: dict[str, Any]) -> None:
        if len(incoming_state["totals"]):
            self._allocate()
            super()._reduce_states(incoming_state)

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        self._allocate()
        super()._sync_dist(dist_sync_fn, process_group)

    def _sum_over_ranks(self, state: Tensor, dist_sync_fn: Any, process_group: Any) -> Tensor:
        if state.numel():  # in place, where gathering would make a copy of the table for each rank
            dist.all_reduce(state, group=process_group)
        return state

    def sync(self, *args: Any, **kwargs: Any) -> None:
        """Sum the state over the ranks. ``compute`` calls it first, with one process too."""
        self._add_waiting()
        super().sync(*args, **kwargs)

    def _rows(self) -> Tensor:
        for seen in self.seen.tolist():
            if seen != self.plan.num_positions:
                raise ValueError(
                    f"The text has {self.plan.num_positions} positions, and {seen} were given. "
                    "Give each once, and call reset() before the next pass."
                )
        return read_rows(self.plan, Table(self.totals, self.labels), self.replicates, self.most)

    def compute(self) -> Any:
        """Return the rows' entropies, as :func:`read_rows` does, and the sums for the geometry."""
        return self._rows(), self.moments

    def reset(self) -> None:
        """Forget the vectors, and keep the labels."""
        super().reset()
        self._waiting = []
