"""Keep a run's dashboards up to date."""

import time
from collections.abc import Mapping

from ..functional.labels import input_ngrams
from .history import History
from .loggers import Resumed, Sink

DRAWING_SHARE = 0.003  # of the run's time


class Dashboard:
    """Writes every measurement's values, and redraws the pictures as often as a small share of the time allows."""

    def __init__(self, prefix: str, sinks: list[Sink], pictures: bool = True) -> None:
        self.prefix = prefix
        self.sinks = sinks
        self._canvases = [sink.picture for sink in sinks if sink.picture is not None and pictures]
        self._next_drawing = 0.0
        self._drawn: int | None = None

    def log(self, values: Mapping[str, float], step: int) -> None:
        """Write values by tag."""
        for sink in self.sinks:
            sink.scalars(values, step)
            sink.add_charts(values)

    def resume(self, resumed: Resumed) -> None:
        """Say which run this job continues, since a fresh one may start late too."""
        for sink in self.sinks:
            if sink.writer is not None:
                sink.writer.add_text(f"{self.prefix}/{Resumed.TAG}", str(resumed), resumed.step)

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
