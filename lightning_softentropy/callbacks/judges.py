"""Give ModelCheckpoint and EarlyStopping values of the very weights that they judge."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..capture.internals import CHECKPOINT_READS, EARLY_STOPPING_READS, swap_averaged_weights
from ..capture.sharding import patched

Refresh = Callable[[Any], bool]  # brings a trainer's callback_metrics up to date, and says whether it could


def serve_judges(trainer: Any, prefix: str, refresh: Refresh) -> ExitStack:
    """Have each callback that monitors one of our tags refresh it as it reads it, until the stack is closed."""
    groups = tuple(f"{prefix}{group}/" for group in ("", "_plugin", "_subspace", "_stderr"))
    stack = ExitStack()
    for callback in trainer.callbacks:
        if not str(getattr(callback, "monitor", "")).startswith(groups):
            continue
        if hasattr(callback, CHECKPOINT_READS):
            stack.enter_context(patched(callback, CHECKPOINT_READS, partial(_candidates, callback, refresh)))
        elif hasattr(callback, EARLY_STOPPING_READS):
            stack.enter_context(patched(callback, EARLY_STOPPING_READS, partial(_check, callback, refresh)))
    return stack


def has_other_judges(trainer: Any, prefix: str) -> bool:
    """Whether a callback of another kind monitors one of our tags."""
    others = [c for c in trainer.callbacks if not hasattr(c, CHECKPOINT_READS) and not hasattr(c, EARLY_STOPPING_READS)]
    return any(str(getattr(callback, "monitor", "")).startswith(prefix) for callback in others)


def _candidates(checkpoint: Any, refresh: Refresh, trainer: Any) -> dict[str, Any]:
    is_fresh = not trainer.interrupted and refresh(trainer)  # after an exception, the other ranks may be elsewhere
    candidates = getattr(type(checkpoint), CHECKPOINT_READS)(checkpoint, trainer)
    return candidates if is_fresh else candidates | {checkpoint.monitor: torch.tensor(math.nan)}  # the worst score


def _check(stopping: Any, refresh: Refresh, trainer: Any) -> None:
    if refresh(trainer):  # a skipped measurement uses up no patience
        getattr(type(stopping), EARLY_STOPPING_READS)(stopping, trainer)


@contextmanager
def averaged_weights(trainer: Any) -> Iterator[bool]:
    """Give the module the weights that WeightAveraging would save, and say whether there are such."""
    swapped = [callback for callback in trainer.callbacks if swap_averaged_weights(callback, trainer.lightning_module)]
    try:
        yield bool(swapped)
    finally:
        for callback in reversed(swapped):
            swap_averaged_weights(callback, trainer.lightning_module)


def publish(trainer: Any, values: Mapping[str, float]) -> None:
    """Let other callbacks monitor the values, on every rank."""
    tensor = torch.tensor(list(values.values()), dtype=torch.float32, device=trainer.strategy.root_device)
    trainer.callback_metrics.update(zip(values, tensor, strict=True))
