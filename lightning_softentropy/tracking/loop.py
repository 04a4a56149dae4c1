"""What a trainer lends to the tracker for a run."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..analysis.report import Report
from ..capture.batches import Batch, Origin
from ..capture.runtime import Runtime, Step
from .findings import Finding
from .history import History
from .jobs import Job


class Display(Protocol):
    """Where a run is shown."""

    def announce(self, job: Job) -> None: ...

    def log(self, report: Report, step: int) -> None: ...

    def keep(self, history: History, job: Job) -> None: ...

    def tell(self, finding: Finding, step: int) -> None: ...

    def draw(self, history: History, findings: Sequence[Finding], force: bool = False) -> None: ...


@dataclass
class Loop:
    """A training loop, as far as the tracker needs it.

    Attributes:
        steps: Returns the user's own steps that may take a kind of batch, the likeliest first.
        data: A context, entered on every rank, that gives the loaders to read a probe from (or None) and their kind.
        prepare: Does to a loader's batch what the trainer would before a step.
        folders: Where the probe's file may be. It is written to the first.
        keeps_state: Whether the tracker's state is kept there too, for a loop whose checkpoints may not hold it.
    """

    runtime: Runtime
    display: Display
    steps: Callable[[Origin], list[Step]] = lambda _: []
    data: Callable[[], AbstractContextManager[tuple[Any, Origin]]] = lambda: nullcontext((None, "validation"))
    prepare: Callable[[Batch], Batch] = lambda batch: batch
    optimizers: Callable[[], Iterable[Any]] = list
    folders: list[str] = field(default_factory=list)
    keeps_state: bool = False
