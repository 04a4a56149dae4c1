"""The measures of structure, for vectors and labels that are all at hand."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from typing import Unpack

import torch
from torch import Tensor

from .assignments import cosine_tiles, flatten_positions
from .calibration import isotropic_gap
from .estimator import Estimator, EstimatorOptions
from .labels import flatten_labels
from .numerics import to_device
from .repeats import first_occurrences_in
from .tables.adjusted import Gaps, adjusted_measures, read_gaps
from .tables.plan import Plan, arrays
from .tables.plugin import plugin_measures
from .tables.rows import DEFAULT_AT_ONCE, Rows, Table, accumulate, read_rows

_LONGEST_RUN = 2**14


def check_min_count(min_count: int) -> None:
    """Refuse a count that no label could have."""
    if min_count < 1:
        raise ValueError(f"min_count must be at least 1, got {min_count}.")


def averaged(values: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return each key's mean over the slices."""
    means = torch.stack([value.flatten() for value in values.values()]).mean(1)
    return dict(zip(values, means.to(dtype).unbind(), strict=True))


def measures_of(plan: Plan, rows: Rows, gaps: Gaps) -> dict[str, Tensor]:
    """Return the adjusted values under the plain keys, and the paper's under ``plugin/``."""
    plugin = {f"plugin/{key}": value for key, value in plugin_measures(plan, rows).items()}
    return adjusted_measures(plan, gaps) | plugin


@torch.compiler.disable
def structure_of_cosines(
    chunks: Sequence[Tensor],
    points: Tensor,
    labels: Mapping[str, Tensor],
    mask: Tensor | None,
    estimator: Estimator,
    min_count: int,
    in_order: bool = True,
) -> dict[str, Tensor]:
    """Measure chunks of ``(positions, slices, num_points)`` cosines with ``points`` against ``(positions, columns)``
    labels. Repeated text can only be told if the positions are ``in_order``.
    """
    labels = {name: rows.cpu() for name, rows in labels.items()}
    keep = None if mask is None or mask.all() else mask.cpu()
    if keep is not None:
        labels = {name: rows[keep] for name, rows in labels.items()}
    positions = sum(map(len, chunks)) if keep is None else int(keep.sum())
    counted = first_occurrences_in(arrays(labels)) if in_order else None
    plan = Plan(labels, positions, counted=counted, seed=estimator.seed, min_count=min_count)
    like, scales = chunks[0], estimator.factors(points)
    table, start = Table.empty(plan, like.shape[1], like.shape[2], like.dtype, like.device), 0
    for cosines in _runs(chunks, keep):
        accumulate(table, plan.route(range(start, start + len(cosines)), like.device), cosines, scales, DEFAULT_AT_ONCE)
        start += len(cosines)
    rows = Rows.of(read_rows(plan, table, 0, DEFAULT_AT_ONCE))
    gaps = read_gaps(plan, rows, isotropic_gap(points, scales[1]), like.shape[2])
    return averaged(measures_of(plan, rows, gaps), like.dtype)


def _runs(chunks: Sequence[Tensor], keep: Tensor | None) -> Iterator[Tensor]:
    """Yield the kept positions of the chunks, in runs of a size that is quick to add to a table."""
    size = min(max(DEFAULT_AT_ONCE // math.prod(chunks[0].shape[1:]), 1), _LONGEST_RUN)
    groups: list[list[Tensor]] = [[]]
    for part in (part for chunk in chunks for part in chunk.split(size)):
        if sum(map(len, groups[-1])) + len(part) > size:
            groups.append([])
        groups[-1].append(part)
    masks = repeat(None) if keep is None else keep.split([sum(map(len, group)) for group in groups])
    for group, mask in zip(groups, masks, strict=False):
        run = group[0] if len(group) == 1 else torch.cat(group)
        yield run if mask is None else run.index_select(0, to_device(mask.nonzero()[:, 0], run.device))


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
    chunks = [cosines for _, cosines in cosine_tiles(flat, points, mask)]
    return structure_of_cosines(chunks, points, rows, mask, estimator, min_count)
