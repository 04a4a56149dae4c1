"""Reading Lightning checkpoints, and saying why a checkpoint cannot be loaded and how to measure it in Python."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..console import UserError, first_line

_OWN_MODEL = "model = build_model()  # your own code: the module as it was trained"
_PLAIN = "so only your own code can rebuild the model."


def read_checkpoint(path: Path, allow_pickle: bool) -> dict[str, Any]:
    """A Lightning checkpoint whose hyperparameter ``config`` is a transformers config, which is returned as a dict."""
    if path.suffix in (".safetensors", ".bin", ".json") and (path.parent / "config.json").is_file():
        raise UserError(f"{path} is one file of a transformers model. Give its folder, {path.parent}.")
    if path.suffix == ".safetensors":
        raise UserError(f"{path} holds only weights, {_PLAIN}", _safetensors_code(path))
    checkpoint = _load(path, allow_pickle)
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise UserError(
            f"{path} is no Lightning checkpoint, {_PLAIN}", _code_by_content(path, checkpoint, allow_pickle)
        )
    config = checkpoint.get("hyper_parameters", {}).get("config")
    if hasattr(config, "to_dict"):
        config = checkpoint["hyper_parameters"]["config"] = config.to_dict()
    if not isinstance(config, dict) or "model_type" not in config:
        raise UserError(
            f"{path} holds weights but no transformers config, {_PLAIN}", lightning_code(path, allow_pickle)
        )
    return checkpoint


def _load(path: Path, allow_pickle: bool) -> Any:
    """Mapped rather than read, so that looking up the step is cheap and optimizer states never enter memory."""
    with path.open("rb") as file:
        start = file.read(32)
    is_archive = zipfile.is_zipfile(path)  # torch's format since 1.6, and the only one that can be mapped
    try:
        return torch.load(path, map_location="cpu", weights_only=not allow_pickle, mmap=is_archive)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"{path} holds objects of code that cannot be imported here ({first_line(error)}). "
            "Measure it where that code is.",
            lightning_code(path, allow_pickle),
        ) from None
    except Exception as error:  # unpickling other bytes can raise anything
        is_pickle = is_archive or start.startswith(pickle.PROTO)
        if isinstance(error, pickle.UnpicklingError) and is_pickle and not allow_pickle:
            named = re.search(r"GLOBAL (\S+)", str(error))
            example = f" such as {named[1]}" if named else ""
            raise UserError(
                f"{path} holds pickled objects{example}, which could run code. If you trust it and it holds a "
                "transformers model, pass --allow-pickle. Any other model needs your own code.",
                lightning_code(path, allow_pickle=True),
            ) from None
        raise UserError(
            f"{path} is damaged, or is no checkpoint: torch cannot read its {path.stat().st_size:,} bytes, "
            f"which start with {start!r}."
        ) from None


def without_config(folder: Path) -> UserError:
    """Why a checkpoint's folder that has no transformers config cannot be loaded."""
    if (folder / "adapter_config.json").is_file():
        code = _code("from peft import AutoPeftModel", f"model = AutoPeftModel.from_pretrained({str(folder)!r})")
        return UserError(f"{folder} holds a PEFT adapter, and not the weights of the model that it adapts.", code)
    if (file := folder / "model.safetensors").is_file():
        return UserError(f"{folder} holds weights but no transformers config, {_PLAIN}", _safetensors_code(file))
    if (file := folder / "pytorch_model.bin").is_file():
        return UserError(f"{folder} holds weights but no transformers config, {_PLAIN}", _torch_code(file, "", False))
    if any(folder.rglob("*.distcp")):
        return UserError(
            f"{folder} is a sharded checkpoint. Join it into one file first, with `fabric consolidate` or "
            "`accelerate merge-weights`."
        )
    if any(folder.rglob("*_model_states.pt")):
        return UserError(f"{folder} is a DeepSpeed checkpoint. Join it into one file first, with its zero_to_fp32.py.")
    return UserError(f"{folder} has no config.json that names a model_type. Was its saving interrupted?")


def lightning_code(path: Path, allow_pickle: bool) -> str:
    return _torch_code(path, "['state_dict']", allow_pickle)


def _code_by_content(path: Path, content: Any, allow_pickle: bool) -> str:
    """The code for what ``torch.save`` wrote: a whole module, its weights, or a dict with those under one key."""
    if isinstance(content, torch.nn.Module):
        return _code("import torch", f"model = torch.load({str(path)!r}, map_location='cpu', weights_only=False)")
    keys = [key for key, value in content.items() if _is_state_dict(value)] if isinstance(content, dict) else []
    return _torch_code(path, f"[{keys[0]!r}]" if keys else "", allow_pickle)


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(item, torch.Tensor) for item in value.values())


def _torch_code(path: Path, index: str, allow_pickle: bool) -> str:
    load = f"saved = torch.load({str(path)!r}, map_location='cpu', weights_only={not allow_pickle})"
    return _code("import torch", _OWN_MODEL, load, f"model.load_state_dict(saved{index})")


def _safetensors_code(path: Path) -> str:
    return _code("from safetensors.torch import load_model", _OWN_MODEL, f"load_model(model, {str(path)!r})")


def _code(import_line: str, *loading: str) -> str:
    measure = "report = analyze(model, batches)  # batches: a DataLoader, or a list of batches"
    return "\n".join(
        [import_line, "from lightning_softentropy import analyze", *loading, measure, "print(report.summary)"]
    )
