"""The measures of structure, for vectors and labels that are all at hand."""

from collections.abc import Mapping
from typing import Unpack

import torch
from torch import Tensor

from .assignments import cosine_tiles, flatten_positions, joined_tiles
from .calibration import isotropic_gap
from .estimator import Estimator, EstimatorOptions
from .labels import flatten_labels
from .repeats import first_occurrences_in
from .tables.adjusted import adjusted_measures, read_gaps
from .tables.plan import Plan, arrays
from .tables.plugin import plugin_measures
from .tables.rows import accumulate, new_table, read_rows


def check_min_count(min_count: int) -> None:
    """Refuse a count that no label could have."""
    if min_count < 1:
        raise ValueError(f"min_count must be at least 1, got {min_count}.")


def both_forms(plugin: Mapping[str, Tensor], adjusted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the adjusted values under the plain keys, and the paper's under ``plugin/``."""
    return {**adjusted, **{f"plugin/{key}": value for key, value in plugin.items()}}


def averaged(values: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return each key's mean over the slices."""
    means = torch.stack([value.flatten() for value in values.values()]).mean(1)
    return dict(zip(values, means.to(dtype).unbind(), strict=True))


@torch.compiler.disable
def structure_of_cosines(
    cosines: Tensor,
    points: Tensor,
    labels: Mapping[str, Tensor],
    mask: Tensor | None,
    estimator: Estimator,
    min_count: int,
    in_order: bool = True,
) -> dict[str, Tensor]:
    """Measure ``(positions, slices, num_points)`` cosines with ``points`` against ``(positions, columns)`` labels.

    Repeated text can only be told if the positions are ``in_order``.
    """
    labels = {name: rows.cpu() for name, rows in labels.items()}
    if mask is not None and not (keep := mask.cpu()).all():
        cosines, labels = cosines[mask], {name: rows[keep] for name, rows in labels.items()}
    positions, slices, num_points = cosines.shape
    counted = first_occurrences_in(arrays(labels)) if in_order else None
    plan = Plan(labels, positions, counted=counted, seed=estimator.seed, min_count=min_count)
    table, scales = new_table(plan, slices, num_points, cosines.device), estimator.factors(points)
    size = max(positions if cosines.requires_grad else 2**19 // (slices * num_points), 1)
    for start in range(0, max(positions, 1), size):
        tile = cosines[start : start + size]
        accumulate(table, plan.routes(slice(start, start + size), table.device), slice(0, len(tile)), tile, scales)
    rows = read_rows(table)
    gaps = read_gaps(plan, table, rows, isotropic_gap(points, scales[1]), replicates=0)
    return averaged(both_forms(plugin_measures(plan, rows), adjusted_measures(plan, gaps)), cosines.dtype)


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
    keys are adjusted for width, softness, chance and repeated text, and ``plugin/<key>`` holds the paper's form.
    Labels seen fewer than ``min_count`` times stay out of variation and regularity.

    >>> z = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
    >>> values = information_structure(z, {"noise": torch.arange(4096) // 2})
    >>> bool(abs(values["disentanglement/noise"]) < 0.02), bool(values["plugin/disentanglement/noise"] > 0.5)
    (True, True)
    """
    estimator = Estimator(**options)
    check_min_count(min_count)
    flat, mask = flatten_positions(z, mask)
    rows = flatten_labels(labels, z.shape[:-1])
    points = estimator.points_for(flat)
    return structure_of_cosines(
        joined_tiles(cosine_tiles(flat, points, mask)), points, rows, mask, estimator, min_count
    )
