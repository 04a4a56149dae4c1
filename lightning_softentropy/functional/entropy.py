"""Soft entropy."""

from typing import Unpack

import torch
from torch import Tensor

from .assignments import Scale, assign_tiles, flatten_positions
from .distributions import entropy_of_sum
from .estimator import Estimator, EstimatorOptions
from .numerics import sum_dtype, working_dtype


def assignment_sum(z: Tensor, points: Tensor, scale: Scale, mask: Tensor | None) -> Tensor:
    """Sum the assignments of ``(positions, dim)`` vectors, to ``(slices, num_points)``."""
    sums = [p.sum(0) for _, p in assign_tiles(z, points, scale, mask)]
    return torch.stack(sums).sum(0, dtype=sum_dtype(z.device))


@torch.compiler.disable
def soft_entropy(z: Tensor, mask: Tensor | None = None, **options: Unpack[EstimatorOptions]) -> Tensor:
    """Return the differentiable soft entropy of ``(..., dim)`` vectors, in [0, 1].

    It is the entropy of the mean of ``softmax(scale * cos(z, points))`` over the positions where ``mask`` is not 0,
    divided by ``log(num_points)``.

    >>> z = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
    >>> bool(soft_entropy(z) > 0.99), bool(soft_entropy(z + 10) < 0.5)
    (True, True)
    """
    estimator = Estimator(**options)
    z, mask = flatten_positions(z, mask)
    total = assignment_sum(z, estimator.points_for(z), estimator.plugin_scale, mask)
    return entropy_of_sum(total).mean().to(working_dtype(z))
