"""Run code in the middle of training, and leave no trace of it."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@contextmanager
def private_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators, and put their states back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":  # torch.manual_seed would seed the devices that are not forked, too
            torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def restore(current: dict[Any, Any], saved: dict[Any, Any]) -> None:
    """Make a dict equal to a saved one, without ever emptying it under another thread."""
    for key in current.keys() - saved.keys():
        del current[key]
    current.update(saved)


def sharded_modules(root: nn.Module) -> list[Any]:
    """Return the modules that FSDP2 has sharded, outermost first."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [module for module in root.modules() if isinstance(module, sharded)]


@contextmanager
def evaluating(root: nn.Module, device: torch.device, seed: int, sharded: bool) -> Iterator[None]:
    """Put a model in eval mode, with no graph and no compiler, and afterwards undo all that its forward changed.

    That is each submodule's own mode, its buffers, and what it caches, such as dynamic RoPE's frequencies. A sharded
    model's wrappers keep their own books in its attributes, so there only plain values are put back.
    """
    saved = [(m, dict(vars(m)), {name: vars(m)[name].copy() for name in ("_buffers", *_HOOKS)}) for m in root.modules()]
    # Large buffers are constant tables, and not worth a copy.
    buffers = [(b, b._version, b.clone()) for b in root.buffers() if not b.is_inference() and b.numel() <= 2**16]
    lists = [(v, v.copy()) for _, own, _ in saved for k, v in own.items() if type(v) in (list, dict) and k[0] != "_"]
    fast_path = torch.backends.mha.get_fastpath_enabled()
    with private_randomness(device, seed), torch.compiler.set_stance("force_eager"), torch.no_grad():
        try:
            torch.backends.mha.set_fastpath_enabled(False)  # it passes nested tensors between the layers
            for module, _, _ in saved:
                module.training = False  # train() may do more, such as merging LoRA weights
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
            for module, attributes, registries in saved:
                if sharded:
                    vars(module).update({k: v for k, v in attributes.items() if isinstance(v, int | float)})
                else:
                    restore(vars(module), attributes)
                for name in ("_buffers",) if sharded else registries:
                    restore(vars(module)[name], registries[name])
            for current, before in lists:  # such as auxiliary losses, which the next training step would add up
                if isinstance(current, list):
                    current[:] = before
                else:
                    restore(current, before)
            for buffer, version, value in buffers:
                if buffer._version != version:
                    buffer.copy_(value)
            for module in sharded_modules(root):
                module.reshard()
