"""Precision and device rules that all the arithmetic follows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

_PRECISION_PER_BACKEND = hasattr(torch.backends, "fp32_precision")  # since torch 2.9


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype to compute in: float32, or float64 for float64 input."""
    return torch.promote_types(tensor.dtype, torch.float32)


def sum_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype of long-running sums: float64 wherever the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without making the host wait for a GPU."""
    if tensor.device.type == "cpu" and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def start_copy_to_host(tensor: Tensor) -> Tensor:
    """Return a copy on the CPU, which may be read once :func:`wait_for` has returned."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def wait_for(device: torch.device) -> None:
    """Wait until a GPU has done all that it was asked to."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


@contextmanager
def on_cpu() -> Iterator[None]:
    """Make new tensors on the CPU, as label work does, whatever ``torch.set_default_device`` says."""
    # A device context slows every torch call, so it is entered only when needed.
    # In torch 2.6, get_default_device overlooks such a context, so a new tensor is asked.
    with nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        yield


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right`` at the precision of its dtype, since the scale would multiply any error by 100.

    Where the user allows TF32 or bfloat16 products, it multiplies in float64, so that no global flag has to change.
    """
    if _rounds_products(left.device):
        return (left.double() @ right.double()).to(left.dtype)
    with without_autocast(left.device):
        return left @ right


def _rounds_products(device: torch.device) -> bool:
    """Whether torch's flags let this device multiply float32 matrices in TF32 or bfloat16."""
    if device.type not in ("cpu", "cuda"):
        return False
    if not _PRECISION_PER_BACKEND:
        return torch.get_float32_matmul_precision() != "highest"
    backend = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return backend.fp32_precision in ("tf32", "bf16")


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which operations keep the dtype of their inputs."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def ratio(top: Tensor, bottom: Tensor, *, zero: float = 1e-6, otherwise: float = 0.0) -> Tensor:
    """Divide, giving ``otherwise`` where the denominator is within ``zero`` of 0. NaN stays NaN.

    Assignments are float32, so entropies below the default ``zero`` are rounding error, and their ratios noise.
    """
    vanishes = bottom.abs() <= zero
    return (top / bottom.masked_fill(vanishes, 1.0)).masked_fill_(vanishes, otherwise)
