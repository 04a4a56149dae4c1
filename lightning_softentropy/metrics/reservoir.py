"""A uniform sample of positions: each has a random ticket, and the lowest tickets stay.

The sample lies in chunks and is thinned a chunk at a time, so no second copy of it is ever made. No size depends on
a value, so a GPU never has to report back.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Chunk(NamedTuple):
    """Some positions of the sample."""

    cosines: Tensor
    labels: Tensor
    tickets: Tensor

    def at(self, index: Tensor | slice) -> "Chunk":
        return Chunk(*(tensor[index] for tensor in self))


def joined(chunks: list[Chunk]) -> Chunk:
    """Return one chunk with the positions of all."""
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(*(torch.cat(tensors) for tensors in zip(*chunks, strict=True)))


def merged(chunks: list[Chunk], size: int) -> list[Chunk]:
    """Join neighbours until each chunk but the last has ``size`` positions or more. It empties ``chunks``."""
    result = []
    while chunks:
        group, count = [], 0
        while chunks and count < max(size, 1):
            group.append(chunks.pop(0))
            count += len(group[-1].tickets)
        result.append(joined(group))
    return result


def lowest(chunks: list[Chunk], count: int) -> list[Chunk]:
    """Keep the ``count`` positions with the lowest tickets, in their order. It empties ``chunks``.

    A kept position moves forward by no more than the number dropped, so each new chunk is read from a short window.
    """
    sizes = [len(chunk.tickets) for chunk in chunks]
    excess = sum(sizes) - count
    if excess <= 0:
        return chunks
    kept = torch.cat([chunk.tickets for chunk in chunks]).argsort(stable=True)[:count].sort().values
    result: list[Chunk] = []
    window, start, stop = chunks[0].at(slice(0)), 0, 0
    for size in sizes:
        stop += size
        window = joined([window, chunks.pop(0)])
        ready = max(stop - excess - start, 0)
        result.append(window.at(kept[start : start + ready] - start))
        window, start = window.at(slice(ready, None)), start + ready
    return result
