"""From texts to batches of similar length, with part-of-speech tags aligned to subwords."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..console import UserError
from .corpora import NO_LABEL, Corpus

_TEXTS_AT_ONCE = 256


def make_batches(
    corpus: Corpus, tokenizer: Any, *, max_length: int, batch_tokens: int, num_tokens: int | None = None
) -> list[dict[str, Tensor]]:
    """Tokenize the corpus up to ``num_tokens``, and batch it longest first, so that little of a batch is padding.

    A text longer than ``max_length`` becomes several sequences. A batch holds at most ``batch_tokens`` positions,
    or one sequence. With a tagged corpus, batches have a ``pos`` entry.
    """
    sequences, total = [], 0
    for sequence in _sequences(corpus, tokenizer, max_length):
        sequences.append(sequence if num_tokens is None else sequence[:, : num_tokens - total])
        total += sequences[-1].shape[1]
        if total == num_tokens:
            break
    if not sequences:
        raise UserError("The tokenizer finds no token in the text. Is it this model's tokenizer?")
    sequences.sort(key=lambda sequence: -sequence.shape[1])

    batches, start = [], 0
    while start < len(sequences):
        size = max(1, batch_tokens // sequences[start].shape[1])
        batches.append(_padded(sequences[start : start + size], tokenizer.pad_token_id or 0))
        start += size
    return batches


def for_decoder(batch: dict[str, Tensor], start_id: int) -> dict[str, Tensor]:
    """Have the decoder reproduce the encoder's text: it reads the start token, and then all but the last token."""
    mask = batch["attention_mask"]

    def shifted(values: Tensor, first: int) -> Tensor:
        return torch.nn.functional.pad(values[:, :-1], (1, 0), value=first)

    tags = {"pos": shifted(batch["pos"], NO_LABEL)} if "pos" in batch else {}
    return batch | tags | {"decoder_input_ids": shifted(batch["input_ids"], start_id), "decoder_attention_mask": mask}


def _sequences(corpus: Corpus, tokenizer: Any, max_length: int) -> Iterator[np.ndarray]:
    """Arrays with a row of token ids and, for a tagged corpus, a row of tags."""
    if corpus.tags and not tokenizer.is_fast:
        raise UserError("Aligning tags needs a fast tokenizer (one with a tokenizer.json). Give one with --tokenizer.")
    before, after = _special_tokens(tokenizer)
    room = max_length - len(before) - len(after)
    if room < 1:
        raise UserError(f"--max-length {max_length} leaves no room beside the tokenizer's special tokens. Raise it.")
    for start in range(0, len(corpus.texts), _TEXTS_AT_ONCE):
        encoded = tokenizer(
            corpus.texts[start : start + _TEXTS_AT_ONCE],
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            return_offsets_mapping=bool(corpus.tags),
            verbose=False,
        )
        for index, ids in enumerate(encoded["input_ids"]):
            tags = _align(corpus.tags[start + index], encoded["offset_mapping"][index]) if corpus.tags else None
            for left in range(0, len(ids), room):
                rows = [before + ids[left : left + room] + after]
                if tags is not None:
                    rows.append([NO_LABEL] * len(before) + tags[left : left + room] + [NO_LABEL] * len(after))
                yield np.array(rows, dtype=np.int32)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
    inner = [index for index, flag in enumerate(special) if not flag]
    return (ids[: inner[0]], ids[inner[-1] + 1 :]) if inner else (ids, [])


def _align(character_tags: Sequence[int], offsets: Sequence[tuple[int, int]]) -> list[int]:
    """Each token takes the tag of its first tagged character, which skips the space that BPE tokens start with."""
    return [next((tag for tag in character_tags[start:end] if tag != NO_LABEL), NO_LABEL) for start, end in offsets]


def _padded(sequences: Sequence[np.ndarray], pad_id: int) -> dict[str, Tensor]:
    """Pad on the right, where it changes no model's positions."""
    lengths = np.array([sequence.shape[1] for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]  # (batch, seq)
    batch = {"attention_mask": torch.from_numpy(mask.astype(np.int64))}
    rows = np.concatenate(sequences, axis=1)
    for row, (name, fill) in zip(rows, (("input_ids", pad_id), ("pos", NO_LABEL)), strict=False):
        values = np.full(mask.shape, fill, dtype=np.int64)
        values[mask] = row
        batch[name] = torch.from_numpy(values)
    return batch
