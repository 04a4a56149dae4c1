"""The measures, from the rows of a table."""

import torch
from torch import Tensor

from ..labels import input_ngrams, ngram_order
from ..numerics import ratio, to_device
from .plan import ALL_POSITIONS, Plan
from .rows import Rows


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
