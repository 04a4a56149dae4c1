"""Two familiar measures of anisotropy, from sums that can be streamed."""

import torch
from torch import Tensor

from .numerics import product, ratio, working_dtype

GEOMETRY = ("mean_cosine", "effective_rank")


def moments(z: Tensor) -> Tensor:
    """Sum ``(positions, dim)`` vectors to ``(dim + 1, dim)``: their Gram matrix, then the sum of their directions."""
    z = z.to(working_dtype(z))
    directions = ratio(z, torch.linalg.vector_norm(z, dim=-1, keepdim=True), zero=0).sum(0, keepdim=True)
    return torch.cat([product(z.T, z), directions])


def geometry(total: Tensor, num_positions: int) -> dict[str, float]:
    """Return the mean cosine over pairs of positions, and the exponential of the singular values' entropy."""
    if not total.isfinite().all():
        return dict.fromkeys(GEOMETRY, torch.nan)
    total = total.cpu().double()
    singular = torch.linalg.eigvalsh(total[:-1]).clamp_min(0).sqrt()
    pairs = num_positions * (num_positions - 1)
    return {
        "mean_cosine": float(total[-1].square().sum() - num_positions) / pairs if pairs else 0.0,
        "effective_rank": float(torch.special.entr(singular / singular.sum()).sum().exp()) if singular.any() else 0.0,
    }
