"""Tell text from padding, and one document from the next, without ever making the host wait for a GPU."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.labels import IGNORE, document_starts
from .batches import fields, input_key, is_integer
from .layout import Layout
from .windows import Window

_MASK = re.compile(r"((src|tgt|trg|input|token|self|seq|key|pad|padding|att|attn|attention)_)*masks?")
_POSSIBLE = re.compile(r"mask|pad|attn_bias|lengths?$|(^|_)lens$")
_POSITIONS = ("position_ids", "input_pos", "positions")
_BOUNDS = ("cu_seq_lens_q", "cu_seqlens")
DOCUMENT_ARGUMENTS = (*_POSITIONS, *_BOUNDS, "seq_idx")


class Text(NamedTuple):
    """A batch as the model reads it. Each tensor is ``(sequences, positions)``."""

    ids: Tensor | None
    mask: Tensor  # boolean: True for text
    starts: Tensor  # boolean: True where a document starts


def mask_arguments(names: Iterable[Any]) -> list[str]:
    """Return which of a module's arguments may mask its own sequence, the surest first."""
    masks = [name for name in names if isinstance(name, str) and _MASK.fullmatch(name)]
    if any(name.startswith(("tgt", "trg")) for name in masks):
        masks = [name for name in masks if not name.startswith("src")]
    return sorted(masks, key=lambda name: not has_fixed_meaning(name))


def possible_masks(names: Iterable[Any]) -> list[str]:
    """Return the other arguments that may say where padding is. They count only where their values prove it."""
    return [name for name in names if isinstance(name, str) and _POSSIBLE.search(name) and not _MASK.fullmatch(name)]


def has_fixed_meaning(name: str) -> bool:
    """Whether transformers or torch defines a mask of this name: as ``(batch, seq)``, and which value is padding."""
    return name == "attention_mask" or name.endswith("key_padding_mask")


def per_position(mask: Any, shape: Sequence[int], time_first: bool) -> Tensor | None:
    """Return a mask's ``(sequences, positions)`` entries, or None if it has none for each sequence."""
    sequences, length = shape
    if not isinstance(mask, Tensor) or mask.ndim < 2:
        return None
    if mask.ndim == 2:
        return next((m for m in ([mask.T, mask] if time_first else [mask, mask.T]) if m.shape == tuple(shape)), None)
    if len(mask) != sequences or mask.shape[-2:] not in ((1, length), (length, length), (length, 1)):
        return None
    # What a position may attend to depends on causality and windows, but text may always attend to itself.
    own = mask.expand(*mask.shape[:-2], length, length).diagonal(dim1=-2, dim2=-1)
    return own.reshape(sequences, -1, length)[:, 0]


def batch_tokens(layout: Layout, batch: Any) -> Tensor | None:
    """Return the batch's own ids, for a model in which no embedding could be watched."""
    parts = fields(batch)
    key = input_key(parts)
    if layout.batch_tokens is None or key is None:
        return None
    return parts[key][:, : parts[key].shape[1] - layout.batch_tokens]


def read_text(
    layout: Layout,
    ids: Tensor | None,
    told: Sequence[Mapping[str, Any]],
    batch: Any,
    window: Window | None,
    pad_token_id: int | None,
    like: Tensor,
) -> Text:
    """Return the text of a forward pass, on the device and in the ``(sequences, positions)`` of ``like``.

    Padding is what the model's mask says; else the batch's ``attention_mask``; else a named padding token at the ends
    of rows; else nothing.
    """
    shape, device = like.shape[:2], like.device
    given = [
        (name, value.T if name in where.time_first and value.ndim == 2 else value)
        for where, arguments in zip(layout.told, told, strict=True)
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    ]
    if layout.model.pretrained is not None and layout.model.module is not layout.model.pretrained:
        given = [(name, value[..., -shape[1] :]) for name, value in given]  # less PEFT's virtual tokens
    given = [(name, value.to(device)) for name, value in given]
    ids = None if ids is None else ids.to(device).long()
    positions = next((v.expand(shape) for name, v in given if name in _POSITIONS and _fits(v, shape)), None)

    parts = fields(batch)
    named = ~_named_padding(layout, ids, parts, pad_token_id, positions is not None, like)
    for name, value in given:
        if ids is not None and possible_masks([name]):
            named = named & ~_proven_padding(value, ids)
    mask = _given_mask(given, ids, named, is_strict=layout.model.pretrained is not None)
    if mask is None:
        mask = _batch_mask(layout, parts, window, shape)
    mask = named if mask is None else mask.to(device)

    starts = document_starts(mask, positions)
    for name, value in given:
        if name == "seq_idx" and value.shape == shape:
            starts |= document_starts(value)
        elif name in _BOUNDS and value.ndim == 1:
            starts |= torch.isin(torch.arange(shape.numel(), device=device), value).view(shape)
    return Text(ids, mask != 0, starts)


def _fits(positions: Tensor, shape: torch.Size) -> bool:
    return positions.shape in (shape, shape[1:], (1, shape[1]))


def _given_mask(given: list[tuple[str, Tensor]], ids: Tensor | None, named: Tensor, is_strict: bool) -> Tensor | None:
    for name, value in given:
        fixed = has_fixed_meaning(name) and value.ndim == 2
        mask = per_position(value, named.shape, time_first=False) if _MASK.fullmatch(name) else None
        if mask is None:
            continue
        if fixed and name == "attention_mask" and (is_strict or is_integer(mask)):
            return mask  # whose values may number the documents
        text = _text_side(name, mask, ids)
        return text if value.ndim == 2 else text & named  # a mask of pairs may be causal and no more
    return None


def _text_side(name: str, mask: Tensor, ids: Tensor | None) -> Tensor:
    """Read a mask of a model's own, whichever way round it is. Padding is one token, and lies at the ends of rows."""
    zero_is_text = (mask < 0).any() | ("pad" in name)  # an additive mask, or one that marks the padding
    text = (mask == 0) == zero_is_text
    other_way = ~text.any()
    if ids is not None:
        other_way = other_way | (_one_token(ids, text) & ~_one_token(ids, ~text))
    padding = text == other_way
    return ~(padding & (_only_at_ends(padding) | has_fixed_meaning(name)))


def _proven_padding(value: Tensor, ids: Tensor) -> Tensor:
    """Return the side of a mask, or the ends past some lengths, if that is one token at the ends of rows."""
    is_lengths = value.shape == ids.shape[:1]
    mask = (
        torch.arange(ids.shape[1], device=ids.device) < value[:, None]
        if is_lengths
        else per_position(value, ids.shape, False)
    )
    padding = torch.zeros_like(ids, dtype=torch.bool)
    for side in () if mask is None else (mask == 0, mask != 0):
        is_proven = _one_token(ids, side) & _only_at_ends(side) & ~side.all()
        padding = padding | (side & is_proven)
    return padding


def _batch_mask(layout: Layout, parts: Mapping[Any, Any], window: Window | None, shape: torch.Size) -> Tensor | None:
    """Return the batch's own ``attention_mask``, which a causal model need not be given."""
    mask = parts.get("decoder_attention_mask" if layout.model.decoder else "attention_mask")
    # Beside another stack, the mask may be that of another sequence.
    is_main = layout.model.is_alone or (window is not None and window.source(parts) is parts.get("input_ids"))
    if not isinstance(mask, Tensor) or not is_main:
        return None
    if mask.ndim > 2:  # as of several choices, which the step flattens
        return mask.reshape(shape) if mask.numel() == shape.numel() else None
    if window is not None and mask.shape[window.time_first] == shape[0] and not layout.model.decoder:
        return window.cut(mask, shape[1], fill=1)
    lined_up = per_position(mask, shape, layout.time_first)
    if lined_up is None and not mask.all():
        raise ValueError(
            f"The batch's attention_mask has shape {tuple(mask.shape)} and the model reads {tuple(shape)} positions, "
            "so padding cannot be told. Pass the mask to the model."
        )
    return lined_up


def padding_token(config: Any, padding_idx: int | None, pad_token_id: int | None) -> int | None:
    """Return the padding token that the user, the configuration or the embedding names."""
    named = (pad_token_id, getattr(config, "pad_token_id", None), padding_idx)
    return next((token for token in named if isinstance(token, int)), None)


def padding_runs(ids: Tensor, pad: int, config: Any, packed: bool = False) -> Tensor:
    """Mark the runs of a padding token at the ends of rows."""
    leading, trailing = _leading(ids == pad), _trailing(ids == pad)
    if pad in (getattr(config, "eos_token_id", None), getattr(config, "bos_token_id", None)):
        leading = leading & leading[:, :2].all(1, keepdim=True)  # a single one at the start opens the text
        if packed:  # and the first at the end closes it
            trailing = trailing & trailing.roll(1, 1)
    return leading | trailing


def _named_padding(
    layout: Layout, ids: Tensor | None, parts: Mapping[Any, Any], pad_token_id: int | None, packed: bool, like: Tensor
) -> Tensor:
    model = layout.model
    pad = padding_token(model.config, layout.padding_idx, pad_token_id)
    padding = torch.zeros(like.shape[:2], dtype=torch.bool, device=like.device)
    if ids is not None and pad is not None and not model.decoder:
        return padding_runs(ids, pad, model.config, packed)
    if ids is not None and model.decoder:  # its start token may be the padding token, and its last token has no target
        if pad is not None:
            padding[:, 1:] = ids[:, 1:] == pad
        labels = parts.get("labels")
        if isinstance(labels, Tensor) and labels.shape == ids.shape:
            labels = labels.to(like.device)
            padding |= (labels == IGNORE) | (labels == pad)
    return _trailing(padding)


def is_padding(ids: Tensor, marked: Tensor) -> bool:
    """Whether some positions are padding beyond doubt: one token, at the ends of rows that have text."""
    if not marked.any() or marked.all(1).any():
        return False
    return bool(_one_token(ids, marked) & _only_at_ends(marked))


def _one_token(ids: Tensor, where: Tensor) -> Tensor:
    return ((ids == (ids * where).max()) | ~where).all()


def _only_at_ends(flags: Tensor) -> Tensor:
    return (flags == (_leading(flags) | _trailing(flags))).all()


def _leading(flags: Tensor) -> Tensor:
    return flags.cumprod(1).bool()


def _trailing(flags: Tensor) -> Tensor:
    return _leading(flags.flip(1)).flip(1)
