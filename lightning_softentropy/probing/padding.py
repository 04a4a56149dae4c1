"""Tell text from padding, and masked text from plain text. Finding padding never makes the host wait for a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.labels import IGNORE
from .batches import PADDING_KEYS, Key, is_tokens
from .models import Subject


def find_mask(parts: Mapping[Key, Any], key: Key, subject: Subject, pad_token_id: int | None) -> Tensor:
    """Return which of the ``(batch, seq)`` token ids ``parts[key]`` are text.

    A named mask decides; then a tensor of the batch that behaves as one; then runs of the padding token at the ends.
    """
    ids = parts[key]
    alike = {name: t for name, t in parts.items() if isinstance(t, Tensor) and t.shape == ids.shape and name != key}
    if "attention_mask" in alike:
        return alike["attention_mask"]
    for name in PADDING_KEYS:
        if name in alike:
            return alike[name] == 0

    mask = _without_pad_runs(ids, subject, pad_token_id, targets(parts, key))
    unnamed = [t for name, t in alike.items() if isinstance(name, int) or "mask" in name or "pad" in name]
    for tensor in reversed(unnamed):
        ones = tensor == 1
        binary = (ones | (tensor == 0)).all()
        falls, rises = (ones[:, 1:] <= ones[:, :-1]).all(), (ones[:, 1:] >= ones[:, :-1]).all()
        # Segment ids and binary tags are 0 or 1 too, but what they set apart is not one token at the ends of rows.
        at_ends = binary & (falls | rises) & ones.any() & ~ones.all()
        mask = torch.where(binary & (falls | (rises & (len(alike) == 1))) & ones.any(1).all(), ones, mask)
        mask = torch.where(at_ends & _one_token(ids, ones), ~ones, mask)
        mask = torch.where(at_ends & _one_token(ids, ~ones), ones, mask)
    return mask


def _one_token(ids: Tensor, where: Tensor) -> Tensor:
    return ((ids == (ids * where).max()) | ~where).all()


def _without_pad_runs(ids: Tensor, subject: Subject, pad_token_id: int | None, target: Tensor | None) -> Tensor:
    config = subject.config
    ends = [getattr(config, name, None) for name in ("eos_token_id", "bos_token_id")]
    if config is not None:
        known = [getattr(config, "pad_token_id", None), ends[0]]
    else:
        known = [m.padding_idx for m in subject.model.modules() if isinstance(m, nn.Embedding)]
    pad = next((token for token in (pad_token_id, *known) if isinstance(token, int)), None)
    if pad is not None:
        padded = ids == pad
    elif target is not None:  # one token, repeated to the end of the row, that the loss ignores
        padded = (ids == ids[:, -1:]) & (target < 0)
        padded &= padded[:, -2:].all(1, keepdim=True)
    else:
        return torch.ones_like(ids, dtype=torch.bool)
    leading, trailing = padded.cumprod(1).bool(), padded.flip(1).cumprod(1).flip(1).bool()
    if pad is None or pad in ends:  # a single one at the start opens the text
        leading &= leading[:, :2].all(1, keepdim=True)
    return ~(leading | trailing)


def targets(parts: Mapping[Key, Any], key: Key) -> Tensor | None:
    """Return the batch's training targets, if it has one for each token."""
    names: list[Key] = [
        "labels",
        "targets",
        "target",
        "y",
        *sorted((k for k in parts if isinstance(k, int)), reverse=True),
    ]
    candidates = (parts.get(name) for name in names if name != key)
    return next((t for t in candidates if t is not None and is_tokens(t) and t.shape == parts[key].shape), None)


def is_masked_lm(pairs: Sequence[tuple[Tensor, Tensor]], subject: Subject) -> bool:
    """Whether ``(ids, targets)`` pairs hold corrupted text with its original, and not shifted text or tags."""
    if not pairs or subject.seq2seq:
        return False
    ids, wanted = (torch.cat([tensor.flatten() for tensor in side]) for side in zip(*pairs, strict=True))
    if (wanted == IGNORE).any() and any("MaskedLM" in cls.__name__ for cls in type(subject.pretrained).__mro__):
        return True
    # Most replaced tokens are the mask token, which is never a target and never stands where there is none.
    replaced = ids[(wanted >= 0) & (wanted != ids)]
    if not len(replaced):
        return False
    token = replaced.mode().values
    often = (replaced == token).sum()
    elsewhere = (wanted == token).sum() + ((ids == token) & (wanted < 0)).sum()
    return bool(often > 0.6 * len(replaced) and elsewhere < 0.5 * often and wanted.max() > 1)
