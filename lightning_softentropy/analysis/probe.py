"""A fixed text: batches, with their positions of text numbered in order."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from ..capture.batches import Batch, Origin, fingerprint, map_tensors
from ..capture.padding import Text
from ..capture.runtime import Runtime, Step
from ..capture.windows import Window
from ..functional.numerics import on_cpu
from .masking import find_originals
from .options import Settings
from .runner import Runner


@dataclass(frozen=True)
class Piece:
    """Some sequences that go through the model together."""

    batch: Batch
    number: int  # of its batch in the probe
    text: Text  # its mask leaves out any sequences past the end of the probe
    window: Window | None
    start: int  # its first position in the probe

    @property
    def size(self) -> int:
        return int(self.text.mask.sum())


def empty_probe() -> ValueError:
    """Return the error for data with nothing to measure."""
    return ValueError(
        "The probe is empty: there is no batch, or only padding. Give at least one batch that holds text."
    )


class Probe:
    """Takes whole sequences until they hold ``num_tokens`` positions of text. All ranks give it the same batches.

    Args:
        steps: Returns the user's own steps for a kind of batch.
    """

    def __init__(
        self, runtime: Runtime, settings: Settings, steps: Callable[[Origin], list[Step]], num_tokens: int | None
    ) -> None:
        self.runtime = runtime
        self.settings = settings
        self.steps = steps
        self.num_tokens = num_tokens
        self.pieces: list[Piece] = []  # one for each batch
        self.num_positions = 0
        self._runner: Runner | None = None

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise empty_probe()
        return self._runner

    @property
    def is_full(self) -> bool:
        return self.num_tokens is not None and self.num_positions >= self.num_tokens

    @property
    def batches(self) -> list[Batch]:
        return [piece.batch for piece in self.pieces]

    def clear(self) -> None:
        """Forget the batches, and keep what was learnt of the model."""
        self.pieces, self.num_positions = [], 0

    def extend(self, batches: Iterable[Batch]) -> None:
        """Take batches until the probe is full, and read no further."""
        stream: Iterator[Batch] = iter(batches)
        if self._runner is None:
            with self.runtime.isolated():  # making a batch may call the user's hooks
                first = next(stream, None)
            if first is None:
                return
            learn = partial(Runner, self.runtime, self.settings, self.steps(first.origin), first)
            self._runner = self.runtime.ranks.together(learn)
            stream = chain([first], stream)
        with self.runtime.isolated():
            while not self.is_full and (batch := next(stream, None)) is not None:
                self._add(batch)

    def _add(self, batch: Batch) -> None:
        ranks = self.runtime.ranks
        found = ranks.together(lambda: self.runner.read(batch, len(self.pieces)))
        shapes = ranks.gather(None if found is None else found[0].mask.shape)
        if found is None or len(set(shapes)) > 1:  # a step may do more on rank 0, such as drawing samples
            return
        found = ranks.broadcast(found)
        text, window = found
        if self.num_tokens is not None:
            lengths = text.mask.sum(1, keepdim=True)
            is_needed = self.num_positions + lengths.cumsum(0) - lengths < self.num_tokens
            text = text._replace(mask=text.mask & is_needed)
        piece = Piece(batch, len(self.pieces), text, window, self.num_positions)
        if piece.size:
            self.pieces.append(piece)
            self.num_positions += piece.size

    def is_outdated(self) -> bool:
        """Whether the step now reads other positions of the batches, as under a warm-up of the sequence length."""
        first = self.pieces[0]
        with self.runtime.isolated():
            shape = self.runtime.ranks.together(lambda: self.runner.shape(first.batch, first.number))
        return any(self.runtime.ranks.gather(shape not in (None, first.text.mask.shape)))

    @on_cpu()
    def unmasked(self) -> list[Piece]:
        """Return the pieces, with the original tokens in place of any that were masked."""
        known = [(piece.batch.content, piece.text.ids) for piece in self.pieces if piece.text.ids is not None]
        originals = find_originals(known, self.runner.layout.time_first) if self.runner.layout.tokens else None
        if originals is None:
            return self.pieces
        return [
            replace(
                piece, text=piece.text._replace(ids=originals.restore(*pair)), window=piece.window or originals.window
            )
            for piece, pair in zip(self.pieces, known, strict=True)
        ]

    def split(self, piece: Piece, size: int, most: int | None = None) -> list[Piece]:
        """Cut a piece into ``most`` of ``size`` sequences, without those that have no text, if its batch can be cut."""
        total = len(piece.text.mask)
        used = int(piece.text.mask.any(1).nonzero().max()) + 1
        if used == total <= size:
            return [piece]
        for axis in (0, 1):
            with suppress(Exception):  # the step may refuse a batch that was cut along the wrong axis, or any
                return self._cut(
                    piece, [slice(row, min(row + size, used)) for row in range(0, used, size)[:most]], axis
                ) or [piece]
        return [piece]

    def _cut(self, piece: Piece, runs: list[slice], axis: int) -> list[Piece]:
        parts, start = [], piece.start
        for rows in runs:
            batch = piece.batch.rows(rows, len(piece.text.mask), axis)
            ids, mask, starts = piece.text
            text = Text(None if ids is None else ids[rows], mask[rows], starts[rows])
            found = self.runner.read(batch, piece.number)
            if found is None or not _is_same_text(found[0], text):
                raise ValueError("The step reads other text from the batch once it is cut.")
            parts.append(replace(piece, batch=batch, text=text, start=start))
            start += parts[-1].size
        return [part for part in parts if part.size]


def _is_same_text(read: Text, wanted: Text) -> bool:
    if read.mask.shape != wanted.mask.shape or not read.starts.equal(wanted.starts):
        return False
    if read.ids is None or wanted.ids is None:
        return True
    return 2 * int((read.ids == wanted.ids).sum()) > read.ids.numel()  # some may be masked


def text_fingerprint(pieces: list[Piece]) -> str:
    """Return a digest of a probe's tokens, however they are batched, or of its batches if it has none."""
    texts = [piece.text for piece in pieces]
    return fingerprint(
        [piece.batch.content if ids is None else ids[mask] for piece, (ids, mask, _) in zip(pieces, texts, strict=True)]
    )


def unmasked_content(piece: Piece) -> object:
    """Return a piece's batch, with the tokens that the model is measured on in place of its own ids."""
    ids, window, content = piece.text.ids, piece.window, piece.batch.content
    if ids is None or window is None or window.offset:
        return content
    source, ids = window.source(content), ids.T if window.time_first else ids
    return map_tensors(lambda t: ids.to(t.dtype) if t is source and t.shape == ids.shape else t, content)
