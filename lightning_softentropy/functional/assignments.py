"""Soft assignment of vectors to points."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .calibration import calibrated_scale
from .distributions import softly
from .numerics import product, to_device, without_autocast, working_dtype
from .points import unit

Scale = float | Literal["calibrated"]


def check_scale(scale: Scale) -> None:
    """Refuse a scale that is neither positive nor ``"calibrated"``."""
    if scale != "calibrated" and (isinstance(scale, str) or not scale > 0):
        raise ValueError(f'scale must be a positive number, math.inf or "calibrated", got {scale!r}.')


def flatten_positions(z: Tensor, mask: Tensor | None, dim: int | None = None) -> tuple[Tensor, Tensor | None]:
    """Check vectors and their mask, and return them as ``(positions, dim)`` and boolean ``(positions,)``."""
    if not isinstance(z, Tensor) or not z.is_floating_point():
        got = z.dtype if isinstance(z, Tensor) else type(z).__name__
        raise TypeError(f"z must be a floating-point tensor of shape (..., dim), got {got}. Pass one hidden state.")
    if z.ndim == 0 or z.shape[-1] == 0 or dim not in (None, z.shape[-1]):
        raise ValueError(f"z must have shape (..., {dim or 'dim'}), got {tuple(z.shape)}. The width comes last.")
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != z.shape[:-1]:
            got_mask = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(f"mask must have shape {tuple(z.shape[:-1])}, one entry a vector of z, got {got_mask}.")
        mask = to_device(mask, z.device).reshape(-1).bool()
    return z.reshape(-1, z.shape[-1]), mask


def check_points(points: Tensor) -> None:
    """Refuse points of another form than ``sample_points`` gives."""
    if points.ndim != 3 or points.shape[2] < 2 or not points.is_floating_point():
        raise ValueError(
            "points must be floats of shape (slices, slice width, num_points >= 2), as sample_points gives them, "
            f"got {points.dtype} of shape {tuple(points.shape)}."
        )


def _shortest(like: Tensor) -> float:
    """Return the length at which a vector counts as zero, since its square underflows."""
    return torch.finfo(like.dtype).tiny ** 0.5


class _Logits(torch.autograd.Function):
    """``scale * cos(z, points)``. Dividing the scores by the norm means that no normalised copy of z is ever made."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, points: Tensor, scale: float, mask: Tensor | None) -> Tensor:
        slices, width, _ = points.shape
        wide = z.to(points.dtype).reshape(-1, slices, width)
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scores = product(wide.transpose(0, 1), points).transpose(0, 1)  # (positions, slices, points)
        # A zero vector has cosine 0 with every point. A norm that overflows gives NaN, and not the same.
        norm = norm.nan_to_num_(nan=math.nan, posinf=math.nan).clamp_min_(_shortest(norm))
        divisor = norm if scale == 1 else norm / scale
        logits = torch.div(scores, divisor, out=scores if slices == 1 else scores.new_empty(scores.shape))
        if mask is not None:  # padding may hold anything, NaN included
            logits.masked_fill_(~mask[:, None, None], 0.0)
        ctx.save_for_backward(z, points, logits, norm, mask)
        ctx.scale = scale
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        z, points, logits, norm, mask = ctx.saved_tensors
        inverse = norm.reciprocal().masked_fill_(norm == _shortest(norm), 0.0)
        slices, width, _ = points.shape
        wide = z.reshape(-1, slices, width)
        grad_points = None
        # The gradient grows as 1 / norm, past the range of float16 for its very shortest vectors.
        gain = inverse.clamp(max=1 / torch.finfo(z.dtype).eps) if z.dtype == torch.float16 else inverse
        along = (grad * logits).sum(-1, keepdim=True) * inverse * gain
        with without_autocast(z.device):
            grad_z = (wide * -along).contiguous()
            grad_z.transpose(0, 1).baddbmm_((grad * (ctx.scale * gain)).transpose(0, 1), points.mT)
            if ctx.needs_input_grad[1]:
                directions = wide * inverse if mask is None else torch.where(mask[:, None, None], wide * inverse, 0.0)
                grad_points = ctx.scale * torch.einsum("nsw,nsb->swb", directions, grad)
        grad_z = grad_z.reshape(z.shape).to(z.dtype)
        if mask is not None:
            grad_z.masked_fill_(~mask[:, None], 0.0)
        return grad_z, grad_points, None, None


def factor_of(scale: Scale, width: int, num_points: int) -> float:
    """Return the number that a scale stands for, in slices of some width."""
    if not isinstance(scale, str):
        return scale
    return calibrated_scale(width, num_points) if width > 1 else math.inf  # a line has only two directions


def cosine_tiles(
    z: Tensor, points: Tensor, mask: Tensor | None = None, draws: int = 1, factor: float = 1.0, most: int = 2**25
) -> Iterator[tuple[slice, Tensor]]:
    """Yield ``(rows, factor * cosines)`` for ``(positions, dim)`` vectors, a tile at a time.

    ``points`` are unit points on z's device, with ``draws`` sets side by side on their last axis. Cosines are
    ``(rows, slices * draws, num_points)``, and 0 for masked rows. Tiles keep the work in the CPU's cache, and bound
    the memory on any device, to about ``most`` numbers.
    """
    slices, width, columns = points.shape
    points = points.to(working_dtype(z))
    size = max((min(most, 2**22) if z.device.type == "cpu" else most) // (slices * (width + 4 * columns)), 1)
    # Backward joins the tiles' gradients, and that copy is only worth it if it spares larger temporary ones.
    if torch.is_grad_enabled() and z.requires_grad and z.dtype == points.dtype and 4 * columns < width:
        size = max(len(z), 1)
    for index, tile in enumerate(z.split(size) if size < len(z) else [z]):
        rows = slice(index * size, index * size + len(tile))
        scaled = _Logits.apply(tile, points, factor, None if mask is None else mask[rows])
        yield rows, scaled.reshape(len(scaled), slices * draws, columns // draws)


def assign_tiles(z: Tensor, points: Tensor, scale: Scale, mask: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield ``(rows, assignments)`` as :func:`cosine_tiles` does cosines. Masked rows are 0."""
    factor = factor_of(scale, *points.shape[1:])
    early, late = (1.0, factor) if factor == math.inf else (factor, 1.0)  # the product applies a finite one for free
    for rows, scaled in cosine_tiles(z, points, mask, factor=early):
        p = softly(scaled, late)
        yield rows, p if mask is None else p * mask[rows, None, None]


def joined_tiles(tiles: Iterator[tuple[slice, Tensor]]) -> Tensor:
    """Join the tiles of cosines or assignments."""
    parts = [part for _, part in tiles]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


@torch.compiler.disable
def soft_assign(z: Tensor, points: Tensor, scale: Scale = 100.0) -> Tensor:
    """Return ``softmax(scale * cos(z, points))`` in each slice: ``(..., dim) -> (..., slices, num_points)``.

    ``scale=math.inf`` assigns each vector to its nearest point. A zero vector is assigned to all points equally.

    >>> soft_assign(torch.tensor([3.0, 0.0]), torch.eye(2)[None], scale=math.inf)
    tensor([[1., 0.]])
    """
    check_scale(scale)
    check_points(points)
    slices, width, num_points = points.shape
    flat, _ = flatten_positions(z, None, slices * width)
    points = unit(to_device(points, z.device).to(working_dtype(z)))
    return joined_tiles(assign_tiles(flat, points, scale)).reshape(*z.shape[:-1], slices, num_points)
