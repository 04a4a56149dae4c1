"""Soft entropy as a loss."""

import math
from collections.abc import Sequence
from typing import Literal, Unpack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .functional.assignments import flatten_positions
from .functional.distributions import entropy_of_sum
from .functional.entropy import assignment_sum
from .functional.estimator import Estimator, EstimatorOptions
from .functional.leaning import Crowding, assignment_sums, leaning_entropy, moments_along
from .functional.numerics import sum_dtype, working_dtype
from .functional.points import Stream, derive_seed

Masked = tuple[Tensor, Tensor | None]
Form = Literal["leaning", "plain"]

LEANING_FACTOR = 280.0  # its entropy stays close to 1, and this makes a weight of 0.1 the right start


class SoftEntropyLoss(nn.Module):
    """A loss that is low when vectors are spread over all directions. It has no parameter and no buffer.

    >>> z = torch.randn(8, 32, 64, requires_grad=True)
    >>> (0.1 * SoftEntropyLoss()(z, torch.ones(8, 32))).backward()

    Args:
        form: ``"leaning"`` takes the entropy on points that lean towards where the vectors crowd. ``"plain"`` is the
            paper's ``1 - entropy`` on random points. The default is leaning, unless an option of the plain form is
            given.
        sync: In training mode, take the entropy of all processes' batches together. Every process must then make the
            same calls. Gradients are right once they are averaged over processes, as DDP and FSDP do.
        seed: Seed of the points.
        target: Plain form: the loss is ``(entropy - target) ** 2``, for a target in [0, 1].
        resample: Plain form: with False, keep the same points at every step. A model learns fixed points by heart.
        num_points: Plain form: how many points to draw. Default: 50.
        scale: Plain form: the cosines' factor in the softmax, or ``"calibrated"``. Default: 100.
        subspace_dim: Plain form: the width of slices whose entropies are averaged.
        points: Plain form: your own points, as ``sample_points`` gives them.
    """

    def __init__(
        self,
        *,
        form: Form | None = None,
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
        self.form = _choose_form(form, target, resample, self.estimator)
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
        loss, _ = self.over_layers([[(z, mask)]], self.step if step is None else int(step))
        self.step += self.training
        return loss

    def over_layers(self, layers: Sequence[Sequence[Masked]], step: int) -> tuple[Tensor, Tensor]:
        """Return the mean loss and the mean entropy of several layers, each a list of ``(z, mask)``."""
        flat = [[flatten_positions(z, mask) for z, mask in parts] for parts in layers]
        points = [self._points(parts[0][0], step, index) for index, parts in enumerate(flat)]
        if self.form == "leaning":
            entropy = self._leaning_entropies(flat, [random[0] for random in points])
            loss = LEANING_FACTOR * (1 - entropy)
        else:
            entropy = self._plain_entropies(flat, points)
            loss = 1 - entropy if self.target is None else (entropy - self.target).square()
        dtype = working_dtype(layers[0][0][0])
        return loss.mean().to(dtype), entropy.detach().mean().to(dtype)

    def _points(self, z: Tensor, step: int, layer: int) -> Tensor:
        if not self.resample and layer == 0:
            return self.estimator.points_for(z)
        seed = derive_seed(self.estimator.seed, Stream.TRAIN, step if self.resample else None, layer)
        return self.estimator.points_for(z, seed)

    def _plain_entropies(self, layers: list[list[Masked]], points: list[Tensor]) -> Tensor:
        sums = [
            [assignment_sum(z, own, self.estimator.plugin_scale, mask) for z, mask in parts]
            for parts, own in zip(layers, points, strict=True)
        ]
        return torch.stack([entropy_of_sum(total).mean() for total in self._totals(sums)])

    def _leaning_entropies(self, layers: list[list[Masked]], randoms: list[Tensor]) -> Tensor:
        moments = [
            [moments_along(z, mask, random.to(working_dtype(z))) for z, mask in parts]
            for parts, random in zip(layers, randoms, strict=True)
        ]
        crowdings = [
            Crowding.of(total, random.to(total)) for total, random in zip(self._totals(moments), randoms, strict=True)
        ]
        sums = [
            [assignment_sums(z, mask, crowding) for z, mask in parts]
            for parts, crowding in zip(layers, crowdings, strict=True)
        ]
        return torch.stack(list(map(leaning_entropy, self._totals(sums), crowdings)))

    def _totals(self, layers: list[list[Tensor]]) -> list[Tensor]:
        """Sum each layer's parts, over the processes too. All layers share one collective."""
        totals = [torch.stack(parts).sum(0) for parts in layers]
        if not (self.sync and self.training and dist.is_available() and dist.is_initialized()):
            return totals
        local = torch.cat([total.flatten() for total in totals])
        joined = local.detach().to(
            sum_dtype(local.device), copy=True
        )  # a rank with no positions may have another dtype
        dist.all_reduce(joined)
        # The global value, with a local gradient that is multiplied by what the averaging will divide it by.
        joined = joined + dist.get_world_size() * (local - local.detach())
        parts = joined.split([total.numel() for total in totals])
        return [part.view_as(total).to(total.dtype) for part, total in zip(parts, totals, strict=True)]


def _choose_form(form: Form | None, target: float | None, resample: bool, estimator: Estimator) -> Form:
    is_given = {
        "target": target is not None,
        "resample": not resample,
        "num_points": estimator.num_points != Estimator.num_points,
        "scale": estimator.scale is not None,
        "subspace_dim": estimator.subspace_dim is not None,
        "points": estimator.points is not None,
    }
    of_plain_form = [name for name, given in is_given.items() if given]
    if form not in (None, "leaning", "plain"):
        raise ValueError(f'form must be "leaning", "plain" or None, got {form!r}.')
    if form == "leaning" and of_plain_form:
        raise ValueError(f'{of_plain_form} are options of form="plain". Leave them out, or choose that form.')
    return form or ("plain" if of_plain_form else "leaning")
