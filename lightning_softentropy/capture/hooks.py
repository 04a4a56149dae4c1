"""Removable hooks on modules and on torch's functions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from .batches import is_integer
from .models import unwrapped

Path = tuple[str | int, ...]  # where a tensor lies among a call's arguments, or in its result
Arguments = dict[str | int, Any]


def leaves(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Return the tensors in nested mappings and sequences, by their paths."""
    if isinstance(value, Tensor):
        return {path: value}
    found: dict[Path, Tensor] = {}
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            found |= leaves(item, (*path, key))
    return found


def pick(value: Any, path: Path) -> Any:
    """Return what lies at a path, or None."""
    for key in path:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, tuple | list) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def forward_parameters(module: Any) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a module's forward, as its author wrote them."""
    parameters = inspect.signature(unwrapped(module).forward).parameters
    return {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def takes_any_keyword(module: Any) -> bool:
    """Whether a module's forward has ``**kwargs``."""
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(unwrapped(module).forward).parameters.values())


def parameter_names(module: nn.Module) -> list[str]:
    """Return the names of those parameters."""
    return list(forward_parameters(module))


def looked_up(func: Any, args: Any) -> int | None:
    """If an operation embeds ids, return which of its arguments they are."""
    if func in (nn.functional.embedding, nn.functional.one_hot) and args:
        return 0
    is_table = func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter) and args[0].ndim == 2
    return 1 if is_table and is_integer(args[1]) else None


class _Hook:
    """A copy of a model that is made while it is hooked gets a hook that does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    def __call__(self, module: nn.Module, args: Any, more: Any) -> Any:
        return None


class _Before(_Hook):
    def __init__(self, names: list[str], hear: Callable[[Arguments], Arguments | None]) -> None:
        self.names = names
        self.hear = hear

    def __call__(self, module: nn.Module, args: Any, more: Any) -> Any:
        keys = [self.names[index] if index < len(self.names) else index for index in range(len(args))]
        changed = self.hear({**dict(zip(keys, args, strict=True)), **more})
        if not changed:
            return None
        positional = tuple(changed.get(key, value) for key, value in zip(keys, args, strict=True))
        return positional, more | {key: value for key, value in changed.items() if key not in keys}


class _BeforeCall(_Hook):
    def __init__(self, hear: Callable[[Any, dict[str, Any]], Any]) -> None:
        self.hear = hear

    def __call__(self, module: nn.Module, args: Any, more: Any) -> None:
        self.hear(args, more)


class _After(_Hook):
    def __init__(self, hear: Callable[[Any], Any]) -> None:
        self.hear = hear

    def __call__(self, module: nn.Module, args: Any, more: Any) -> None:
        self.hear(more)


class Hooks:
    """Some hooks that are removed together."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def before(self, module: nn.Module, hear: Callable[[Arguments], Arguments | None]) -> None:
        """Call ``hear(arguments by name)`` ahead of all other hooks. It may return some to replace."""
        hook = _Before(parameter_names(module), hear)
        self._handles.append(module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True))

    def before_call(self, module: nn.Module, hear: Callable[[Any, dict[str, Any]], Any]) -> None:
        """Call ``hear(args, kwargs)`` ahead of all other hooks."""
        self._handles.append(module.register_forward_pre_hook(_BeforeCall(hear), prepend=True, with_kwargs=True))

    def after(self, module: nn.Module, hear: Callable[[Any], Any]) -> None:
        """Call ``hear(output)``."""
        self._handles.append(module.register_forward_hook(_After(hear)))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class Operations(TorchFunctionMode):
    """A context in which each of torch's functions is run by ``run(func, args, kwargs)``."""

    def __init__(self, run: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self.run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {})


def is_state(value: Any) -> bool:
    """Whether a value is a tensor that may hold vectors."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim >= 2 and value.shape[-1] > 1
