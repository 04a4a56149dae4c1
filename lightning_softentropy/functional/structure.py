"""The measures of structure, for vectors and labels that are all at hand."""

from collections.abc import Mapping
from typing import Unpack

import torch
from torch import Tensor

from .assignments import assign, flatten_positions
from .estimator import Estimator, EstimatorOptions
from .labels import flatten_labels
from .tables.measures import measures
from .tables.plan import Plan
from .tables.rows import accumulate, new_table, read_rows


def check_min_count(min_count: int) -> None:
    """Refuse a count that no label could have."""
    if min_count < 1:
        raise ValueError(f"min_count must be at least 1, got {min_count}.")


@torch.compiler.disable
def structure_of_assignments(
    p: Tensor, labels: Mapping[str, Tensor], mask: Tensor | None, *, seed: int, min_count: int
) -> dict[str, Tensor]:
    """Measure ``(positions, slices, num_points)`` assignments against ``(positions, columns)`` labels."""
    labels = {name: rows.cpu() for name, rows in labels.items()}
    if mask is not None and not (keep := mask.cpu()).all():
        p, labels = p[mask], {name: rows[keep] for name, rows in labels.items()}
    positions, slices, num_points = p.shape
    plan = Plan(labels, positions, seed=seed, min_count=min_count)
    table = new_table(plan, slices, num_points, p.device)
    size = max(positions if p.requires_grad else 2**19 // (slices * num_points), 1)
    for start in range(0, max(positions, 1), size):
        tile = p[start : start + size]
        accumulate(table, plan.route(slice(start, start + size), p.device), slice(0, len(tile)), tile)
    values = measures(plan, read_rows(table))
    return dict(zip(values, torch.stack(list(values.values())).mean(1).to(p.dtype).unbind(), strict=True))


@torch.compiler.disable
def information_structure(
    z: Tensor,
    labels: Mapping[str, Tensor],
    mask: Tensor | None = None,
    *,
    min_count: int = 1,
    **options: Unpack[EstimatorOptions],
) -> dict[str, Tensor]:
    """Measure how ``(..., dim)`` vectors are structured by each label set. The values are differentiable.

    ``labels`` maps a set's name to an integer, or a row of integers, for each position; -100 means none. The plain
    keys are adjusted for chance, and ``plugin/<key>`` holds the paper's form. Labels seen fewer than ``min_count``
    times stay out of variation and regularity.

    >>> z = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
    >>> values = information_structure(z, {"noise": torch.arange(4096) // 2})
    >>> bool(abs(values["disentanglement/noise"]) < 0.02), bool(values["plugin/disentanglement/noise"] > 0.5)
    (True, True)
    """
    estimator = Estimator(**options)
    check_min_count(min_count)
    flat, mask = flatten_positions(z, mask)
    rows = flatten_labels(labels, z.shape[:-1])
    p = assign(flat, estimator.points_for(flat), estimator.scale, mask)
    return structure_of_assignments(p, rows, mask, seed=estimator.seed, min_count=min_count)
