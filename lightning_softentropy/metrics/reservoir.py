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

    def at(self, index: Tensor) -> "Chunk":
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
    """Keep the ``count`` positions with the lowest tickets. It empties ``chunks``.

    The highest tickets so far are carried from each chunk to the next, and dropped at the end.
    """
    excess = sum(len(chunk.tickets) for chunk in chunks) - count
    if excess <= 0:
        return chunks
    result: list[Chunk] = []
    carried: list[Chunk] = []
    while chunks:
        both = joined([*carried, chunks.pop(0)])
        order = both.tickets.argsort(descending=True, stable=True)
        carried = [both.at(order[:excess])]
        result.append(both.at(order[excess:].sort().values))
    return result
