"""Where the tests differ between the oldest supported libraries and the newest."""

import inspect

import lightning as L
import pytest
import torch
import torch.distributed as dist

needs_weight_averaging = pytest.mark.skipif(
    not hasattr(L.pytorch.callbacks, "EMAWeightAveraging"), reason="Lightning has weight averaging since 2.6"
)
needs_fp32_precision = pytest.mark.skipif(
    not hasattr(torch.backends, "fp32_precision"), reason="torch has fp32_precision since 2.9"
)

# Options of Trainer.fit that refuse a checkpoint with pickled objects. Before 2.6, Lightning has none.
WEIGHTS_ONLY = {"weights_only": True} if "weights_only" in inspect.signature(L.Trainer.fit).parameters else {}


def enable_checkpointing(model, options=None):
    """Turn on a transformers model's gradient checkpointing, by the newer name if it has that."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(options)


def let_fsdp2_run_on_cpu():
    """Give torch 2.6 what its FSDP2 has only on a GPU, and later releases have on the CPU too."""
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    copy, reduce_scatter = torch.split_with_sizes_copy, dist.reduce_scatter_tensor

    def copy_unseen_by_autograd(*args, out, **kwargs):
        copy(*args, out=[tensor.data for tensor in out], **kwargs)

    def reduce_scatter_that_averages(output, input, op=dist.ReduceOp.SUM, group=None):  # gloo would sum
        if op == dist.ReduceOp.AVG:
            input, op = input / dist.get_world_size(group), dist.ReduceOp.SUM
        reduce_scatter(output, input, op, group)

    torch.split_with_sizes_copy, dist.reduce_scatter_tensor = copy_unseen_by_autograd, reduce_scatter_that_averages
