"""The label work, done once before any vector is seen: which table rows each position adds to.

The paper's form and the adjusted one have rows of their own: they differ in scale and in the positions that count.
"""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..numerics import on_cpu, sum_dtype, to_device
from .chance import Evidence
from .grouping import Level, group
from .sampling import keep, quota

ALL_POSITIONS = 0  # the pool of every position; each root of the labels is a further pool
FOLDS = 32  # runs of consecutive positions that each pool is cut into, for the error bars
_NO_ROW = -(2**31)  # it stays negative whichever row is added


@dataclass(frozen=True)
class Block:
    """The table rows of one level of labels: a run of rows for each grouping, with a row for each kept label.

    The first grouping is the paper's. The others are of the counted positions: the real one, the labels shuffled within
    their parents and, for a measured set that has a parent, the labels shuffled among all positions.
    """

    parent: int | None  # index of the parent's block
    pool: int  # of the labelled positions
    label_mean: int  # the row that holds the plain mean over labels of their positions' mean
    num_positions: int  # that have a label
    coverage: float
    has_labels: bool  # whether any label reaches min_count
    groupings: int
    start: int
    counts: Tensor  # of the kept labels
    weights: Tensor  # how many labels each stands for
    plain: Tensor  # the weight of each in a plain mean over labels
    examples: Tensor  # a position of each
    evidence: Evidence

    def rows(self, grouping: int) -> slice:
        start = self.start + grouping * len(self.counts)
        return slice(start, start + len(self.counts))

    @property
    def plugin(self) -> slice:
        return self.rows(0)

    @property
    def real(self) -> slice:
        return self.rows(1)

    @property
    def within_parent(self) -> slice:
        return self.rows(2)

    @property
    def among_all(self) -> slice:
        return self.rows(self.groupings - 1)

    def sampled(self, kept: Tensor, weights: Tensor, start: int) -> Self:
        """Keep some labels, each standing for ``weights`` of them, in the rows from ``start``."""
        return replace(
            self,
            start=start,
            counts=self.counts[kept],
            weights=weights,
            plain=self.plain[kept] * weights,
            examples=self.examples[kept],
            evidence=self.evidence.sampled(kept, weights),
        )


class Route(NamedTuple):
    """Where a run of positions goes in the table, in one form."""

    rows: Tensor
    sources: Tensor  # the position that adds to each, counted from the start of the run, in rising order
    offsets: np.ndarray  # where each position starts in the two above
    weights: Tensor | None  # (rows, positions): the table's first rows are weighted sums over all positions


class Plan:
    """Lays out a table of fixed shape for labelled positions. A label seen once needs no row.

    The rows are the paper's pools and means over labels, the folds of each pool, and then the blocks.

    Args:
        labels: ``{name: (positions, columns)}``, on the CPU.
        num_positions: How many positions there are.
        counted: Which of them the adjusted form counts. Default: all.
        seed: Seed of the shuffles and of :meth:`within`.
        min_count: Labels seen less often stay out of the plain means.
        sequences: See :func:`group`.
    """

    def __init__(
        self,
        labels: Mapping[str, Tensor],
        num_positions: int,
        *,
        counted: np.ndarray | None = None,
        seed: int = 0,
        min_count: int = 1,
        sequences: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.labels = dict(labels)
        self.num_positions = num_positions
        self.seed = seed
        self.min_count = min_count
        self.sample: tuple[int, int] | None = None  # what chose its labels, if it does not have all
        self._counted = np.ones(num_positions, dtype=bool) if counted is None else counted
        self._kept: np.ndarray | None = None  # the rows of the whole plan that a sample of it keeps
        self._routed: tuple[tuple[slice, torch.device], tuple[Route, Route]] | None = None

        named = group(arrays(labels), seed, arrays(sequences or {}))
        levels = list(dict.fromkeys(level for deepest in named.values() for level in _lineage(deepest)))
        roots = list(dict.fromkeys(level.root for level in levels))
        measured = list(dict.fromkeys(named.values()))
        pools = [np.arange(num_positions), *(root.order for root in roots)]
        self.sets = {name: levels.index(level) for name, level in named.items()}
        self.folds = slice(len(pools) + len(measured), len(pools) + len(measured) + len(pools) * FOLDS)
        self.num_rows = self.folds.stop
        self.blocks: list[Block] = []
        self._weights = np.zeros((self.folds.start, num_positions), dtype=np.float32)
        self._plugin_rows: list[np.ndarray] = []  # for each grouping, the row of each position
        self._adjusted_rows: list[np.ndarray] = []
        for pool, positions in enumerate(pools):
            self._add_pool(pool, positions)
        once = {level: level.restricted(self._counted, None) for level in roots}
        for level in levels:
            assert level.parent is not None
            once[level] = level.restricted(self._counted, once[level.parent])
            parent = None if level.parent is level.root else levels.index(level.parent)
            label_mean = len(pools) + measured.index(level) if level in measured else -1
            self._add_block(level, once[level], parent, 1 + roots.index(level.root), label_mean)

    def _rows_of(self, positions: np.ndarray, rows: np.ndarray) -> np.ndarray:
        everywhere = np.full(self.num_positions, -1, dtype=np.int32)
        everywhere[positions] = rows
        return everywhere

    def _add_pool(self, pool: int, positions: np.ndarray) -> None:
        self._weights[pool][positions] = 1
        counted = (self._counted & (self._weights[pool] > 0)).nonzero()[0]
        folds = np.arange(len(counted)) * FOLDS // max(len(counted), 1)
        self._adjusted_rows.append(self._rows_of(counted, self.folds.start + pool * FOLDS + folds))

    def _add_block(self, level: Level, once: Level, parent: int | None, pool: int, label_mean: int) -> None:
        """``once`` is the same level with only its counted positions."""
        kept = (level.counts > 1).nonzero()[0]
        is_common = level.counts >= self.min_count
        num_common = max(int(np.count_nonzero(is_common)), 1)
        ancestors = dict.fromkeys([once.parent or once.root, *([once.root] if label_mean >= 0 else [])])
        block = Block(
            parent=parent,
            pool=pool,
            label_mean=label_mean,
            num_positions=len(level.order),
            coverage=level.coverage,
            has_labels=bool(is_common.any()),
            groupings=2 + len(ancestors),
            start=self.num_rows,
            counts=torch.from_numpy(level.counts[kept]),
            weights=torch.from_numpy(np.ones(len(kept))),
            plain=torch.from_numpy(is_common[kept] / num_common),
            examples=torch.from_numpy(level.order[level.counts.cumsum()[kept] - 1]),
            evidence=Evidence.of(once, kept, self.min_count),
        )
        self.blocks.append(block)
        self.num_rows = block.among_all.stop
        rank = np.full(len(level.counts), _NO_ROW, dtype=np.int32)
        rank[kept] = np.arange(len(kept))
        self._plugin_rows.append(self._rows_of(level.order, rank.take(level.ids) + block.start))
        for grouping, (positions, ids) in enumerate([(once.order, once.ids), *map(once.shuffled, ancestors)], start=1):
            self._adjusted_rows.append(self._rows_of(positions, rank.take(ids) + block.rows(grouping).start))
        if label_mean >= 0:
            share = (is_common / level.counts / num_common).astype(np.float32)
            self._weights[label_mean][level.order] = share.take(level.ids)

    def digest(self) -> bytes:
        """Return a digest of all that decides the table's rows."""
        digest = hashlib.blake2b(repr((list(self.labels), self.seed, self.min_count, self.sample)).encode())
        for rows in self.labels.values():
            digest.update(rows[:: max(len(rows) // 65536, 1)].numpy().tobytes())
        return digest.digest()

    @on_cpu()
    def within(self, max_rows: int, sample: int = 0) -> Self:
        """Return this plan if its table has at most ``max_rows``, or else one for a weighted sample of its labels.

        The errors of different ``sample`` numbers tend to cancel, so each layer should have its own.
        """
        if self.num_rows <= max_rows:
            return self
        plan = copy.copy(self)
        plan.blocks, plan.num_rows, plan.sample, plan._routed = [], self.folds.stop, (max_rows, sample), None
        needs, copies = [len(block.counts) for block in self.blocks], [block.groupings for block in self.blocks]
        most = quota(needs, copies, max_rows - plan.num_rows)
        rows = [torch.arange(plan.num_rows)]
        for block in self.blocks:
            kept, weights = keep(block.counts, most, self.seed, sample)
            plan.blocks.append(block.sampled(kept, weights, plan.num_rows))
            plan.num_rows = plan.blocks[-1].among_all.stop
            rows += [kept + block.rows(grouping).start for grouping in range(block.groupings)]
        plan._kept = torch.cat(rows).int().numpy()
        return plan

    def routes(self, positions: slice, device: torch.device) -> tuple[Route, Route]:
        """Look up a run of positions, for the paper's form and the adjusted one. Every layer asks for the same run."""
        if self._routed is None or self._routed[0] != (positions, device):
            weights = to_device(torch.from_numpy(self._weights[:, positions]).to(sum_dtype(device)), device)
            plugin = self._route(self._plugin_rows, positions, device)._replace(weights=weights)
            self._routed = ((positions, device), (plugin, self._route(self._adjusted_rows, positions, device)))
        return self._routed[1]

    def _route(self, groupings: list[np.ndarray], positions: slice, device: torch.device) -> Route:
        table = np.empty((len(range(self.num_positions)[positions]), len(groupings)), dtype=np.int32)
        for column, rows in enumerate(groupings):
            table[:, column] = rows[positions]
        entries = (table >= 0).ravel().nonzero()[0]
        rows, sources = table.take(entries), entries // max(len(groupings), 1)
        if self._kept is not None:
            places = self._kept.searchsorted(rows)
            found = self._kept.take(places, mode="clip") == rows
            rows, sources = places[found], sources[found]
        offsets = np.append(0, np.bincount(sources, minlength=len(table)).cumsum())
        rows_there, sources_there = (to_device(torch.from_numpy(index).long(), device) for index in (rows, sources))
        return Route(rows_there, sources_there, offsets, None)


def arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """View tensors on the CPU as arrays."""
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _lineage(level: Level) -> list[Level]:
    return [] if level.parent is None else [*_lineage(level.parent), level]
