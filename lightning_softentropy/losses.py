"""Soft entropy as a loss."""

import math
from collections.abc import Sequence
from typing import Unpack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .functional.assignments import flatten_positions
from .functional.distributions import entropy_of_sum
from .functional.entropy import assignment_sum
from .functional.estimator import Estimator, EstimatorOptions
from .functional.numerics import working_dtype
from .functional.points import Stream, derive_seed

Masked = tuple[Tensor, Tensor | None]


class SoftEntropyLoss(nn.Module):
    """``1 - entropy``, or ``(entropy - target) ** 2``. It has no parameter and no buffer.

    >>> z = torch.randn(8, 32, 64, requires_grad=True)
    >>> SoftEntropyLoss()(z, torch.ones(8, 32)).backward()

    Args:
        target: The entropy to aim for, in [0, 1].
        resample: Draw new points at every step, since a model learns fixed ones by heart.
        sync: In training mode, take the entropy of all processes' batches together. Every process must then make the
            same calls. Gradients are right once they are averaged over processes, as DDP and FSDP do.
        options: See :class:`~lightning_softentropy.functional.estimator.Estimator`.
    """

    def __init__(
        self,
        *,
        target: float | None = None,
        resample: bool = True,
        sync: bool = True,
        **options: Unpack[EstimatorOptions],
    ) -> None:
        super().__init__()
        self.estimator = Estimator(**options)
        if target is not None and not 0 <= target <= 1:
            raise ValueError(f"target is an entropy over its maximum, so it must lie in [0, 1], got {target}.")
        if self.estimator.plugin_scale == math.inf:
            raise ValueError("scale=math.inf has no gradient, so it cannot be trained on. Use a finite scale.")
        self.target = target
        self.resample = resample
        self.sync = sync
        self.step = 0

    @torch.compiler.disable
    def forward(self, z: Tensor, mask: Tensor | None = None, *, step: int | None = None) -> Tensor:
        """Return the loss of ``(..., dim)`` vectors, where ``mask`` is not 0.

        ``step`` picks the points. It defaults to the number of earlier calls in training mode; pass the trainer's
        step to continue the same sequence of points after a resume.
        """
        loss, _ = self.over_layers([[(z, mask)]], self.step if step is None else step)
        self.step += self.training
        return loss

    def over_layers(self, layers: Sequence[Sequence[Masked]], step: int) -> tuple[Tensor, Tensor]:
        """Return the mean loss and the mean entropy of several layers, each a list of ``(z, mask)``."""
        totals = []
        for index, parts in enumerate(layers):
            path = step if self.resample else None
            seed = derive_seed(self.estimator.seed, Stream.TRAIN, path, index) if self.resample or index else None
            flat = [flatten_positions(z, mask) for z, mask in parts]
            points = self.estimator.points_for(flat[0][0], seed)
            totals.append(
                torch.stack([assignment_sum(z, points, self.estimator.plugin_scale, m) for z, m in flat]).sum(0)
            )
        total = torch.cat(totals)
        if self.sync and self.training and dist.is_available() and dist.is_initialized():
            joined = total.detach().clone()
            dist.all_reduce(joined)
            # The global value, with a local gradient that is multiplied by what the averaging will divide it by.
            total = joined + dist.get_world_size() * (total - total.detach())
        entropy = torch.stack([part.mean() for part in entropy_of_sum(total).split([len(t) for t in totals])])
        loss = 1 - entropy if self.target is None else (entropy - self.target).square()
        dtype = working_dtype(layers[0][0][0])
        return loss.mean().to(dtype), entropy.detach().mean().to(dtype)
