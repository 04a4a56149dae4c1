"""Find the original of masked text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..capture.windows import Window, windows
from ..functional.labels import IGNORE

_MOST_BATCHES = 64


class Originals(NamedTuple):
    """Where a batch holds the tokens that masking replaced: among its targets, or its ids if the step masks them."""

    window: Window
    ignored: int  # beside negative numbers, what stands there for a position that was left alone

    def restore(self, batch: Any, ids: Tensor) -> Tensor:
        """Return ``(sequences, positions)`` ids with the original tokens put back."""
        for window, originals in windows(batch, ids.shape, self.window.time_first):
            if window == self.window:
                return torch.where((originals >= 0) & (originals != self.ignored), originals, ids)
        return ids


def find_originals(batches: Sequence[tuple[Any, Tensor]], time_first: bool) -> Originals | None:
    """Compare the ids that reached the embedding with each tensor of their batches, given as ``(batch, ids)``."""
    pairs: dict[Window, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for batch, ids in batches[:_MOST_BATCHES]:
        for window, content in windows(batch, ids.shape, time_first):
            pairs[window].append((ids.flatten(), content.flatten()))
    for window, found in pairs.items():
        ids, content = (torch.cat(side) for side in zip(*found, strict=True))
        for ignored in (IGNORE, int(content.mode().values)):
            if _is_masked(ids, content, (content >= 0) & (content != ignored)):
                return Originals(window, ignored)
    return None


def _is_masked(ids: Tensor, originals: Tensor, known: Tensor) -> bool:
    """Whether a mask token stands in for the originals: for several words of the same text, and nowhere else."""
    replaced = known & (originals != ids)
    if not replaced.any():
        return False
    masks = ids == ids[replaced].mode().values
    hidden = originals[masks]
    is_the_usual_replacement = 2 * masks.sum() > replaced.sum()
    hides_words = len(hidden.unique()) > 1 and torch.isin(hidden, ids[~replaced]).any()
    return bool(replaced[masks].all() and is_the_usual_replacement and hides_words)
