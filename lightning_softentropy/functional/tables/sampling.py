"""Choose which labels get a table row, when there is no room for all."""

import torch
from torch import Tensor

from ..points import Stream, derive_seed

_GOLDEN = 0.6180339887498949


def quota(needs: list[int], copies: list[int], max_rows: int | None) -> int:
    """Return the most labels that any level may keep, when each takes ``copies`` rows. Small levels leave room."""
    sharers = sum(copies)
    for need, count in sorted(zip(needs, copies, strict=True)):
        if max_rows is not None:
            if need * sharers > max_rows:
                return max(max_rows // sharers, 1)
            max_rows, sharers = max_rows - need * count, sharers - count
    return max(needs, default=0)


def keep(counts: Tensor, most: int, seed: int, sample: int) -> tuple[Tensor, Tensor]:
    """Choose at most ``most`` labels, and return them in order with the inverses of their chances.

    Half of a label's chance follows its count, for the count-weighted means, and half is equal, for the plain ones.
    """
    if len(counts) <= most:
        return torch.arange(len(counts)), torch.ones(len(counts), dtype=torch.float64)
    sizes, order = counts.double().sort(descending=True, stable=True)
    sizes += sizes.mean()
    # The commonest labels are certain, and the others share the remaining rows.
    rates = (most - torch.arange(most)) / sizes.flip(0).cumsum(0).flip(0)[:most]
    chances = (sizes * rates.max()).clamp(max=1)
    # Equal steps through labels sorted by count keep every frequency band. Successive samples start far apart, so
    # that they overlap as little as they can.
    start = (derive_seed(seed, Stream.SAMPLE, "labels") / 2**30 + sample * _GOLDEN) % 1
    steps = torch.arange(most, dtype=torch.float64) + start
    chosen = torch.searchsorted(chances.cumsum(0), steps).clamp(max=len(sizes) - 1).unique()
    kept, moved = order[chosen].sort()
    return kept, 1 / chances[chosen][moved]
