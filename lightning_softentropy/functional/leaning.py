"""A soft entropy on points that lean towards where the vectors crowd.

In a wide space, random points are nearly orthogonal to every crowded direction, so their entropy has little gradient.
With U the unit vectors, m their mean, C their covariance, and G and R random directions, the points here are::

    P = the directions of m, of the columns of C G, and of R, each with its opposite

One product with C turns a random direction towards those of large variance. P and m are constants to the gradient.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.overrides import wrap_torch_function

from .assignments import cosine_tiles
from .numerics import product, ratio, sum_dtype, working_dtype

SCALE = 4.0  # at any width, since the cosine with a crowded direction does not shrink as the space widens
_CENTRED_SHARE = 0.75  # of the loss; the rest is the plain view's
_SHORTEST = 0.01  # a centred vector that is much shorter than this is not stretched to length 1


class Crowding(NamedTuple):
    """Where a layer's vectors crowd."""

    mean: Tensor  # m
    directions: Tensor  # (dim, num_points / 2): that of m comes first

    @classmethod
    def of(cls, moments: Tensor, random: Tensor) -> "Crowding":
        """Read the sum of all batches' :func:`moments_along`."""
        means = moments[:-1] / moments[-1, 0].clamp_min(1)
        mean, num_leaning = means[:, :1], means.shape[1] - 1
        leaning = means[:, 1:] - mean * product(mean.T, random[:, :num_leaning])
        return cls(mean[:, 0], normalize(torch.cat([mean, leaning, random[:, num_leaning + 1 :]], 1), dim=0))


# As one operation, so that whoever traces a training step does not take its masked copy of z for a hidden state.
@wrap_torch_function(lambda z, mask, random: (z,))
@torch.no_grad()
def moments_along(z: Tensor, mask: Tensor | None, random: Tensor) -> Tensor:
    """Return ``[U^T 1, U^T U G]`` for ``(positions, dim)`` vectors, above a last row that holds their number.

    ``random`` is ``(dim, directions)``, and its first half is G.
    """
    z = z.to(working_dtype(z))
    if mask is not None:  # padding may hold anything, NaN included
        z = torch.where(mask[:, None], z, 0.0)
    norms = torch.linalg.vector_norm(z, dim=1, keepdim=True)
    inverse = ratio(torch.ones_like(norms), norms, zero=0)
    along = product(z, random[:, : random.shape[1] // 2]) * inverse
    sums = product((torch.cat([torch.ones_like(inverse), along], 1) * inverse).T, z).T
    count = sums.new_full((), len(z)) if mask is None else mask.sum(dtype=sums.dtype)
    return torch.cat([sums, count.expand(1, sums.shape[1])])


def assignment_sums(z: Tensor, mask: Tensor | None, crowding: Crowding) -> Tensor:
    """Sum the assignments to ``(2, num_points)``: those of the vectors u, and those of the centred ones, u - m."""
    offsets = product(crowding.mean, crowding.directions)  # the first is the length of m
    sums = []
    for rows, tile in cosine_tiles(z, crowding.directions[None], mask):
        # Both views follow from one product, since |u - m|^2 = 1 - 2 u.m + |m|^2.
        squares = 1 - 2 * offsets[0] * tile[..., :1] + offsets[0].square()
        views = SCALE * torch.cat([tile, (tile - offsets) * (squares + _SHORTEST**2).rsqrt()], 1)
        p = torch.cat([views, -views], 2).softmax(2)
        sums.append((p if mask is None else p * mask[rows, None, None]).sum(0))
    return torch.stack(sums).sum(0, dtype=sum_dtype(z.device))


def leaning_entropy(sums: Tensor, crowding: Crowding) -> Tensor:
    """Return the entropy of both views together, in [0, 1]. It is 1 if there are no positions.

    The plain view sees a common direction, and the centred one a low rank. The latter counts only as far as the vectors
    differ from their mean. Otherwise its gradient would grow as they crowd, and drown that of the plain view.
    """
    num_points = sums.shape[1]
    p = sums / sums.sum(1, keepdim=True).clamp_min(0.5)
    plain, centred = (p * (p * num_points).clamp_min(1e-30).log()).sum(1) / math.log(num_points)  # each 1 - entropy
    variance = 1 - crowding.mean.square().sum()
    return 1 - (1 - _CENTRED_SHARE) * plain - _CENTRED_SHARE * variance * centred
