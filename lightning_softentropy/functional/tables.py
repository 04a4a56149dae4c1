"""Fill a plan's table with assignments, and read the measures from it.

A table is ``(plan rows, slices, num_points + 1)``: the sum of the assignments of each row's positions, and last the
sum of those positions' own entropies.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .entropy import entropy_of_sum, shannon
from .labels import input_ngrams, ngram_order
from .numerics import full_precision, ratio, sum_dtype, to_device
from .plan import ALL_POSITIONS, Plan, Route


def new_table(plan: Plan, slices: int, num_points: int, device: torch.device) -> Tensor:
    """Return an empty table."""
    return torch.zeros(plan.num_rows, slices, num_points + 1, dtype=sum_dtype(device), device=device)


def accumulate(table: Tensor, route: Route, positions: slice, p: Tensor) -> None:
    """Add the assignments ``p`` of some of a route's positions to the table, in place and with no host sync."""
    values = table.new_empty(len(p), *table.shape[1:])
    values[..., :-1], values[..., -1] = p, shannon(p)
    values = values.flatten(1)
    flat = table.flatten(1)
    with full_precision(table.device):
        flat[: len(route.weights)] += route.weights[:, positions] @ values
    entries = slice(int(route.offsets[positions.start]), int(route.offsets[positions.stop]))
    rows, sources = route.rows[entries], route.sources[entries] - positions.start
    add_rows(flat, rows, values, sources, fused=table.device.type == "cpu")


def add_rows(table: Tensor, rows: Tensor, values: Tensor, sources: Tensor, fused: bool) -> None:
    """Add ``values[sources]`` to ``table[rows]``. ``fused`` copies nothing, but a GPU would sort its entries."""
    if fused:
        entries, shape = torch.stack([rows, sources]), (len(table), len(values))
        table.addmm_(
            torch.sparse_coo_tensor(
                entries, values.new_ones(len(rows)), shape, device=table.device, check_invariants=False
            ),
            values,
        )
    else:
        table.index_add_(0, rows, values.index_select(0, sources))


class Rows(NamedTuple):
    """What each row of a table says, as ``(rows, slices)``."""

    size: Tensor  # positions in the row
    entropy: Tensor  # of the mean assignment
    own: Tensor  # mean entropy of the single assignments
    gap: Tensor  # their difference


def read_rows(table: Tensor) -> Rows:
    """Reduce every row of a table to its entropies."""
    size = max((2**18 if table.device.type == "cpu" else 2**24) // table[0].numel(), 1)
    count = table[..., :-1].sum(-1)
    entropy = torch.cat([entropy_of_sum(tile[..., :-1]) for tile in table.split(size)])
    own = ratio(table[..., -1], count, zero=0)
    return Rows(count, entropy, own, entropy - own)


def measures(plan: Plan, rows: Rows) -> dict[str, Tensor]:
    """Return every key, adjusted and under ``plugin/``, with one value a slice."""
    count, entropy, own, gap = rows
    weighted_gap = count * gap

    def total(values: Tensor, weights: Tensor) -> Tensor:
        return (values * to_device(weights.to(values.dtype), values.device)[:, None]).sum(0)

    # What the labels leave unexplained of their root's gap, as (adjusted, plug-in).
    spreads: list[Tensor] = []
    for block in plan.blocks:
        real = ratio(total(weighted_gap[block.real], block.weights), count[block.labelled], zero=0)
        chance = ratio(total(weighted_gap[block.within_parent], block.weights), count[block.labelled], zero=0)
        before = gap[block.labelled] if block.parent is None else spreads[block.parent][0]
        left = ratio(real, chance, zero=1e-6 * block.coverage, otherwise=1.0)
        spreads.append(torch.stack([before * left, real]))

    both = {"entropy": entropy[ALL_POSITIONS].expand(2, -1)}
    for name, index in plan.sets.items():
        block = plan.blocks[index]
        whole, spread = entropy[block.labelled], gap[block.labelled]
        real, chance = total(gap[block.real], block.plain), total(gap[block.among_all], block.plain)
        left = ratio(real, chance, zero=1e-6 * float(block.plain.sum()), otherwise=1.0)
        variation = (own[block.label_mean] + torch.stack([spread * left, real])) * block.has_labels
        information = spread - spreads[index]
        both[f"variation/{name}"] = variation
        both[f"regularity/{name}"] = (whole - variation) * block.has_labels
        both[f"disentanglement/{name}"] = ratio(information, whole)
        both[f"information/{name}"] = information
        both[f"share/{name}"] = ratio(
            (spread if block.parent is None else spreads[block.parent]) - spreads[index], whole
        )
        both[f"coverage/{name}"] = torch.full_like(information, block.coverage)
    if inputs := input_ngrams(plan.sets):
        both["share/residual"] = 1 - both[f"disentanglement/{inputs[-1]}"]
    for name in plan.sets:
        if ngram_order(name) and f"next_{name}" in plan.sets:
            both[f"optimality/{name}"] = ratio(both[f"information/next_{name}"], both[f"information/{name}"])
    return {prefix + key: pair[form] for form, prefix in enumerate(["", "plugin/"]) for key, pair in both.items()}


def label_variation(plan: Plan, rows: Rows, name: str) -> Tensor:
    """Return the count, adjusted variation and plug-in variation of a set's labels that every sample keeps."""
    block = plan.blocks[plan.sets[name]]
    left = ratio(rows.gap[block.real].mean(1), rows.gap[block.among_all].mean(1), otherwise=1.0)
    adjusted = rows.own[block.real].mean(1) + rows.gap[block.labelled].mean() * left
    values = torch.stack([adjusted, rows.entropy[block.real].mean(1)]).cpu()
    return torch.cat([block.counts[None], values.double()])[:, block.weights == 1]
