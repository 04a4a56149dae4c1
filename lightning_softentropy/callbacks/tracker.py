"""The monitor's work, for any trainer: when to measure, what to log, and how to carry on after a failure."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..probing.batches import cpu_copy, fingerprint
from ..probing.host import Host, out_of_memory
from ..probing.options import Settings
from ..probing.report import Report
from ..reporting.dashboard import Dashboard
from ..reporting.history import History
from ..reporting.loggers import Resumed, Sink, tagged
from .keeper import ProbeKeeper

_log = logging.getLogger("lightning.pytorch.softentropy")

COLLAPSED = 0.005  # a layer whose spread is below this has collapsed; see docs/monitor.md


class Tracker:
    """Follows one run. Every rank makes the same calls, and ends up with the same values."""

    def __init__(self, settings: Settings, probe: Any, num_tokens: int, interval: int, prefix: str) -> None:
        if not all(isinstance(number, int) and number > 0 for number in (num_tokens, interval)):
            raise ValueError(
                f"num_tokens and every_n_train_steps must be positive integers: {num_tokens} and {interval}."
            )
        self.settings = settings
        self.interval = interval
        self.prefix = prefix
        self.keeper = ProbeKeeper(settings, probe, num_tokens)
        self.values: dict[str, float] = {}  # the latest, by tag
        self.first: Report | None = None
        self.last: Report | None = None
        self.history = History()
        self.running = False
        self._warned: set[str] = set()
        self._restored: dict[str, Any] | None = None
        self._measured: int | None = None  # the last step that was tried
        self._strict = True  # until training starts, a failure is a mistake in the set-up
        self._dashboard = Dashboard(prefix, [])
        self._logged: tuple[int, dict[str, float]] | None = None  # by the run that this one was forked from

    def fork(self, same_loggers: bool) -> "Tracker":
        """Return a tracker for one evaluation, which leaves this run's probe, history and last point as they are."""
        fork = Tracker(self.settings, None, self.keeper.num_tokens, self.interval, self.prefix)
        fork.keeper.given, fork.keeper.taken_from_given = self.keeper.given, self.keeper.taken_from_given
        fork._logged = (self.history.steps[-1], self.values) if same_loggers and self.history.steps else None
        return fork

    def start(
        self, host: Host, step: int, sinks: list[Sink], validation: Callable[[], Any], prepare: Callable[[Any], Any]
    ) -> None:
        """Begin or resume a run, and measure if the probe is at hand."""
        state, self._restored = self._restored, None
        if state is not None and state["settings"] != self._description() and state["history"]["steps"]:
            self._warn(host, "settings", "Its options differ from the checkpoint's, so its curves start afresh.")
            state = None
        if state is not None:
            self.history, self._warned = History(**state["history"]), set(state["warned"])
            self.keeper.restore(state["probe"], state["fingerprint"])
        elif not step or self.history.steps[-1:] != [step]:  # anything but more training of the same model
            self.history, self._warned, self.first, self.last, self.values = History(), set(), None, None, {}
            self.keeper.restore(None, None)
        self.keeper.open(host, validation, prepare)
        self._dashboard = Dashboard(self.prefix, sinks, pictures=self._logged is None)
        self.running, self._strict, self._measured = True, True, None
        if steps := self.history.steps:
            logged = max((index for index, earlier in enumerate(steps) if self.due(earlier)), default=0)
            with self._harmless("Logging", strict=False):
                self._dashboard.resume(Resumed(step, float(self.history.curve("entropy")[logged]), steps[logged]))
        # The run that wrote the checkpoint has logged this step already, if it was due or its last.
        stored = self.keeper.batches is not None
        self.measure(step, log=not self.history.steps)
        if host.rank == 0 and self.keeper.collecting:
            _log.info(f"StructureMonitor starts once {self.keeper.num_tokens:,} tokens have passed, or give it probe=.")
        elif host.rank == 0 and stored and self.keeper.given is not None:
            _log.info("StructureMonitor continues on the run's earlier probe. Another prefix= starts new curves.")

    def draw(self) -> None:
        """Bring the pictures up to date."""
        with self._harmless("Drawing", strict=False):
            self._dashboard.draw(self.history, force=True)

    def stop(self) -> None:
        """Draw, and let go of the model and the loggers. It involves no other rank."""
        if self.running:
            self.draw()
        self.running = False
        self.keeper.close()
        self._dashboard = Dashboard(self.prefix, [])

    def due(self, step: int) -> bool:
        """Whether a step is 0, a power of two below the interval, or a multiple of the interval."""
        return step % self.interval == 0 or (step < self.interval and step & (step - 1) == 0)

    def offer(self, batch: Any) -> None:
        """Show a batch that is about to be used, while the keeper is collecting. It involves no other rank."""
        with self._harmless("Reading a batch", self._strict), torch.inference_mode(False):
            self.keeper.offer(batch)

    def before_batch(self, batch: Any, step: int) -> None:
        """Collect a training batch if the probe is to be made of those, and measure once there are enough."""
        if self.keeper.collecting:
            self.offer(batch)
            with self._harmless(f"The measurement at step {step}", self._strict):
                self.keeper.settle(force=False)
            if self.due(step):
                self.measure(step)
        self._strict = False

    def measure(self, step: int, force: bool = False, log: bool = True) -> None:
        """Measure, once a step. While batches are being collected, only ``force`` makes do with those that came."""
        if step == self._measured or (self.keeper.collecting and not force):
            return
        report = None
        with self._harmless(f"The measurement at step {step}", self._strict), torch.inference_mode(False):
            if self.keeper.collecting:
                self.keeper.settle(force=True)
            expected = self.keeper.fingerprint
            if measurement := self.keeper.measurement():
                self._measured = step
                if expected not in (None, self.keeper.fingerprint):
                    self._warn(self.keeper.host, "probe", "Its probe is not the checkpoint's, so its curves may jump.")
                report = measurement()
        if report is not None:
            self._record(step, report, log)

    def _record(self, step: int, report: Report, log: bool) -> None:
        self.first, self.last = self.first or report, report
        self.history.add(step, report)
        several_draws = self.settings.num_draws > 1 and self.settings.views()[""].points is None
        self.values = tagged(self.prefix, report, with_errors=several_draws)
        for name, layer, spread in zip(report.layer_names, report.layers, report.spreads, strict=True):
            if spread < COLLAPSED:
                self._warn(
                    self.keeper.host,
                    "collapse",
                    f"Layer {name} has collapsed at step {step}: its vectors all point the same way (entropy "
                    f"{abs(layer['entropy']):.3f}). A lower learning rate or a longer warm-up may prevent it.",
                )
        if log and (step, self.values) != self._logged:
            with self._harmless("Logging", strict=False):
                self._dashboard.log(self.values, step)
                self._dashboard.draw(self.history)

    @contextmanager
    def _harmless(self, what: str, strict: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if strict and not out_of_memory(error):
                raise
            message = (
                f"{what} was skipped, and training goes on. Later skips are silent. {type(error).__name__}: {error}"
            )
            self._warn(self.keeper.host, "logging" if what in ("Logging", "Drawing") else "measuring", message)

    def _warn(self, host: Host, kind: str, message: str) -> None:
        if kind not in self._warned and host.rank == 0:
            warnings.warn(f"StructureMonitor ({self.prefix}): {message}", stacklevel=2)
        self._warned.add(kind)

    def _description(self) -> str:
        """Return the options that the values depend on."""
        s = self.settings
        scale = s.scale if isinstance(s.scale, str) else float(s.scale)
        points = None if s.points is None else fingerprint([s.points.detach().cpu()])
        layers = s.layers if s.layers is None or isinstance(s.layers, int | str) else list(s.layers)
        estimator = (s.num_points, scale, s.subspace_dim, s.seed, points, s.num_draws, s.min_count)
        return repr(
            (list(s.label_sources()), s.context, self.keeper.num_tokens, s.submodule, s.decoder, layers, *estimator)
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as tensors and plain values."""
        return self._restored or {
            "settings": self._description(),
            "probe": self.keeper.stored,
            "fingerprint": self.keeper.fingerprint,
            "history": self.history.state_dict(),
            "warned": sorted(self._warned & {"collapse"}),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Keep a checkpoint's state for the next :meth:`start`, or with ``None`` drop it."""
        self._restored = state and cpu_copy(state)
