"""How much each repeated label says about its level, for the adjustment for chance and its error bars."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..points import Stream, derive_seed
from .grouping import Level
from .routes import FOLDS

REPLICATES = 32  # of the text, for the error bars; each is one bit of a label's random number
_HALF_TRUST = 10  # a level with this many repeats is trusted by half
_ENOUGH_REPEATS = 30


@dataclass(frozen=True)
class Evidence:
    """A level's counted positions. Each tensor has a value for each label that has a table row.

    With n a label's count, m its parent's, and n1 the number of labels seen once::

        a = (m - n) / (m - 1)       the chance that a shuffle pairs a position with another label's
        u = n1 / sum(a)             labels seen once resemble the rare ones, so each label stands in for as many
        K = sum((n - 1) * a)        the repeats that a shuffle can break up
    """

    counts: Tensor  # n
    in_spread: Tensor  # n + u * a
    in_shuffle: Tensor  # n + u
    in_variation: Tensor  # 1, from min_count on
    noise: Tensor  # a replicate multiplies a label's weights by 1 +- this
    bits: Tensor  # which of the two, in each replicate
    level_bits: int
    repeats: float  # K
    label_repeats: float  # sum(n - 1), from min_count on
    observations: int  # positions, or sequences where they are what is labelled
    coverage: float

    @classmethod
    def of(cls, level: Level, kept: np.ndarray, min_count: int) -> Self:
        """Weigh the ``kept`` labels of a level."""
        assert level.parent is not None
        n = level.counts[kept].astype(float)
        repeated = n > 1
        parents = np.zeros(len(level.counts), dtype=level.ids.dtype)
        parents[level.ids] = level.parent.ids
        m = level.parent.counts[parents[kept]]
        a = repeated * (m - n) / np.maximum(m - 1, 1)
        u = np.count_nonzero(level.counts == 1) / max(a.sum(), 1)
        repeats = np.maximum(level.occurrences[kept] - 1, 0)
        in_variation = repeated & (n >= min_count)
        seed = derive_seed(level.root.seed, Stream.SAMPLE, "replicates", len(level.counts))
        bits = np.random.default_rng(seed).integers(2**REPLICATES, size=1 + len(kept))
        return cls(
            counts=torch.from_numpy(n),
            in_spread=torch.from_numpy(repeated * (n + u * a)),
            in_shuffle=torch.from_numpy(repeated * (n + u)),
            in_variation=torch.from_numpy(in_variation.astype(float)),
            noise=torch.from_numpy(np.maximum(repeats, 1) ** -0.5),
            bits=torch.from_numpy(bits[1:]),
            level_bits=int(bits[0]),
            repeats=float((repeats * a).sum()),
            label_repeats=float((repeats * in_variation).sum()),
            observations=int(level.occurrences.sum()),
            coverage=level.coverage,
        )

    def sampled(self, kept: Tensor, weights: Tensor) -> Self:
        """Keep some labels, each standing for ``weights`` of them."""
        return replace(
            self,
            counts=self.counts[kept],
            in_spread=self.in_spread[kept] * weights,
            in_shuffle=self.in_shuffle[kept] * weights,
            in_variation=self.in_variation[kept] * weights,
            noise=(self.noise[kept].square() + 1 - 1 / weights).clamp(max=1).sqrt(),
            bits=self.bits[kept],
        )

    @property
    def is_too_little(self) -> bool:
        """Whether so few labels repeat that the level's share says next to nothing."""
        return self.repeats < _ENOUGH_REPEATS and self.coverage < 0.9


def trust(repeats: float) -> float:
    """Return ``K^2 / (K^2 + 10^2)``: the weight of a level's own evidence, against its parent's value."""
    return repeats**2 / (repeats**2 + _HALF_TRUST**2)


def signs(bits: Tensor, replicates: int) -> Tensor:
    """Return ``(1 + replicates, len(bits))``: zeros for the value itself, and then 1 or -1 for each replicate."""
    chosen = (bits >> torch.arange(replicates, device=bits.device)[:, None]) & 1
    return torch.cat([chosen.new_zeros(1, len(bits)), 2 * chosen - 1])


@cache
def halves(replicates: int) -> Tensor:
    """Return which folds of a pool the value and each replicate have, as ``(1 + replicates, folds)``: all, or half."""
    chosen = np.random.default_rng(0).random((replicates, FOLDS)).argsort(1) % 2
    return torch.from_numpy(np.vstack([np.ones(FOLDS), chosen]))
