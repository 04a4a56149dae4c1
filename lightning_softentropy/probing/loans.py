"""Borrow a user's dataset and collator, so that their random state does not move."""

import random
import re
import types
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch

from .isolation import restore

_GENERATORS = (torch.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
_RANDOM_NAME = re.compile("generator|rng|random")


class Loan:
    """Inside the context the objects have the borrower's state, and outside it their owner's.

    That covers their attributes, the random generators within a few references of them, and the attributes of any
    holder there that may yet make one, as the collators of transformers do on first use.
    """

    def __init__(self, things: list[Any]) -> None:
        roots = [getattr(thing, "__self__", thing) for thing in things]
        nearby = _reachable(things)
        holders = [*roots, *(t for t in nearby if any(_RANDOM_NAME.search(str(name)) for name in _attributes(t)))]
        self._attributes = list({id(holder): _attributes(holder) for holder in holders}.values())
        self._generators = [t for t in nearby if isinstance(t, _GENERATORS) and not isinstance(t, random.SystemRandom)]
        self._other = self._state()

    def _state(self) -> tuple[list[dict[str, Any]], list[Any]]:
        return [dict(attributes) for attributes in self._attributes], [_get_state(g) for g in self._generators]

    def _swap(self, *_: Any) -> None:
        (attributes, states), self._other = self._other, self._state()
        for current, other in zip(self._attributes, attributes, strict=True):
            restore(current, other)
        for generator, state in zip(self._generators, states, strict=True):
            _set_state(generator, state)

    __enter__ = __exit__ = _swap


def _attributes(thing: Any) -> dict[str, Any]:
    attributes = None if isinstance(thing, type | types.ModuleType) else getattr(thing, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def _reachable(roots: list[Any], depth: int = 5) -> list[Any]:
    found = {id(root): root for root in roots}
    front = roots
    for _ in range(depth):
        new = {id(part): part for thing in front for part in _parts(thing) if id(part) not in found}
        found |= new
        front = list(new.values())
    return list(found.values())


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, np.random.Generator):
        return [thing.bit_generator]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, types.MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, types.FunctionType):  # what it closes over, its defaults, and the globals that it names
        named = [thing.__globals__[name] for name in thing.__code__.co_names if name in thing.__globals__]
        cells = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        return [*cells, *(thing.__defaults__ or ()), *named]
    if type(thing) in (list, tuple, dict):  # a long one is data
        return () if len(thing) > 16 else thing.values() if isinstance(thing, dict) else thing
    return _attributes(thing).values()


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
