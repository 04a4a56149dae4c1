"""Count the device operations and host syncs of a measurement, on torch's meta device, so that no GPU is needed."""

import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import torch
from speed_training import start_monitor
from timing import table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import lightning_softentropy
from lightning_softentropy import StructureMonitor
from lightning_softentropy.analysis import measurement

PACKAGE, TORCH = (str(Path(package.__file__).parent) for package in (lightning_softentropy, torch))
PROBE_TOKENS = 16384
# Name, configuration, the shape of a batch, and the monitor's options.
CASES = [
    ("GPT-2", GPT2Config(), (16, 1024), {}),
    ("GPT-2", GPT2Config(), (8, 1024), {}),
    ("GPT-2", GPT2Config(), (4, 1024), {}),
    ("Llama 7B", LlamaConfig(), (4, 4096), {}),
    ("Llama 7B", LlamaConfig(), (4, 4096), {"subspace_dim": 32}),
    ("Llama 7B", LlamaConfig(), (4, 4096), {"subspace_dim": 32, "memory_budget": 20 * 10**9}),
]


def caller():
    """Return the file and function of the innermost frame outside torch and this module."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith((TORCH, __file__)) or frame.f_code.co_name == "__torch_dispatch__":
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_code.co_name


class Device(TorchDispatchMode):
    """Counts the package's operations on meta tensors, apart from views and allocations, which launch nothing.

    Meta tensors hold no values. So that a model can be set up, integers and masks have a twin on the CPU, and any
    other tensor reads back as random numbers.
    """

    def __init__(self):
        super().__init__()
        self.twins = WeakIdKeyDictionary()
        self.counts = Counter()

    def twin(self, tensor):
        if not tensor.is_meta:
            return tensor
        return self.twins[tensor] if tensor in self.twins else torch.rand(tensor.shape).to(tensor.dtype)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in inputs) and kwargs.get("device") != torch.device("meta"):
            return func(*args, **kwargs)
        file, function = caller()
        is_ours = file.startswith(PACKAGE) or "torchmetrics" in file
        self.counts["operations"] += (
            is_ours and not func.is_view and not any(w in func.name() for w in ("empty", "view"))
        )

        def on_host():
            host_args, host_kwargs = tree_map_only(torch.Tensor, self.twin, (args, kwargs))
            return func(*host_args, **(host_kwargs | ({"device": "cpu"} if "device" in kwargs else {})))

        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if kwargs.get("device") == torch.device("cpu") or needs_values:
            self.counts["syncs"] += is_ours and function != "start_copy_to_host"
            result = on_host()
            return result.to("meta") if needs_values and isinstance(result, torch.Tensor) else result
        result = func(*args, **kwargs)
        is_known = all(tensor in self.twins or not tensor.is_meta for tensor in inputs)
        if isinstance(result, torch.Tensor) and not result.is_floating_point() and is_known:
            self.twins[result] = on_host()
        return result


def count(config, shape, options, ids):
    """Return the counts of one of the monitor's later measurements, with its loss and its check of the weights."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    batches = list((ids[:PROBE_TOKENS] % config.vocab_size).reshape(-1, *shape))
    monitor, device = StructureMonitor(batches, **options), Device()
    measurement.wait_for = lambda _: device.counts.update(["syncs"])  # on a GPU, it waits for all copies at once
    measurement.unwatched = nullcontext  # which would hide its work from this mode too
    with device, warnings.catch_warnings(action="ignore"):  # random values give findings
        start_monitor(monitor, model, None)
        tracker = monitor.tracker
        tracker.findings = []
        tracker._diagnosis._is_causal = True  # which the first measurement finds out, from values
        tracker.note_loss(torch.zeros((), device="meta"))
        device.counts.clear()
        assert tracker.measure(1) is not None
        counts, passes = device.counts.copy(), len(tracker.source.current.passes)
    return counts["operations"], counts["syncs"], passes


def operations(args):
    row = table("Model", "Batches", "Options", "Device operations", "Host syncs", "Passes over the probe")
    for name, config, shape, options in CASES:
        said = ", ".join(f"`{key}={value:_}`" for key, value in options.items())
        counts = count(config, shape, options, args.ids)
        row(name, f"{shape[0]} x {shape[1]:,}", said, *(f"{number:,}" for number in counts))
