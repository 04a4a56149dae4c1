"""The terms that the regulariser study compares. Each maps ``(..., width)`` vectors to a loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_softentropy import SoftEntropyLoss

Term = Callable[[Tensor], Tensor]


def koleo(z: Tensor) -> Tensor:
    """Minus the mean log distance from each unit vector to its nearest neighbour, as in DINOv2."""
    z = torch.nn.functional.normalize(z.flatten(0, -2), dim=-1)
    with torch.no_grad():
        nearest = (z @ z.T).fill_diagonal_(-1).argmax(dim=1)
    return -(torch.nn.functional.pairwise_distance(z, z[nearest], eps=1e-8) + 1e-8).log().mean()


def vicreg(z: Tensor) -> Tensor:
    """VICReg's variance and covariance terms, in its own ratio of 25 to 1."""
    covariance = z.flatten(0, -2).T.cov()
    variance = covariance.diagonal()
    off_diagonal = covariance.square().sum() - variance.square().sum()
    return (1 - (variance + 1e-4).sqrt()).relu().mean() + off_diagonal / len(variance) / 25


class SIGReg:
    """LeJEPA's term: the Epps-Pulley distance from a standard normal, along 256 new random directions at each step.

    The integral over [-3, 3] has 17 knots, of which symmetry leaves 9. The statistic's factor of the batch size is left
    to the weight.
    """

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, z: Tensor) -> Tensor:
        directions = torch.nn.functional.normalize(torch.randn(z.shape[-1], 256, generator=self.generator), dim=0)
        t = torch.linspace(0, 3, 9)
        normal = torch.exp(-t.square() / 2)  # its characteristic function, which is also the window
        angles = (z.flatten(0, -2) @ directions)[:, None] * t[:, None]  # (positions, knots, directions)
        error = (angles.cos().mean(0).T - normal).square() + angles.sin().mean(0).T.square()
        return 2 * torch.trapezoid(error * normal, t).mean()


TERMS: dict[str, Callable[[int], Term | None]] = {
    "none": lambda seed: None,
    "soft entropy": lambda seed: SoftEntropyLoss(seed=seed),
    "plain soft entropy": lambda seed: SoftEntropyLoss(form="plain", seed=seed),
    "KoLeo": lambda seed: koleo,
    "VICReg": lambda seed: vicreg,
    "SIGReg": SIGReg,
}
