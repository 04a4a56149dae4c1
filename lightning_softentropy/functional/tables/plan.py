"""The label work, done once before any vector is seen: which table rows each position adds to."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..numerics import on_cpu, sum_dtype, to_device
from .grouping import Level, group
from .sampling import keep, quota

ALL_POSITIONS = 0  # the row that sums every position


@dataclass(frozen=True)
class Block:
    """The table rows of one level of labels: a run of rows for each grouping, with a row for each kept label.

    The groupings are the real one, the labels shuffled within their parents and, for a measured set that has a
    parent, the labels shuffled among all positions.
    """

    parent: int | None  # index of the parent's block
    labelled: int  # the row that sums all labelled positions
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

    def rows(self, grouping: int) -> slice:
        start = self.start + grouping * len(self.counts)
        return slice(start, start + len(self.counts))

    @property
    def real(self) -> slice:
        return self.rows(0)

    @property
    def within_parent(self) -> slice:
        return self.rows(1)

    @property
    def among_all(self) -> slice:
        return self.rows(self.groupings - 1)


class Route(NamedTuple):
    """Where a run of positions goes in the table."""

    rows: Tensor  # label rows
    sources: Tensor  # the position that adds to each, counted from the start of the run, in rising order
    offsets: np.ndarray  # where each position starts in the two above
    weights: Tensor  # (pooled rows, positions): the table's first rows are weighted sums over all positions


class Plan:
    """Lays out a table of fixed shape for labelled positions. A label seen once needs no row.

    Args:
        labels: ``{name: (positions, columns)}``, on the CPU.
        num_positions: How many positions there are.
        seed: Seed of the shuffles and of :meth:`within`.
        min_count: Labels seen less often stay out of the plain means.
        sequences: See :func:`group`.
    """

    def __init__(
        self,
        labels: Mapping[str, Tensor],
        num_positions: int,
        *,
        seed: int = 0,
        min_count: int = 1,
        sequences: Mapping[str, Tensor] | None = None,
    ) -> None:
        named = group(_arrays(labels), seed, _arrays(sequences or {}))
        levels = list(dict.fromkeys(level for deepest in named.values() for level in _lineage(deepest)))
        roots = list(dict.fromkeys(level.root for level in levels))
        measured = list(dict.fromkeys(named.values()))
        shuffles = [
            list(dict.fromkeys([level.parent or level.root, *([level.root] if level in measured else [])]))
            for level in levels
        ]
        self.seed = seed
        self.min_count = min_count
        self.labels = dict(labels)
        self.num_positions = num_positions
        self.digest = _digest(labels, seed, min_count)
        self._routed: tuple[tuple[slice, torch.device], Route] | None = None  # the latest, which every layer asks for
        self.sets = {name: levels.index(level) for name, level in named.items()}
        self.blocks: list[Block] = []
        self.num_rows = 1 + len(roots) + len(measured)
        self._kept: np.ndarray | None = None  # the rows of the whole plan that a sample of it keeps
        self._rows = np.full((len(levels) + sum(map(len, shuffles)), num_positions), -1, dtype=np.int32)
        self._weights = np.zeros((self.num_rows, num_positions), dtype=np.float32)
        self._weights[ALL_POSITIONS] = 1
        for index, root in enumerate(roots):
            self._weights[1 + index][root.order] = 1

        targets = iter(self._rows)
        for level, ancestors in zip(levels, shuffles, strict=True):
            kept = (level.counts > 1).nonzero()[0]
            counts = level.counts[kept]
            counted = level.counts >= min_count
            num_counted = int(np.count_nonzero(counted))
            block = Block(
                parent=None if level.parent is level.root else levels.index(level.parent or level),
                labelled=1 + roots.index(level.root),
                label_mean=1 + len(roots) + measured.index(level) if level in measured else -1,
                num_positions=len(level.order),
                coverage=int((level.counts * level.repeated).sum()) / max(len(level.order), 1),
                has_labels=num_counted > 0,
                groupings=1 + len(ancestors),
                start=self.num_rows,
                counts=torch.from_numpy(counts),
                weights=torch.from_numpy(np.ones(len(kept))),
                plain=torch.from_numpy((counts >= min_count) / max(num_counted, 1)),
                examples=torch.from_numpy(level.order[level.counts.cumsum()[kept] - 1]),
            )
            self.blocks.append(block)
            self.num_rows = block.among_all.stop
            # Labels without a row stay negative, whichever grouping's start is added.
            rank = np.full(len(level.counts), -(2**31), dtype=np.int32)
            rank[kept] = np.arange(len(kept))
            for grouping, (positions, ids) in enumerate([(level.order, level.ids), *map(level.shuffled, ancestors)]):
                next(targets)[positions] = rank.take(ids) + block.rows(grouping).start
            if level in measured:
                share = (counted / level.counts / max(num_counted, 1)).astype(np.float32)
                self._weights[block.label_mean][level.order] = share.take(level.ids)

    @on_cpu()
    def within(self, max_rows: int, sample: int = 0) -> Self:
        """Return this plan if its table has at most ``max_rows``, or else one for a weighted sample of its labels.

        The errors of different ``sample`` numbers tend to cancel, so each layer should have its own.
        """
        if self.num_rows <= max_rows:
            return self
        plan = copy.copy(self)
        plan.blocks, plan.num_rows, plan._routed = [], len(self._weights), None
        plan.digest = f"{self.digest} {max_rows} {sample}"
        needs, copies = [len(block.counts) for block in self.blocks], [block.groupings for block in self.blocks]
        most = quota(needs, copies, max_rows - plan.num_rows)
        rows = [torch.arange(plan.num_rows)]
        for block in self.blocks:
            kept, weights = keep(block.counts, most, self.seed, sample)
            chosen = {
                "counts": block.counts[kept],
                "examples": block.examples[kept],
                "plain": block.plain[kept] * weights,
            }
            plan.blocks.append(replace(block, start=plan.num_rows, weights=weights, **chosen))  # type: ignore[arg-type]
            plan.num_rows = plan.blocks[-1].among_all.stop
            rows += [kept + block.rows(grouping).start for grouping in range(block.groupings)]
        plan._kept = torch.cat(rows).int().numpy()
        return plan

    def route(self, positions: slice, device: torch.device) -> Route:
        """Look up a run of positions."""
        if self._routed is None or self._routed[0] != (positions, device):
            self._routed = ((positions, device), self._look_up(positions, device))
        return self._routed[1]

    def _look_up(self, positions: slice, device: torch.device) -> Route:
        table = np.ascontiguousarray(self._rows[:, positions].T)
        entries = (table >= 0).ravel().nonzero()[0]
        rows, sources = table.take(entries), entries // max(table.shape[1], 1)
        if self._kept is not None:
            places = self._kept.searchsorted(rows)
            found = self._kept.take(places, mode="clip") == rows
            rows, sources = places[found], sources[found]
        offsets = np.append(0, np.bincount(sources, minlength=len(table)).cumsum())
        rows_there, sources_there = (to_device(torch.from_numpy(index).long(), device) for index in (rows, sources))
        weights = torch.from_numpy(self._weights[:, positions]).to(sum_dtype(device))
        return Route(rows_there, sources_there, offsets, to_device(weights, device))


def _digest(labels: Mapping[str, Tensor], *options: object) -> str:
    digest = hashlib.blake2b(repr((list(labels), options)).encode(), digest_size=8)
    for rows in labels.values():
        digest.update(rows.numpy().tobytes())
    return digest.hexdigest()


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _lineage(level: Level) -> list[Level]:
    return [] if level.parent is None else [*_lineage(level.parent), level]
