"""The monitor's work, for any trainer: when to measure, what to log, and how to carry on after a failure."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from ..analysis.loaders import as_batches
from ..analysis.options import Settings
from ..analysis.report import Report
from ..capture.batches import Batch, Origin, cpu_copy, fingerprint
from ..capture.runtime import out_of_memory
from .history import History
from .jobs import Job
from .loop import Loop
from .sources import ProbeSource
from .stored import batches_of_format_1, load_probe, save_probe

_log = logging.getLogger("lightning.pytorch.softentropy")

COLLAPSED = 0.005  # a layer whose entropy is below this has collapsed; see docs/monitor.md


class Tracker:
    """Follows one run. Every rank makes the same calls, and ends up with the same values."""

    def __init__(self, settings: Settings, probe: Any, num_tokens: int, interval: int, prefix: str) -> None:
        if not all(isinstance(number, int) and number > 0 for number in (num_tokens, interval)):
            raise ValueError(
                f"num_tokens and every_n_train_steps must be positive integers: {num_tokens} and {interval}."
            )
        self.settings = settings
        self.given = None if probe is None else as_batches(probe)
        self.num_tokens = num_tokens
        self.interval = interval
        self.prefix = prefix
        self.source: ProbeSource | None = None  # while a run is under way
        self._from_iterator: list[Batch] = []  # a probe that was given as an iterator cannot be read twice
        self._restored: dict[str, Any] | None = None
        self._already_logged: tuple[int, dict[str, float]] | None = None  # by the run that this one was forked from
        self._measured: int | None = None  # the last step that was tried
        self._strict = True  # until training starts, a failure is a mistake in the set-up
        self._forget()

    def _forget(self) -> None:
        self.first: Report | None = None
        self.last: Report | None = None
        self.history = History()
        self.job: Job | None = None
        self.batches: list[Batch] = []  # the probe
        self.fingerprint: str | None = None
        self._probe_folder: str | None = None  # where the probe has been saved
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None}  # a copy is not part of the run

    @property
    def running(self) -> bool:
        return self.source is not None

    @property
    def collecting(self) -> bool:
        """Whether the probe is being made of batches as they pass."""
        return self.source is not None and self.source.collecting

    @property
    def loop(self) -> Loop:
        assert self.source is not None
        return self.source.loop

    def fork(self, same_loggers: bool) -> "Tracker":
        """Return a tracker for one evaluation, which leaves this run's probe, history and last point as they are."""
        fork = Tracker(self.settings, None, self.num_tokens, self.interval, self.prefix)
        fork.given, fork._from_iterator = self.given, self._from_iterator
        if same_loggers and self.last is not None:
            fork._already_logged = (self.history.steps[-1], self.last.summary)
        return fork

    def start(self, loop: Loop, step: int) -> None:
        """Begin or resume a run, and measure if the probe is at hand."""
        self.source = source = ProbeSource(loop, self.settings, self.num_tokens, self.given, [])
        self._strict, self._measured = True, None
        state, self._restored = self._restored, None
        if state is not None and state["history"]["steps"] and state["settings"] != self._description():
            self._warn("settings", "Its options differ from the checkpoint's, so its curves start afresh.")
            state = None
        if state is not None:
            self._resume(state)
        elif not step or self.history.steps[-1:] != [step]:  # anything but more training of the same model
            self._forget()
        source.known = self.batches or list(self._from_iterator)
        self.job = loop.runtime.ranks.broadcast(self._next_job(step))
        with self._harmless("Logging", strict=False):
            loop.display.announce(self.job)
        # The run that wrote the checkpoint has logged this step already, if it was due or its last.
        was_stored = bool(self.batches)
        self.measure(step, log=not self.history.steps)
        if source.collecting:
            unread = f" could not read the validation data ({source.unreadable}), and" if source.unreadable else ""
            self._tell(
                f"StructureMonitor{unread} starts once {self.num_tokens:,} tokens have passed. Or give it probe=."
            )
        elif was_stored and self.given is not None:
            self._tell("StructureMonitor continues on the run's earlier probe. Another prefix= starts new curves.")

    def _resume(self, state: dict[str, Any]) -> None:
        self._forget()
        self.history, self._warned = History(**state["history"]), set(state["warned"])
        if "job" not in state:  # format 1
            self.batches = batches_of_format_1(state)
            return
        self.job = state["job"] and Job(**state["job"])
        self.fingerprint = state["fingerprint"]
        if self.fingerprint is not None and self.loop.runtime.ranks.rank == 0:
            with self._harmless("Loading the probe", strict=False):
                self.batches = load_probe(list(filter(None, [state["folder"], *self.loop.folders])), self.fingerprint)

    def _next_job(self, step: int) -> Job:
        if self.job is not None:
            return Job(step, run=self.job.run, parent=self.job.id)
        if not (steps := self.history.steps):
            return Job(step)
        logged = max((index for index, earlier in enumerate(steps) if self.due(earlier)), default=0)
        return Job(step, parent_point=(steps[logged], float(self.history.curve("entropy")[logged])))

    def draw(self) -> None:
        """Bring the pictures up to date."""
        with self._harmless("Drawing", strict=False):
            self.loop.display.draw(self.history, force=True)

    def stop(self) -> None:
        """Draw, and let go of the model and the loggers. It involves no other rank."""
        if self.running:
            self.draw()
        self.source = None

    def due(self, step: int) -> bool:
        """Whether a step is 0, a power of two below the interval, or a multiple of the interval."""
        return step % self.interval == 0 or (step < self.interval and step & (step - 1) == 0)

    def before_batch(self, batch: Any, step: int) -> None:
        """Collect a training batch if the probe is to be made of those, and measure once there are enough."""
        if self.source is not None and self.source.collecting:
            with self._harmless("Reading a batch", self._strict):
                self.source.offer(batch, "training")
            if self.due(step):
                self.measure(step)
        self._strict = False

    def hold(self, batch: Any, origin: Origin, loader: int | None) -> None:
        """Copy a batch for a probe that a forced measurement will make. It involves no other rank."""
        if self.source is not None and self.source.collecting:
            self.source.hold(batch, origin, loader)

    def measure(self, step: int, force: bool = False, log: bool = True) -> Report | None:
        """Measure, once a step. While batches are being collected, only ``force`` makes do with those that came."""
        if step != self._measured and (force or not self.collecting):
            report = self.evaluate(step)
            self._measured = None if self.collecting else step
            if report is not None:
                self._record(step, report, log)
        return self.last if self.history.steps[-1:] == [step] else None

    def evaluate(self, step: int) -> Report | None:
        """Measure the model as it is, and record nothing. Returns None if that was not possible."""
        assert self.source is not None
        with self._harmless(f"The measurement at step {step}", self._strict):
            if self.source.collecting:
                self.source.make_do()
            if measurement := self.source.measurement():
                self._note_probe(measurement.fingerprint)
                return measurement()
        return None

    def _note_probe(self, digest: str) -> None:
        assert self.source is not None
        if self.fingerprint not in (None, digest):
            message = (
                "Its earlier probe is gone or has changed. It carries on with a new probe, so its curves may jump."
            )
            self._warn("probe", message)
            self._probe_folder = None
        self.batches, self.fingerprint = self.source.known, digest
        if isinstance(self.given, Iterator) and not self._from_iterator:
            self._from_iterator += self.batches

    def _record(self, step: int, report: Report, log: bool) -> None:
        self.first, self.last = self.first or report, report
        self.history.add(step, report)
        for name, layer in zip(report.layer_names, report.layers, strict=True):
            if layer["entropy"] < COLLAPSED:
                self._warn(
                    "collapse",
                    f"Layer {name} has collapsed at step {step}: its vectors all point the same way (entropy "
                    f"{abs(layer['entropy']):.3f}). A lower learning rate or a longer warm-up may prevent it.",
                )
        if log and (step, report.summary) != self._already_logged:
            with self._harmless("Logging", strict=False):
                self.loop.display.log(report, step)
                self.loop.display.draw(self.history)

    @contextmanager
    def _harmless(self, what: str, strict: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if strict and not out_of_memory(error):
                raise
            kind = "measuring" if what.startswith(("The measurement", "Reading")) else what
            skipped = f"{what} was skipped, and training goes on. Later skips are silent."
            self._warn(kind, f"{skipped} {type(error).__name__}: {error}")

    @property
    def _speaks(self) -> bool:
        return self.source is None or self.loop.runtime.ranks.rank == 0

    def _tell(self, message: str) -> None:
        if self._speaks:
            _log.info(message)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned and self._speaks:
            warnings.warn(f"StructureMonitor ({self.prefix}): {message}", stacklevel=2)
        self._warned.add(kind)

    def _description(self) -> str:
        """Return the options that the values depend on."""
        s = self.settings
        scale = s.scale if s.scale is None or isinstance(s.scale, str) else float(s.scale)
        points = None if s.points is None else fingerprint([s.points.detach().cpu()])
        layers = s.layers if s.layers is None or isinstance(s.layers, int | str) else list(s.layers)
        estimator = (s.num_points, scale, s.subspace_dim, s.seed, points, s.num_draws, s.min_count)
        return repr((list(s.label_sources()), s.context, self.num_tokens, s.submodule, s.decoder, layers, *estimator))

    def save_probe(self, folder: str) -> None:
        """Write the probe to its own file, once, for a run that resumes from a checkpoint. Call it on rank 0."""
        if self.fingerprint is not None and self.batches and self._probe_folder is None:
            with self._harmless("Saving the probe", strict=False):
                save_probe(self.batches, folder, self.fingerprint)
                self._probe_folder = folder

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as tensors and plain values. None of it is the user's data."""
        if self._restored is not None and "job" in self._restored:
            return self._restored
        earlier = self._restored or {}  # of format 1, which is never passed on with its probe
        return {
            "settings": earlier.get("settings", self._description()),
            "job": self.job and asdict(self.job),
            "fingerprint": self.fingerprint,
            "folder": self._probe_folder,
            "history": earlier.get("history", self.history.state_dict()),
            "warned": sorted(self._warned & {"collapse"}),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Keep a checkpoint's state for the next :meth:`start`, or with ``None`` drop it."""
        self._restored = state and cpu_copy(state)
