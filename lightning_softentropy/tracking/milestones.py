"""The two turning points of a healthy run. The monitor and ``softentropy curves`` share these rules.

A change counts once it is more than twice its standard error, so noise and plateaus give no milestone.
"""

import numpy as np
from numpy.typing import ArrayLike

_ERRORS = 2
_LEAST_CHANGE = 0.01
_UNTRAINED = 0.04  # random attention can give a bigram share this large; a pretrained model has more


def _margin(*errors: np.ndarray) -> np.ndarray:
    return np.maximum(_ERRORS * np.sqrt(sum(error**2 for error in errors)), _LEAST_CHANGE)


def token_peak(shares: ArrayLike, errors: ArrayLike) -> int | None:
    """Return the index of the highest token share, if the curve has clearly risen to it and now lies clearly below.

    >>> token_peak([0.3, 0.8, 0.7, 0.6], [0.01] * 4), token_peak([0.3, 0.8, 0.81, 0.8], [0.01] * 4)
    (1, None)
    """
    shares, errors = np.asarray(shares), np.asarray(errors)
    if len(shares) < 3 or np.isnan(shares).any():
        return None
    peak = int(shares.argmax())
    is_below = shares[peak] - shares > _margin(errors[peak], errors)
    return peak if is_below[:peak].any() and is_below[-1] else None


def context_onset(shares: ArrayLike, errors: ArrayLike) -> int | None:
    """Return the index from which the bigram share has stayed clearly above its start, if that was near 0.

    >>> context_onset([0.0, 0.03, 0.0, 0.04, 0.08], [0.005] * 5)
    3
    """
    shares, errors = np.asarray(shares), np.asarray(errors)
    if len(shares) < 2 or shares[0] > max(_margin(errors[0]), _UNTRAINED):
        return None
    is_above = shares - max(shares[0], 0) > _margin(errors)
    if not is_above[-1] or shares[-1] - shares[0] <= _margin(errors[0], errors[-1]):
        return None
    return int((~is_above).nonzero()[0][-1]) + 1
