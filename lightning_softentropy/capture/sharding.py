"""Call a model whose parameters FSDP or ZeRO-3 gathers as it runs."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


def _is(module: Any, name: str) -> bool:
    return any(base.__name__ == name for base in type(module).__mro__)


def is_wrapper(module: Any) -> bool:
    """Whether a module is FSDP1's or DeepSpeed's, around the user's ``module.module``."""
    return _is(module, "FullyShardedDataParallel") or _is(module, "DeepSpeedEngine")


def gathers_in_forward(wrapper: Any) -> bool:
    """Whether calls must go through a strategy's wrapper. DDP and ZeRO below stage 3 hold whole parameters."""
    return is_wrapper(wrapper) and (not _is(wrapper, "DeepSpeedEngine") or wrapper.zero_optimization_stage() == 3)


def fsdp2_modules(root: nn.Module) -> list[Any]:
    """Return the modules that FSDP2 has sharded, outermost first."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in root.modules() if isinstance(module, sharded)]


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object an attribute for a while. One that it had of its own, as accelerate's ``forward``, comes back."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def call_inside(outer: Any, work: Callable[[Any], Any], batch: Any) -> Any:
    """Run ``work(batch)`` in place of a sharded module's forward, where its parameters are gathered."""
    inner = outer.module if is_wrapper(outer) else outer
    forward = inner.forward
    outcome: dict[str, Any] = {}

    def redirected(batch: Any) -> None:
        with patched(inner, "forward", forward):
            try:
                with unwinding(inner):
                    outcome["result"] = work(batch)
            except BaseException as error:
                outcome["error"] = error

    with patched(inner, "forward", redirected):
        outer(batch)
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]


@contextmanager
def unwinding(root: nn.Module) -> Iterator[None]:
    """Let an exception leave a sharded forward pass in good order.

    The libraries free parameters and reset their state only when a module returns. So each module catches the
    exception, returns, and raises it again once the library has had its turn.
    """
    caught: list[BaseException] = []

    def catching(forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return forward(*args, **kwargs)
            except BaseException as error:
                caught.append(error)
                return None

        return call

    def raise_again(*_: Any) -> None:
        if caught:
            raise caught.pop()

    zero3 = any(hasattr(parameter, "ds_id") for parameter in root.parameters())
    units = list(root.modules()) if zero3 else [*filter(is_wrapper, root.modules()), *fsdp2_modules(root)]
    with ExitStack() as stack:
        for unit in units:
            inner: Any = unit.module if is_wrapper(unit) else unit
            stack.enter_context(patched(inner, "forward", catching(inner.forward)))
            stack.enter_context(unit.register_forward_hook(raise_again))
        yield
