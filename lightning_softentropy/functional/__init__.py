"""The estimator and the measures, as pure functions."""

from .assignments import soft_assign
from .calibration import calibrated_scale
from .entropy import soft_entropy
from .labels import ngram_labels
from .points import sample_points
from .structure import information_structure

__all__ = [
    "calibrated_scale",
    "information_structure",
    "ngram_labels",
    "sample_points",
    "soft_assign",
    "soft_entropy",
]
