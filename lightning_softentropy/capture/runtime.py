"""Run the user's step where their model lives, without any effect on training."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from .batches import Batch
from .isolation import evaluating, private_randomness, seed_randomness
from .ranks import Ranks
from .sharding import call_inside, fsdp2_modules, gathers_in_forward, is_wrapper, unwinding
from .snapshot import Snapshot

# A model may refer to objects of these packages, such as its Trainer, but their state is not the model's.
_NOT_THE_MODELS = (
    "accelerate",
    "deepspeed",
    "lightning",
    "logging",
    "pytorch_lightning",
    "torch.distributed",
    "torch.utils.data",
    "transformers.trainer",
    "transformers.training_args",
    "datasets",
)


class Enough(BaseException):
    """Leaves a step once all that is wanted of it has been seen. No ``except Exception`` can catch it."""


class OutOfStep(BaseException):
    """One rank left a forward pass whose collectives the others are still in. Only ending the job avoids a hang."""


def out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, on any kind of device or rank."""
    named = any(words in str(error) for words in ("out of memory", "can't allocate memory", "MemoryError"))
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


class Step(nn.Module):
    """A way to call the model on a batch. It is a module so that its result can be hooked like any layer's.

    Args:
        name: What to call it in an error.
        call: Takes the batch's content on its device, the batch, and its number in the probe.
        enters: For a call that is not the user's own step, the part of the model that it may call directly.
        returns_states: Whether its result may be the hidden states.
        time_first: What it assumes of the ids, if anything.
    """

    def __init__(
        self,
        name: str,
        call: Callable[[Any, Batch, int], Any],
        enters: nn.Module | None = None,
        returns_states: bool = False,
        time_first: bool | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.call = call
        self.enters = [] if enters is None else [enters]  # in a list, so that it is no child
        self.returns_states = returns_states
        self.time_first = time_first

    def forward(self, content: Any, batch: Batch, number: int) -> Any:
        return self.call(content, batch, number)


@dataclass
class Runtime:
    """A module in its framework."""

    root: nn.Module
    device: torch.device
    ranks: Ranks = field(default_factory=Ranks)
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    wrapper: nn.Module | None = None  # FSDP1 or ZeRO-3 around the root
    beside: Callable[[], list[Any]] = list  # returns other state that a step or a batch's hooks may change
    has_collectives: bool = False  # whether the model's forward pass was seen to involve other ranks

    @classmethod
    def of(cls, root: nn.Module, outer: Any, device: torch.device, ranks: Ranks, precision: Any) -> Self:
        """Describe a module that a strategy may have wrapped in ``outer``. The root may be that wrapper itself."""
        while is_wrapper(root) or isinstance(root, nn.parallel.DistributedDataParallel):
            outer, root = root, root.module  # type: ignore[assignment]
        return cls(root, device, ranks, precision, outer if gathers_in_forward(outer) else None)

    @property
    def sharded(self) -> bool:
        return self.wrapper is not None or bool(fsdp2_modules(self.root))

    @contextmanager
    def isolated(self) -> Iterator[Snapshot]:
        """The context in which to :meth:`run`. It undoes whatever the steps did to the model and to global state."""
        if any(map(nn.parameter.is_lazy, self.root.parameters())):
            raise ValueError("The model has lazy parameters, which measuring would initialise. Call it once first.")
        with private_randomness(self.device, 0), evaluating(self.wrapper or self.root):
            if self.wrapper is not None:  # its first call casts buffers and gathers the root, which must stand
                call_inside(self.wrapper, lambda _: None, None)
            self._reshard()
            try:
                with snapshot_of([self.root, *self.beside()], self.sharded) as snapshot:
                    if not self.sharded:  # a train() of the user's may do more than set the mode
                        self.root.eval()
                    yield snapshot
            finally:
                self._reshard()

    def _reshard(self) -> None:
        for module in fsdp2_modules(self.root):
            module.reshard()

    def run(self, step: Step, batch: Batch, number: int, listening: AbstractContextManager[Any]) -> None:
        """Run a step inside ``listening``, until it ends or a hook raises :class:`Enough`."""

        def work(content: Any) -> None:
            with listening, self.precision():
                step(content, batch, number)

        seed_randomness(self.device, number)
        content = batch.on(self.device)
        # Parameters are gathered by the outermost sharded module, so a call to a part of it goes through its forward.
        holders = [m for m in fsdp2_modules(self.root) for part in step.enters if part in m.modules()]
        outer = self.wrapper or next((holder for holder in holders[:1] if holder not in step.enters), None)
        with suppress(Enough):
            if outer is not None:
                call_inside(outer, work, content)
            else:
                with unwinding(self.root) if self.sharded else nullcontext():
                    work(content)


def snapshot_of(roots: list[Any], sharded: bool = False) -> Snapshot:
    """Return a snapshot of a model and the like, without the frameworks' objects that it refers to."""
    return Snapshot(roots, _is_not_the_models, sharded)


def _is_not_the_models(thing: Any) -> bool:
    if isinstance(thing, nn.Module):
        return is_wrapper(thing)
    return any(str(base.__module__).startswith(_NOT_THE_MODELS) for base in type(thing).__mro__)


def ranks_of(rank: int, size: int, strategy: Any) -> Ranks:
    """Describe the processes of a Lightning or Fabric strategy."""
    mesh = getattr(strategy, "device_mesh", None)
    names = getattr(mesh, "mesh_dim_names", None) or ()
    tensor_parallel = mesh is not None and "tensor_parallel" in names and mesh["tensor_parallel"].size() > 1
    return Ranks(rank, size, share_work=not tensor_parallel)
