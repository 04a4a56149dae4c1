"""Choose a run's probe, and keep it for the rest of the run."""

import copy
import io
import pickle
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from ..probing.batches import cpu_copy, fingerprint
from ..probing.host import Host
from ..probing.isolation import private_randomness
from ..probing.loaders import as_batches, read_privately, take_turns
from ..probing.measurement import Measurement
from ..probing.options import Settings
from ..probing.probe import Probe, empty_probe, take
from ..probing.runner import Runner

_STORED_BYTES_PER_TOKEN = 32  # text takes about 4; a probe of images is read again after a resume instead


class ProbeKeeper:
    """The probe is the checkpoint's, else the one given, else validation data, else the first batches that pass."""

    def __init__(self, settings: Settings, given: Any, num_tokens: int) -> None:
        self.settings = settings
        self.given = None if given is None else as_batches(given)
        self.num_tokens = num_tokens
        self.batches: list[Any] | None = None
        self.stored: Tensor | None = None  # the batches, compressed
        self.fingerprint: str | None = None
        self.taken_from_given: list[Any] = []  # since a one-shot probe cannot be read for a second run
        self._run: tuple[Host, Callable[[], Any], Callable[[Any], Any]] | None = None
        self.close()

    def open(self, host: Host, validation: Callable[[], Any], prepare: Callable[[Any], Any]) -> None:
        """Begin a run. ``prepare`` does to a loader's batch what the trainer would before a step."""
        self.close()
        self._run = (host, validation, prepare)

    def close(self) -> None:
        """Let go of the model."""
        self.collecting = False
        self._run = None
        self._runner: Runner | None = None
        self._measurement: Measurement | None = None
        self._passed: list[Any] = []
        self._count = 0

    def restore(self, stored: Tensor | None, digest: str | None) -> None:
        """Take the probe from a checkpoint, or with ``None`` choose it afresh."""
        self.stored, self.fingerprint = stored, digest
        self.batches = None if stored is None else unpack(stored)

    @property
    def host(self) -> Host:
        assert self._run is not None
        return self._run[0]

    def measurement(self) -> Measurement | None:
        """Return the measurement of the probe, or None while batches are being collected. Call it on every rank."""
        if self._measurement is None and not self.collecting:
            with private_randomness(self.host.device, self.settings.seed):
                batches = self.batches or self.taken_from_given or self._read()
            self.collecting = batches is None
            if batches is not None:
                self._measurement = self.host.together(lambda: Measurement(self._runner_for(batches[0]), batches))
                self.batches, self.fingerprint, self.stored = batches, fingerprint(batches), self._stored(batches)
        return self._measurement

    def offer(self, batch: Any) -> None:
        """Copy a passing batch, if this rank still needs one. It involves no other rank."""
        if self._count < self.num_tokens:
            batch = cpu_copy(batch)
            reader = self._runner_for(batch).reader
            taken, count = take([batch], reader, self.num_tokens - self._count)
            if taken and not self._passed:  # a mistake in the labels shows on the first batch
                with private_randomness(self.host.device, self.settings.seed):
                    Probe(taken, reader).labels()
            self._passed += taken
            self._count += count

    def settle(self, force: bool) -> None:
        """End the collecting if the ranks hold enough between them or, with ``force``, anything at all."""
        count = sum(self.host.gather(self._count))
        if count >= self.num_tokens or (force and count):
            passed = list(take_turns([iter(part) for part in self.host.gather(self._passed)]))
            reader = self.host.together(lambda: self._runner_for(passed[0]).reader)
            self.batches = take(passed, reader, self.num_tokens)[0]
            self.collecting, self._passed = False, []

    def _runner_for(self, batch: Any) -> Runner:
        if self._runner is None:
            self._runner = Runner(self.host, self.settings, batch)
        return self._runner

    def _read(self) -> list[Any] | None:
        """Read the given probe or the validation data on rank 0, for all ranks."""
        assert self._run is not None
        host, validation, prepare = self._run
        stream: Iterator[Any] = iter(())
        loaders = host.together(validation) if self.given is None else None  # a hook that makes them may use a barrier

        def start() -> list[Any]:
            nonlocal stream
            if self.given is None:
                # Validation data is often sorted by the very labels that a user asks about.
                own_labels = len(self.settings.label_sources()) > len(self.settings.ngram_names())
                stream = read_privately(loaders, shuffle=own_labels) or stream
            else:
                stream = read_privately(self.given) or iter(self.given)
            # Moving a batch to a device may change it in place, so the trainer's hooks get a copy.
            stream = (cpu_copy(prepare(copy.deepcopy(batch))) for batch in stream)
            return list(islice(stream, 1))

        batches = head = host.from_first(start)
        if head:
            reader = host.together(lambda: self._runner_for(head[0]).reader)
            batches = host.from_first(lambda: take(chain(head, stream), reader, self.num_tokens)[0])
        if self.given is not None:
            if not batches:
                raise empty_probe()
            self.taken_from_given += batches
        return batches or None

    def _stored(self, batches: list[Any]) -> Tensor | None:
        try:
            stored = pack(batches)
            unpack(stored)
        except (pickle.PickleError, AttributeError, TypeError):  # they hold objects that a safe load refuses
            return None
        return stored if len(stored) <= _STORED_BYTES_PER_TOKEN * max(self.num_tokens, 16384) else None


def pack(value: Any) -> Tensor:
    """Compress tensors and plain containers to bytes."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(bytearray(zlib.compress(buffer.getvalue(), 3)), dtype=torch.uint8).clone()


def unpack(packed: Tensor) -> Any:
    """Undo :func:`pack`, without running any pickled code."""
    return torch.load(io.BytesIO(zlib.decompress(packed.cpu().numpy().tobytes())), weights_only=True)
