"""The processes that measure together."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from .batches import Batch, fingerprint, from_bytes, to_bytes

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process among the others. Every rank must make the same calls."""

    rank: int = 0
    size: int = 1
    share_work: bool = True  # False where ranks must see the same input, as in tensor parallelism

    def gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return one rank's value."""
        if self.size == 1:
            return value
        box = [to_bytes(value) if self.rank == source else b""]
        dist.broadcast_object_list(box, src=source)
        return from_bytes(box[0])

    def together(self, work: Callable[[], T]) -> T:
        """Do local work. If it raises on any rank, it raises on every rank, so that none waits for another."""
        try:
            result = work()
        except Exception as error:
            self.gather(f"Rank {self.rank} failed with {type(error).__name__}: {error}")
            raise
        for message in self.gather(""):
            if message:
                raise RuntimeError(message)
        return result

    def pooled(self, own: Iterable[Batch]) -> Iterator[Batch]:
        """Yield all ranks' batches on every rank, a rank at a time. Ranks that hold the same batch give it once."""
        stream = iter(own)
        if self.size == 1:
            yield from stream
            return
        while True:
            batch = self.together(lambda: next(stream, None))
            digests = self.gather(None if batch is None else fingerprint(batch.content))
            sources = [digests.index(digest) for digest in dict.fromkeys(digests) if digest is not None]
            if not sources:
                return
            for source in sources:
                shared = batch if len(set(digests)) == 1 else self.broadcast(batch, source)
                assert shared is not None
                yield shared
