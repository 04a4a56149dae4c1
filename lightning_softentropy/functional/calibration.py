"""The scale and the unit that make soft entropies of different widths comparable."""

import hashlib
import math
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from .distributions import shannon, softly_with_entropy
from .numerics import product

_MOST_KNOWN_GAPS = 4096
_known_gaps: dict[tuple[object, ...], list[float]] = {}


@cache
def calibrated_scale(dim: int, num_points: int = 50) -> float:
    """Return the concentration ``k`` at which KL(von Mises-Fisher(k) || uniform) = log ``num_points``.

    It is roughly ``sqrt(2 * dim * log(num_points))``.

    >>> round(calibrated_scale(768), 1)
    78.1
    """
    import mpmath  # SciPy's Bessel functions underflow at these orders

    if dim < 2 or num_points < 2:
        raise ValueError(f"A calibrated scale needs a width and num_points of at least 2, got {dim} and {num_points}.")
    half = mpmath.mpf(dim) / 2

    def excess(log_k: mpmath.mpf) -> mpmath.mpf:
        k = mpmath.exp(log_k)
        # The mean of exp(k cos) over the sphere is 0F1(; dim/2; k^2/4). Its log-derivative is the mean cosine.
        normaliser = mpmath.hyp0f1(half, k * k / 4)
        mean_cosine = k / dim * mpmath.hyp0f1(half + 1, k * k / 4) / normaliser
        return k * mean_cosine - mpmath.log(normaliser) - math.log(num_points)

    guess = math.log(2 * dim * math.log(num_points)) / 2
    with mpmath.workdps(30):
        return float(mpmath.exp(mpmath.findroot(excess, guess, tol=1e-20)))


def isotropic_gap(points: Tensor, scale: float) -> Tensor:
    """Return the gap of isotropic vectors, in nats, for each of ``(slices, slice width, num_points)`` unit points.

    The gap is H(mean assignment) - mean H(assignment). It is about 0.54 log B at the calibrated scale.
    """
    points = points.detach().to("cpu", torch.float32).contiguous()
    key = (hashlib.blake2b(points.numpy().data).digest(), points.shape, scale)
    if key not in _known_gaps:
        if len(_known_gaps) > _MOST_KNOWN_GAPS:
            _known_gaps.clear()
        _known_gaps[key] = _sampled_gaps(points, scale)
    return torch.tensor(_known_gaps[key], dtype=torch.float64, device="cpu")


def _sampled_gaps(points: Tensor, scale: float) -> list[float]:
    vectors = _isotropic_vectors(*points.shape[1:])
    gaps = []
    for coordinates in torch.linalg.qr(points.double(), mode="r").R.float():
        means = softly_with_entropy(product(vectors, coordinates), scale).mean(0).double()
        gaps.append(float(shannon(means[:-1]) - means[-1]))
    return [gap * math.log(points.shape[2]) for gap in gaps]


@lru_cache(maxsize=4)
def _isotropic_vectors(width: int, num_points: int) -> Tensor:
    """Return unit vectors' coordinates in the span of the points. The rest only adds length, so width costs nothing."""
    rank, count = min(width, num_points), max(8192, 32 * num_points)
    generator = np.random.default_rng(0)
    inside = generator.standard_normal((count, rank))
    outside = generator.chisquare(width - rank, (count, 1)) if width > rank else 0.0
    return torch.from_numpy(inside / np.sqrt((inside**2).sum(1, keepdims=True) + outside)).float()
