"""The text that ``softentropy analyze`` measures on, kept on disk and in pieces of bounded size."""

import hashlib
import json
import pickle
import re
import tempfile
import unicodedata
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

NO_LABEL = -100
PIECE = 131_072  # characters. A tokenizer needs some hundred bytes for each character that it is given.
_TO_LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)


class Piece(NamedTuple):
    """A text, or part of a long one. From CoNLL-U, ``tags`` has each character's part of speech."""

    text: str
    tags: Sequence[int] = ()
    is_last: bool = True  # of its text


class Corpus:
    """Texts in a temporary file, which each model reads again with its own tokenizer. Tags index ``tag_names``."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.tag_names: list[str] = []
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._num_pieces = 0
        weakref.finalize(self, self._file.close)
        for text in texts:
            for piece in pieces_of([text]):
                self.add(piece)

    def add(self, piece: Piece) -> None:
        """Append a piece. All are added before any is read."""
        pickle.dump(tuple(piece), self._file)
        self._num_pieces += 1

    def __iter__(self) -> Iterator[Piece]:
        """Read from the start. There is one position in the file, so one reading ends where the next begins."""
        self._file.seek(0)
        for _ in range(self._num_pieces):
            yield Piece(*pickle.load(self._file))

    @property
    def texts(self) -> list[str]:
        """Every text whole, in memory."""
        texts, parts = [], []
        for piece in self:
            parts.append(piece.text)
            if piece.is_last:
                texts.append("".join(parts))
                parts = []
        return texts

    def digest(self) -> str:
        """Identifies the content, so that results outlive a renamed file but not an edited one.

        Result folders store it. It is the hash of each text as JSON, then of each text's tags, then of their names.
        """
        digest, is_first = hashlib.sha256(), True
        for piece in self:
            # The quotes go around a whole text, not around each of its pieces.
            start, end = (0 if is_first else 1), (None if piece.is_last else -1)
            digest.update(json.dumps(piece.text)[start:end].encode())
            is_first = piece.is_last
        for piece in self:
            if piece.tags:
                digest.update(json.dumps(piece.tags).encode())
        for name in self.tag_names:
            digest.update(json.dumps(name).encode())
        return digest.hexdigest()


def normalize(text: str) -> str:
    """Text that looks the same gets the same tokens, whichever program saved it."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def pieces_of(chunks: Iterable[str]) -> Iterator[Piece]:
    """Strip and normalise one text that arrives in chunks. An empty one gives nothing.

    A long text is cut between words where it has any, since no token spans such a place.
    """
    held, has_begun = "", False
    for chunk in chunks:
        held = held + chunk if has_begun else chunk.lstrip()
        has_begun = has_begun or bool(held)
        start = 0
        while len(held) - start > PIECE:
            words = _TO_LAST_WORD_END.match(held, start, start + PIECE)
            end = words.end() if words else start + PIECE
            yield Piece(normalize(held[start:end]), is_last=False)
            start = end
        held = held[start:]
    if has_begun:
        yield Piece(normalize(held).rstrip())
