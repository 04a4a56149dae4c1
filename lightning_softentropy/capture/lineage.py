"""Follow, through every operation of a traced step, what each tensor was computed from."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .hooks import leaves
from .internals import storage_of
from .layout import Site

# Operations that multiply by a matrix, or attend. The result continues the first operand, and only reads the rest.
MIXING = frozenset(
    "linear matmul __matmul__ __rmatmul__ mm addmm bmm baddbmm einsum tensordot conv1d cdist "  # noqa: SIM905
    "scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu".split()
)
# Operations that give the vectors of their first operand again, or some of them.
KEEPING = frozenset(
    "to type type_as float half bfloat16 double contiguous clone reshape flatten __getitem__".split()  # noqa: SIM905
)


class Seen(NamedTuple):
    """A tensor that was seen in a traced step."""

    site: Site
    shape: torch.Size
    lookups: frozenset[int] = frozenset()


@dataclass
class State:
    """One vector for each position, from the blocks or after them, with the places where it can be hooked."""

    source: Seen  # the block or the function that made it
    handovers: list[Seen] = field(default_factory=list)  # the modules outside the blocks that gave or took it
    behind: "State | None" = None  # if a linear layer outside the blocks has led to it, what the first such read
    norm: Any = None  # a module that only some of its positions have been through


class Descent(NamedTuple):
    """What a tensor was computed from."""

    lookups: frozenset[int] = frozenset()  # which embedding lookups
    state: State | None = None  # the latest, if it has been through a block


class Lineage:
    """Each tensor's descent. It is kept by memory, which views share, and keeps no tensor alive."""

    def __init__(self) -> None:
        self._known: dict[Any, Descent] = {}
        self._wrapped: list[Tensor] = []  # tensors without memory of their own, whose ids must not be reused

    def _key(self, tensor: Tensor) -> Any:
        storage = storage_of(tensor)
        if storage is None:
            self._wrapped.append(tensor)
            return id(tensor)
        return StorageWeakRef(storage)

    def __getitem__(self, tensor: Tensor) -> Descent:
        return self._known.get(self._key(tensor), Descent())

    def __setitem__(self, tensor: Tensor, descent: Descent) -> None:
        self._known[self._key(tensor)] = descent

    def state_among(self, values: Any) -> State | None:
        """Return the state that the first of some values to have been through a block comes from."""
        return next(filter(None, (self[tensor].state for tensor in leaves(values).values())), None)

    def follow(self, name: str, operands: list[Tensor], result: Any) -> list[Tensor]:
        """Pass an operation's descent on to its results, and return those that hold new values."""
        descents = [descent for tensor in operands if (descent := self[tensor]) != Descent()]
        if name in KEEPING:
            descents = [self[tensor] for tensor in operands[:1]]
        if name in MIXING:
            descents = descents[:1]
        if not descents:
            return []
        lookups = frozenset().union(*(descent.lookups for descent in descents))
        state = next(filter(None, (descent.state for descent in descents)), None)
        in_place = name.startswith("__i") or name == "__setitem__" or (name.endswith("_") and name[0] != "_")
        read = set() if in_place else {self._key(tensor) for tensor in operands}
        outputs = leaves(operands[0] if in_place else result).values()
        written = [tensor for tensor in outputs if tensor.is_floating_point() and self._key(tensor) not in read]
        for tensor in written:
            self[tensor] = Descent(lookups, state)
        return [] if name in KEEPING else written
