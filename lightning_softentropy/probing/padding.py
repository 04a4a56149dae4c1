"""Tell text from padding, without ever making the host wait for a GPU."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.labels import IGNORE
from .batches import PADDING_KEYS, Key, targets
from .models import Subject

_MASK_NAME = re.compile(r"^(src_|input_|token_)?masks?$|pad|att")  # and so not loss_mask or special_tokens_mask


def find_mask(parts: Mapping[Key, Any], key: Key, subject: Subject, pad_token_id: int | None) -> Tensor:
    """Return which of the ``(batch, seq)`` token ids ``parts[key]`` are text.

    A named mask decides; then a tensor of the batch that behaves as one; then runs of padding at the ends of rows.
    """
    ids = parts[key]
    alike = {name: t for name, t in parts.items() if isinstance(t, Tensor) and t.shape == ids.shape and name != key}
    if "attention_mask" in alike:
        return alike["attention_mask"]
    for name in PADDING_KEYS:
        if name in alike:
            return alike[name] == 0

    mask = ~_pad_runs(parts, key, subject, pad_token_id)
    for tensor in reversed([t for name, t in alike.items() if isinstance(name, int) or _MASK_NAME.search(name)]):
        ones = tensor == 1
        binary = (ones | (tensor == 0)).all()
        falls, rises = (ones[:, 1:] <= ones[:, :-1]).all(), (ones[:, 1:] >= ones[:, :-1]).all()
        # Segment ids and binary tags are 0 or 1 too, but what they set apart is not one token at the ends of rows.
        at_ends = binary & (falls | rises) & ones.any() & ~ones.all()
        mask = torch.where(binary & falls & ones.any(1).all(), ones, mask)
        mask = torch.where(at_ends & _one_token(ids, ones), ~ones, mask)
        mask = torch.where(at_ends & _one_token(ids, ~ones), ones, mask)
    return mask


def decoder_mask(parts: Mapping[Key, Any], ids: Tensor, subject: Subject) -> Tensor:
    """Return which of a decoder's ids are text. Its first is the start token, though that may be the padding token."""
    if (mask := parts.get("decoder_attention_mask")) is not None:
        return mask
    labels = parts.get("labels")
    pad = getattr(subject.config, "pad_token_id", None)
    padded = torch.zeros_like(ids, dtype=torch.bool) if pad is None else ids == pad
    padded[:, 0] = False
    if isinstance(labels, Tensor) and labels.shape == ids.shape:
        padded |= (labels == IGNORE) | (labels == pad)
    return ~_trailing(padded)


def _one_token(ids: Tensor, where: Tensor) -> Tensor:
    return ((ids == (ids * where).max()) | ~where).all()


def _trailing(flags: Tensor) -> Tensor:
    return flags.flip(1).cumprod(1).flip(1).bool()


def _pad_runs(parts: Mapping[Key, Any], key: Key, subject: Subject, pad_token_id: int | None) -> Tensor:
    ids, config = parts[key], subject.config
    ends = [getattr(config, name, None) for name in ("eos_token_id", "bos_token_id")]
    if config is not None:
        known = [getattr(config, "pad_token_id", None), ends[0]]
    else:
        known = [m.padding_idx for m in subject.model.modules() if isinstance(m, nn.Embedding)]
    pad = next((token for token in (pad_token_id, *known) if isinstance(token, int)), None)
    if pad is None:
        return _unnamed_runs(ids)
    leading, trailing = _trailing(ids.flip(1) == pad).flip(1), _trailing(ids == pad)
    if pad in ends:
        leading &= leading[:, :2].all(1, keepdim=True)  # a single one at the start opens the text
        # The first at the end closes it, if the row is packed or the loss covers that token.
        first = trailing & ~trailing.roll(1, 1)
        if (wanted := targets(parts, key)) is not None:
            trailing &= ~(first & (wanted == pad))
        elif "position_ids" in parts:
            trailing &= ~first
    return leading | trailing if pad not in ends else leading | trailing | _unnamed_runs(ids) & (ids != pad)


def _unnamed_runs(ids: Tensor) -> Tensor:
    """Find padding that nothing names: a token that repeats at the end of a row, and is never followed by another."""
    lengths = _trailing(ids == ids[:, -1:]).sum(1)
    lengths = lengths * (lengths < ids.shape[1])
    padded = ids == ids[:, -1].gather(0, lengths.argmax()[None])
    return padded & (lengths.max() > 1) & (padded == _trailing(padded)).all()
