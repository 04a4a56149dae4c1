"""Tell masked text from plain text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..functional.labels import IGNORE
from .models import Subject


def ignored_target(pairs: Sequence[tuple[Tensor, Tensor]], subject: Subject) -> int | None:
    """If ``(ids, targets)`` pairs hold corrupted text with its original, return the target of untouched positions.

    Return None for anything else, such as shifted text or tags.
    """
    if not pairs or subject.seq2seq:
        return None
    ids, wanted = (torch.cat([tensor.flatten() for tensor in side]) for side in zip(*pairs, strict=True))
    if (wanted == IGNORE).any() and any("MaskedLM" in cls.__name__ for cls in type(subject.pretrained).__mro__):
        return IGNORE
    common = int(wanted.mode().values)
    ignored = common if (wanted == common).float().mean() > 0.5 else IGNORE
    chosen = (wanted >= 0) & (wanted != ignored)
    # Most replaced tokens are the mask token, which is never a target and never stands where there is none.
    replaced = ids[chosen & (wanted != ids)]
    if not len(replaced):
        return None
    token = replaced.mode().values
    often = (replaced == token).sum()
    elsewhere = (chosen & (wanted == token)).sum() + ((ids == token) & ~chosen).sum()
    varied = len(wanted[chosen & (ids == token)].unique()) > 1  # a tag of one common token would not be
    return ignored if often > 0.6 * len(replaced) and elsewhere < 0.5 * often and varied else None
