"""The label work, done once before any vector is seen: which table rows each position adds to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .grouping import Level, group
from .numerics import sum_dtype, to_device
from .points import Stream, derive_seed

ALL_POSITIONS = 0  # the row that sums every position


@dataclass(frozen=True)
class Block:
    """The table rows of one level of labels. Each range has a row for each kept label, in the same order."""

    parent: int | None  # index of the parent's block
    real: slice
    within_parent: slice  # labels shuffled among positions with the same parent
    among_all: slice | None  # labels shuffled among all positions; None for a level that is only a parent
    labelled: int  # the row that sums all labelled positions
    label_mean: int  # the row that holds the plain mean over labels of their positions' mean
    plain: Tensor  # each kept label's weight in a plain mean over labels
    weights: Tensor  # how many labels each kept label stands for
    examples: Tensor  # a position of each kept label
    num_positions: int  # that have a label
    coverage: float
    has_labels: bool  # whether any label reaches min_count


class Route(NamedTuple):
    """Where a run of positions goes in the table."""

    sources: Tensor  # positions, counted from the start of the run, in rising order
    rows: Tensor  # the label row that each of them adds to
    offsets: Tensor  # on the CPU: where each position starts in the two above
    weights: Tensor  # (pooled rows, positions): the table's first rows are weighted sums over all positions


class Plan:
    """Lays out a table of fixed shape for labelled positions.

    A label seen once needs no row. If the others need more than ``max_rows``, each is kept with a probability
    proportional to its count and weighted by the inverse.

    Args:
        labels: ``{name: (positions, columns)}``, on the CPU.
        num_positions: How many positions there are.
        seed: Seed of the shuffles and of the choice of labels.
        min_count: Labels seen less often stay out of the plain means.
        max_rows: The most label rows in the table.
        sequences: See :func:`group`.
    """

    def __init__(
        self,
        labels: Mapping[str, Tensor],
        num_positions: int,
        *,
        seed: int = 0,
        min_count: int = 1,
        max_rows: int | None = None,
        sequences: Mapping[str, Tensor] | None = None,
    ) -> None:
        named = group(labels, seed, sequences)
        levels = list(dict.fromkeys(level for deepest in named.values() for level in _lineage(deepest)))
        roots = list(dict.fromkeys(level.root for level in levels))
        measured = list(dict.fromkeys(named.values()))
        # A level is grouped as it is, shuffled within its parent and, for a set's variation, shuffled among all.
        shuffles = [
            list(dict.fromkeys([level.parent or level.root, *([level.root] if level in measured else [])]))
            for level in levels
        ]
        copies = [1 + len(ancestors) for ancestors in shuffles]
        quota = _quota([int((level.counts > 1).sum()) for level in levels], copies, max_rows)

        self.sets = {name: levels.index(level) for name, level in named.items()}
        self.blocks: list[Block] = []
        self.num_rows = 1 + len(roots) + len(measured)
        self._rows = torch.full((sum(copies), num_positions), -1, dtype=torch.int32)
        self._weights = torch.zeros(self.num_rows, num_positions, dtype=torch.float32)
        self._weights[ALL_POSITIONS] = 1
        for index, root in enumerate(roots):
            self._weights[1 + index].index_fill_(0, root.order, 1)

        targets = iter(self._rows)
        for level, ancestors in zip(levels, shuffles, strict=True):
            kept, weights = _keep(level.counts, quota, seed)
            ranges = []
            for positions, ids in [(level.order, level.ids), *map(level.shuffled, ancestors)]:
                ranges.append(slice(self.num_rows, self.num_rows + len(kept)))
                self.num_rows += len(kept)
                row = torch.full_like(level.counts, -1, dtype=torch.int32)
                row.index_copy_(0, kept, torch.arange(ranges[-1].start, ranges[-1].stop, dtype=torch.int32))
                next(targets).scatter_(0, positions, row.index_select(0, ids))

            counted = level.counts >= min_count
            num_counted = int(counted.sum())
            label_mean = 0
            if level in measured:
                label_mean = 1 + len(roots) + measured.index(level)
                share = counted.float() / level.counts / max(num_counted, 1)
                self._weights[label_mean].scatter_(0, level.order, share.index_select(0, level.ids))
            self.blocks.append(
                Block(
                    parent=None if level.parent is level.root else levels.index(level.parent or level),
                    real=ranges[0],
                    within_parent=ranges[1],
                    among_all=ranges[-1] if level in measured else None,
                    labelled=1 + roots.index(level.root),
                    label_mean=label_mean,
                    plain=weights * counted[kept] / max(num_counted, 1),
                    weights=weights,
                    examples=level.order[level.counts.cumsum(0)[kept] - 1],
                    num_positions=len(level.order),
                    coverage=int((level.counts * level.repeated).sum()) / max(len(level.order), 1),
                    has_labels=num_counted > 0,
                )
            )

    def route(self, positions: slice, device: torch.device) -> Route:
        """Look up a run of positions. One route serves every layer."""
        rows = self._rows[:, positions].T.contiguous()
        sources, column = (rows >= 0).nonzero().unbind(1)
        return Route(
            to_device(sources.contiguous(), device),
            to_device(rows.take(sources * rows.shape[1] + column).long(), device),
            torch.searchsorted(sources.contiguous(), torch.arange(len(rows) + 1)),
            to_device(self._weights[:, positions].to(sum_dtype(device)), device),
        )


def _lineage(level: Level) -> list[Level]:
    return [] if level.parent is None else [*_lineage(level.parent), level]


def _quota(needs: list[int], copies: list[int], max_rows: int | None) -> int:
    """Return the most labels that any level may keep. What a small level leaves goes to the others."""
    sharers = sum(copies)
    for need, count in sorted(zip(needs, copies, strict=True)):
        if max_rows is not None:
            if need * sharers > max_rows:
                return max(max_rows // sharers, 1)
            max_rows, sharers = max_rows - need * count, sharers - count
    return max(needs, default=0)


def _keep(counts: Tensor, quota: int, seed: int) -> tuple[Tensor, Tensor]:
    """Choose at most ``quota`` of the labels seen more than once, and return them with their weights."""
    repeated = (counts > 1).nonzero()[:, 0]
    if len(repeated) <= quota:
        return repeated, torch.ones(len(repeated), dtype=torch.float64)
    sizes, order = counts[repeated].double().sort(descending=True, stable=True)
    # The commonest labels are certain, and the others share the remaining rows in proportion to their counts.
    rates = (quota - torch.arange(quota)) / sizes.flip(0).cumsum(0).flip(0)[:quota]
    chances = (sizes * rates.max()).clamp(max=1)
    # Equal steps through labels sorted by count keep every frequency band, and never more than the quota.
    generator = torch.Generator().manual_seed(derive_seed(seed, Stream.SAMPLE, "labels"))
    steps = torch.arange(quota) + torch.rand(1, generator=generator, dtype=torch.float64)
    chosen = torch.searchsorted(chances.cumsum(0), steps).clamp(max=len(sizes) - 1)
    return repeated[order[chosen]], 1 / chances[chosen]
