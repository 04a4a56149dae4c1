"""Write values, pictures and TensorBoard's layout to a trainer's loggers."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from ..analysis.report import Report

_HEADLINES = ("entropy", "variation", "regularity", "disentanglement", "share", "optimality")

# TensorBoard serves only a run's last layout, so each monitor writes the charts of those before it as well.
_layouts: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def tag(prefix: str, key: str) -> str:
    """Return a key's tag. The plug-in form and the subspace view are groups of their own."""
    group, _, rest = key.partition("/")
    return f"{prefix}_{group}/{rest}" if group in ("plugin", "subspace") else f"{prefix}/{key}"


def tagged(prefix: str, report: Report) -> dict[str, float]:
    """Return a report's summary by tag, with the standard errors of the headline values where there are any."""
    values = {tag(prefix, key): value for key, value in report.summary.items()}
    has_errors = not math.isnan(report.stderr["entropy"]) or math.isnan(report.summary["entropy"])
    for key, error in report.stderr.items():
        if has_errors and key.split("/")[0] in _HEADLINES:
            values[f"{prefix}_stderr/{key}"] = error
    return values


def layout(tags: Iterable[str]) -> dict[str, Any]:
    """Return Custom Scalars charts that show a measure's label sets together, with a section for each group."""
    sections: dict[str, Any] = {}
    for name in tags:
        if match := re.search(r"/(?:plugin/)?(disentanglement|share|regularity|variation|optimality|entropy$)", name):
            group = name[: match.start(1) - 1]
            if not group.endswith("_stderr"):
                lines = sections.setdefault(group, {}).setdefault(match[1], ["Multiline", []])[1]
                lines.append(f"^(.*-)?{re.escape(name)}$")  # a logger's own prefix ends in a dash
    return sections


@dataclass
class Sink:
    """Somewhere to log to."""

    scalars: Callable[[Mapping[str, float], int], Any]
    picture: Callable[[str, np.ndarray, int], Any] | None = None
    writer: Any = None  # TensorBoard's

    @classmethod
    def of_writer(cls, writer: Any) -> Self:
        """Log through a SummaryWriter."""
        return cls(
            lambda values, step: [writer.add_scalar(name, value, step) for name, value in values.items()],
            lambda name, image, step: writer.add_image(name, image, step, dataformats="HWC"),
            writer,
        )

    @classmethod
    def of_logger(cls, logger: Any) -> Self:
        """Log through a Lightning logger, told by its name since ``isinstance`` fails across the two packages."""
        kinds = {base.__name__ for base in type(logger).__mro__}
        sink = cls.of_writer(logger.experiment) if "TensorBoardLogger" in kinds else cls(logger.log_metrics)
        sink.scalars = lambda values, step: logger.log_metrics(dict(values), step=step)
        if "WandbLogger" in kinds:
            sink.picture = lambda name, image, step: logger.log_image(name, [image], step)
        elif "MLFlowLogger" in kinds:
            sink.picture = lambda name, image, step: logger.experiment.log_image(
                logger.run_id, image, artifact_file=f"{name}/step_{step:09d}.png"
            )
        return sink

    def add_charts(self, tags: Iterable[str]) -> None:
        """Add these tags' charts to TensorBoard's Custom Scalars."""
        if self.writer is not None:
            known = _layouts.setdefault(self.writer, {})
            if (merged := known | layout(tags)) != known:
                known.update(merged)
                self.writer.add_custom_scalars(merged)
