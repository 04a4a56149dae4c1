"""See and regularise the information structure of a model's representations while it trains."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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

# Names are imported on first use, so that the command line starts without waiting for torch and Lightning.
_HOMES = {
    "StructureMonitor": "callbacks.monitor",
    "EntropyRegularizer": "callbacks.regularizer",
    "SoftEntropyLoss": "losses",
    "analyze": "probing.analysis",
    "Report": "probing.report",
    **dict.fromkeys(["Disentanglement", "InformationStructure", "Regularity", "SoftEntropy", "Variation"], "metrics"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
