"""Read a user's data without taking, reordering or changing any batch of theirs."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from .loans import Loan

_END = object()


def as_batches(data: Any) -> Iterable[Any]:
    """Accept a single batch as well, since iterating it would give its rows, keys or fields."""
    if isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"Expected an iterable of batches, such as a DataLoader or a list, got {type(data).__name__}.")
    return [data] if isinstance(data, Tensor | Mapping) or _is_one_tuple(data) else data


def _is_one_tuple(data: Any) -> bool:
    """Whether a few tensors are the fields of one batch: a later one is a mask, targets or the sequences' labels."""
    if not isinstance(data, list | tuple) or not 1 < len(data) <= 4 or not all(isinstance(t, Tensor) for t in data):
        return False
    first = data[0]
    alike = [t for t in data[1:] if t.shape == first.shape and t.ndim == 2 and not first.is_floating_point()]
    shifted = any(torch.equal(t[:, :-1], first[:, 1:]) for t in alike)
    return shifted or any(t.max() <= 1 < first.max() or t.min() < 0 for t in alike) or data[-1].ndim < first.ndim


def read_privately(data: Any, shuffle: bool = False) -> Iterator[Any] | None:
    """Return the batches of a list, a DataLoader or a collection of those, or None if reading might use them up.

    A DataLoader is read in this process through a copy of its sampler, as if there were one rank. Its workers,
    generator and iterator are never touched. Several loaders take turns. With ``shuffle``, a dataset that would be read
    in order is read in a fixed random one.
    """
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, list | tuple):
        if not any(isinstance(item, DataLoader) for item in data):
            return iter(data) if not any(isinstance(item, Iterator) for item in data) else None
        readers = [reader for reader in (read_privately(item, shuffle) for item in data) if reader is not None]
        return take_turns(readers) if readers else None
    if not isinstance(data, DataLoader):
        return None
    dataset = data.dataset
    parts = _nested(dataset)
    if isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ())):  # these always start over
        return _guarded(_stream(data), [data.collate_fn])
    if isinstance(dataset, IterableDataset) or any(isinstance(v, Iterator) for p in parts for v in _attributes(p)):
        return None
    try:
        sampler = copy.deepcopy(data.batch_sampler or data.sampler, {id(part): part for part in parts})
    except TypeError:  # it holds a generator
        return None
    for candidate in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(candidate, DistributedSampler):
            candidate.num_replicas, candidate.rank, candidate.epoch = 1, 0, 0
            candidate.num_samples = candidate.total_size = len(candidate.dataset)  # type: ignore[arg-type]
    if shuffle and isinstance(getattr(sampler, "sampler", None), SequentialSampler | DistributedSampler):
        in_order: Any = sampler
        indexes = list(in_order.sampler)
        in_order.sampler = [
            indexes[i] for i in torch.randperm(len(indexes), generator=torch.Generator().manual_seed(0))
        ]
    sampling = {"batch_sampler": sampler} if data.batch_sampler else {"sampler": sampler, "batch_size": None}
    return _guarded(DataLoader(dataset, collate_fn=data.collate_fn, **sampling), [*parts, data.collate_fn])


def take_turns(readers: list[Iterator[Any]]) -> Iterator[Any]:
    """Yield a batch from each reader in turn, until all have ended."""
    while readers:
        reader = readers.pop(0)
        if (batch := next(reader, _END)) is not _END:
            readers.append(reader)
            yield batch


def _stream(loader: DataLoader) -> Iterator[Any]:
    examples = iter(copy.copy(loader.dataset))
    while chunk := list(islice(examples, loader.batch_size or 1)):
        yield loader.collate_fn(chunk if loader.batch_size else chunk[0])


def _guarded(batches: Iterable[Any], users: list[Any]) -> Iterator[Any]:
    """Read each batch with the user's objects left as they were."""
    loan = Loan(users)
    iterator = iter(batches)
    while True:
        with loan:
            batch = next(iterator, _END)
        if batch is _END:
            return
        yield batch


def _nested(dataset: Any) -> list[Any]:
    """Return a dataset with those that it wraps, as Subset and ConcatDataset do."""
    inner = getattr(dataset, "__dict__", {})
    wrapped = [inner["dataset"]] if "dataset" in inner else inner.get("datasets", [])
    return [dataset, *(part for item in wrapped for part in _nested(item))]


def _attributes(thing: Any) -> Iterable[Any]:
    return getattr(thing, "__dict__", {}).values()
