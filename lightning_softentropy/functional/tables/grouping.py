"""Group positions by nested labels, and shuffle the groups for the adjustment.

It is all small integer arrays on the host, which NumPy sorts and indexes several times as fast as torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from ..labels import IGNORE
from ..points import Stream, derive_seed

Array = np.ndarray


@dataclass(eq=False)
class Level:
    """The labelled positions, grouped by the first columns of their label rows.

    The root has no column: all positions form one group. Members of a group are in random order, so dealing a
    level's ``ids`` out to its parent's ``order`` shuffles labels within each parent, and to the root's among all.
    """

    order: Array  # positions, sorted by group
    ids: Array  # the group of each entry of order
    counts: Array  # positions in each group
    parent: "Level | None" = None
    column: Array | None = None  # the label column that splits the parent, for every position
    sequences: Array | None = None  # for labels of whole sequences: the sequence of every position
    seed: int = 0  # the root's
    children: "list[Level]" = field(default_factory=list)

    def release(self) -> None:
        """Give up the arrays, once nothing more will be read of this level."""
        self.order = self.ids = self.counts = np.zeros(0, dtype=np.int64)
        self.children = []

    @property
    def root(self) -> "Level":
        return self if self.parent is None else self.parent.root

    def split(self, column: Array, sequences: Array | None) -> "Level":
        """Return the level below this one for ``column``, which is made once however many sets share it."""
        for child in self.children:
            if child.sequences is sequences and child.column is not None and np.array_equal(child.column, column):
                return child
        values = column.take(self.order)
        low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
        if (high - low + 1) * len(self.counts) >= 2**63:  # the joint key would overflow, so use the values' ranks
            values, low, high = np.unique(values, return_inverse=True)[1], 0, len(values)
        keys, moved = stable_sort(self.ids.astype(np.int64) * (high - low + 1) + (values - low))
        counts = _run_lengths(keys)
        ids = np.arange(len(counts), dtype=self.ids.dtype).repeat(counts)
        self.children.append(Level(self.order.take(moved), ids, counts, self, column, sequences))
        return self.children[-1]

    def restricted(self, counted: Array, parent: "Level | None") -> "Level":
        """Return this level with only the ``counted`` positions, below ``parent``. Groups keep their numbers."""
        keep = counted.take(self.order)
        ids = self.ids[keep]
        counts = np.bincount(ids, minlength=len(self.counts))
        return Level(self.order[keep], ids, counts, parent, self.column, self.sequences, self.seed)

    def shuffled(self, among: "Level") -> tuple[Array, Array]:
        """Return ``(positions, groups)`` with the labels shuffled within each group of an ancestor."""
        if self.sequences is None:
            return among.order, self.ids
        # The positions of a sequence resemble each other whatever its label, so whole sequences swap labels.
        member, group = self._sequence_groups
        return self.order, group[_permutation(len(group), self.root.seed)][member]

    @cached_property
    def occurrences(self) -> Array:
        """How often each group's label occurs: at how many positions, or in how many sequences."""
        if self.sequences is None:
            return self.counts
        return np.bincount(self._sequence_groups[1], minlength=len(self.counts))

    @property
    def coverage(self) -> float:
        """The share of the positions whose label occurs more than once."""
        return int(self.counts[self.occurrences > 1].sum()) / max(len(self.order), 1)

    @cached_property
    def _sequence_groups(self) -> tuple[Array, Array]:
        assert self.sequences is not None
        _, first, member = np.unique(self.sequences[self.order], return_index=True, return_inverse=True)
        return member, self.ids[first]


def stable_sort(keys: Array) -> tuple[Array, Array]:
    """Return int64 keys of 0 or more in order, and where each came from."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)) >> (63 - bits):
        moved = keys.argsort(kind="stable")
        return keys[moved], moved
    packed = keys << bits | np.arange(len(keys))  # sorting values alone is vectorised, and many times faster
    packed.sort()
    return packed >> bits, packed & ((1 << bits) - 1)


def _run_lengths(keys: Array) -> Array:
    edges = np.ones(len(keys) + 1, dtype=bool)
    edges[1:-1] = keys[1:] != keys[:-1]
    return np.diff(edges.nonzero()[0])


def _permutation(length: int, seed: int) -> Array:
    generator = torch.Generator().manual_seed(derive_seed(seed, Stream.SAMPLE, "shuffle"))
    return torch.randperm(length, generator=generator, device="cpu").numpy()


def group(labels: Mapping[str, Array], seed: int, sequences: Mapping[str, Array]) -> dict[str, Level]:
    """Return the deepest level of each set of ``(positions, columns)`` labels.

    A set's groups and shuffles do not depend on which other sets are there. ``sequences`` names the one-column sets
    that label whole sequences, with the sequence of each position.
    """
    roots: list[tuple[Array, Level]] = []
    levels = {}
    for name, rows in labels.items():
        labelled = rows[:, 0] != IGNORE
        for column in rows.T[1:]:
            labelled &= column != IGNORE
        level = next((root for where, root in roots if np.array_equal(where, labelled)), None)
        if level is None:
            positions = labelled.nonzero()[0]
            order = positions[_permutation(len(positions), seed)].astype(np.int32 if len(rows) < 2**31 else np.int64)
            level = Level(order, np.zeros_like(order), np.array([len(order)]), seed=seed)
            roots.append((labelled, level))
        for column in rows.T:
            level = level.split(column, sequences.get(name))
        levels[name] = level
    return levels
