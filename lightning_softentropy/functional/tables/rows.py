"""Fill a plan's table with assignments, and reduce its rows to entropies.

A row is ``(slices, num_points + 1)``: the sum of its positions' assignments, and last the sum of their own entropies.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..distributions import shannon, softly_with_entropy
from ..numerics import product, sum_dtype, to_device
from .chance import halves
from .plan import Plan
from .routes import FOLDS, Bags, Route

BYTES_AT_WORK = 24  # of temporaries, for each number that is worked on at once
DEFAULT_AT_ONCE = 2**23
_IN_CACHE = 2**20


class Table(NamedTuple):
    """The few rows that sum over all positions are float64. The labels' many rows have the dtype of the cosines."""

    totals: Tensor
    labels: Tensor

    @classmethod
    def empty(cls, plan: Plan, slices: int, num_points: int, dtype: torch.dtype, device: torch.device) -> "Table":
        row = (slices, num_points + 1)
        totals = torch.zeros(plan.num_totals, *row, dtype=sum_dtype(device), device=device)
        return cls(totals, torch.zeros(plan.num_rows - plan.num_totals, *row, dtype=dtype, device=device))


def at_once(most: int, device: torch.device) -> int:
    """Return how many numbers to work on at once. A CPU is fastest within its cache, and a GPU with few operations."""
    return min(most, _IN_CACHE) if device.type == "cpu" else most


def accumulate(
    table: Table, route: Route, cosines: Tensor, scales: tuple[float, float], most: int, first_slice: int = 0
) -> None:
    """Add a run's ``(positions, slices, num_points)`` cosines to the table, in both forms, with no host sync."""
    positions, _, num_points = cosines.shape
    if not positions:
        return
    # A position needs four temporaries at a time, and a bag needs one beside its positions' values.
    rows = max(positions, (positions + len(route.adjusted.rows)) // 3)
    for tile in cosines.split(max(at_once(most, cosines.device) // (rows * num_points), 1), 1):
        stop = first_slice + tile.shape[1]
        slices = torch.arange(first_slice, stop, device=tile.device)
        values = softly_with_entropy(tile, scales[0])
        sums = product(route.weights.to(values.dtype), values.flatten(1))
        table.totals[: len(sums), first_slice:stop] += sums.unflatten(1, values.shape[1:])
        _add_bags(table, route.plugin, values, slices)
        del values
        _add_bags(table, route.adjusted, softly_with_entropy(tile, scales[1]), slices)
        first_slice = stop


def _add_bags(table: Table, bags: Bags, values: Tensor, slices: Tensor) -> None:
    if not len(bags.rows):
        return
    sums = embedding_bag(bags.positions, values.flatten(1), bags.starts, mode="sum").view(-1, values.shape[2])
    # With rows and slices on one axis the table is contiguous, which makes index_add_ several times as fast.
    cells = slices.add(bags.rows[:, None], alpha=table.totals.shape[1]).flatten()
    count = bags.num_totals * len(slices)
    if count:
        table.totals.flatten(0, 1).index_add_(0, cells[:count], sums[:count].to(table.totals.dtype))
    table.labels.flatten(0, 1).index_add_(0, cells[count:], sums[count:])


class Rows(NamedTuple):
    """What each row of a table says, as ``(rows, slices)``. After the plan's rows come the halves of each pool."""

    entropy: Tensor  # of the mean assignment
    gap: Tensor  # that, less the mean entropy of the single assignments

    @classmethod
    def of(cls, both: Tensor) -> "Rows":
        """Unpack what :func:`read_rows` returned."""
        return cls(*both.to(sum_dtype(both.device)))


def read_rows(plan: Plan, table: Table, replicates: int, most: int) -> Tensor:
    """Return :class:`Rows` as one tensor, which is all that has to leave the table's device."""
    totals = table.totals
    chosen = to_device(halves(replicates).to(totals.dtype), totals.device)
    pools = product(chosen, totals[plan.folds].flatten(1).unflatten(0, (-1, FOLDS))).reshape(-1, *totals.shape[1:])
    few = _read(torch.cat([totals, pools])).to(table.labels.dtype)
    size = max(at_once(2 * most, totals.device) // totals[0].numel(), 1)
    return torch.cat([few[:, : len(totals)], *map(_read, table.labels.split(size)), few[:, len(totals) :]], 1)


def _read(sums: Tensor) -> Tensor:
    count = sums[..., :-1].sum(-1).clamp_min(0.5)  # of positions; an empty row stays 0
    entropy = shannon(sums[..., :-1] / count[..., None])
    return torch.stack([entropy, entropy.addcdiv(sums[..., -1], count, value=-1)])
