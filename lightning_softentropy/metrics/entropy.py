"""The Metric of the soft entropy."""

from typing import Any

import torch
from torch import Tensor

from ..functional.assignments import flatten_positions
from ..functional.distributions import entropy_of_sum
from ..functional.entropy import assignment_sum
from ..functional.numerics import sum_dtype, working_dtype
from .base import EstimatorMetric


class SoftEntropy(EstimatorMetric):
    """The soft entropy of all the vectors seen, from a state of ``num_points`` numbers a slice.

    >>> metric = SoftEntropy(64)
    >>> metric.update(torch.randn(8, 512, 64))
    >>> bool(metric.compute() > 0.99)
    True

    Args:
        dim: Width of the vectors.
        options: The estimator's options, and those of any torchmetrics Metric.
    """

    total: Tensor

    def __init__(self, dim: int, **options: Any) -> None:
        super().__init__(dim, **options)
        self._sign()
        self.add_state("total", torch.zeros(self.shape, dtype=sum_dtype(self.device)), dist_reduce_fx="sum")

    def _check(self, z: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        return flatten_positions(z, mask, self.dim)

    @torch.compiler.disable
    def update(self, z: Tensor, mask: Tensor | None = None) -> None:
        """Add ``(..., dim)`` vectors, where ``mask`` is not 0."""
        z, mask = self._check(z, mask)
        total = assignment_sum(z, self.estimator.points_for(z), self.estimator.plugin_scale, mask)
        self.total = self.total + total.to(self.total)
        self.result_dtype = working_dtype(z)

    def compute(self) -> Tensor:
        """Return the entropy, in [0, 1]."""
        return entropy_of_sum(self.total).mean().to(self.result_dtype)
