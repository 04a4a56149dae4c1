"""A fixed text with its labels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..functional.labels import check_integers, document_starts, ngram_labels
from ..functional.numerics import on_cpu
from .batches import cpu_copy, describe, fields, for_user, take_rows
from .options import LabelSource
from .reader import Item, Reader


@dataclass
class Piece:
    """Some sequences that go through the model together."""

    feed: Any
    text: Tensor  # (sequences, positions), boolean
    positions: slice  # where its text lies in the probe

    def split(self, step: int, axis: int) -> "list[Piece]":
        """Cut it into pieces of ``step`` sequences, which lie along ``axis`` of the feed."""
        pieces, start, size = [], self.positions.start, len(self.text)
        for first in range(0, size, step):
            rows = slice(first, min(first + step, size))
            if count := int(self.text[rows].sum()):
                pieces.append(
                    Piece(take_rows(self.feed, rows, size, axis), self.text[rows], slice(start, start + count))
                )
            start += count
        return pieces


def take(batches: Iterable[Any], reader: Reader, num_tokens: int | None) -> tuple[list[Any], int]:
    """Copy whole sequences until they hold ``num_tokens`` positions of text, and return them with their count."""
    taken: list[Any] = []
    count = 0
    for batch in batches:
        batch = cpu_copy(batch)
        if not reader.main(batch)[1].numel():
            continue
        running = (reader.read(batch).mask != 0).sum(1).cumsum(0) + count
        rows = len(running) if num_tokens is None else min(int((running < num_tokens).sum()) + 1, len(running))
        if running[rows - 1] > count:
            taken.append(
                batch if rows == len(running) else cpu_copy(take_rows(batch, slice(0, rows), len(running), reader.axis))
            )
        count = int(running[rows - 1])
        if num_tokens is not None and count >= num_tokens:
            break
    return taken, count


def empty_probe() -> ValueError:
    """Return the error for data with nothing to measure."""
    return ValueError(
        "The probe is empty: there is no batch, or only padding. Give at least one batch that holds text."
    )


class Probe:
    """Batches, with their positions of text numbered in order."""

    def __init__(self, batches: list[Any], reader: Reader) -> None:
        if not batches:
            raise empty_probe()
        reader.detect_masking(batches)
        self.reader = reader
        self.items = [reader.read(batch) for batch in batches]
        self.num_positions = sum(int((item.mask != 0).sum()) for item in self.items)

    @on_cpu()
    def labels(self) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, list[str]]]:
        """Return each set as ``(positions, columns)``; the sequences, for sets that label those; and string classes."""
        settings = self.reader.settings
        labels = self._ngrams(settings.ngram_names())
        sequences, classes = {}, {}
        for name, source in settings.label_sources().items():
            if name in labels:
                continue
            values = [_look_up(item, name, source) for item in self.items]
            if all(isinstance(v, list | tuple) and all(isinstance(text, str) for text in v) for v in values):
                classes[name] = sorted({text for v in values for text in v})
                number = {text: index for index, text in enumerate(classes[name])}
                values = [[number[text] for text in v] for v in values]
            tensors = [
                torch.as_tensor(np.asarray(v)) if isinstance(v, list | tuple | np.ndarray) else v for v in values
            ]
            rows = [self._per_position(item, name, t) for item, t in zip(self.items, tensors, strict=True)]
            labels[name] = torch.cat([r for r, _ in rows])
            if all(whole for _, whole in rows):
                sequences[name] = torch.repeat_interleave(torch.cat([(i.mask != 0).sum(1) for i in self.items]))
        return {name: labels[name] for name in settings.label_sources()}, sequences, classes

    def _ngrams(self, names: list[str]) -> dict[str, Tensor]:
        if not names:
            return {}
        ids, starts = [], []
        for item in self.items:
            if item.ids is None:
                raise ValueError(
                    f"The label sets {names} need token ids, and the batch holds {describe(item.batch)}. "
                    'Name labels of your own, as in labels=["labels"], or use labels=[] for the entropy alone.'
                )
            ids.append(item.ids[item.mask != 0])
            starts.append(document_starts(item.mask, item.position_ids)[item.mask != 0])
        documents = torch.cat(starts).cumsum(0)  # as a mask, whose changes of value are boundaries
        return ngram_labels(torch.cat(ids), documents, names=names, context=self.reader.settings.context)

    def _per_position(self, item: Item, name: str, labels: Tensor) -> tuple[Tensor, bool]:
        """Return a batch's labels at its positions of text, and whether they label whole sequences."""
        check_integers(labels, f"The labels {name!r}")
        shape = item.mask.shape
        whole = labels.shape in (shape[:1], (shape[0], 1))
        rows = labels.reshape(-1, 1).expand(shape) if whole else labels
        if not whole and self.reader.axis and rows.ndim > 1:
            rows = rows.transpose(0, 1)
        if self.reader.ends_in_target and rows.shape[:2] == (shape[0], shape[1] + 1):
            rows = rows[:, :-1]
        if rows.shape[:2] != shape or rows.ndim > 3:
            raise ValueError(
                f"The labels {name!r} have shape {tuple(labels.shape)}. Give one for each sequence, ({shape[0]},), "
                f"or for each position, {tuple(shape)}."
            )
        rows = rows.cpu()[item.mask != 0].long()
        return rows[:, None] if rows.ndim == 1 else rows, whole

    def pieces(self, max_positions: int) -> Iterator[Piece]:
        """Split the batches into pieces of at most ``max_positions``, padding included, or else of one sequence."""
        start = 0
        for item in self.items:
            text = item.fed != 0
            whole = Piece(item.feed, text, slice(start, start + int(text.sum())))
            yield from whole.split(max(max_positions // text.shape[1], 1), self.reader.axis)
            start = whole.positions.stop


def _look_up(item: Item, name: str, source: LabelSource) -> Any:
    if callable(source):
        return source(for_user(item.batch))
    parts = fields(item.batch)
    if source not in parts:
        raise ValueError(
            f"Unknown label set {name!r}: {source!r} is no n-gram (token, bigram, trigram, 4gram, next_token, ...) and "
            f"no key of the batch, which holds {describe(item.batch)}. (The Trainer of transformers drops "
            "other columns unless remove_unused_columns=False.)"
        )
    return parts[source]
