"""Every private name of torch and Lightning that the package uses. Each has a test that fails when it goes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# Attributes under which torch.compile, activation checkpointing, FSDP1 and Fabric keep the module that they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
PARAMETERS = "_parameters"  # the attribute in which a module keeps its own

# The methods in which ModelCheckpoint and EarlyStopping read the value that they monitor.
CHECKPOINT_READS = "_monitor_candidates"
EARLY_STOPPING_READS = "_run_early_stopping_check"


class WriteWatcher(TorchDispatchMode):
    """Calls ``before_write(tensor)`` before any operation changes a tensor, and notes collective operations."""

    supports_higher_order_operators = True

    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.before_write = before_write
        self.saw_collective = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = getattr(func, "_schema", None)
        if "c10d" in func.namespace:
            self.saw_collective = True
        if schema is not None and schema.is_mutable:
            for index, argument in enumerate(schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    value = args[index] if index < len(args) else kwargs.get(argument.name)
                    for tensor in value if isinstance(value, list | tuple) else [value]:
                        if isinstance(tensor, Tensor):
                            self.before_write(tensor)
        return func(*args, **kwargs)


def unwatched() -> AbstractContextManager[Any]:
    """Return a context for work of our own, which a :class:`WriteWatcher` would only slow down."""
    return _disable_current_modes()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the memory behind a tensor, or behind this rank's part of it. Sparse and wrapped tensors have none."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps_others or tensor.layout != torch.strided or tensor.is_nested or nn.parameter.is_lazy(tensor):
        return None
    return None if torch._C._functorch.is_functorch_wrapped_tensor(tensor) else tensor.untyped_storage()


def forget_compiled_graphs() -> None:
    """Have everything compiled again, if the compiler has been used at all."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def keeping_version(tensor: Tensor) -> AbstractContextManager[None]:
    """Return a context in which autograd does not learn that a tensor is written to."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


@contextmanager
def replacing_flex_attention(replace: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Have FlexAttention call ``replace(its own operator)``."""
    flex: Any = sys.modules.get("torch.nn.attention.flex_attention")
    if flex is None:
        yield
        return
    operator = flex.flex_attention_hop
    flex.flex_attention_hop = replace(operator)
    try:
        yield
    finally:
        flex.flex_attention_hop = operator


def write_summary(writer: Any, summary: Any, step: int) -> None:
    """Write a protocol buffer through a SummaryWriter, whose own methods take no description."""
    writer._get_file_writer().add_summary(summary, step)


def shared_store() -> Any:
    """Return the key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def forget_workers(loader: Any) -> None:
    """Make a DataLoader start new workers, in place of the persistent ones that it has."""
    loader._iterator = None


def combines_batches(loader: Any) -> bool:
    """Whether a CombinedLoader gives a batch of every loader at once."""
    return loader._mode != "sequential"


def fabric_parts(module: Any) -> tuple[nn.Module, Any] | None:
    """For a module that Fabric has set up, return its strategy's wrapper and the strategy."""
    return (module._forward_module, module._strategy) if type(module).__name__ == "_FabricModule" else None


def validation_source(trainer: Any) -> Any:
    """Return what Lightning asks for the validation loaders: its ``instance`` has them, and ``dataloader()`` asks."""
    return _validation_loop(trainer)._data_source


def validation_loaders(trainer: Any) -> Any:
    """Return the CombinedLoader of the validation loaders, or None if Lightning has not yet asked for them."""
    return _validation_loop(trainer)._combined_loader


def training_loaders(trainer: Any) -> Any:
    """Return the CombinedLoader of the training loaders."""
    return trainer.fit_loop._combined_loader


def _validation_loop(trainer: Any) -> Any:
    return trainer.validate_loop if trainer.state.fn == "validate" else trainer.fit_loop.epoch_loop.val_loop


def before_batch_transfer(module: Any, batch: Any, dataloader_idx: int) -> Any:
    """Call that hook on the LightningModule or its DataModule, whichever Lightning would."""
    return module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)


def swap_averaged_weights(callback: Any, module: nn.Module) -> bool:
    """Exchange a module's weights with the averaged ones, and return True, if the callback is a WeightAveraging."""
    averages = hasattr(callback, "_swap_models") and callback._average_model is not None
    if averages:
        callback._swap_models(module)
    return averages


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    """Do to a batch what the Trainer of transformers does before it calls ``compute_loss``."""
    return trainer._prepare_inputs(batch)
