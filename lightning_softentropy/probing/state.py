"""The fixed-shape state that layers are reduced into."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ..functional.assignments import assign_tiles
from ..functional.geometry import moments
from ..functional.numerics import sum_dtype, to_device
from ..functional.plan import Plan, Route
from ..functional.tables import Rows, accumulate, new_table, read_rows
from .host import Host
from .options import Settings


class View(NamedTuple):
    """One way of looking at one layer."""

    prefix: str  # of its keys
    points: Tensor  # (slices, slice width, draws * num_points)
    draws: int

    @property
    def shape(self) -> tuple[int, int]:
        """How many distributions a position gives, and over how many points."""
        return len(self.points) * self.draws, self.points.shape[2] // self.draws

    @property
    def row_bytes(self) -> int:
        return 8 * self.shape[0] * (self.shape[1] + 1)


class LayerState(Metric):
    """A layer's tables. An update is a scatter-add with no host sync, and syncing is a sum."""

    full_state_update = False
    moments: Tensor

    def __init__(self, plan: Plan, views: list[View], settings: Settings, device: torch.device) -> None:
        super().__init__(sync_on_compute=False, compute_with_cache=False)
        self.views = [view._replace(points=to_device(view.points, device)) for view in views]
        self.settings = settings
        width = views[0].points.shape[0] * views[0].points.shape[1]
        states = {f"table{index}": new_table(plan, *view.shape, device) for index, view in enumerate(views)}
        if settings.geometry:
            states["moments"] = torch.zeros(width + 1, width, dtype=sum_dtype(device), device=device)
        for name, state in states.items():
            self.add_state(name, state.new_zeros(()), dist_reduce_fx="sum")  # a default is copied, so it stays small
            setattr(self, name, state)
        # Metric's wrappers refer back to it, which would keep the tables until the next garbage collection.
        del self.update, self.compute

    def update(self, z: Tensor, route: Route) -> None:
        """Add the ``(positions, width)`` vectors of a route."""
        for index, view in enumerate(self.views):
            for positions, p in assign_tiles(z, view.points, self.settings.scale, draws=view.draws):
                accumulate(getattr(self, f"table{index}"), route, positions, p)
        if self.settings.geometry:
            self.moments += moments(z)

    def add_up(self, host: Host) -> None:
        """Sum the states over the ranks, in place. torchmetrics' own sync would gather a copy for each rank."""
        for name in self.metric_state:
            host.add_up(getattr(self, name))

    def compute(self) -> list[Rows]:
        """Reduce each view's table to its rows' entropies."""
        return [read_rows(getattr(self, f"table{index}")) for index in range(len(self.views))]
