"""The label work, done once before any vector is seen: which table rows each position adds to.

The paper's form and the adjusted one have rows of their own: they differ in scale and in the positions that count.
"""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..numerics import on_cpu
from .chance import Evidence
from .grouping import Level, group
from .routes import FOLDS, SINGLE, Bags, Grouping, LabelMean, Membership, Route
from .sampling import keep, quota

ALL_POSITIONS = 0  # the pool of every position; each root of the labels is a further pool
_MOST_ROUTED = 2**15  # positions whose routes are kept, at about 150 bytes each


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


class Plan:
    """Lays out a table of fixed shape for labelled positions. A label seen once needs no row.

    The first rows are the totals: the paper's pools and means over labels, and the folds of each pool. Then come the
    blocks.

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
        self.num_positions = num_positions
        self.seed = seed
        self.min_count = min_count
        self.sample: tuple[int, int] | None = None  # what chose its labels, if it does not have all
        self._digest = _digest(labels)
        self._members = Membership(np.ones(num_positions, dtype=bool) if counted is None else counted)
        self._kept: np.ndarray | None = None  # the rows of the whole plan that a sample of it keeps
        self._routes: dict[tuple[range, torch.device], Route] = {}

        named = group(arrays(labels), seed, arrays(sequences or {}))
        levels = list(dict.fromkeys(level for deepest in named.values() for level in _lineage(deepest)))
        roots = list(dict.fromkeys(level.root for level in levels))
        measured = [level for level in levels if level in named.values()]
        pools: list[np.ndarray | slice] = [slice(None), *(root.order for root in roots)]
        self.sets = {name: levels.index(level) for name, level in named.items()}
        self.folds = slice(len(pools) + len(measured), len(pools) + len(measured) + len(pools) * FOLDS)
        self.num_totals = self.num_rows = self.folds.stop
        self.blocks: list[Block] = []
        for pool, positions in enumerate(pools):
            self._add_pool(pool, positions)
        once = {level: level.restricted(self._members.counted, None) for level in roots}
        for index, level in enumerate(levels):
            assert level.parent is not None
            once[level] = level.restricted(self._members.counted, once[level.parent])
            parent = None if level.parent is level.root else levels.index(level.parent)
            label_mean = len(pools) + measured.index(level) if level in measured else -1
            self._add_block(level, once[level], parent, 1 + roots.index(level.root), label_mean)
            needed = {other for later in levels[index + 1 :] for other in (later.parent, later.root)}
            for done in once.keys() - needed:  # a long text's levels take more memory than anything else
                done.release()
                once[done].release()

    def _add_pool(self, pool: int, positions: np.ndarray | slice) -> None:
        members = self._members
        inside = members.everywhere(positions, np.zeros(1), 1)
        members.means.append(LabelMean(inside, np.array([1, 0, 0], dtype=np.float32)))
        counted = (members.counted & (inside == 0)).nonzero()[0]
        folds = np.arange(len(counted)) * FOLDS // max(len(counted), 1)
        members.adjusted.append(Grouping(self.folds.start + pool * FOLDS, members.everywhere(counted, folds, FOLDS)))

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

        members = self._members
        number = np.full(len(level.counts), SINGLE, dtype=np.int32)
        number[kept] = np.arange(len(kept))
        real = members.everywhere(level.order, number.take(level.ids), len(kept))
        members.plugin.append(Grouping(block.plugin.start, real))
        members.adjusted.append(Grouping(block.real.start, real))
        for grouping, (positions, ids) in enumerate(map(once.shuffled, ancestors), start=2):
            shuffled = members.everywhere(positions, number.take(ids), len(kept))
            members.adjusted.append(Grouping(block.rows(grouping).start, shuffled))
        if label_mean >= 0:
            weights = np.append(is_common[kept] / level.counts[kept], [0, self.min_count == 1]) / num_common
            members.means.append(LabelMean(real, weights.astype(np.float32)))

    def digest(self) -> bytes:
        """Return a digest of all that decides the table's rows."""
        return self._digest + repr((self.seed, self.min_count, self.sample)).encode()

    @on_cpu()
    def within(self, max_rows: int, sample: int = 0) -> Self:
        """Return this plan if its table has at most ``max_rows``, or else one for a weighted sample of its labels.

        The errors of different ``sample`` numbers tend to cancel, so each layer should have its own.
        """
        if self.num_rows <= max_rows:
            return self
        plan = copy.copy(self)
        plan.blocks, plan.num_rows, plan.sample, plan._routes = [], self.num_totals, (max_rows, sample), {}
        needs, copies = [len(block.counts) for block in self.blocks], [block.groupings for block in self.blocks]
        most = quota(needs, copies, max_rows - plan.num_rows)
        rows = [torch.arange(plan.num_rows)]
        for block in self.blocks:
            kept, weights = keep(block.counts, most, self.seed, sample)
            plan.blocks.append(block.sampled(kept, weights, plan.num_rows))
            plan.num_rows = plan.blocks[-1].among_all.stop
            rows += [kept + block.rows(grouping).start for grouping in range(block.groupings)]
        plan._kept = torch.cat(rows).numpy()
        return plan

    def route(self, run: range, device: torch.device) -> Route:
        """Look up a run of positions. A short text's routes are kept, since it may be measured again and again."""
        if (run, device) not in self._routes:
            if sum(len(known) for known, _ in self._routes) + len(run) > _MOST_ROUTED or self.sample is not None:
                self._routes.clear()
            weights, *forms = self._members.look_up(run, device)
            forms = [entries if self._kept is None else entries.only(self._kept) for entries in forms]
            plugin, adjusted = (Bags.of(entries, self.num_totals, device) for entries in forms)
            self._routes[run, device] = Route(weights, plugin, adjusted)
        return self._routes[run, device]


def _digest(labels: Mapping[str, Tensor]) -> bytes:
    digest = hashlib.blake2b(repr(list(labels)).encode())
    for rows in labels.values():
        digest.update(rows[:: max(len(rows) // 4096, 1)].numpy().tobytes())
    return digest.digest()


def arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """View tensors on the CPU as arrays."""
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _lineage(level: Level) -> list[Level]:
    return [] if level.parent is None else [*_lineage(level.parent), level]
