"""Where in a batch the tokens that reached the embedding came from, however the step sliced, cast or shifted them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.labels import IGNORE
from .batches import is_integer, tensors

_FURTHEST = 8  # the largest shift that is looked for, other than to the very end of a longer tensor


class Window(NamedTuple):
    """Position ``t`` of the model's tokens is position ``t + offset`` of one of the batch's tensors."""

    field: int  # among the batch's tensors
    time_first: bool
    offset: int

    def cut(self, tensor: Tensor, length: int, fill: int = IGNORE) -> Tensor:
        """Return ``(sequences, length, ...)`` of a tensor that lies as the window's own does."""
        if self.time_first:
            tensor = tensor.transpose(0, 1)
        result = tensor.new_full((len(tensor), length, *tensor.shape[2:]), fill)
        before = max(-self.offset, 0)
        inside = tensor[:, self.offset + before : self.offset + length]
        result[:, before : before + inside.shape[1]] = inside
        return result

    def source(self, batch: Any) -> Tensor:
        """Return the batch's tensor that the window is in."""
        return tensors(batch)[self.field]


def windows(batch: Any, shape: torch.Size, time_first: bool) -> Iterator[tuple[Window, Tensor]]:
    """Yield each window of ``(sequences, positions)`` in a batch's integers, with its content. Likelier come first."""
    sequences, length = shape
    sources = {field: tensor for field, tensor in enumerate(tensors(batch)) if is_integer(tensor) and tensor.ndim == 2}
    candidates = []
    for field, tensor in sources.items():
        for turned in (time_first, not time_first):
            spare = tensor.shape[1 - turned] - length
            if tensor.shape[turned] == sequences and spare >= -1:
                inside = [*range(min(spare, _FURTHEST)), spare] if spare >= 0 else []
                candidates += [(0, Window(field, turned, offset)) for offset in inside]
                candidates.append((1, Window(field, turned, -1)))  # after a start token
    for _, window in sorted(candidates, key=lambda candidate: candidate[0]):
        yield window, window.cut(sources[window.field].long(), length)


def find_window(batch: Any, ids: Tensor, time_first: bool) -> Window | None:
    """Return the window that holds ``(sequences, positions)`` ids: all, or most if the step has replaced some."""
    best, most = None, ids.numel() // 2
    for window, content in windows(batch, ids.shape, time_first):
        equal = int((content == ids).sum())
        if equal == ids.numel():
            return window
        if equal > most:
            best, most = window, equal
    return best
