"""See and regularise the information structure of a model's representations while it trains."""

from . import functional
from .callbacks.monitor import StructureMonitor
from .callbacks.regularizer import EntropyRegularizer
from .losses import SoftEntropyLoss
from .metrics import Disentanglement, InformationStructure, Regularity, SoftEntropy, Variation
from .probing.analysis import analyze
from .probing.report import Report

__all__ = [
    "Disentanglement",
    "EntropyRegularizer",
    "InformationStructure",
    "Regularity",
    "Report",
    "SoftEntropy",
    "SoftEntropyLoss",
    "StructureMonitor",
    "Variation",
    "analyze",
    "functional",
]
