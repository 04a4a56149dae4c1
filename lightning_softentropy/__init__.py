"""See and regularise the information structure of a model's representations while it trains."""

from . import functional
from .losses import SoftEntropyLoss

__all__ = ["SoftEntropyLoss", "functional"]
