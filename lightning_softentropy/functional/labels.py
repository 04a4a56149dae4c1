"""Labels: their form, and the n-gram labels that any text gives for free."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

IGNORE = -100
NGRAMS = ("token", "bigram", "trigram")
Context = Literal["left", "right"]


def ngram_order(name: str) -> int | None:
    """Return n for the name of an n-gram set, with or without ``next_``, and None for any other name."""
    name = name.removeprefix("next_")
    if name in NGRAMS:
        return NGRAMS.index(name) + 1
    match = re.fullmatch(r"([4-9]|[1-9]\d+)gram", name)
    return int(match[1]) if match else None


def input_ngrams(names: Iterable[str]) -> list[str]:
    """Return the n-gram sets among ``names`` that describe the input, shortest first."""
    orders = {name: order for name in names if (order := ngram_order(name)) and not name.startswith("next_")}
    return sorted(orders, key=orders.__getitem__)


def check_name(name: str) -> None:
    """Refuse a name that would not give keys of its own."""
    if not isinstance(name, str) or name in ("", "residual"):
        raise ValueError(f'A label set needs a string as its name, other than "" and "residual", got {name!r}.')


def check_integers(tensor: Tensor, what: str) -> None:
    """Refuse anything but a tensor of integers."""
    if not isinstance(tensor, Tensor) or tensor.is_floating_point() or tensor.is_complex():
        got = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{what} must be a tensor of integers, got {got}. Number the classes, or bin the values.")


def flatten_labels(labels: Mapping[str, Tensor], shape: Sequence[int]) -> dict[str, Tensor]:
    """Check label sets against the positions' ``shape``, and return each as int64 ``(positions, columns)``."""
    if not isinstance(labels, Mapping):
        raise TypeError(f'labels must map names to tensors, as in {{"token": ids}}, got {type(labels).__name__}.')
    shape = tuple(shape)
    flat = {}
    for name, rows in labels.items():
        check_name(name)
        check_integers(rows, f"The labels {name!r}")
        if rows.shape == shape:
            rows = rows[..., None]
        if rows.ndim == 0 or rows.shape[:-1] != shape or rows.shape[-1] == 0:
            raise ValueError(
                f"The labels {name!r} have shape {tuple(rows.shape)}, but the positions have shape {shape}. "
                "Give one integer, or one row of integers, for each position."
            )
        flat[name] = rows.reshape(-1, rows.shape[-1]).long()
    return flat


def document_starts(attention_mask: Tensor, position_ids: Tensor | None = None) -> Tensor:
    """Mark where a row starts, where the mask changes value, and where ``position_ids`` fails to rise by one."""
    starts = torch.ones_like(attention_mask, dtype=torch.bool)
    starts[..., 1:] = attention_mask[..., 1:] != attention_mask[..., :-1]
    if position_ids is not None:
        starts[..., 1:] |= position_ids.diff() != 1
    return starts


def ngram_labels(
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    names: Sequence[str] = NGRAMS,
    position_ids: Tensor | None = None,
    context: Context = "left",
) -> dict[str, Tensor]:
    """Label each position of ``(..., seq)`` token ids with its n-grams, as ``{name: (..., seq, n)}``.

    ``bigram`` is ``(t[i], t[i-1])``, or ``(t[i], t[i+1])`` with ``context="right"``, and ``next_bigram`` is
    ``(t[i+1], t[i+2])``. A position has either every label or none (-100): none if one of its n-grams would cross
    padding or the start of a document.

    >>> ngram_labels(torch.tensor([7, 8, 9]), names=["bigram"])["bigram"].tolist()
    [[-100, -100], [8, 7], [9, 8]]
    """
    check_integers(input_ids, "input_ids")
    if input_ids.ndim == 0:
        raise ValueError("input_ids must have shape (..., seq), got a scalar.")
    if context not in ("left", "right"):
        raise ValueError(f'context must be "left" or "right", got {context!r}.')
    mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask
    if mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask must have shape {tuple(input_ids.shape)}, got {tuple(mask.shape)}.")
    if position_ids is not None and position_ids.shape not in (mask.shape, mask.shape[-1:], (1, mask.shape[-1])):
        raise ValueError(f"position_ids must have shape {tuple(input_ids.shape)}, got {tuple(position_ids.shape)}.")

    spans = {}  # name: (looks ahead, n)
    for name in [names] if isinstance(names, str) else names:
        if not (order := ngram_order(name)):
            raise ValueError(f"Unknown label set {name!r}. Use token, bigram, trigram, 4gram, ... or next_token, ...")
        spans[name] = (name.startswith("next_"), order)
    longest = {ahead: max(n for side, n in spans.values() if side == ahead) for ahead, _ in spans.values()}
    step = 1 if context == "right" else -1
    offsets = {ahead: range(1, n + 1) if ahead else range(0, step * n, step) for ahead, n in longest.items()}

    document = document_starts(mask, position_ids).cumsum(-1)
    index = torch.arange(input_ids.shape[-1], device=input_ids.device)
    labelled = mask != 0
    for span in offsets.values():  # documents are contiguous, so the far end of a span decides
        far = index + span[-1]
        labelled = labelled & (far >= 0) & (far < len(index)) & (document.roll(-span[-1], -1) == document)
    ids = input_ids.long()
    rows = {
        ahead: torch.stack([ids.roll(-offset, -1) for offset in span], -1).masked_fill_(~labelled[..., None], IGNORE)
        for ahead, span in offsets.items()
    }
    return {name: rows[ahead][..., :order] for name, (ahead, order) in spans.items()}
