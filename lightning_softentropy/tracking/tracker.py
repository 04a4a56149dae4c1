"""The monitor's work, for any trainer: when to measure, what to log, and how to resume."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..analysis.loaders import as_batches
from ..analysis.measurement import Measurement
from ..analysis.options import Settings
from ..analysis.report import Report
from ..capture.batches import Batch, Origin, cpu_copy
from .findings import Diagnosis, Finding
from .history import History
from .jobs import Job
from .loop import Loop
from .notices import Notices
from .options import RunOptions
from .sources import ProbeSource
from .stored import batches_of_format_1, load_probe, load_state, save_probe, save_state

_MOST_LOSSES = 200  # the latest, whose mean is shown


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
        self._diagnosis: Diagnosis | None = None
        self._announced = False
        self._losses: list[Tensor] = []  # since the last measurement
        self._notices = Notices(prefix)
        self._strict = True  # until training starts, a failure is a mistake in the set-up
        self._forget()

    def _forget(self) -> None:
        self.first: Report | None = None
        self.last: Report | None = None
        self.last_step: int | None = None
        self.history = History()
        self.findings: list[Finding] = []
        self.job: Job | None = None
        self.batches: list[Batch] = []  # the probe
        self.fingerprint: str | None = None
        self._probe_folder: str | None = None  # where the probe has been saved
        self._notices.warned = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"source": None, "_diagnosis": None, "_losses": []}  # a copy is not part of the run

    @property
    def running(self) -> bool:
        return self.source is not None

    @property
    def is_restored(self) -> bool:
        """Whether a checkpoint's state waits for the next start."""
        return self._restored is not None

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
        if same_loggers and self.last is not None and self.last_step is not None:
            fork._already_logged = (self.last_step, self.last.summary)
        return fork

    def start(self, loop: Loop, step: int) -> None:
        """Begin or resume a run, and measure if the probe is at hand."""
        self.source = source = ProbeSource(loop, self.settings, self.num_tokens, self.given, [])
        self._strict, self._measured, self._announced, self._losses = True, None, False, []
        self._notices.speaks = loop.runtime.ranks.rank == 0
        self._diagnosis = Diagnosis(loop.optimizers)
        state, self._restored = self._restored, None
        if state is None and loop.keeps_state and step and self.last_step != step:
            state = self._state_in_folder(step)
        if (
            state is not None
            and state["history"]["steps"]
            and state["settings"] != self._description(format_1="job" not in state)
        ):
            self._notices.warn("settings", "Its options differ from the checkpoint's, so its curves start afresh.")
            state = None
        if state is not None:
            self._resume(state)
        elif not step or self.last_step != step:  # anything but more training of the same model
            self._forget()
        source.known = self.batches or list(self._from_iterator)
        self.job = loop.runtime.ranks.broadcast(self._next_job(step))
        was_stored = bool(self.batches)
        self.measure(step, keep=not self.history.steps or self.due(step))
        if source.collecting:
            unread = f" could not read the validation data ({source.unreadable}), and" if source.unreadable else ""
            self._notices.tell(
                f"StructureMonitor{unread} starts once {self.num_tokens:,} tokens have passed. Or give it probe=."
            )
        elif was_stored and self.given is not None:
            self._notices.tell(
                "StructureMonitor continues on the run's earlier probe. Another prefix= starts new curves."
            )

    def _state_in_folder(self, step: int) -> dict[str, Any] | None:
        state = None
        for folder in self.loop.folders[:1]:  # only rank 0 has any
            with self._notices.harmless("Loading the state"):
                state = load_state(folder, self.prefix, step)
        return self.loop.runtime.ranks.broadcast(state)

    def _resume(self, state: dict[str, Any]) -> None:
        self._forget()
        self.history, self._notices.warned = History.from_state(state["history"]), set(state["warned"])
        if "job" not in state:  # format 1
            self.batches = batches_of_format_1(state)
            return
        self.findings = [Finding(**finding) for finding in state["findings"]]
        self.job = state["job"] and Job(**state["job"])
        self.fingerprint = state["fingerprint"]
        if self.fingerprint is not None and self.loop.runtime.ranks.rank == 0:
            with self._notices.harmless("Loading the probe"):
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
        with self._notices.harmless("Drawing"):
            self.loop.display.draw(self.history, self.findings, force=True)

    def stop(self) -> None:
        """Draw, and let go of the model and the loggers. It involves no other rank."""
        if self.running:
            self.draw()
        self.source, self._diagnosis = None, None

    def due(self, step: int) -> bool:
        """Whether a step is 0, a power of two below the interval, or a multiple of the interval."""
        return step % self.interval == 0 or (step < self.interval and step & (step - 1) == 0)

    def before_step(self, batches: list[Any], step: int) -> None:
        """Collect training batches if the probe is to be made of those, and measure once there are enough."""
        if self.source is not None and self.source.collecting:
            with self._notices.harmless("Reading a batch", "measuring", self._strict):
                self.source.offer([Batch.as_seen(batch, "training") for batch in batches])
            if self.due(step):
                self.measure(step)
        self._strict = False

    def hold(self, batch: Any, origin: Origin, loader: int | None) -> None:
        """Copy a batch for a probe that a forced measurement will make. It involves no other rank."""
        if self.source is not None and self.source.collecting:
            self.source.hold(batch, origin, loader)

    def note_loss(self, loss: Tensor) -> None:
        """Keep a training loss for the overview, without waiting for its device."""
        self._losses.append(loss.detach().float().mean())
        if len(self._losses) > _MOST_LOSSES:
            del self._losses[0]

    def measure(self, step: int, force: bool = False, keep: bool = True) -> Report | None:
        """Measure, once a step. While batches are being collected, only ``force`` makes do with those that came."""
        if step != self._measured and (force or not self.collecting):
            report = self.evaluate(step)
            self._measured = None if self.collecting else step
            if report is not None:
                self.first, self.last, self.last_step = self.first or report, report, step
                if keep and self.history.steps[-1:] != [step]:  # the job before may have this step already
                    self._record(step, report)
        return self.last if self.last_step == step else None

    def finish(self, step: int) -> Report | None:
        """Take a run's last measurement, and draw the conclusions that waited for more."""
        report = self.measure(step, force=True)
        if report is not None and self.history.steps[-1:] == [step]:
            self._diagnose(step, is_last=True)
        return report

    def evaluate(self, step: int) -> Report | None:
        """Measure the model as it is, and record nothing. Returns None if that was not possible."""
        assert self.source is not None
        with self._notices.harmless(f"The measurement at step {step}", "measuring", self._strict):
            if self.source.collecting:
                self.source.make_do()
            if measurement := self.source.measurement():
                self._note_probe(measurement)
                return measurement()
        return None

    def _note_probe(self, measurement: Measurement) -> None:
        assert self.source is not None
        if self.fingerprint not in (None, measurement.fingerprint):
            gone = "Its earlier probe is gone or has changed. It carries on with a new probe, so its curves may jump."
            self._notices.warn("probe", gone)
            self._probe_folder = None
        self.batches, self.fingerprint = self.source.known, measurement.fingerprint
        if isinstance(self.given, Iterator) and not self._from_iterator:
            self._from_iterator += self.batches
        if measurement.thin_sets:
            self._notices.warn(
                "small",
                f"Its probe of {measurement.probe.num_positions:,} positions is too small to say anything about "
                f"{', '.join(measurement.thin_sets)}: too few labels repeat, as the error bars show. Add more text.",
            )

    def _record(self, step: int, report: Report) -> None:
        losses, self._losses = self._losses, []
        self.history.add(step, report, float(torch.stack(losses).mean()) if losses else math.nan)
        if (step, report.summary) == self._already_logged:
            return
        display = self.loop.display
        with self._notices.harmless("Logging"):
            self._announce()
            display.log(report, step)
        with self._notices.harmless("Writing the history"):
            assert self.job is not None
            display.keep(self.history, self.job)
        has_new_problem = self._diagnose(step, is_last=False)
        if self.loop.keeps_state and self.loop.folders:
            self.save_probe(self.loop.folders[0])
            with self._notices.harmless("Saving the state"):
                save_state(self.state_dict(), self.loop.folders[0], self.prefix)
        with self._notices.harmless("Drawing"):
            display.draw(self.history, self.findings, force=has_new_problem)

    def _announce(self) -> None:
        assert self.job is not None and self.source is not None and self.source.current is not None
        if not self._announced:
            widths = [layer.width for layer in self.source.current.layers]
            self.job = replace(self.job, options=self._description(), probe=self.fingerprint, widths=widths)
            self._announced = True
            self.loop.display.announce(self.job)

    def _diagnose(self, step: int, is_last: bool) -> bool:
        """Bring the findings up to date, and return whether there is a new problem."""
        assert self.source is not None and self.source.current is not None and self._diagnosis is not None
        known = self.findings
        with self._notices.harmless("Looking for findings"):
            self.findings = self._diagnosis.findings(known, self.history, self.source.current, is_last)
        new = [f for f in self.findings if (f.kind, f.step) not in [(other.kind, other.step) for other in known]]
        for finding in new:
            with self._notices.harmless("Logging"):
                self.loop.display.tell(finding, step)
            if finding.is_problem:
                self._notices.warn(finding.kind, finding.message)
        return any(finding.is_problem for finding in new)

    def _description(self, format_1: bool = False) -> str:
        return RunOptions.of(self.settings, self.num_tokens, format_1).to_text()

    def save_probe(self, folder: str) -> None:
        """Write the probe to its own file, once, for a run that resumes from a checkpoint. Call it on rank 0."""
        if self.fingerprint is not None and self.batches and self._probe_folder is None:
            with self._notices.harmless("Saving the probe"):
                save_probe(self.batches, folder, self.fingerprint)
                self._probe_folder = folder

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as tensors and plain values. None of it is the user's data."""
        if self._restored is not None and "job" in self._restored:
            return self._restored
        earlier = self._restored or {}  # of format 1, which is never passed on with its probe
        return {
            "settings": self._description(),
            "job": self.job and asdict(self.job),
            "fingerprint": self.fingerprint,
            "folder": self._probe_folder,
            "history": (History.from_state(earlier["history"]) if earlier else self.history).state_dict(),
            "findings": [asdict(finding) for finding in self.findings],
            "warned": sorted(self._notices.warned & {"small"}),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Keep a checkpoint's state for the next :meth:`start`, or with ``None`` drop it."""
        self._restored = state and cpu_copy(state)
