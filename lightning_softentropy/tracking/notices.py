"""What the monitor tells its user, and how it carries on after a failure."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..capture.runtime import out_of_memory

_log = logging.getLogger("lightning.pytorch.softentropy")


class Notices:
    """Gives each kind of warning once in a run, on the rank that ``speaks``."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.speaks = True
        self.warned: set[str] = set()

    def tell(self, message: str) -> None:
        if self.speaks:
            _log.info(message)

    def warn(self, kind: str, message: str) -> None:
        if kind not in self.warned and self.speaks:
            warnings.warn(f"StructureMonitor ({self.prefix}): {message}", stacklevel=2)
        self.warned.add(kind)

    @contextmanager
    def harmless(self, what: str, kind: str | None = None, strict: bool = False) -> Iterator[None]:
        """Turn a failure into a warning. If ``strict``, do so only when memory has run out."""
        try:
            yield
        except Exception as error:
            if strict and not out_of_memory(error):
                raise
            skipped = f"{what} was skipped, and training goes on. Later skips are silent."
            self.warn(kind or what, f"{skipped} {type(error).__name__}: {error}")
