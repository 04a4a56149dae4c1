"""Keep a run's dashboards up to date."""

import html
import time
from collections.abc import Sequence
from functools import partial

from ..analysis.report import Report
from ..functional.labels import input_ngrams
from ..tracking import jobs
from ..tracking.findings import Finding
from ..tracking.history import History
from .descriptions import PICTURES, describe
from .history_file import HistoryFile
from .loggers import Sink, tagged

DRAWING_SHARE = 0.001  # of the run's time


class Dashboard:
    """Writes every measurement's values, and redraws the pictures as often as a small share of the time allows.

    Args:
        is_run: False for a single evaluation, which gets no history file.
        folder: For the history file, if no sink has a folder.
    """

    def __init__(
        self, prefix: str, sinks: list[Sink], pictures: bool = True, is_run: bool = True, folder: str | None = None
    ) -> None:
        self.prefix = prefix
        self.sinks = sinks
        self._canvases = [sink for sink in sinks if sink.shows_pictures and pictures]
        self._is_run = is_run
        self._folder = folder
        self._file: HistoryFile | None = None
        self._described = False
        self._next_drawing = 0.0
        self._drawn: tuple[int, int] | None = None

    def announce(self, job: jobs.Job) -> None:
        """Say which run this job starts or continues, by which the commands join jobs."""
        description = "Which run this is, for `softentropy curves` and `softentropy compare`."
        for sink in self.sinks:
            sink.say(f"{self.prefix}/{jobs.TAG}", job.to_json(), job.step, description)

    def log(self, report: Report, step: int) -> None:
        """Write a measurement's values."""
        for sink in self.sinks:
            sink.log(tagged(self.prefix, report), step, None if self._described else partial(describe, self.prefix))
        self._described = True

    def keep(self, history: History, job: jobs.Job) -> None:
        """Add the latest measurement to the history file."""
        if self._file is None and self._is_run:
            folders = [sink.folder for sink in self.sinks if sink.folder is not None]
            if folders or self._folder:
                self._file = HistoryFile(folders[0] if folders else f"{self._folder}/{job.run}", self.prefix)
        if self._file is not None:
            self._file.write(history, job)

    def tell(self, finding: Finding, step: int) -> None:
        """Write a finding that was made at ``step``."""
        heading = f"**{'Problem' if finding.is_problem else 'Milestone'}: `{finding.kind}`.**"
        text = html.escape(finding.message, quote=False).replace("_", "\\_")
        for sink in self.sinks:
            sink.say(f"{self.prefix}/findings/{finding.kind}", f"{heading} {text}", step, "What the monitor has seen.")

    def draw(self, history: History, findings: Sequence[Finding], force: bool = False) -> None:
        """Draw the whole history, unless that was done too recently. A later picture shows all that an earlier did."""
        start = time.monotonic()
        if not self._canvases or not history.steps or (history.steps[-1], len(findings)) == self._drawn:
            return
        if start < self._next_drawing and not force:
            return
        from . import figures, overview

        pictures = {"0_overview": overview.overview, "layers": figures.heat_maps}
        if input_ngrams(history.label_sets):
            pictures["shares"] = figures.stacked_shares
        if figures.paired_orders(history.label_sets):
            pictures["information_plane"] = figures.information_path
        for name, draw in pictures.items():
            image = figures.pixels(draw(history, findings))
            for sink in self._canvases:
                sink.show(f"{self.prefix}/{name}", image, history.steps[-1], PICTURES[name])
        self._drawn = (history.steps[-1], len(findings))
        self._next_drawing = start + (time.monotonic() - start) / DRAWING_SHARE
        for sink in self._canvases:
            if sink.writer is not None:
                sink.writer.flush()
