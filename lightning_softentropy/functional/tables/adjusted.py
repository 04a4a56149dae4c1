"""The adjusted measures, from the rows of a table.

A gap is the entropy of a mean assignment less the mean entropy of the single assignments, here in nats. Each value has
the shape ``(1 + replicates, slices)``: the value itself, and then what it might have been on other text.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics import product, ratio, to_device
from .chance import signs, trust
from .plan import ALL_POSITIONS, Block, Plan
from .plugin import across_sets
from .routes import FOLDS
from .rows import Rows

_SATURATION = 2.0  # nats
_MOST_BELOW_ZERO = 0.05  # that noise may put a share
_NO_STRUCTURE = 0.02  # a smaller disentanglement has no optimality
_LABEL_HALF_TRUST = 3  # a single label with this many repeats is trusted by half
_NOISE_INSIDE_LABELS = 1.5  # over the root of the count: fitted, since the table's sums cannot show it


class Gaps(NamedTuple):
    """A table's gaps."""

    rows: Tensor  # (rows, slices)
    pools: Tensor  # (pools, 1 + replicates, slices): T
    unit: Tensor  # (slices,): G, that of isotropic vectors
    zero: Tensor  # (slices,): any smaller gap is rounding error


def read_gaps(plan: Plan, rows: Rows, unit: Tensor, num_points: int) -> Gaps:
    """Return the gaps of a table's rows and pools. A pool with next to no gap has collapsed, and reads exactly 0."""
    gaps = math.log(num_points) * rows.gap
    unit = to_device(unit.to(gaps.dtype), gaps.device)
    zero = (5e-6 * unit).clamp(min=1e-6)
    num_pools = (plan.folds.stop - plan.folds.start) // FOLDS
    pools = gaps[plan.num_rows :].unflatten(0, (num_pools, -1))
    return Gaps(gaps, pools.masked_fill(pools <= 10 * zero, 0), unit, zero)


def adjusted_measures(plan: Plan, gaps: Gaps) -> dict[str, Tensor]:
    """Return each key. With T the gap of the labelled positions, S the spread and V the variation in nats::

    entropy         = the gap of all positions / G
    variation       = V / G
    regularity      = (T - V) / G
    information     = (T - S) / G
    disentanglement = (T - S) / T
    share           = (the parent's S - S) / T
    """
    spreads: list[Tensor] = []
    variations: list[Tensor] = []
    for block in plan.blocks:
        parent = gaps.pools[block.pool] if block.parent is None else spreads[block.parent]
        spread, variation = _spread_and_variation(block, gaps, parent)
        spreads.append(spread)
        variations.append(variation)

    values = {"entropy": ratio(gaps.pools[ALL_POSITIONS], gaps.unit, zero=0)}
    per_unit = ratio(torch.ones_like(gaps.unit), gaps.unit, zero=0)
    for name, index in plan.sets.items():
        block, spread = plan.blocks[index], spreads[index]
        total = gaps.pools[block.pool]
        parent = total if block.parent is None else spreads[block.parent]
        values[f"variation/{name}"] = variations[index] * per_unit * block.has_labels
        values[f"regularity/{name}"] = (total - variations[index]) * per_unit * block.has_labels
        values[f"disentanglement/{name}"] = ratio(total - spread, total, zero=0)
        values[f"information/{name}"] = (total - spread) * per_unit
        values[f"share/{name}"] = ratio(parent - spread, total, zero=0)
        values[f"coverage/{name}"] = torch.full_like(total, block.evidence.coverage)
    return values | across_sets(plan, values, "disentanglement", zero=_NO_STRUCTURE)


def _spread_and_variation(block: Block, gaps: Gaps, parent: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gap that is left once the label is known: as a mean over positions (S), and over labels (V).

    With g a label's gap, g0 the same after a shuffle, and the weights and t of :class:`Evidence`::

        W  = the mean of g, weighted by n + u * a
        W0 = W + sum((n + u) * (g0 - g)) / sum(n + u * a)       shuffled within the parent
        f(S) = f(the parent's S) * (f(W) / f(W0)) ** t
        f(V) = (f(T) * f(U) / f(U0)) ** t * f(S) ** (1 - t)     U and U0 are plain means; shuffled among all
    """
    evidence, total = block.evidence, gaps.pools[block.pool]
    replicates = len(total) - 1
    labelwise = torch.stack([evidence.in_spread, evidence.in_shuffle, evidence.in_variation, evidence.noise])
    in_spread, in_shuffle, in_variation, noise = to_device(labelwise.to(total.dtype), total.device)
    redrawn = 1 + signs(to_device(evidence.bits, total.device), replicates) * noise
    g, within_parent, among_all = gaps.rows[block.real], gaps.rows[block.within_parent], gaps.rows[block.among_all]

    def summed(weights: Tensor, values: Tensor) -> Tensor:
        return product(redrawn, weights[:, None] * values)

    ones = g.new_ones(len(g), 1)
    size = summed(in_spread, ones)
    w = ratio(summed(in_spread, g), size)
    w0 = w + ratio(summed(in_shuffle, within_parent - g), size)
    t = trust(evidence.repeats)
    spread = _estimate(w, w0, parent, parent, t, parent + _MOST_BELOW_ZERO * total, gaps.zero)
    if replicates:  # the doubt that redrawing whole labels cannot show: within common labels, and of unrepeated ones
        inside = _NOISE_INSIDE_LABELS * ratio(parent - spread, parent) / math.sqrt(max(evidence.observations, 1))
        unseen = (1 - t) * (1 - evidence.coverage) / 2
        sign = signs(torch.full((1,), evidence.level_bits, device=total.device), replicates)
        spread = spread * (1 + sign * (inside + unseen))

    count = summed(in_variation, ones)
    u, u0 = ratio(summed(in_variation, g), count), ratio(summed(in_variation, among_all), count)
    most = (1 + _MOST_BELOW_ZERO) * total
    return spread, _estimate(u, u0, total, spread, trust(evidence.label_repeats), most, gaps.zero)


def _estimate(
    real: Tensor, chance: Tensor, base: Tensor, prior: Tensor, t: float | Tensor, most: Tensor, zero: Tensor
) -> Tensor:
    """Return ``base * real / chance``, shrunk geometrically towards ``prior``, and no more than ``most``.

    A small group's gap saturates, so the ratio is taken of f(gap) = 1 - exp(-gap / 2).
    """

    def f(gap: Tensor) -> Tensor:
        return -torch.expm1(torch.maximum(gap, zero) / -_SATURATION)

    value = (f(base) * f(real) / f(chance)) ** t * f(prior) ** (1 - t)
    gap = -_SATURATION * torch.log1p(-torch.minimum(value, f(most)))
    is_fixed = ((real <= zero) & (chance > zero)) | (prior <= zero)  # the label, or its parent, fixes the vector
    return gap.masked_fill(is_fixed, 0)


def label_variation(block: Block, gaps: Gaps, variation: Tensor) -> Tensor:
    """Return each kept label's variation, shrunk towards that of its set, as ``(labels, slices)``."""
    counts, device = block.evidence.counts, gaps.rows.device
    _, classes, sizes = (to_device(t, device) for t in counts.unique(return_inverse=True, return_counts=True))
    shuffled = gaps.rows[block.among_all]
    chance = shuffled.new_zeros(len(sizes), shuffled.shape[1]).index_add(0, classes, shuffled) / sizes[:, None]
    repeats = to_device((counts - 1).clamp(min=0).to(shuffled.dtype), device)[:, None]
    total, t = gaps.pools[block.pool][0], repeats / (repeats + _LABEL_HALF_TRUST)
    gap = _estimate(gaps.rows[block.real], chance[classes], total, variation * gaps.unit, t, 2 * total, gaps.zero)
    return ratio(gap, gaps.unit, zero=0)
