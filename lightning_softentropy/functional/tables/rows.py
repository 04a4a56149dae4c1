"""Fill a plan's table with assignments, and reduce its rows to entropies.

A table is ``(plan rows, slices, num_points + 1)``: the sum of the assignments of each row's positions, and last the
sum of those positions' own entropies.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..distributions import entropy_of_sum, shannon, softly
from ..numerics import product, ratio, sum_dtype
from .plan import Plan, Route


def new_table(plan: Plan, slices: int, num_points: int, device: torch.device) -> Tensor:
    """Return an empty table."""
    return torch.zeros(plan.num_rows, slices, num_points + 1, dtype=sum_dtype(device), device=device)


def accumulate(
    table: Tensor, routes: tuple[Route, Route], positions: slice, cosines: Tensor, scales: tuple[float, float]
) -> None:
    """Add some of the routes' positions to the table, in both forms, in place and with no host sync."""
    for route, scale in zip(routes, scales, strict=True):
        _add_assignments(table, route, positions, softly(cosines, scale))


def _add_assignments(table: Tensor, route: Route, positions: slice, p: Tensor) -> None:
    values = table.new_empty(len(p), *table.shape[1:])
    values[..., :-1], values[..., -1] = p, shannon(p)
    values = values.flatten(1)
    flat = table.flatten(1)
    if route.weights is not None:
        flat[: len(route.weights)] += product(route.weights[:, positions], values)
    entries = slice(int(route.offsets[positions.start]), int(route.offsets[positions.stop]))
    rows, sources = route.rows[entries], route.sources[entries] - positions.start
    add_rows(flat, rows, values, sources, fused=table.device.type == "cpu")


def add_rows(table: Tensor, rows: Tensor, values: Tensor, sources: Tensor, fused: bool) -> None:
    """Add ``values[sources]`` to ``table[rows]``. ``fused`` copies nothing, but a GPU would sort its entries."""
    if fused:
        entries, shape = torch.stack([rows, sources]), (len(table), len(values))
        table.addmm_(
            torch.sparse_coo_tensor(
                entries, values.new_ones(len(rows)), shape, device=table.device, check_invariants=False
            ),
            values,
        )
    else:
        table.index_add_(0, rows, values.index_select(0, sources))


class Rows(NamedTuple):
    """What each row of a table says, as ``(rows, slices)``."""

    size: Tensor  # positions in the row
    entropy: Tensor  # of the mean assignment
    own: Tensor  # mean entropy of the single assignments
    gap: Tensor  # their difference


def read_rows(table: Tensor) -> Rows:
    """Reduce every row of a table to its entropies."""
    size = max((2**18 if table.device.type == "cpu" else 2**24) // table[0].numel(), 1)
    count = table[..., :-1].sum(-1)
    entropy = torch.cat([entropy_of_sum(tile[..., :-1]) for tile in table.split(size)])
    own = ratio(table[..., -1], count, zero=0)
    return Rows(count, entropy, own, entropy - own)
