"""The measures as the paper defines them, from the rows of a table."""

import torch
from torch import Tensor

from ..labels import input_ngrams, ngram_order
from ..numerics import product, ratio, to_device
from .plan import ALL_POSITIONS, Plan
from .rows import Rows


def plugin_measures(plan: Plan, rows: Rows) -> dict[str, Tensor]:
    """Return each key, with one value a slice. With H the entropy of the labelled positions and H_l that of label l::

        variation       = the plain mean of H_l
        regularity      = H - variation
        information     = H - the count-weighted mean of H_l
        disentanglement = information / H
        share           = disentanglement - the parent's

    Labels seen once have no row. So each H_l is split into the entropy of single assignments, which pooled rows sum
    over all labels, and its gap, which is 0 for a label seen once.
    """
    informations = []
    for block in plan.blocks:
        left = _weighted_sum(rows.gap[block.plugin], block.weights * block.counts / max(block.num_positions, 1))
        informations.append(rows.gap[block.pool] - left)

    values = {"entropy": rows.entropy[ALL_POSITIONS]}
    for name, index in plan.sets.items():
        block, information = plan.blocks[index], informations[index]
        entropy = rows.entropy[block.pool]
        own = rows.entropy[block.label_mean] - rows.gap[block.label_mean]
        variation = own + _weighted_sum(rows.gap[block.plugin], block.plain)
        added = information if block.parent is None else information - informations[block.parent]
        values[f"variation/{name}"] = variation * block.has_labels
        values[f"regularity/{name}"] = (entropy - variation) * block.has_labels
        values[f"disentanglement/{name}"] = ratio(information, entropy)
        values[f"information/{name}"] = information
        values[f"share/{name}"] = ratio(added, entropy)
        values[f"coverage/{name}"] = torch.full_like(information, block.coverage)
    return values | across_sets(plan, values, "information", zero=1e-6)


def across_sets(plan: Plan, values: dict[str, Tensor], measure: str, zero: float) -> dict[str, Tensor]:
    """Return the residual share, and each optimality: ``measure`` of the next n-gram over that of the input one."""
    more = {}
    if inputs := input_ngrams(plan.sets):
        more["share/residual"] = 1 - values[f"disentanglement/{inputs[-1]}"]
    for name in plan.sets:
        if ngram_order(name) and f"next_{name}" in plan.sets:
            more[f"optimality/{name}"] = ratio(values[f"{measure}/next_{name}"], values[f"{measure}/{name}"], zero=zero)
    return more


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    return product(to_device(weights.to(values.dtype), values.device), values)
