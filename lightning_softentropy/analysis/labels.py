"""The labels of a probe's positions: n-grams of its tokens, and the user's own."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..capture.batches import describe, fields, for_user
from ..functional.labels import check_integers, ngram_labels
from ..functional.numerics import on_cpu
from ..functional.repeats import first_occurrences, first_occurrences_in
from ..functional.tables.plan import Plan, arrays
from .options import LabelSource, Settings
from .probe import Piece, unmasked_content


class ProbeLabels(NamedTuple):
    """Each label set, by name."""

    rows: dict[str, Tensor]  # (positions, columns)
    sequences: dict[str, Tensor]  # for sets that label whole sequences: the sequence of each position
    classes: dict[str, list[str]]  # for sets of strings: what each number stands for
    counted: np.ndarray | None  # the positions that are not repeated text


@on_cpu()
def label(pieces: list[Piece], settings: Settings) -> ProbeLabels:
    """Label every position of text."""
    rows = _ngrams(pieces, settings)
    sequences, classes = {}, {}
    for name, source in settings.label_sources().items():
        if name in rows:
            continue
        values = [_look_up(piece, name, source) for piece in pieces]
        if all(isinstance(v, list | tuple) and all(isinstance(text, str) for text in v) for v in values):
            classes[name] = sorted({text for v in values for text in v})
            number = {text: index for index, text in enumerate(classes[name])}
            values = [[number[text] for text in v] for v in values]
        tensors = [torch.as_tensor(np.asarray(v)) if isinstance(v, list | tuple | np.ndarray) else v for v in values]
        for tensor in tensors:
            check_integers(tensor, f"The labels {name!r}")
        pairs = list(zip(pieces, tensors, strict=True))
        rows[name] = torch.cat([_per_position(piece, name, tensor.cpu().long()) for piece, tensor in pairs])
        if all(_labels_sequences(piece, tensor) for piece, tensor in pairs):
            sequences[name] = torch.repeat_interleave(torch.cat([piece.text.mask.sum(1) for piece in pieces]))
    rows = {name: rows[name] for name in settings.label_sources()}
    return ProbeLabels(rows, sequences, classes, _counted(pieces, rows))


def listed_labels(plan: Plan, labels: ProbeLabels, settings: Settings) -> dict[str, dict[str, list[Any]]]:
    """Return the labels that every layer keeps, with their counts: as the user knows them, n-grams in reading order."""
    listed = {}
    for name, index in plan.sets.items():
        block = plan.blocks[index]
        is_certain = block.weights == 1
        rows = labels.rows[name][block.examples[is_certain]]
        if name in labels.classes:
            names = [labels.classes[name][number] for number in rows[:, 0].tolist()]
        elif name in settings.ngram_names():
            backwards = settings.context == "left" and not name.startswith("next_")
            names = (rows.flip(1) if backwards else rows).tolist()
        else:
            names = rows.squeeze(1).tolist()
        listed[name] = {"label": names, "count": block.counts[is_certain].tolist()}
    return listed


def _counted(pieces: list[Piece], rows: dict[str, Tensor]) -> np.ndarray | None:
    counted = first_occurrences_in(arrays(rows))  # as the functions and Metrics do
    ids = [piece.text.ids[piece.text.mask] for piece in pieces if piece.text.ids is not None]
    if counted is not None or not ids:
        return counted
    starts = torch.cat([piece.text.starts[piece.text.mask] for piece in pieces])
    return first_occurrences(torch.cat(ids).numpy(), starts.numpy(), short_windows=False)


def _ngrams(pieces: list[Piece], settings: Settings) -> dict[str, Tensor]:
    if not (names := settings.ngram_names()):
        return {}
    ids, starts = [], []
    for piece in pieces:
        if piece.text.ids is None:
            raise ValueError(
                f"The label sets {names} need token ids, and the batch holds {describe(piece.batch.content)}. "
                'Name labels of your own, as in labels=["labels"], or use labels=[] for the entropy alone.'
            )
        ids.append(piece.text.ids[piece.text.mask])
        starts.append(piece.text.starts[piece.text.mask])
    documents = torch.cat(starts).cumsum(0)  # as a mask, whose changes of value are boundaries
    return ngram_labels(torch.cat(ids), documents, names=names, context=settings.context)


def _look_up(piece: Piece, name: str, source: LabelSource) -> Any:
    content = unmasked_content(piece)
    if callable(source):
        return source(for_user(content))
    parts = fields(content)
    if source not in parts:
        raise ValueError(
            f"Unknown label set {name!r}: {source!r} is no n-gram (token, bigram, trigram, 4gram, next_token, ...) and "
            f"no key of the batch, which holds {describe(content)}. (The Trainer of transformers drops "
            "other columns unless remove_unused_columns=False.)"
        )
    return parts[source]


def _labels_sequences(piece: Piece, labels: Tensor) -> bool:
    count = len(piece.text.mask)
    return labels.shape in ((count,), (count, 1))


def _per_position(piece: Piece, name: str, labels: Tensor) -> Tensor:
    """Return a batch's labels at its positions of text. Those shaped as its ids are cut as the step cuts these."""
    mask, window = piece.text.mask, piece.window
    rows = labels
    if _labels_sequences(piece, labels):
        rows = labels.reshape(-1, 1).expand(mask.shape)
    elif window is not None and labels.shape[:2] == window.source(piece.batch.content).shape:
        rows = window.cut(labels, mask.shape[1])
    elif labels.ndim > 1 and labels.shape[:2] != mask.shape:
        rows = labels.transpose(0, 1)
    if rows.shape[:2] != mask.shape or rows.ndim > 3:
        raise ValueError(
            f"The labels {name!r} have shape {tuple(labels.shape)}. Give one for each sequence, ({len(mask)},), "
            f"or for each position, {tuple(mask.shape)}."
        )
    return rows[mask].reshape(piece.size, -1)
