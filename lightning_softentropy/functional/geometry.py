"""Two familiar measures of anisotropy, from sums that can be streamed."""

import torch
from torch import Tensor

from .numerics import product, ratio, working_dtype

GEOMETRY = ("mean_cosine", "effective_rank")


def add_moments(total: Tensor, z: Tensor) -> None:
    """Add ``(positions, dim)`` vectors to ``(dim + 1, dim)``: their Gram matrix, then the sum of their directions."""
    z = z.to(working_dtype(z))
    norms = torch.linalg.vector_norm(z, dim=-1)
    total[:-1] += product(z.T, z)
    total[-1] += product(ratio(torch.ones_like(norms), norms, zero=0), z)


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
