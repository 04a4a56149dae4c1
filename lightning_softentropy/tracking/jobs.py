"""Which run a job belongs to. A job is one start of a trainer, and a resumed run has several."""

import json
import time
import uuid
from dataclasses import asdict, dataclass, field
from typing import Self

from ..analysis.report import DEFINITION

TAG = "run"  # of the note in event files


def new_id() -> str:
    """Return an id that no seed repeats."""
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Job:
    """One start of a trainer."""

    step: int  # at which it starts
    run: str = field(default_factory=new_id)
    id: str = field(default_factory=new_id)
    definition: int = DEFINITION  # of the plain keys that it logs
    parent: str | None = None  # the job that wrote its checkpoint
    # A parent of format 1 has no id, and is known by a point that it logged: its step and entropy.
    parent_point: tuple[int, float] | None = None
    started: float = field(default_factory=time.time)
    options: str | None = None  # those that the values depend on
    probe: str | None = None  # its fingerprint
    widths: list[int] | None = None  # of the layers

    def to_json(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value is not None})

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))
