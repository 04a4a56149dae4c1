"""Batches of any type: mappings, tuples, dataclasses, objects and bare tensors."""

import copy
import dataclasses
import hashlib
import io
from collections.abc import Callable, Mapping
from enum import Enum
from types import MemberDescriptorType, ModuleType
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from ..functional.numerics import to_device

Key = str | int
Origin = Literal["validation", "training"]
_INPUT_KEYS = ("input_ids", "token_ids", "tokens", "ids", "idx", "src", "x", "inputs", "input", "pixel_values")


@dataclasses.dataclass(frozen=True)
class Batch:
    """A copy of a user's batch, kept on the CPU, with what its step must be told."""

    content: Any
    origin: Origin = "validation"
    loader: int | None = None  # its loader's index, if there are several
    on_host: tuple[int, ...] = ()  # which of its tensors the step gets on the CPU, whatever the model's device

    @classmethod
    def as_seen(cls, content: Any, origin: Origin, loader: int | None = None) -> Self:
        """Copy a batch whose tensors are where the step wants them."""
        on_host = tuple(index for index, tensor in enumerate(tensors(content)) if tensor.device.type == "cpu")
        return cls(cpu_copy(content), origin, loader, on_host)

    def on(self, device: torch.device) -> Any:
        """Return a copy for a step, which may write to it."""
        devices = (torch.device("cpu") if i in self.on_host else device for i in range(len(tensors(self.content))))
        return map_tensors(lambda tensor: to_device(tensor.clone(), next(devices)), self.content)

    def rows(self, rows: slice, size: int, axis: int) -> Self:
        """Keep some of ``size`` sequences, which lie along ``axis`` wherever a tensor has them there."""

        def cut(leaf: Any) -> Any:
            if isinstance(leaf, Tensor | np.ndarray) and axis and leaf.shape[1:2] == (size,):
                return leaf[:, rows]
            shape = (len(leaf),) if isinstance(leaf, list | tuple) else getattr(leaf, "shape", ())
            return leaf[rows] if shape[:1] == (size,) else leaf

        return dataclasses.replace(self, content=cpu_copy(map_leaves(cut, self.content)))


def map_leaves(fn: Callable[[Any], Any], batch: Any) -> Any:
    """Rebuild a batch, with its own types, around ``fn(leaf)``. A list of strings or numbers is one leaf."""
    if isinstance(batch, Tensor | np.ndarray | Enum | ModuleType) or callable(batch):
        return fn(batch)
    if isinstance(batch, tuple | list):
        if all(isinstance(item, str | int | float) for item in batch):
            return fn(batch)
        items = [map_leaves(fn, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, dict):
        mapping = copy.copy(batch)
        for key, value in batch.items():
            mapping[key] = map_leaves(fn, value)
        return mapping
    if not (attributes := _attributes(batch)):
        return fn(batch)
    rebuilt = copy.copy(batch)
    for name, value in attributes.items():
        object.__setattr__(rebuilt, name, map_leaves(fn, value))  # a dataclass may be frozen
    return rebuilt


def slot_names(cls: type) -> list[str]:
    """Return the attributes that a class keeps in slots."""
    members = [item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _attributes(batch: Any) -> dict[str, Any]:
    slots = {name: getattr(batch, name) for name in slot_names(type(batch)) if hasattr(batch, name)}
    return slots | getattr(batch, "__dict__", {})


def map_tensors(fn: Callable[[Tensor], Any], batch: Any) -> Any:
    """Rebuild a batch around ``fn(tensor)``. Its lists and arrays are copied."""
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else copy.copy(leaf), batch)


def tensors(batch: Any) -> list[Tensor]:
    """Return a batch's tensors, in a fixed order."""
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(note, batch)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def cpu_copy(batch: Any) -> Any:
    """Copy a batch, so that later changes to either do not reach the other."""
    return map_tensors(lambda t: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format), batch)


def to_bytes(value: Any) -> bytes:
    """Serialise something for another of our own processes. Plain pickle cannot load tensors of uint16."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def from_bytes(data: bytes) -> Any:
    """Undo :func:`to_bytes`."""
    return torch.load(io.BytesIO(data), weights_only=False)


def fingerprint(batch: Any) -> str:
    """Return a digest of the tensors in anything that is on the CPU."""
    digest = hashlib.blake2b(digest_size=16)
    for tensor in tensors(batch):
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fields(batch: Any) -> dict[Key, Any]:
    """Return a batch's parts by key or index. A mapping at the start of a tuple lends its keys."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list):
        parts: dict[Key, Any] = dict(batch[0]) if batch and isinstance(batch[0], Mapping) else {}
        parts.update(enumerate(batch))
        return parts
    parts = {} if isinstance(batch, Tensor) else dict(_attributes(batch).items())
    return parts or {0: batch}


def input_key(parts: Mapping[Key, Any], preferred: str | None = None) -> Key | None:
    """Return which field is the model's input, if any can be."""
    keys = [key for key, value in parts.items() if isinstance(value, Tensor) and value.ndim >= 2]
    for key in (preferred, *_INPUT_KEYS, "inputs_embeds", 0):
        if key in keys:
            return key
    others = [key for key in keys if not any(word in str(key) for word in ("label", "mask", "target", "_ids"))]
    return others[0] if len(others) == 1 else None


def main_input(batch: Any) -> Any:
    """Return the field that :func:`input_key` names, or None."""
    parts = fields(batch)
    return parts.get(input_key(parts))  # type: ignore[arg-type]


def is_integer(value: Any) -> bool:
    """Whether a value is a tensor that can hold token ids."""
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


class Fields(dict):
    """A mapping whose fields are attributes too, as the functions that users give may expect."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Fields, (dict(self),)  # which a safe load can rebuild

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The batch has no field {name!r}, only {list(self)}.")
        return self[name]


def for_user(batch: Any) -> Any:
    """Let a user's function read the fields of a dict or a dataclass both by key and as attributes."""
    if type(batch) is dict or (dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping)):
        return Fields(fields(batch))
    return batch


def describe(batch: Any) -> str:
    """Say what a batch holds, for error messages."""
    shapes = {key: tuple(v.shape) if isinstance(v, Tensor) else type(v).__name__ for key, v in fields(batch).items()}
    return str(shapes)
