"""torchmetrics Metrics: state and syncing around the functions of :mod:`lightning_softentropy.functional`."""

from .entropy import SoftEntropy
from .fixed import FixedTextStructure
from .labelled import Disentanglement, InformationStructure, Regularity, Variation

__all__ = ["Disentanglement", "FixedTextStructure", "InformationStructure", "Regularity", "SoftEntropy", "Variation"]
