"""The scale that makes soft entropies of different widths comparable."""

import math
from functools import cache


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
