"""From a name on the command line to models: Hub names with revisions, folders, and the checkpoints of a run."""

import filecmp
import os
import pickle
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..console import UserError, first_line
from .checkpoints import lightning_code, read_checkpoint, without_config
from .corpora import HUB_NAME
from .sources import Source, tokenizer_folder

_WEIGHTS = re.compile(r"model.*\.safetensors|pytorch_model.*\.bin")


def find_models(name: str, *, allow_pickle: bool = False) -> list[Source]:
    """The model that ``name`` stands for, or all the models in a folder, in the order of training."""
    path = Path(name)
    if not path.exists():
        location, _, revision = name.partition("@")
        if Path(location).exists():
            raise UserError(f"{name}: only Hub models have revisions, and {location} is a local path.")
        if not HUB_NAME.fullmatch(location) or path.suffix.lower() == ".ckpt":
            raise UserError(f"{name}: no such file or folder, and not a Hub name like EleutherAI/pythia-70m@step1000.")
        return [Source(name, location, location, revision or None, _step_in(revision))]
    if path.is_file():
        return [Source(name, name, str(path.parent), step=read_checkpoint(path, allow_pickle).get("global_step"))]

    sources: list[Source] = []
    # Checkpoints that may repeat another come after it.
    for item in sorted(_saved_models(path), key=lambda item: (item.name.startswith("last"), item)):
        location = name if item == path else os.path.join(name, item.relative_to(path))
        source = _source_at(location, allow_pickle)
        if not (item.name.startswith("last") and any(_same(source, other, allow_pickle) for other in sources)):
            sources.append(source)
    if not sources:
        raise UserError(f"{name} holds no model: no config.json with a model_type, *.ckpt file or checkpoint-N folder.")
    sources = [_with_step_of_twin(source, sources) for source in sources]
    sources.sort(key=_training_order)
    return sources if len(sources) > 1 else [replace(sources[0], name=name)]


def _saved_models(folder: Path) -> list[Path]:
    """The checkpoints and models in a folder, itself included. A checkpoint counts even if it cannot be loaded."""
    if folder.suffix == ".ckpt" or re.fullmatch(r"checkpoint-\d+", folder.name):
        return [folder]
    found = []
    for child in folder.iterdir():
        if child.name.startswith("."):
            continue
        if child.suffix == ".ckpt" or (child.is_symlink() and _has_config(child)):
            found.append(child)
        elif child.is_dir() and not child.is_symlink():  # links could lead round in a circle
            found += _saved_models(child)
    is_model = _has_config(folder) or (folder / "adapter_config.json").is_file()
    # A Trainer's folder may have the config before it has the final weights.
    return [folder, *found] if is_model and (_weight_files(folder) or not found) else found


def _has_config(folder: Path) -> bool:
    """Whether a folder has a transformers config. Many programs call their own settings config.json."""
    file = folder / "config.json"
    return file.is_file() and b'"model_type"' in file.read_bytes()


def _weight_files(folder: Path) -> list[str]:
    return sorted(file.name for file in folder.iterdir() if _WEIGHTS.fullmatch(file.name))


def _source_at(location: str, allow_pickle: bool) -> Source:
    path = Path(location)
    if path.is_dir():
        step = _step_in(path.name)
        return Source(location, location, location if step is None else str(path.parent), step=step)
    try:
        step = read_checkpoint(path, allow_pickle).get("global_step")
    except (UserError, OSError):  # loading reports it again, in its turn, and the other checkpoints are measured
        step = None
    return Source(location, location, str(path.parent), step=step)


def _with_step_of_twin(source: Source, sources: list[Source]) -> Source:
    """A Trainer's final model takes the step of a checkpoint with the same weights, which may be the best one."""
    folder = Path(source.location)
    if source.step is not None or not folder.is_dir() or not (files := _weight_files(folder)):
        return source
    for other in sources:
        is_its_checkpoint = other.step is not None and Path(other.location).parent == folder
        if is_its_checkpoint and filecmp.cmpfiles(folder, other.location, files, shallow=False)[0] == files:
            return replace(source, run=other.run, step=other.step)
    return source


def _training_order(source: Source) -> tuple[Path, bool, int, str]:
    """By run and step, with a run's final model, which is the run's folder itself, at its end."""
    run = Path(source.run)
    return run, Path(source.location) == run, source.step or 0, source.name


def _same(one: Source, other: Source, allow_pickle: bool) -> bool:
    """Whether two files hold one checkpoint, as last.ckpt and a numbered one usually do."""
    is_same_step = one.step is not None and (one.run, one.step) == (other.run, other.step)
    if not is_same_step or Path(one.location).is_dir() or Path(other.location).is_dir():
        return False
    first, second = (read_checkpoint(Path(source.location), allow_pickle)["state_dict"] for source in (one, other))
    return first.keys() == second.keys() and all(
        torch.equal(value, second[key]) for key, value in first.items() if isinstance(value, torch.Tensor)
    )


def _step_in(name: str) -> int | None:
    match = re.fullmatch(r"(?:step|checkpoint-)(\d+)", name)
    return int(match[1]) if match else None


def load_model(
    source: Source, *, dtype: str = "float32", allow_pickle: bool = False, trust_remote_code: bool = False
) -> Any:
    """The model without its head. Unless asked, loading runs no code from the checkpoint or its repository."""
    import transformers

    # Otherwise, loading .bin weights from the Hub asks a web service to open a pull request that converts them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    options = {"dtype": getattr(torch, dtype), "output_loading_info": True}
    path = Path(source.location)
    if path.is_dir() and not _has_config(path):
        raise without_config(path)
    code = lightning_code(path, allow_pickle) if path.is_file() else ""
    try:
        if path.is_file():
            checkpoint = read_checkpoint(path, allow_pickle)
            config = transformers.AutoConfig.for_model(**checkpoint["hyper_parameters"]["config"])
            weights = {key.replace("_orig_mod.", ""): value for key, value in checkpoint["state_dict"].items()}
            weights = {key.removeprefix("model."): value for key, value in weights.items() if key.startswith("model.")}
            if not weights:
                raise UserError(f"{source.name} does not keep its transformers model in the attribute `model`.", code)
            model_class = transformers.MODEL_MAPPING[type(config)]
            model, info = model_class.from_pretrained(None, config=config, state_dict=weights, **options)
        else:
            model, info = transformers.AutoModel.from_pretrained(
                source.location,
                revision=source.revision or "main",
                weights_only=not allow_pickle,
                trust_remote_code=trust_remote_code,
                **options,
            )
    except UserError:
        raise
    except Exception as error:  # transformers, safetensors, the Hub client and its HTTP library each raise their own
        raise _load_error(source.name, "model", source.location, error, code) from None
    # transformers fills missing weights at random. The pooler comes after the last layer, so it does not matter.
    if missing := sorted(key for key in info["missing_keys"] if "pooler" not in key):
        raise UserError(
            f"{source.name} lacks {len(missing)} weights that its config needs, such as {missing[0]}.", code
        )
    return model.eval()


def context_length(model: Any, tokenizer: Any) -> int:
    """The most tokens that a sequence may hold."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa's positions start after this index
        positions -= padding + 1
    return min(positions, tokenizer.model_max_length) if positions > 0 else tokenizer.model_max_length


def load_tokenizer(source: Source, name: str | None = None, *, trust_remote_code: bool = False) -> Any:
    """The tokenizer called ``name``, or else the model's own."""
    import transformers

    location, revision = name or source.location, None if name else source.revision
    if name is None and Path(location).exists():
        location = str(tokenizer_folder(source))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            location, revision=revision or "main", trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise _load_error(name or source.name, "tokenizer", location, error) from None
    # Given a config and no vocabulary, transformers builds a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{location} has no tokenizer vocabulary. Name a tokenizer with --tokenizer.")
    return tokenizer


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def _load_error(name: str, what: str, location: str, error: Exception, code: str = "") -> UserError:
    # transformers 4 raises its own error while it handles that of pickle.
    if any(isinstance(cause, pickle.UnpicklingError) for cause in _causes(error)):
        return UserError(
            f"{name} holds pickled objects, which could run code, or is damaged. If you trust it, pass --allow-pickle."
        )
    if "trust_remote_code" in str(error):
        return UserError(f"{name} needs code from its own repository. If you trust it, pass --trust-remote-code.")
    if Path(location).exists():
        return UserError(f"{name}: cannot load the {what}: {first_line(error)}", code)
    return UserError(f"{name} is no local path, and the Hub gave no such {what}: {first_line(error)}")
