"""Group positions by nested labels, and shuffle the groups for the adjustment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from .labels import IGNORE
from .points import Stream, derive_seed


@dataclass(eq=False)
class Level:
    """The labelled positions, grouped by the first columns of their label rows.

    The root has no column: all positions form one group. Members of a group are in random order, so dealing a
    level's ``ids`` out to its parent's ``order`` shuffles labels within each parent, and to the root's among all.
    """

    order: Tensor  # positions, sorted by group
    ids: Tensor  # the group of each entry of order
    counts: Tensor  # positions in each group
    parent: "Level | None" = None
    column: Tensor | None = None  # the label column that splits the parent, for every position
    sequences: Tensor | None = None  # for labels of whole sequences: the sequence of every position
    seed: int = 0  # the root's
    children: "list[Level]" = field(default_factory=list)

    @cached_property
    def root(self) -> "Level":
        return self if self.parent is None else self.parent.root

    def split(self, column: Tensor, sequences: Tensor | None) -> "Level":
        """Return the level below this one for ``column``, which is made once however many sets share it."""
        for child in self.children:
            if child.sequences is sequences and child.column is not None and torch.equal(child.column, column):
                return child
        values = column.index_select(0, self.order)
        low, high = map(int, values.aminmax()) if len(values) else (0, 0)
        if (high - low + 1) * len(self.counts) >= 2**63:  # the joint key would overflow, so use the values' ranks
            values, low, high = values.unique(return_inverse=True)[1], 0, len(values)
        keys, moved = (self.ids * (high - low + 1) + (values - low)).sort(stable=True)
        _, ids, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
        self.children.append(Level(self.order.index_select(0, moved), ids, counts, self, column, sequences))
        return self.children[-1]

    def shuffled(self, among: "Level") -> tuple[Tensor, Tensor]:
        """Return ``(positions, groups)`` with the labels shuffled within each group of an ancestor."""
        if self.sequences is None:
            return among.order, self.ids
        # The positions of a sequence resemble each other whatever its label, so whole sequences swap labels.
        member, group = self._sequence_groups
        return self.order, group[_permutation(len(group), self.root.seed)][member]

    @cached_property
    def repeated(self) -> Tensor:
        """Whether each group's label occurs more than once: at several positions, or in several sequences."""
        if self.sequences is None:
            return self.counts > 1
        return self._sequence_groups[1].bincount(minlength=len(self.counts)) > 1

    @cached_property
    def _sequence_groups(self) -> tuple[Tensor, Tensor]:
        assert self.sequences is not None
        present, member = self.sequences[self.order].unique(return_inverse=True)
        return member, torch.empty_like(present).scatter_(0, member, self.ids)


def _permutation(length: int, seed: int) -> Tensor:
    return torch.randperm(length, generator=torch.Generator().manual_seed(derive_seed(seed, Stream.SAMPLE, "shuffle")))


def group(labels: Mapping[str, Tensor], seed: int, sequences: Mapping[str, Tensor] | None = None) -> dict[str, Level]:
    """Return the deepest level of each set of ``(positions, columns)`` labels, given on the CPU.

    A set's groups and shuffles do not depend on which other sets are there. ``sequences`` names the one-column sets
    that label whole sequences, with the sequence of each position.
    """
    roots: list[tuple[Tensor, Level]] = []
    levels = {}
    for name, rows in labels.items():
        labelled = rows[:, 0] != IGNORE
        for column in rows.unbind(1)[1:]:
            labelled &= column != IGNORE
        level = next((root for where, root in roots if torch.equal(where, labelled)), None)
        if level is None:
            positions = labelled.nonzero()[:, 0]
            order = positions.index_select(0, _permutation(len(positions), seed))
            level = Level(order, torch.zeros_like(order), torch.tensor([len(order)]), seed=seed)
            roots.append((labelled, level))
        for column in rows.unbind(1):
            level = level.split(column, (sequences or {}).get(name))
        levels[name] = level
    return levels
