"""See and regularise the information structure of a model's representations while it trains."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import functional
    from .analysis.analyze import analyze
    from .analysis.report import Report
    from .callbacks.monitor import StructureMonitor
    from .callbacks.regularizer import EntropyRegularizer
    from .losses import SoftEntropyLoss
    from .metrics import Disentanglement, FixedTextStructure, InformationStructure, Regularity, SoftEntropy, Variation
    from .tracking.findings import Finding

__version__ = "0.2.0"

__all__ = [
    "Disentanglement",
    "EntropyRegularizer",
    "Finding",
    "FixedTextStructure",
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
    "Finding": "tracking.findings",
    "SoftEntropyLoss": "losses",
    "analyze": "analysis.analyze",
    "Report": "analysis.report",
    "Disentanglement": "metrics",
    "FixedTextStructure": "metrics",
    "InformationStructure": "metrics",
    "Regularity": "metrics",
    "SoftEntropy": "metrics",
    "Variation": "metrics",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
