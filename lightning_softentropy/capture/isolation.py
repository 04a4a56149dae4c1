"""Run a model in the middle of training, and leave torch's and Python's global state as it was."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, backends, nn

from .internals import replacing_flex_attention, unwatched

_MOST_SCORES = 2**24  # that FlexAttention holds at once

ours = SimpleNamespace(is_running=False)  # whether a forward pass is one of our own, and not the training's


def seed_randomness(device: torch.device, seed: int) -> None:
    """Seed the global generators of Python, NumPy, torch's CPU and one device."""
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):  # torch.manual_seed would seed every other device too
        torch.get_device_module(device).set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def private_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators, and put their states back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type in ("cpu", "meta") else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
        try:
            seed_randomness(device, seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _precision(owner: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    def write(value: str) -> None:
        owner.fp32_precision = "none"  # inherit it, if that gives the value
        if owner.fp32_precision != value:
            owner.fp32_precision = value

    return partial(getattr, owner, "fp32_precision"), write


# How to read and to write each of torch's global flags. One that others inherit from comes before them.
_FLAGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),
    (backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp),
    (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
    (backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp),
    _attribute(backends.mkldnn, "enabled"),
    *(_attribute(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
    _precision(backends),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute(backends.cudnn, "allow_tf32"),
    _precision(backends.cuda.matmul),
    _precision(getattr(backends.mkldnn, "matmul", None)),
]


def _read(flag: Callable[[], Any]) -> Any:
    with suppress(RuntimeError, AttributeError):  # torch refuses to read one TF32 interface once the other was used
        return flag()


@contextmanager
def kept_flags() -> Iterator[None]:
    """Put back any of torch's global flags that changes. The others are not written."""
    before = [_read(read) for read, _ in _FLAGS]
    try:
        yield
    finally:
        for (read, write), value in zip(_FLAGS, before, strict=True):
            if value is not None and _read(read) != value:
                write(value)


@contextmanager
def evaluating(root: nn.Module) -> Iterator[None]:
    """Put a model in eval mode, with no graph and no compiler, so that late hooks fire and nothing recompiles."""
    modes = [(module, module.training) for module in root.modules()]
    with (
        kept_flags(),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        replacing_flex_attention(lambda operator: partial(_attend_in_parts, operator)),
    ):
        backends.mha.set_fastpath_enabled(False)  # it passes nested tensors between the layers
        try:
            was_running, ours.is_running = ours.is_running, True
            for module, _ in modes:
                module.training = False
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "flex_attention called without")
                yield
        finally:
            ours.is_running = was_running
            for module, mode in modes:
                module.training = mode
            torch.clear_autocast_cache()  # an autocast around us would train on our casts, which have no graph


def _attend_in_parts(
    operator: Any, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, block_mask: Any, *more: Any
) -> tuple[Tensor, ...]:
    """Without its compiler FlexAttention builds every score at once, so it is given a few queries at a time."""
    *blocks, mask_mod = block_mask
    size = max(_MOST_SCORES // (query.shape[0] * query.shape[1] * key.shape[2]), 1)
    parts = []
    for start in range(0, query.shape[2], size):

        def score(value: Any, batch: Any, head: Any, q: Any, k: Any, start: int = start) -> Any:
            return score_mod(value, batch, head, q + start, k)

        def mask(batch: Any, head: Any, q: Any, k: Any, start: int = start) -> Any:
            return mask_mod(batch, head, q + start, k)

        with unwatched():  # it writes to no tensor, and torch 2.6 refuses to run it under a WriteWatcher
            parts.append(operator(query[:, :, start : start + size], key, value, score, (*blocks, mask), *more))
    return tuple(torch.cat(results, 2) for results in zip(*parts, strict=True))
