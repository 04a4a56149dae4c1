"""Distributions over the points: making them, and their entropy."""

import math

import torch
from torch import Tensor


def softly(cosines: Tensor, scale: float) -> Tensor:
    """Return ``softmax(scale * cosines)`` on the last axis. An infinite scale gives all to the nearest point."""
    if scale != math.inf:
        return (cosines if scale == 1 else scale * cosines).softmax(-1)
    nearest = (cosines == cosines.amax(-1, keepdim=True)) + 0 * cosines  # keeps the dtype, the graph and NaN
    return nearest / nearest.sum(-1, keepdim=True)


def shannon(p: Tensor) -> Tensor:
    """Return the entropy of distributions on the last axis, over its maximum. Zeros give finite gradients."""
    logs = p.clamp_min(torch.finfo(p.dtype).tiny)
    return (logs.log() * p if p.requires_grad else logs.log_().mul_(p)).sum(-1) / -math.log(p.shape[-1])


def softly_with_entropy(cosines: Tensor, scale: float) -> Tensor:
    """Return :func:`softly`, with each distribution's :func:`shannon` entropy as one more column."""
    if scale == math.inf or cosines.requires_grad:
        p = softly(cosines, scale)
        return torch.cat([p, shannon(p)[..., None]], -1)
    bits = (scale * cosines).log_softmax(-1).mul_(1 / math.log(2))  # no logarithm is taken of each, and exp2 is fast
    p = bits.exp2()
    return torch.cat([p, bits.mul_(p).sum(-1, keepdim=True).div_(-math.log2(p.shape[-1]))], -1)


def entropy_of_sum(total: Tensor) -> Tensor:
    """Return the entropy of the mean assignment, given the assignments' sum. It is 0 where there were none."""
    count = total.sum(-1, keepdim=True)
    return shannon(total / count.masked_fill(count == 0, 1.0))
