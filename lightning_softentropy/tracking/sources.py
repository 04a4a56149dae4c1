"""Choose a run's probe, and keep it for the rest of the run."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ..analysis.labels import label
from ..analysis.loaders import Order, reading
from ..analysis.measurement import Measurement
from ..analysis.options import Settings
from ..analysis.probe import Probe, empty_probe
from ..capture.batches import Batch, Origin, tensors
from ..capture.isolation import private_randomness
from .loop import Loop

_HELD_BYTES_PER_TOKEN = 4096  # of batches whose text cannot yet be counted: more than an image's patch takes


class ProbeSource:
    """The probe is the run's earlier one, else the one given, else validation data, else batches as they pass.

    Args:
        known: The batches of the run's earlier probe, on rank 0 at least.
    """

    def __init__(self, loop: Loop, settings: Settings, num_tokens: int, given: Any, known: list[Batch]) -> None:
        self.loop = loop
        self.settings = settings
        self.num_tokens = num_tokens
        self.given = given
        self.known = known
        self.collecting = False
        self.unreadable = ""  # why the validation data was given up
        self._probe = self._new_probe()
        self.current: Measurement | None = None
        self._held: list[Batch] = []
        self._held_bytes = 0

    def _new_probe(self) -> Probe:
        return Probe(self.loop.runtime, self.settings, self.loop.steps, self.num_tokens)

    def measurement(self) -> Measurement | None:
        """Return the measurement of the probe, or None while batches are being collected. Call it on every rank."""
        ranks = self.loop.runtime.ranks
        if self.current is not None and self._probe.is_outdated():
            self.current = None
        if self.current is None and not self.collecting:
            self._probe = self._new_probe()
            self._probe.extend(ranks.pooled(self.known))
            if not self._probe.pieces:
                self._read()
            self.collecting = not self._probe.pieces
            if not self.collecting:
                self._settle()
        return self.current

    def _settle(self) -> None:
        self.current = self.loop.runtime.ranks.together(lambda: Measurement(self._probe))
        self.known, self.collecting = self.known or self._probe.batches, False

    def _read(self) -> None:
        if self.given is not None:
            self._extend_from(self.given, "validation", "own")
            if not self._probe.pieces:
                raise empty_probe()
            return
        with self.loop.data() as (data, origin):
            try:
                self._extend_from(data, origin, "random")
                if self._probe.pieces and not self._probe.is_full:  # all of it is measured, so as `analyze` would
                    self._probe.clear()
                    self._extend_from(data, origin, "sorted")
            except _Unreadable as error:
                self._probe, self.unreadable = self._new_probe(), str(error)

    def _extend_from(self, data: Any, origin: Origin, order: Order) -> None:
        """Rank 0 reads for all."""
        ranks = self.loop.runtime.ranks
        with ExitStack() as stack:
            stream: Iterator[Any] = iter(())
            if ranks.rank == 0 and data is not None:
                stream = stack.enter_context(reading(data, given=self.given is not None, order=order))
            batches = ranks.pooled(Batch(content, origin, loader) for loader, content in stream)
            self._probe.extend(map(self.loop.prepare, batches if self.given is not None else _or_unreadable(batches)))

    def offer(self, batches: list[Batch]) -> None:
        """Add each rank's batches as they pass. Call it on every rank."""
        is_first = not self._probe.pieces
        self._probe.extend(self.loop.runtime.ranks.pooled(batches))
        if self._probe.is_full:
            self._settle()
        elif is_first and self._probe.pieces:  # a mistake in the labels shows on the first batch
            with private_randomness(self.loop.runtime.device, self.settings.seed):
                label(self._probe.pieces, self.settings)

    def hold(self, content: Any, origin: Origin, loader: int | None) -> None:
        """Copy a batch for :meth:`make_do`, where ranks may see different numbers of them."""
        if self._held_bytes < _HELD_BYTES_PER_TOKEN * self.num_tokens:
            self._held.append(Batch.as_seen(content, origin, loader))
            self._held_bytes += sum(tensor.nbytes for tensor in tensors(content))

    def make_do(self) -> None:
        """End the collecting, if any text has come. Call it on every rank."""
        held, self._held = self._held, []
        self._probe.extend(self.loop.runtime.ranks.pooled(held))
        if self._probe.pieces:
            self._settle()


class _Unreadable(Exception):
    """The validation data failed while it was read."""


def _or_unreadable(batches: Iterator[Batch]) -> Iterator[Batch]:
    try:
        yield from batches
    except Exception as error:
        raise _Unreadable(f"{type(error).__name__}: {error}") from error
