"""Write values, pictures and text to a trainer's loggers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from ..analysis.report import Report
from ..capture.internals import write_summary
from ..capture.sharding import patched

_HEADLINES = ("entropy", "variation", "regularity", "disentanglement", "share", "optimality")
_DATA_CLASSES = {"scalars": "DATA_CLASS_SCALAR", "text": "DATA_CLASS_TENSOR", "images": "DATA_CLASS_BLOB_SEQUENCE"}
Describe = Callable[[str], str]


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


@dataclass
class Sink:
    """Somewhere to log to."""

    scalars: Callable[[Mapping[str, float], int], Any]
    picture: Callable[[str, np.ndarray, int], Any] | None = None  # of a logger other than TensorBoard's
    writer: Any = None  # TensorBoard's
    folder: str | None = None

    @classmethod
    def of_writer(cls, writer: Any) -> Self:
        """Log through a SummaryWriter."""

        def scalars(values: Mapping[str, float], step: int) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        return cls(scalars, writer=writer, folder=str(writer.get_logdir()))

    @classmethod
    def of_logger(cls, logger: Any) -> Self:
        """Log through a Lightning or Fabric logger, told by its name since ``isinstance`` fails across the packages."""
        kinds = {base.__name__ for base in type(logger).__mro__}
        folder = getattr(logger, "log_dir", None)
        sink = cls(lambda values, step: logger.log_metrics(dict(values), step=step))
        sink.folder = folder if isinstance(folder, str) else None
        if "TensorBoardLogger" in kinds:
            sink.writer = logger.experiment
        elif "WandbLogger" in kinds:
            sink.picture = lambda name, image, step: logger.log_image(name, [image], step)
        elif "MLFlowLogger" in kinds:
            sink.picture = lambda name, image, step: logger.experiment.log_image(
                logger.run_id, image, artifact_file=f"{name}/step_{step:09d}.png"
            )
        return sink

    @property
    def shows_pictures(self) -> bool:
        return self.picture is not None or self.writer is not None

    def log(self, values: Mapping[str, float], step: int, describe: Describe | None) -> None:
        """Write scalars. TensorBoard takes a tag's description from its first value."""
        if self.writer is None or describe is None:
            self.scalars(values, step)
            return
        with patched(self.writer, "add_scalar", partial(self._described_scalar, describe)):
            self.scalars(values, step)

    def _described_scalar(self, describe: Describe, name: str, value: float, step: int) -> None:
        from torch.utils.tensorboard import summary

        self._write(summary.scalar(name, value), "scalars", describe(name), step)

    def show(self, name: str, image: np.ndarray, step: int, description: str) -> None:
        """Write a ``(height, width, 3)`` picture."""
        if self.picture is not None:
            self.picture(name, image, step)
        elif self.writer is not None:
            from torch.utils.tensorboard import summary

            self._write(summary.image(name, image, dataformats="HWC"), "images", description, step)

    def say(self, name: str, text: str, step: int, description: str) -> None:
        """Write to TensorBoard's Text tab."""
        if self.writer is not None:
            from torch.utils.tensorboard import summary

            self._write(summary.text(name, text), "text", description, step)

    def _write(self, summary: Any, plugin: str, description: str, step: int) -> None:
        metadata = summary.value[0].metadata
        metadata.plugin_data.plugin_name, metadata.summary_description = plugin, description
        metadata.data_class = _DATA_CLASSES[plugin]  # without one, TensorBoard's default loader drops the description
        write_summary(self.writer, summary, step)
