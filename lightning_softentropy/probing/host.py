"""Where a measurement runs: the device, the precision and the other processes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


class OutOfStep(BaseException):
    """One rank left a sharded forward pass that the others are still in. Only ending the job avoids a hang."""


def out_of_memory(error: Exception) -> bool:
    """Whether an error says that memory ran out, on any kind of device or rank."""
    text = str(error)
    named = any(words in text for words in ("out of memory", "can't allocate memory", "MemoryError"))
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


@dataclass
class Host:
    """A module in its framework. Methods that involve other processes must be called on all of them."""

    root: nn.Module
    device: torch.device
    rank: int = 0
    world_size: int = 1
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    wrapper: nn.Module | None = None  # FSDP1 or DeepSpeed around the root, which gathers its parameters
    shares_work: bool = True  # False where ranks must see the same input, as in tensor parallelism

    @classmethod
    def of(
        cls,
        root: nn.Module,
        device: torch.device,
        rank: int,
        world_size: int,
        precision: Any,
        outer: Any,
        strategy: Any,
    ) -> "Host":
        """Describe a module that a framework's ``strategy`` may have wrapped in ``outer``."""
        gathers = {"FullyShardedDataParallel", "DeepSpeedEngine"} & {base.__name__ for base in type(outer).__mro__}
        mesh = getattr(strategy, "device_mesh", None)
        names = getattr(mesh, "mesh_dim_names", None) or ()
        tensor_parallel = mesh is not None and "tensor_parallel" in names and mesh["tensor_parallel"].size() > 1
        return cls(root, device, rank, world_size, precision, outer if gathers else None, not tensor_parallel)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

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

    def from_first(self, make: Callable[[], T]) -> T:
        """Return what ``make`` gives on rank 0."""
        box: list[Any] = [self.together(lambda: make() if self.rank == 0 else None)]
        if self.world_size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def add_up(self, tensor: Tensor) -> None:
        """Sum, in place, what each rank made of its share of the work."""
        if self.world_size > 1 and self.shares_work:
            dist.all_reduce(tensor)
