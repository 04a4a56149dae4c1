"""Remember all the state that some objects hold, and put it back."""

import copy
import io
import random
import socket
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .batches import slot_names
from .internals import PARAMETERS, WriteWatcher, storage_of

_MOST_ITEMS = 4096  # a longer container is data: it is put back, but its items are not searched for state
_SMALL_BYTES = 2**16  # buffers up to this size are copied outright, since a custom kernel's writes cannot be seen
_MOST_ARRAY_BYTES = 2**24
_CODE_DEPTH = 6
_MOST_NAMED_ITEMS = 16

_VALUES = (str, bytes, int, float, type(None), Enum, type, types.ModuleType, torch.dtype, torch.device)
_CODE = (types.FunctionType, types.MethodType, partial)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# What holds one of these is shared with another thread or process, whose changes must stand.
_LIVE = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread, socket.socket)
_LIBRARIES = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers", "numpy", "torchmetrics"}
_LIBRARIES |= {"accelerate", "deepspeed", "lightning_softentropy"}


class Snapshot:
    """A context that undoes every change to what can be reached from ``roots``.

    That is attributes, containers, tensors, arrays, random generators, iterators and the positions of files. Of
    what their code refers to, it is random generators, iterators, the numbers of classes and modules, and lists of
    losses. A tensor is copied only when an operation is about to write to it.

    Args:
        roots: Where the search starts.
        skip: Says which objects are not the roots' own. Of such a module, only the children are searched.
        sharded: Whether a library exchanges the parameters as the model runs, so that they must be left in its hands.
    """

    def __init__(self, roots: Iterable[Any], skip: Callable[[Any], bool], sharded: bool = False) -> None:
        self._roots = list(roots)
        self._skip = skip
        self._sharded = sharded
        self._undo: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self._unwritten: dict[int, torch.UntypedStorage] = {}
        self.watcher = WriteWatcher(self._before_write)

    def __enter__(self) -> Self:
        pending = list(self._roots)
        while pending:
            thing = pending.pop()
            if not isinstance(thing, _VALUES) and id(thing) not in self._seen:
                self._seen[id(thing)] = thing
                pending += self._keep(thing)
        held = [thing for thing in self._seen.values() if isinstance(thing, nn.Module) or not self._skip(thing)]
        for thing in _behind_code(held):
            if id(thing) not in self._seen or isinstance(thing, _CODE):
                self._keep_named(thing)
        self.watcher.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.watcher.__exit__(*exception)
        while self._undo:
            self._undo.pop()()
        self._seen, self._unwritten = {}, {}

    def _keep(self, thing: Any) -> Iterable[Any]:
        """Remember one object, and return those that it holds."""
        if isinstance(thing, Tensor):
            self._keep_tensor(thing)
        elif isinstance(thing, dict | list | set | deque):
            return self._keep_container(thing)
        elif isinstance(thing, tuple):
            return thing if len(thing) <= _MOST_ITEMS else ()
        elif isinstance(thing, _GENERATORS):
            self._keep_generator(thing)
        elif isinstance(thing, np.ndarray):
            if thing.flags.writeable and thing.nbytes <= _MOST_ARRAY_BYTES and not isinstance(thing, np.memmap):
                self._undo.append(partial(np.copyto, thing, thing.copy()))
        elif isinstance(thing, io.IOBase):
            if not thing.closed and thing.readable() and thing.seekable() and not thing.writable():
                self._keep_position(thing)
        elif not isinstance(thing, _CODE):
            return self._keep_object(thing)
        return ()

    def _keep_named(self, thing: Any) -> None:
        """Remember what training depends on of an object that is not held, but that the code refers to."""
        if isinstance(thing, _GENERATORS):
            self._keep_generator(thing)
        elif type(thing) is list:
            self._undo.append(partial(_drop_new_losses, thing, len(thing)))
        elif type(thing) is dict and len(thing) <= _MOST_NAMED_ITEMS:
            for key, value in thing.items():
                self._stand_in(value, partial(thing.__setitem__, key))
        elif (isinstance(thing, type) and not _is_library(thing)) or self._is_own_module(thing):
            numbers = {name: value for name, value in vars(thing).items() if isinstance(value, int | float | None)}
            self._undo.append(partial(_reset_numbers, thing, numbers))
        elif isinstance(thing, types.FunctionType) and not _is_library(thing):
            for cell in filter(lambda cell: cell != types.CellType(), thing.__closure__ or ()):
                self._stand_in(cell.cell_contents, partial(setattr, cell, "cell_contents"))
            for name in set(_names(thing.__code__)) & thing.__globals__.keys():
                self._stand_in(thing.__globals__[name], partial(thing.__globals__.__setitem__, name))

    def _is_own_module(self, thing: Any) -> bool:
        """Whether something is a module, such as a loss that counts its calls, and no framework's wrapper."""
        return isinstance(thing, nn.Module) and not self._skip(thing)

    def _stand_in(self, value: Any, replace: Callable[[Any], None]) -> None:
        """An iterator cannot be wound back, so a copy takes its place."""
        if isinstance(value, Iterator) and self._hides_its_place(value):
            self._undo.append(partial(replace, value))
            replace(_copy_when_used(value))

    def _keep_object(self, thing: Any) -> Iterable[Any]:
        attributes = getattr(thing, "__dict__", {})
        if self._skip(thing):
            return thing.children() if isinstance(thing, nn.Module) else ()
        if not isinstance(thing, nn.Module) and any(isinstance(value, _LIVE) for value in attributes.values()):
            return ()
        if isinstance(thing, torch.optim.Optimizer):  # only its step() writes to its large state
            self._seen[id(attributes.get("state"))] = None
        if self._sharded and isinstance(thing, nn.Module):
            self._seen[id(attributes[PARAMETERS])] = None
            return [attributes, *attributes[PARAMETERS].values()]
        slots = {name: getattr(thing, name) for name in slot_names(type(thing)) if hasattr(thing, name)}
        self._undo += [partial(object.__setattr__, thing, name, value) for name, value in slots.items()]
        return [attributes, *slots.values()]

    def _keep_container(self, container: Any) -> Iterable[Any]:
        is_dict = isinstance(container, dict)
        items = list(container.items() if is_dict else container)
        self._undo.append(partial(_refill, container, items))
        if len(items) > _MOST_ITEMS:
            return ()
        if isinstance(container, dict | list):
            for key, value in items if is_dict else enumerate(items):
                if isinstance(value, Iterator):
                    self._stand_in(value, partial(container.__setitem__, key))
        return [value for _, value in items] if is_dict else items

    def _hides_its_place(self, iterator: Iterator[Any]) -> bool:
        if isinstance(iterator, io.IOBase | nn.Module):
            return False
        return not hasattr(iterator, "__dict__") or self._skip(iterator)

    def _keep_tensor(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is None or storage.device.type == "meta":
            return
        is_parameter = isinstance(tensor, nn.Parameter)
        if not self._sharded or not (is_parameter or tensor.requires_grad):
            gradient = tensor.grad if tensor.is_leaf else None
            self._undo.append(partial(_reseat, tensor, tensor.detach(), gradient, tensor.requires_grad))
            if gradient is not None:
                self._keep_storage(storage_of(gradient))
        self._keep_storage(storage)
        if not is_parameter and storage.nbytes() <= _SMALL_BYTES:
            self._before_write(tensor)

    def _keep_storage(self, storage: torch.UntypedStorage | None) -> None:
        if storage is not None and storage.nbytes():
            self._unwritten[storage.data_ptr()] = storage

    def _before_write(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage.device.type != "meta" and storage.data_ptr() in self._unwritten:
            storage = self._unwritten.pop(storage.data_ptr())
            self._undo.append(partial(_write_back, storage, _bytes(storage).clone()))

    def _keep_generator(self, generator: Any) -> None:
        generator = getattr(generator, "bit_generator", generator)
        if isinstance(generator, np.random.BitGenerator):
            self._undo.append(partial(setattr, generator, "state", generator.state))
        elif isinstance(generator, torch.Generator | np.random.RandomState):
            self._undo.append(partial(generator.set_state, generator.get_state()))  # type: ignore[arg-type]
        elif not isinstance(generator, random.SystemRandom):
            self._undo.append(partial(generator.setstate, generator.getstate()))

    def _keep_position(self, file: io.IOBase) -> None:
        try:
            position = file.tell()
        except OSError:  # a text file that is being iterated does not tell
            return
        self._undo.append(lambda: file.closed or file.seek(position))


def _copy_when_used(iterator: Iterator[Any]) -> Iterator[Any]:
    try:
        duplicate = copy.deepcopy(iterator)
    except (TypeError, NotImplementedError) as error:
        raise RuntimeError(f"Measuring would use up items of a {type(iterator).__name__} of yours.") from error
    yield from duplicate


def _refill(container: Any, items: list[Any]) -> None:
    """Give a container its earlier items, if they have changed."""
    if not items and not container:
        return
    if isinstance(container, dict):
        now, before = [*container, *container.values()], [key for key, _ in items] + [value for _, value in items]
    else:
        now, before = list(container), items
    if len(now) == len(before) and all(one is other for one, other in zip(now, before, strict=True)):
        return
    if type(container) is dict:  # it may be an object's attributes, which another thread must never find empty
        for key in container.keys() - dict(items).keys():
            del container[key]
        container.update(items)
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _reseat(tensor: Tensor, data: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    """Undo assignments to a tensor's ``data``, ``grad`` and ``requires_grad``."""
    if type(tensor) in (Tensor, nn.Parameter) and _place(tensor) != _place(data):
        tensor.data = data
    if tensor.is_leaf and (tensor.grad is not gradient or tensor.requires_grad != requires_grad):
        tensor.requires_grad_(requires_grad).grad = gradient


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _write_back(storage: torch.UntypedStorage, saved: Tensor) -> None:
    now = _bytes(storage)[: len(saved)]
    if len(now) < len(saved):  # sharding has freed it
        return
    if now.device.type != "cpu" or not torch.equal(now, saved):  # a file mapped read-only must not be written to
        now.copy_(saved)


def _drop_new_losses(shared: list[Any], length: int) -> None:
    """A model may collect auxiliary losses in a global list, which only the end of its step would have emptied."""
    if all(isinstance(item, Tensor) and item.is_floating_point() and item.numel() == 1 for item in shared[length:]):
        del shared[length:]


def _reset_numbers(owner: Any, numbers: dict[str, Any]) -> None:
    for name, value in numbers.items():
        if vars(owner).get(name) is not value:
            setattr(owner, name, value)


def _is_library(code: Any) -> bool:
    package = str(code.__module__).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def _behind_code(things: list[Any]) -> list[Any]:
    """Return the objects' classes and functions, and what those refer to."""
    front = [*{type(thing) for thing in things}, *(thing for thing in things if isinstance(thing, _CODE))]
    found = {id(thing): thing for thing in front}
    for _ in range(_CODE_DEPTH):
        new = {id(part): part for thing in front for part in _references(thing) if id(part) not in found}
        found |= new
        front = list(new.values())
    return list(found.values())


def _references(thing: Any) -> Iterable[Any]:
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, types.MethodType | staticmethod | classmethod):
        return [thing.__func__, getattr(thing, "__self__", None)]
    if type(thing) in (list, tuple, dict):
        items = thing.values() if isinstance(thing, dict) else thing
        return items if len(thing) <= _MOST_NAMED_ITEMS else ()
    owner = thing if isinstance(thing, type | types.FunctionType) else type(thing)
    if _is_library(owner):
        return vars(thing).values() if isinstance(thing, types.SimpleNamespace) else ()
    if isinstance(thing, types.FunctionType):
        named = [thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__]
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return [*named, *cells, *(thing.__defaults__ or ())]
    bases = thing.__bases__ if isinstance(thing, type) else [owner]
    return [*bases, *getattr(thing, "__dict__", {}).values()]


def _names(code: types.CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]
