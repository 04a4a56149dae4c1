"""The estimator's options, which every interface shares."""

import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypedDict

import torch
from torch import Tensor

from .assignments import Scale, check_points, check_scale, factor_of
from .numerics import to_device, working_dtype
from .points import count_slices, sample_points, unit

PAPERS_SCALE = 100.0


class EstimatorOptions(TypedDict, total=False):
    """The keyword arguments of :class:`Estimator`."""

    num_points: int
    scale: Scale | None
    subspace_dim: int | None
    seed: int
    points: Tensor | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimator:
    """Which points vectors are assigned to, and how sharply.

    Args:
        num_points: Points on the sphere of each slice.
        scale: The cosines' factor in the softmax, ``"calibrated"``, or ``math.inf`` for the nearest point.
            By default it is 100 in the paper's form, and calibrated in the adjusted one.
        subspace_dim: Width of the contiguous slices that are measured alone and then averaged.
        seed: Seed of the points and the shuffles.
        points: One's own points, ``(slices, slice width, num_points)``, in place of drawn ones.
    """

    num_points: int = 50
    scale: Scale | None = None
    subspace_dim: int | None = None
    seed: int = 0
    points: Tensor | None = None

    def __post_init__(self) -> None:
        check_scale(self.plugin_scale)
        object.__setattr__(self, "seed", operator.index(self.seed))  # NumPy's integers give the same points
        if self.num_points < 2:
            raise ValueError(f"num_points must be at least 2, got {self.num_points}.")
        if self.subspace_dim is not None and self.subspace_dim < 1:
            raise ValueError(f"subspace_dim must be positive or None, got {self.subspace_dim}.")
        if self.points is not None:
            check_points(self.points)
            if self.subspace_dim not in (None, self.points.shape[1]):
                raise ValueError(
                    f"The points' slices are {self.points.shape[1]} wide but subspace_dim={self.subspace_dim}. "
                    "Leave subspace_dim out: the points' shape sets it."
                )

    @property
    def plugin_scale(self) -> Scale:
        return PAPERS_SCALE if self.scale is None else self.scale

    def factors(self, points: Tensor) -> tuple[float, float]:
        """Return the scale of the paper's form and of the adjusted one, as numbers, for a set of points."""
        adjusted: Scale = "calibrated" if self.scale is None else self.scale
        return factor_of(self.plugin_scale, *points.shape[1:]), factor_of(adjusted, *points.shape[1:])

    def shape(self, dim: int) -> tuple[int, int]:
        """Return ``(slices, num_points)`` for vectors of width ``dim``, or raise if they cannot be measured."""
        if self.points is None:
            return count_slices(dim, self.subspace_dim), self.num_points
        slices, width, num_points = self.points.shape
        if slices * width != dim:
            raise ValueError(
                f"The points cover width {slices * width} but the vectors have width {dim}. "
                f"Draw them with sample_points({dim})."
            )
        return slices, num_points

    def points_for(self, z: Tensor, seed: int | None = None) -> Tensor:
        """Return unit points for ``z`` on its device: the user's, or those of ``seed`` (by default, the own seed)."""
        self.shape(z.shape[-1])
        if self.points is not None:
            return unit(to_device(self.points, z.device).to(working_dtype(z)))
        return _draw(z.shape[-1], self.num_points, self.subspace_dim, self.seed if seed is None else seed, z.device)


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # a cached tensor may later be saved for backward
def _draw(dim: int, num_points: int, subspace_dim: int | None, seed: int, device: torch.device) -> Tensor:
    return to_device(sample_points(dim, num_points, subspace_dim=subspace_dim, seed=seed), device)
