"""From texts to batches of similar length, with part-of-speech tags aligned to subwords."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..console import UserError
from .corpus import NO_LABEL, PIECE, Corpus, Piece

_TEXTS_AT_ONCE = 256
_A_WORD = "a"

Tokens = tuple[list[int], list[int]]  # ids, and a tag for each


class Batches:
    """Sequences that lie end to end, at four bytes a token. Each batch is padded when it is asked for.

    Batches come longest first, so that little of one is padding. Each holds at most ``batch_tokens`` positions, or
    one sequence.
    """

    def __init__(
        self, ids: np.ndarray, tags: np.ndarray | None, lengths: np.ndarray, pad_id: int, batch_tokens: int
    ) -> None:
        self.ids = ids
        self._tags = tags
        self._lengths = lengths
        self._pad_id = pad_id
        self._batch_tokens = batch_tokens

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        order = np.argsort(-self._lengths, kind="stable")
        ends = np.cumsum(self._lengths)
        done = 0
        while done < len(order):
            count = max(1, self._batch_tokens // int(self._lengths[order[done]]))
            rows = order[done : done + count]
            yield self._padded(ends[rows] - self._lengths[rows], self._lengths[rows])
            done += count

    def _padded(self, starts: np.ndarray, lengths: np.ndarray) -> dict[str, Tensor]:
        """Pad on the right, where it changes no model's positions."""
        positions = np.arange(lengths.max())
        mask = positions < lengths[:, None]  # (batch, seq)
        places = np.where(mask, starts[:, None] + positions, 0)
        batch = {"attention_mask": mask, "input_ids": np.where(mask, self.ids[places], self._pad_id)}
        if self._tags is not None:
            batch["pos"] = np.where(mask, self._tags[places], NO_LABEL)
        return {name: torch.from_numpy(values.astype(np.int64)) for name, values in batch.items()}


def make_batches(
    corpus: Corpus, tokenizer: Any, *, max_length: int, batch_tokens: int, num_tokens: int | None = None
) -> Batches:
    """Tokenize the corpus up to ``num_tokens``. A text longer than ``max_length`` becomes several sequences.

    With a tagged corpus, batches have a ``pos`` entry.
    """
    is_tagged = bool(corpus.tag_names)
    all_ids, all_tags, lengths = array("i"), array("h"), array("i")
    for ids, tags in _sequences(corpus, tokenizer, max_length):
        room = None if num_tokens is None else num_tokens - len(all_ids)
        all_ids.extend(ids[:room])
        lengths.append(len(ids[:room]))
        if is_tagged:
            all_tags.extend(tags[:room])
        if len(all_ids) == num_tokens:
            break
    if not all_ids:
        raise UserError("The tokenizer finds no token in the text. Is it this model's tokenizer?")
    kept_tags = np.asarray(all_tags) if is_tagged else None
    return Batches(np.asarray(all_ids), kept_tags, np.asarray(lengths), tokenizer.pad_token_id or 0, batch_tokens)


def for_decoder(batch: dict[str, Tensor], start_id: int) -> dict[str, Tensor]:
    """Have the decoder reproduce the encoder's text: it reads the start token, and then all but the last token."""
    mask = batch["attention_mask"]

    def shifted(values: Tensor, first: int) -> Tensor:
        return torch.nn.functional.pad(values[:, :-1], (1, 0), value=first)

    tags = {"pos": shifted(batch["pos"], NO_LABEL)} if "pos" in batch else {}
    return batch | tags | {"decoder_input_ids": shifted(batch["input_ids"], start_id), "decoder_attention_mask": mask}


def narrowed(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Halve a batch's memory, since ``analyze`` keeps all the batches that it is given."""
    return {name: values.int() for name, values in batch.items()}


def _sequences(corpus: Corpus, tokenizer: Any, max_length: int) -> Iterator[Tokens]:
    """Cut each text's tokens into sequences, with the tokenizer's special tokens around each."""
    before, after = _special_tokens(tokenizer)
    room = max_length - len(before) - len(after)
    if room < 1:
        raise UserError(f"--max-length {max_length} leaves no room beside the tokenizer's special tokens. Raise it.")
    ids: list[int] = []
    tags: list[int] = []
    for piece, (new_ids, new_tags) in _tokenized(corpus, tokenizer):
        ids, tags = ids + new_ids, tags + new_tags
        # The text's next piece goes on with the sequence that this one leaves unfinished.
        end = len(ids) if piece.is_last else len(ids) - len(ids) % room
        for start in range(0, end, room):
            part = slice(start, start + room)
            yield before + ids[part] + after, [NO_LABEL] * len(before) + tags[part] + [NO_LABEL] * len(after)
        ids, tags = ids[end:], tags[end:]


def _tokenized(corpus: Corpus, tokenizer: Any) -> Iterator[tuple[Piece, Tokens]]:
    is_tagged = bool(corpus.tag_names)
    if is_tagged and not tokenizer.is_fast:
        raise UserError("Aligning tags needs a fast tokenizer (one with a tokenizer.json). Give one with --tokenizer.")
    options = dict.fromkeys(["add_special_tokens", "return_attention_mask", "return_token_type_ids", "verbose"], False)
    # Many tokenizers treat the start of a text specially. So a piece that starts at a space, in the middle of its
    # text, is tokenized after a word, whose tokens are then dropped.
    word_length = len(tokenizer(_A_WORD, **options)["input_ids"])
    for pieces in _groups(corpus):
        texts = [_A_WORD + piece.text if piece.text.startswith(" ") else piece.text for piece in pieces]
        encoded = tokenizer(texts, return_offsets_mapping=is_tagged, **options)
        for index, (piece, ids) in enumerate(zip(pieces, encoded["input_ids"], strict=True)):
            if is_tagged and piece.tags:
                yield piece, (ids, _align(piece.tags, encoded["offset_mapping"][index]))
                continue
            ids = ids[word_length:] if piece.text.startswith(" ") else ids
            yield piece, (ids, [NO_LABEL] * len(ids))


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """As many pieces as are tokenized at once: enough to be fast, and few enough to need little memory."""
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.text)
        if len(group) == _TEXTS_AT_ONCE or size >= PIECE:
            yield group
            group, size = [], 0
    if group:
        yield group


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
    encoded = tokenizer(_A_WORD, return_special_tokens_mask=True)
    ids, special = encoded["input_ids"], encoded["special_tokens_mask"]
    inner = [index for index, flag in enumerate(special) if not flag]
    return (ids[: inner[0]], ids[inner[-1] + 1 :]) if inner else (ids, [])


def _align(character_tags: Sequence[int], offsets: Sequence[tuple[int, int]]) -> list[int]:
    """Each token takes the tag of its first tagged character, which skips the space that BPE tokens start with."""
    return [next((tag for tag in character_tags[start:end] if tag != NO_LABEL), NO_LABEL) for start, end in offsets]
