"""The random points that vectors are assigned to."""

import hashlib
from enum import IntEnum

import torch
from torch import Tensor


class Stream(IntEnum):
    """Uses of randomness that must never share a seed."""

    MEASURE = 1
    TRAIN = 2
    SAMPLE = 3


def derive_seed(seed: int, stream: Stream, *path: object) -> int:
    """Derive a 32-bit seed (all that torch's CPU generator reads). Each stream has a range of its own."""
    digest = hashlib.blake2b(repr((seed, path)).encode(), digest_size=4).digest()
    return stream << 30 | int.from_bytes(digest) >> 2


def count_slices(dim: int, subspace_dim: int | None) -> int:
    """Return the number of subspaces in a vector of width ``dim``."""
    if dim < 1:
        raise ValueError(f"The width must be at least 1, got {dim}.")
    if subspace_dim is None:
        return 1
    if subspace_dim < 1 or dim % subspace_dim:
        sizes = [size for size in range(2, min(dim, 128) + 1) if dim % size == 0]
        raise ValueError(f"subspace_dim={subspace_dim} does not divide the width {dim}. Use one of {sizes}, or None.")
    return dim // subspace_dim


def sample_points(dim: int, num_points: int = 50, *, subspace_dim: int | None = None, seed: int = 0) -> Tensor:
    """Draw points uniformly on the unit sphere, as float32 of shape ``(slices, slice width, num_points)``.

    They come from a private CPU generator: a seed gives the same points on every device and rank.

    >>> sample_points(64, subspace_dim=32).shape
    torch.Size([2, 32, 50])
    """
    if num_points < 2:
        raise ValueError(f"num_points must be at least 2, got {num_points}.")
    slices = count_slices(dim, subspace_dim)
    generator = torch.Generator().manual_seed(seed)
    return unit(torch.randn(slices, dim // slices, num_points, generator=generator, dtype=torch.float32, device="cpu"))


def unit(points: Tensor) -> Tensor:
    """Scale each of ``(slices, slice width, num_points)`` points to length 1."""
    return points * points.square().sum(1, keepdim=True).rsqrt()
