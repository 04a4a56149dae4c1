"""Which table rows each position adds to, and the same for a run of positions in the form that a device can sum."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..numerics import to_device
from .grouping import stable_sort

FOLDS = 32  # runs of consecutive positions that each pool is cut into, for the error bars
SINGLE, UNLABELLED = -1, -2  # in place of a label's number: its label is seen once, or it has none
_BAG = 128  # positions that are summed at a time: few enough for float32 to be exact to a millionth


class Grouping(NamedTuple):
    """Positions by label. Label ``n`` has the row ``first_row + n``."""

    first_row: int
    labels: np.ndarray  # of each position; negative if it has no row


class LabelMean(NamedTuple):
    """A weighted sum over positions, in which a position's weight depends on its label."""

    labels: np.ndarray
    weights: np.ndarray  # of each label, and then of UNLABELLED and SINGLE, so that negative numbers index them


class Entries(NamedTuple):
    """Pairs of a row and a position that adds to it, sorted by row. Positions count from the start of their run."""

    rows: np.ndarray
    positions: np.ndarray

    def only(self, kept: np.ndarray) -> "Entries":
        """Keep the entries of some rows, which are numbered anew from 0."""
        starts = self.rows.searchsorted(kept)
        sizes = self.rows.searchsorted(kept, side="right") - starts
        chosen = starts.repeat(sizes) + _places_within(sizes)
        return Entries(np.arange(len(kept)).repeat(sizes), self.positions[chosen])


class Bags(NamedTuple):
    """Entries in bags of a few positions of one row each, as ``embedding_bag`` takes them."""

    positions: Tensor
    starts: Tensor  # of each bag in ``positions``
    rows: Tensor  # of each bag
    num_totals: int  # the first bags are those of the totals, and the others those of the labels

    @classmethod
    def of(cls, entries: Entries, first_label_row: int, device: torch.device) -> "Bags":
        rows = entries.rows
        is_start = np.ones(len(rows), dtype=bool)
        is_start[1:] = rows[1:] != rows[:-1]
        firsts = is_start.nonzero()[0]
        counts = -(-np.diff(firsts, append=len(rows)) // _BAG)  # of bags in each row
        starts = firsts.repeat(counts) + _BAG * _places_within(counts)
        rows = rows[starts]
        num_totals = int(rows.searchsorted(first_label_row))
        rows[num_totals:] -= first_label_row
        together = to_device(torch.from_numpy(np.concatenate([entries.positions, starts, rows])), device)
        positions, starts_there, rows_there = together.split([len(entries.positions), len(starts), len(rows)])
        return cls(positions, starts_there, rows_there, num_totals)


class Route(NamedTuple):
    """Where a run of positions goes in a table."""

    weights: Tensor  # (rows, positions): the first totals are weighted sums in the paper's form
    plugin: Bags
    adjusted: Bags


class Membership:
    """The labels of every position, each in the smallest integers that hold them. Samples of a plan share it.

    Args:
        counted: The positions that the adjusted form counts.
    """

    def __init__(self, counted: np.ndarray) -> None:
        self.counted = counted
        self.means: list[LabelMean] = []
        self.plugin: list[Grouping] = []
        self.adjusted: list[Grouping] = []
        self._latest: tuple[tuple[range, torch.device], tuple[Tensor, Entries, Entries]] | None = None

    def everywhere(self, positions: np.ndarray | slice, labels: np.ndarray, num_labels: int) -> np.ndarray:
        """Return the labels of some positions as an array over all."""
        spread = np.full(len(self.counted), UNLABELLED, dtype=np.min_scalar_type(UNLABELLED - num_labels))
        spread[positions] = labels
        return spread

    def look_up(self, run: range, device: torch.device) -> tuple[Tensor, Entries, Entries]:
        """Return a run's weights, and its entries in each form. Every layer asks for the same run."""
        if self._latest is None or self._latest[0] != (run, device):
            where = slice(run.start, run.stop)
            weights = np.stack([mean.weights[mean.labels[where]] for mean in self.means])
            plugin = _entries(self.plugin, where, np.ones(len(run), dtype=bool))
            adjusted = _entries(self.adjusted, where, self.counted[where])
            self._latest = ((run, device), (to_device(torch.from_numpy(weights), device), plugin, adjusted))
        return self._latest[1]


def _places_within(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of some runs: sizes 2 and 3 give 0, 1, 0, 1, 2."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


def _entries(groupings: list[Grouping], where: slice, counted: np.ndarray) -> Entries:
    rows, positions = [np.zeros(0, dtype=np.int64)], [np.zeros(0, dtype=np.int64)]
    for first_row, labels in groupings:
        positions.append(((labels[where] >= 0) & counted).nonzero()[0])
        rows.append(labels[where][positions[-1]].astype(np.int64) + first_row)
    in_order, moved = stable_sort(np.concatenate(rows))
    return Entries(in_order, np.concatenate(positions)[moved])
