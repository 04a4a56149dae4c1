"""What a run stores: its state in checkpoints, which holds none of the user's data, and the probe's own file."""

import dataclasses
import io
import sys
import zlib
from collections import UserDict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import fsspec
import numpy as np
import torch
from torch import Tensor

from ..capture.batches import Batch, for_user, to_bytes
from .history import History

FORMAT = 2  # of our state in checkpoints


def check_format(state: dict[str, Any], owner: str) -> None:
    """Refuse state that a later version wrote."""
    if state.get("format") not in range(1, FORMAT + 1):
        raise ValueError(
            f"The checkpoint holds {owner} state of format {state.get('format')}, and this version reads formats up to "
            f"{FORMAT}. Upgrade lightning-softentropy."
        )


def pack(value: Any) -> Tensor:
    """Compress tensors and plain containers to bytes."""
    return torch.frombuffer(bytearray(zlib.compress(to_bytes(value), 3)), dtype=torch.uint8).clone()


def unpack(packed: Tensor) -> Any:
    """Undo :func:`pack`, without running any pickled code."""
    return torch.load(io.BytesIO(zlib.decompress(packed.cpu().numpy().tobytes())), weights_only=True)


def batches_of_format_1(state: dict[str, Any]) -> list[Batch]:
    """Return the probe that a tracker's state of format 1 holds. It kept every mapping and dataclass as a dict."""
    return [] if state.get("probe") is None else [Batch(for_user(content)) for content in unpack(state["probe"])]


def _state_path(folder: str, prefix: str) -> str:
    return f"{folder}/_softentropy-state-{prefix.replace('/', '_')}.pt"


def save_state(state: dict[str, Any], folder: str, prefix: str) -> None:
    """Write a tracker's state to a file of its own. A kill leaves the old file or the new one."""
    filesystem, path = fsspec.core.url_to_fs(_state_path(folder, prefix))
    filesystem.pipe_file(f"{path}.partial", to_bytes(state | {"format": FORMAT}))
    filesystem.mv(f"{path}.partial", path)


def load_state(folder: str, prefix: str, step: int) -> dict[str, Any] | None:
    """Return what :func:`save_state` wrote, as it was at a step, if there is such a file."""
    filesystem, path = fsspec.core.url_to_fs(_state_path(folder, prefix))
    if not filesystem.exists(path):
        return None
    state = torch.load(io.BytesIO(filesystem.cat_file(path)), weights_only=True)
    check_format(state, "StructureMonitor")
    history = History.from_state(state["history"]).until(step)
    findings = [finding for finding in state["findings"] if finding["step"] <= step]
    return state | {"history": history.state_dict(), "findings": findings}


def _probe_path(folder: str, fingerprint: str) -> str:
    return f"{folder}/_softentropy-probe-{fingerprint}.pt"  # transformers pushes no file with this start to the Hub


def save_probe(batches: list[Batch], folder: str, fingerprint: str) -> None:
    """Write a probe's batches to a file of their own."""
    content = to_bytes([vars(batch) for batch in batches])
    with fsspec.open(_probe_path(folder, fingerprint), "wb", auto_mkdir=True) as file:
        file.write(content)


def load_probe(folders: Sequence[str], fingerprint: str) -> list[Batch]:
    """Return the batches in the first folder that has this probe's file, or none. It runs no pickled code."""
    for folder in folders:
        filesystem, path = fsspec.core.url_to_fs(_probe_path(folder, fingerprint))
        if filesystem.exists(path):
            content = filesystem.cat_file(path)
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
            with torch.serialization.safe_globals([*_ARRAY_PARTS, *filter(_only_holds_data, map(_imported, names))]):
                return [Batch(**fields) for fields in torch.load(io.BytesIO(content), weights_only=True)]
    return []


_ARRAY_PARTS: list[Any] = [
    np.empty(0).__reduce__()[0],
    np.ndarray,
    np.dtype,
    *{type(np.dtype(c)) for c in "?bBhHiIlLefdU"},
]


def _imported(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), attribute, None)


def _only_holds_data(cls: Any) -> bool:
    if not isinstance(cls, type):
        return False
    is_container = issubclass(cls, UserDict | SimpleNamespace) or dict in cls.__bases__ or hasattr(cls, "_fields")
    return is_container or dataclasses.is_dataclass(cls)
