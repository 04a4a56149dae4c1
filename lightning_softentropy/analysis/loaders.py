"""Read a user's data without taking, reordering or changing any batch of theirs."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from ..capture.batches import cpu_copy
from ..capture.internals import combines_batches, forget_workers
from ..capture.isolation import private_randomness
from ..capture.snapshot import Snapshot
from .worker import WorkerFailed, can_fork, in_worker

Order = Literal["own", "sorted", "random"]
_MOST_DRAWN = 2**18
Numbered = tuple[int | None, Any]  # a batch, after its loader's index if there are several


def as_batches(data: Any) -> Iterable[Any]:
    """Accept a single batch as well, since iterating it would give its rows, keys or fields."""
    if isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(f"Expected an iterable of batches, such as a DataLoader or a list, got {type(data).__name__}.")
    is_one = isinstance(data, Tensor) or _is_one_tuple(data) or (isinstance(data, Mapping) and not _loaders(data))
    return [data] if is_one else data


def _is_one_tuple(data: Any) -> bool:
    """Whether a few tensors are the fields of one batch: a later one is a mask, targets or the sequences' labels."""
    if not isinstance(data, list | tuple) or not 1 < len(data) <= 4 or not all(isinstance(t, Tensor) for t in data):
        return False
    if data[-1].ndim < data[0].ndim:
        return True
    if data[0].ndim != 2 or data[0].is_floating_point():
        return False
    ids, others = data[0].long(), [tensor.long() for tensor in data[1:] if tensor.shape == data[0].shape]
    shifted = any(torch.equal(tensor[:, :-1], ids[:, 1:]) for tensor in others)
    return shifted or any(tensor.max() <= 1 < ids.max() or tensor.min() < 0 for tensor in others)


@contextmanager
def reading(data: Any, *, given: bool, order: Order = "own") -> Iterator[Iterator[Numbered]]:
    """Give copies of the batches of a list, a loader or several, as if there were one rank. Loaders take turns.

    Loaders are read in a forked process. If that fails they are read here, and all that they hold is put back; but
    data that was not ``given`` to be read is left alone if it is a stream or needs workers, and then gives no batch.

    Where a dataset can be indexed, ``order`` may ask for its rows sorted, or in one fixed random order.
    """
    if all(isinstance(part, list | tuple) for part in _loaders(data) or [data]):
        yield _batches(data, order, in_fork=False)
        return
    if can_fork():
        with in_worker(lambda: _batches(data, order, in_fork=True), seed=0) as stream:
            if (first := _first_of(stream)) is not None:
                yield chain(first, stream)
                return
    if not given and not all(map(_has_no_stream, _loaders(data) or [data])):
        yield iter(())
        return
    with private_randomness(torch.device("cpu"), 0), Snapshot([data], skip=_is_not_data):
        yield _batches(data, order, in_fork=False)


def _first_of(stream: Iterator[Numbered]) -> list[Numbered] | None:
    try:
        return list(islice(stream, 1))
    except WorkerFailed:
        return None


def _is_not_data(thing: Any) -> bool:
    return not isinstance(thing, nn.Module) and type(thing).__name__ in ("Trainer", "Fabric", "Logger")


def _has_no_stream(loader: Any) -> bool:
    """Whether a loader can be read in this process. What workers read is not, unless no fork could be tried."""
    if not isinstance(loader, DataLoader):
        return isinstance(loader, list | tuple)
    starts_over = isinstance(loader.dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))
    is_indexed = not isinstance(loader.dataset, IterableDataset)
    return (is_indexed or starts_over) and (loader.num_workers == 0 or not can_fork())


def _loaders(data: Any) -> list[Any]:
    """Return the loaders of a CombinedLoader or a collection, or none if ``data`` is itself a source of batches."""
    if hasattr(data, "flattened"):
        return list(data.flattened)
    items = list(data.values()) if isinstance(data, Mapping) else data if isinstance(data, list | tuple) else []
    return list(items) if any(isinstance(item, DataLoader | Iterator) for item in items) else []


def _batches(data: Any, order: Order, in_fork: bool) -> Iterator[Numbered]:
    """This changes the loaders, so it must run in a fork or under a snapshot."""
    loaders = _loaders(data) or [data]
    for loader in loaders:
        if isinstance(loader, DataLoader):
            _for_one_reader(loader, in_fork)
            if order != "own" and not isinstance(loader.dataset, IterableDataset):
                _reorder(loader, order)
    loaders = [_ordered(loader, order) if isinstance(loader, list | tuple) else loader for loader in loaders]
    if hasattr(data, "flattened") and combines_batches(data):
        loaders = [(batch for batch, _, _ in data)]
    readers = [(index if len(loaders) > 1 else None, iter(loader)) for index, loader in enumerate(loaders)]
    while readers:
        index, reader = readers.pop(0)
        for batch in islice(reader, 1):
            readers.append((index, reader))
            yield index, cpu_copy(batch)


def _for_one_reader(loader: DataLoader, in_fork: bool) -> None:
    """Make a loader give the batches of all ranks and workers."""
    forget_workers(loader)
    needs_worker = loader.num_workers > 0 and (in_fork or loader.worker_init_fn is not None)
    vars(loader).update(num_workers=int(needs_worker), persistent_workers=False, pin_memory=False)
    if not needs_worker:
        vars(loader).update(timeout=0)
    batch_sampler: Any = loader.batch_sampler
    for sampler in (loader.sampler, batch_sampler, getattr(batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler):
            sampler.num_replicas, sampler.rank, sampler.epoch = 1, 0, 0
            sampler.num_samples = sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]


def _reorder(loader: DataLoader, order: Order) -> None:
    """Give a loader the same rows in every run, whatever its own seed. A sampler of whole batches keeps them whole."""
    if type(loader.batch_sampler) is BatchSampler:
        loader.batch_sampler.sampler = _ordered(_indexes(loader.batch_sampler.sampler, loader.dataset), order)
    elif loader.batch_sampler is None:
        vars(loader)["sampler"] = _ordered(_indexes(loader.sampler, loader.dataset), order)
    else:
        vars(loader)["batch_sampler"] = _ordered(_indexes(loader.batch_sampler, loader.dataset), order)


def _indexes(sampler: Any, dataset: Any) -> Sequence[Any]:
    covers_all = type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler)
    if covers_all and isinstance(dataset, Sized) and len(sampler) == len(dataset):
        return range(len(dataset))
    indexes = list(islice(sampler, 16 * _MOST_DRAWN if isinstance(sampler, Sized) else 4096))  # it may be endless
    return sorted(set(indexes)) if all(isinstance(index, int) for index in indexes) else indexes


def _ordered(items: Sequence[Any], order: Order) -> Sequence[Any]:
    return random.Random(0).sample(items, min(len(items), _MOST_DRAWN)) if order == "random" else items
