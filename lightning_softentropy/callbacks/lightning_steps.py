"""A LightningModule's steps and data, as the monitor and the regulariser use them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from ..capture import internals
from ..capture.batches import Batch, Origin
from ..capture.isolation import private_randomness
from ..capture.runtime import Runtime, Step, ranks_of, snapshot_of
from ..capture.sharding import patched

# What a step may call before its model, and must not really do on a probe.
_SILENCED = ("log", "log_dict", "print", "manual_backward", "clip_gradients", "toggle_optimizer", "untoggle_optimizer")


def runtime_of(trainer: Any) -> Runtime:
    """Describe the trainer's module."""
    strategy = trainer.strategy
    ranks = ranks_of(trainer.global_rank, trainer.world_size, strategy)
    precision = trainer.precision_plugin.forward_context
    runtime = Runtime.of(trainer.lightning_module, strategy.model, strategy.root_device, ranks, precision)
    runtime.beside = partial(_beside_the_module, trainer)
    return runtime


def _beside_the_module(trainer: Any) -> list[Any]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [*trainer.optimizers, *schedulers, getattr(trainer.datamodule, "__dict__", None)]


def steps_of(trainer: Any, origin: Origin) -> list[Step]:
    """Return the module's steps that may take a kind of batch."""
    names = ["validation_step", "training_step"] if origin == "validation" else ["training_step"]
    module = trainer.lightning_module
    own = [
        name for name in names if not getattr(getattr(module, name), "__qualname__", "").startswith("LightningModule.")
    ]
    return [Step(name, partial(_call_step, trainer, name)) for name in own]


def pulls_its_batches(step: Callable[..., Any]) -> bool:
    """Whether a step takes ``dataloader_iter``, so that no callback sees its batches."""
    return "dataloader_iter" in inspect.signature(step).parameters


def _call_step(trainer: Any, name: str, content: Any, batch: Batch, number: int) -> None:
    module = trainer.lightning_module
    step = getattr(module, name)
    number += name == "validation_step"  # many draw samples at batch 0, before they call the model on the batch
    with _in_stage(trainer, validating=name == "validation_step"), _silenced(trainer, module):
        if pulls_its_batches(step):
            step(iter([(content, number, batch.loader or 0)] * 8))
            return
        parameters = inspect.signature(step).parameters.values()
        takes_any = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
        positional = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
        needs_loader = len(positional) > 2 and positional[2].default is positional[2].empty
        arguments = [content, number, batch.loader or 0][: 3 if batch.loader is not None or needs_loader else 2]
        step(*(arguments if takes_any else arguments[: len(positional)]))


@contextmanager
def _in_stage(trainer: Any, validating: bool) -> Iterator[None]:
    before = trainer.state.stage
    if validating:
        trainer.validating = True
    else:
        trainer.training = True
    try:
        yield
    finally:
        trainer.state.stage = before


class _Idle:
    """Stands in for an optimiser, a scheduler or a logger: it shows the real one's values, and does nothing."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if name == "experiment":
            return _Idle(value)
        return _nothing if callable(value) and not name.startswith("get_") else value


def _nothing(*args: Any, **kwargs: Any) -> Any:
    return nullcontext()


def _idle(getter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    real = getter(*args, **kwargs)
    return list(map(_Idle, real)) if isinstance(real, list) else real and _Idle(real)


@contextmanager
def _silenced(trainer: Any, module: Any) -> Iterator[None]:
    loggers = trainer.loggers
    with ExitStack() as stack:
        for name in _SILENCED:
            stack.enter_context(patched(module, name, _nothing))
        for name in ("optimizers", "lr_schedulers"):
            stack.enter_context(patched(module, name, partial(_idle, getattr(module, name))))
        stack.callback(setattr, trainer, "loggers", loggers)
        trainer.loggers = list(map(_Idle, loggers))
        yield


@contextmanager
def probe_data(trainer: Any) -> Iterator[tuple[Any, Origin]]:
    """Give the validation loaders. Without any, the training loaders serve a step whose batches cannot be seen."""
    source = internals.validation_source(trainer)
    if trainer.state.fn == "fit" and not trainer.enable_validation:
        pulls = pulls_its_batches(trainer.lightning_module.training_step)
        yield internals.training_loaders(trainer) if pulls else None, "training"
    elif (loaders := internals.validation_loaders(trainer)) is not None:
        # Lightning has begun to read a stream that it is about to validate on, whose batches will pass anyway.
        has_stream = any(isinstance(getattr(loader, "dataset", None), IterableDataset) for loader in loaders.flattened)
        yield None if has_stream and trainer.state.fn == "validate" else loaders, "validation"
    else:  # Lightning asks for them only when the first validation is near, so the asking must leave no trace
        owner = [vars(source.instance)] if source.is_module() else []
        with private_randomness(trainer.strategy.root_device, 0), snapshot_of(owner):
            yield source.dataloader(), "validation"


def prepare(trainer: Any, batch: Batch) -> Batch:
    """Do what Lightning does to a batch before a validation step, so that no training augmentation applies."""
    module = trainer.lightning_module
    if pulls_its_batches(getattr(module, f"{batch.origin}_step")):
        return Batch.as_seen(batch.content, batch.origin, batch.loader)
    with _in_stage(trainer, validating=True):
        content = trainer.precision_plugin.convert_input(batch.content)
        content = internals.before_batch_transfer(module, content, batch.loader or 0)
        content = trainer.strategy.batch_to_device(content, dataloader_idx=batch.loader or 0)
    return Batch.as_seen(content, batch.origin, batch.loader)
