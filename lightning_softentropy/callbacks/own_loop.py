"""What can be observed of a hand-written loop: its optimiser's steps, its model's calls, and its processes."""

import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..analysis.analyze import runtime_of
from ..capture.batches import Batch, Fields
from ..capture.hooks import parameter_names
from ..capture.internals import fabric_parts, shared_store
from ..capture.models import Model, has_forward
from ..capture.ranks import Ranks
from ..capture.runtime import Runtime, Step
from ..capture.sharding import fsdp2_modules

_PATIENCE = 10  # seconds to wait for the other ranks to attach too
_roll_calls: Counter[str] = Counter()


def loop_runtime(model: nn.Module) -> Runtime:
    """Describe a model in whatever has wrapped it, among all the processes that there are."""
    runtime = runtime_of(model)
    if dist.is_available() and dist.is_initialized():
        meshes = [weight.device_mesh for weight in model.parameters() if hasattr(weight, "device_mesh")]
        tensor_parallel = bool(meshes) and (not fsdp2_modules(model) or any(mesh.ndim > 1 for mesh in meshes))
        runtime.ranks = Ranks(dist.get_rank(), dist.get_world_size(), share_work=not tensor_parallel)
    return runtime


class RollCall:
    """Finds out whether every rank has attached, with no collective that the others might never join."""

    def __init__(self, name: str, ranks: Ranks) -> None:
        _roll_calls[name] += 1
        self.key, self.size = f"softentropy/{name}/{_roll_calls[name]}", ranks.size
        if self.size > 1:
            shared_store().add(self.key, 1)

    def all_are_there(self) -> bool:
        """Return the same answer on every rank that asks."""
        if self.size == 1:
            return True
        store, deadline = shared_store(), time.monotonic() + _PATIENCE
        while store.add(self.key, 0) < self.size and time.monotonic() < deadline:
            time.sleep(0.01)
        verdict = "all" if store.add(self.key, 0) >= self.size else "some"
        return store.compare_set(f"{self.key}/verdict", "", verdict) == b"all"  # the first to decide does so for all


class Steps:
    """Counts an optimiser's steps. Unless it is told the count, it starts from that in the optimiser's own state."""

    def __init__(self, optimizer: Any, before: Callable[[], Any], after: Callable[[], Any]) -> None:
        self.optimizers = [
            _innermost(one) for one in (optimizer if isinstance(optimizer, list | tuple) else [optimizer])
        ]
        self._count: int | None = None
        self._before, self._after = before, after
        self._handles = [
            self.optimizers[0].register_step_pre_hook(self._on_before),
            self.optimizers[-1].register_step_post_hook(self._on_after),
        ]

    @property
    def count(self) -> int:
        if self._count is not None:
            return self._count
        return max((int(state["step"]) for state in self._states() if "step" in state), default=0)

    @count.setter
    def count(self, value: int) -> None:
        self._count = value

    def _states(self) -> list[dict[str, Any]]:
        return [state for optimizer in self.optimizers for state in optimizer.state.values() if state]

    @torch.compiler.disable
    def _on_before(self, *_: Any) -> None:
        if self._count is None and (states := self._states()) and not any("step" in state for state in states):
            warnings.warn(
                "The optimiser has been used before, and its state does not say for how many steps, so "
                "lightning-softentropy counts from 0. To resume, save and load the callback's state_dict() too.",
                stacklevel=2,
            )
        self._count = self.count
        self._before()

    @torch.compiler.disable
    def _on_after(self, *_: Any) -> None:
        self._count = self.count + 1
        self._after()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def _innermost(optimizer: Any) -> torch.optim.Optimizer:
    """Fabric's and accelerate's optimisers hold torch's, which steps only when the weights do."""
    while getattr(optimizer, "optimizer", None) is not None:
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"The optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}.")
    return optimizer


def entrances(given: nn.Module, model: Model) -> list[nn.Module]:
    """Return the modules at which a loop may call the model, outermost first."""
    candidates = [given, model.root, model.module, model.backbone]
    return [module for module in dict.fromkeys(candidates) if module is not None and has_forward(module)]


def cloned(value: Any) -> Any:
    """Copy the tensors in a call's arguments, in a way that a compiler can trace."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if type(value) is dict:
        return {key: cloned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([cloned(item) for item in value])
    return value


def as_batch(args: Any, kwargs: dict[str, Any]) -> Fields:
    """Return a call's arguments as a batch: positional ones by their index, and the others by name."""
    return Fields([*enumerate(args), *kwargs.items()])


def by_name(module: nn.Module, call: dict[Any, Any]) -> dict[Any, Any]:
    """Return such a batch with its positional arguments under their parameters' names."""
    names = dict(enumerate(parameter_names(module)))
    return {names.get(key, key): value for key, value in call.items()}


def replay(given: nn.Module, entrance: nn.Module, runtime: Runtime) -> Step:
    """Return the step that makes a recorded call again. It passes the wrappers by, whose state is the training's."""
    callee = runtime.root if entrance is given else entrance
    parts = fabric_parts(entrance)
    convert = parts[1].precision.convert_input if parts else lambda call: call
    return Step("the loop's call", partial(_call, callee, convert), enters=callee)


def _call(callee: nn.Module, convert: Callable[[Any], Any], call: Any, batch: Batch, number: int) -> None:
    call = convert(dict(call))
    args = [value for key, value in call.items() if isinstance(key, int)]
    callee(*args, **{key: value for key, value in call.items() if not isinstance(key, int)})


def autocast_now(device: torch.device) -> torch.dtype | None:
    """Return the dtype of the autocast that the caller is in, if any."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def adopt_autocast(runtime: Runtime, dtype: torch.dtype | None) -> None:
    """Run the model in the autocast that the loop calls it in."""
    if dtype is not None:
        runtime.precision = partial(torch.autocast, runtime.device.type, dtype)
