"""Batches of any shape: mappings, tuples, dataclasses and bare tensors."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

Key = str | int
PADDING_KEYS = ("src_key_padding_mask", "key_padding_mask")  # torch's own: (batch, seq), and True means padding
_INPUT_KEYS = ("input_ids", "token_ids", "tokens", "ids", "idx", "src", "x", "inputs", "input", "pixel_values")


class _Attributes(dict):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The batch has no field {name!r}, only {list(self)}.")
        return self[name]


def for_user(batch: Any) -> Any:
    """Let a user's function read a mapping's fields as attributes too, as it could before the batch was copied."""
    return _Attributes(batch) if isinstance(batch, dict) else batch


def map_leaves(fn: Callable[[Any, Any], Any], batch: Any, key: Any = None) -> Any:
    """Rebuild a batch around ``fn(leaf, its key)``, with mappings as dicts. A list of strings or numbers is a leaf."""
    batch = _unpacked(batch)
    if isinstance(batch, Mapping):
        return {name: map_leaves(fn, value, name) for name, value in batch.items()}
    if isinstance(batch, tuple | list) and not all(isinstance(item, str | int | float) for item in batch):
        return _like(batch, [map_leaves(fn, item) for item in batch])
    return fn(batch, key)


def map_tensors(fn: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Rebuild a batch around ``fn(tensor)``."""
    return map_leaves(lambda leaf, _: fn(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def cpu_copy(batch: Any) -> Any:
    """Copy a batch, so that later changes to either do not reach the other."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), batch)


def fingerprint(batches: list[Any]) -> str:
    """Return a digest of the tensors in some batches that are on the CPU."""
    digest = hashlib.blake2b(digest_size=16)

    def add(tensor: Tensor) -> Tensor:
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
        return tensor

    map_tensors(add, batches)
    return digest.hexdigest()


def fields(batch: Any) -> dict[Key, Any]:
    """Return a batch's parts by key or index. A mapping at the start of a tuple lends its keys."""
    batch = _unpacked(batch)
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list):
        return {**(batch[0] if batch and isinstance(batch[0], Mapping) else {}), **dict(enumerate(batch))}
    return {0: batch}


def with_field(batch: Any, key: Key, value: Any) -> Any:
    """Return the batch with one of its ``fields`` replaced."""
    if isinstance(batch, Mapping):
        return {**batch, key: value}
    if isinstance(batch, tuple | list):
        index, item = (key, value) if isinstance(key, int) else (0, with_field(batch[0], key, value))
        return _like(batch, [*batch[:index], item, *batch[index + 1 :]])
    return value


def input_key(parts: Mapping[Key, Any], preferred: str | None = None) -> Key | None:
    """Return which field is the model's input, if any can be."""
    tensors = [key for key, value in parts.items() if isinstance(value, Tensor) and value.ndim >= 2]
    known = [key for key in (preferred, *_INPUT_KEYS, "inputs_embeds", 0) if key is not None and key in tensors]
    others = [key for key in tensors if not any(word in str(key) for word in ("label", "mask", "target", "_ids"))]
    return known[0] if known else others[0] if len(others) == 1 else None


def is_tokens(tensor: Any) -> bool:
    """Whether a tensor can be token ids."""
    return (
        isinstance(tensor, Tensor)
        and tensor.ndim == 2
        and not tensor.is_floating_point()
        and tensor.dtype != torch.bool
    )


def targets(parts: Mapping[Key, Any], key: Key) -> Tensor | None:
    """Return the batch's training targets, if it has one for each token."""
    named = [name for name in parts if isinstance(name, str) and ("label" in name or "target" in name)]
    names: list[Key] = ["labels", *named, "y", *sorted((k for k in parts if isinstance(k, int)), reverse=True)]
    candidates = (parts.get(name) for name in names if name != key)
    return next((t for t in candidates if t is not None and is_tokens(t) and t.shape == parts[key].shape), None)


def batch_first(parts: dict[Key, Any], key: Key, time_first: bool) -> dict[Key, Any]:
    """Turn the ids, and the fields of their shape, to ``(batch, seq)``."""
    turned = [
        n for n, t in parts.items() if isinstance(t, Tensor) and t.shape == parts[key].shape and n not in PADDING_KEYS
    ]
    return parts | {name: parts[name].T for name in turned if time_first}


def take_rows(batch: Any, rows: slice, size: int, axis: int = 0) -> Any:
    """Keep some of a batch's ``size`` sequences. They lie along ``axis`` wherever a tensor has them there."""

    def take(leaf: Any, key: Any) -> Any:
        if isinstance(leaf, Tensor) and axis and key not in PADDING_KEYS and leaf.ndim > 1 and leaf.shape[1] == size:
            return leaf[:, rows].contiguous()
        sized = isinstance(leaf, list | tuple) or (isinstance(leaf, Tensor | np.ndarray) and leaf.ndim > 0)
        return leaf[rows] if sized and len(leaf) == size else leaf

    return batch if rows == slice(0, size) else map_leaves(take, batch)


def describe(batch: Any) -> str:
    """Say what a batch holds, for error messages."""
    shapes = {key: tuple(v.shape) if isinstance(v, Tensor) else type(v).__name__ for key, v in fields(batch).items()}
    return str(shapes)


def _unpacked(batch: Any) -> Any:
    if dataclasses.is_dataclass(batch) and not isinstance(batch, Mapping | type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return batch


def _like(batch: Any, items: list[Any]) -> Any:
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
