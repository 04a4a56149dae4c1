"""The options that a run's values depend on, in the form in which checkpoints and logs hold them."""

import ast
from typing import Any, NamedTuple

from ..analysis.options import Settings
from ..capture.batches import fingerprint


class RunOptions(NamedTuple):
    """Runs whose options differ have values that cannot be compared. The fields' order is part of the stored text."""

    labels: list[str]
    context: str
    num_tokens: int
    submodule: str | None
    decoder: bool
    layers: Any
    num_points: int
    scale: float | str | None
    subspace_dim: int | None
    seed: int
    points: str | None  # their fingerprint
    num_draws: int
    min_count: int

    @classmethod
    def of(cls, settings: Settings, num_tokens: int, format_1: bool = False) -> "RunOptions":
        """Describe a monitor. In format 1 the scale's default was a number."""
        scale, layers = settings.plugin_scale if format_1 else settings.scale, settings.layers
        return cls(
            labels=list(settings.label_sources()),
            context=settings.context,
            num_tokens=num_tokens,
            submodule=settings.submodule,
            decoder=settings.decoder,
            layers=layers if layers is None or isinstance(layers, int | str) else list(layers),
            num_points=settings.num_points,
            scale=scale if scale is None or isinstance(scale, str) else float(scale),
            subspace_dim=settings.subspace_dim,
            seed=settings.seed,
            points=None if settings.points is None else fingerprint([settings.points.detach().cpu()]),
            num_draws=settings.num_draws,
            min_count=settings.min_count,
        )

    def to_text(self) -> str:
        return repr(tuple(self))

    @classmethod
    def from_text(cls, text: str) -> "RunOptions":
        return cls(*ast.literal_eval(text.replace("inf,", "1e999,")))  # an infinite scale has no literal
