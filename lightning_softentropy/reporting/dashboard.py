"""Keep a run's dashboards up to date."""

import time

from ..analysis.report import Report
from ..functional.labels import input_ngrams
from ..tracking import jobs
from ..tracking.history import History
from .loggers import Sink, tagged

DRAWING_SHARE = 0.003  # of the run's time


class Dashboard:
    """Writes every measurement's values, and redraws the pictures as often as a small share of the time allows."""

    def __init__(self, prefix: str, sinks: list[Sink], pictures: bool = True) -> None:
        self.prefix = prefix
        self.sinks = sinks
        self._canvases = [sink.picture for sink in sinks if sink.picture is not None and pictures]
        self._next_drawing = 0.0
        self._drawn: int | None = None

    def announce(self, job: jobs.Job) -> None:
        """Say which run this job starts or continues, by which ``softentropy curves`` joins jobs."""
        for sink in self.sinks:
            if sink.writer is not None:
                sink.writer.add_text(f"{self.prefix}/{jobs.TAG}", job.to_json(), job.step)

    def log(self, report: Report, step: int) -> None:
        """Write a measurement's values."""
        values = tagged(self.prefix, report)
        for sink in self.sinks:
            sink.scalars(values, step)
            sink.add_charts(values)

    def draw(self, history: History, force: bool = False) -> None:
        """Draw the whole history, unless that was done too recently. A later picture shows all that an earlier did."""
        start = time.monotonic()
        if not self._canvases or not history.steps or history.steps[-1] == self._drawn:
            return
        if start < self._next_drawing and not force:
            return
        from . import figures

        pictures = {"layers": figures.heat_maps}
        if input_ngrams(history.label_sets):
            pictures["shares"] = figures.stacked_shares
        if figures.paired_orders(history.label_sets):
            pictures["information_plane"] = figures.information_path
        for name, draw in pictures.items():
            image = figures.pixels(draw(history))
            for write in self._canvases:
                write(f"{self.prefix}/{name}", image, history.steps[-1])
        self._drawn = history.steps[-1]
        self._next_drawing = start + (time.monotonic() - start) / DRAWING_SHARE
