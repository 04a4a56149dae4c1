"""From a name on the command line to models: Hub names with revisions, folders, and the checkpoints of a run."""

import hashlib
import json
import os
import pickle
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..console import UserError, first_line, note
from .corpora import HUB_NAME

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "tokenizer.model")
_MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".txt", ".model"}
_TOKENIZER_PART = re.compile(r"token|vocab|merges|\.model$")
_PICKLE_REFUSED = "holds pickled objects, which could run code, or is damaged. If you trust it, pass --allow-pickle."


@dataclass(frozen=True)
class Source:
    """Where one model is. ``run`` is shared by the checkpoints or revisions of one training run."""

    name: str
    location: str
    run: str
    revision: str | None = None
    step: int | None = None

    def fingerprint(self, tokenizer: str | None = None) -> str:
        """Changes when the local files of the model or its tokenizer do. What is on the Hub is known by its name."""
        path = Path(self.location)
        files = [file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES] if path.is_dir() else [path]
        with suppress(UserError):  # loading reports a missing tokenizer
            if tokenizer or path.exists():
                folder = Path(tokenizer) if tokenizer else _tokenizer_folder(self)
                files += [file for file in folder.glob("*") if _TOKENIZER_PART.search(file.name)]
        stats = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())
        return hashlib.sha256(json.dumps(stats).encode()).hexdigest()[:16]


def find_models(name: str, *, allow_pickle: bool = False) -> list[Source]:
    """The model that ``name`` stands for, or a run's checkpoints in the order of training."""
    path = Path(name)
    if not path.exists():
        location, _, revision = name.partition("@")
        if Path(location).exists():
            raise UserError(f"{name}: only Hub models have revisions, and {location} is a local path.")
        if not HUB_NAME.fullmatch(location) or path.suffix.lower() == ".ckpt":
            raise UserError(f"{name}: no such file or folder, and not a Hub name like EleutherAI/pythia-70m@step1000.")
        return [Source(name, location, location, revision or None, _step_in(revision))]
    if path.is_file():
        return [Source(name, name, str(path.parent), step=_read_checkpoint(path, allow_pickle).get("global_step"))]

    if (path / "config.json").is_file():
        if any(path.glob("checkpoint-*/config.json")):
            note(f"{name} is read as one model. For its checkpoints, give {path / 'checkpoint-*'}.")
        step = _step_in(path.name)
        return [Source(name, name, name if step is None else str(path.parent), step=step)]
    folders = [config.parent for config in path.rglob("checkpoint-*/config.json")]
    sources: list[Source] = []
    for item in folders + sorted(path.rglob("*.ckpt"), key=lambda file: (file.name.startswith("last"), file)):
        location = os.path.join(name, item.relative_to(path))
        try:
            [source] = find_models(location, allow_pickle=allow_pickle)
        except UserError:  # loading reports it again, in its turn, and the run's other checkpoints are measured
            source = Source(location, location, str(item.parent))
        if not (item.name.startswith("last") and any(_same(source, other, allow_pickle) for other in sources)):
            sources.append(source)
    if not sources:
        raise UserError(f"{name} holds no model: no config.json, *.ckpt file or checkpoint-N folder.")
    sources.sort(key=lambda source: (source.run, source.step or 0, source.name))
    return sources if len(sources) > 1 else [replace(sources[0], name=name)]


def _same(one: Source, other: Source, allow_pickle: bool) -> bool:
    """Whether two files hold one checkpoint, as last.ckpt and a numbered one usually do."""
    if one.step is None or (one.run, one.step) != (other.run, other.step) or Path(other.location).is_dir():
        return False
    first, second = (_read_checkpoint(Path(source.location), allow_pickle)["state_dict"] for source in (one, other))
    return first.keys() == second.keys() and all(
        torch.equal(value, second[key]) for key, value in first.items() if isinstance(value, torch.Tensor)
    )


def _step_in(name: str) -> int | None:
    match = re.fullmatch(r"(?:step|checkpoint-)(\d+)", name)
    return int(match[1]) if match else None


def _read_checkpoint(path: Path, allow_pickle: bool) -> dict[str, Any]:
    """Mapped rather than read, so that looking up the step is cheap and optimizer states never enter memory."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=not allow_pickle, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} {_PICKLE_REFUSED}") from None
    except (RuntimeError, EOFError, OSError, ImportError, AttributeError) as error:
        raise UserError(
            f"{path} is damaged, or is no Lightning checkpoint (for a transformers model, give its folder): "
            f"{first_line(error)}"
        ) from None
    config = checkpoint.get("hyper_parameters", {}).get("config") if isinstance(checkpoint, dict) else None
    if hasattr(config, "to_dict"):
        config = checkpoint["hyper_parameters"]["config"] = config.to_dict()  # type: ignore[union-attr]
    if not isinstance(config, dict) or "model_type" not in config or "state_dict" not in checkpoint:
        raise UserError(
            f"{path} does not say which model it holds. Save `config.to_dict()` as the hyperparameter `config`, "
            "or export the model with `save_pretrained` and give that folder."
        )
    return checkpoint


def load_model(
    source: Source, *, dtype: str = "float32", allow_pickle: bool = False, trust_remote_code: bool = False
) -> Any:
    """The model without its head. Unless asked, loading runs no code from the checkpoint or its repository."""
    import transformers

    # Otherwise, loading .bin weights from the Hub asks a web service to open a pull request that converts them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    options = {"dtype": getattr(torch, dtype), "output_loading_info": True}
    try:
        if Path(source.location).is_file():
            checkpoint = _read_checkpoint(Path(source.location), allow_pickle)
            config = transformers.AutoConfig.for_model(**checkpoint["hyper_parameters"]["config"])
            weights = {key.replace("_orig_mod.", ""): value for key, value in checkpoint["state_dict"].items()}
            weights = {key.removeprefix("model."): value for key, value in weights.items() if key.startswith("model.")}
            if not weights:
                raise UserError(f"{source.name} has no weights under `model.`. Export it with `save_pretrained`.")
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
        raise _load_error(source.name, "model", source.location, error) from None
    # transformers fills missing weights at random. The pooler comes after the last layer, so it does not matter.
    if missing := sorted(key for key in info["missing_keys"] if "pooler" not in key):
        raise UserError(f"{source.name} lacks {len(missing)} weights that its config needs, such as {missing[0]}.")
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
        location = str(_tokenizer_folder(source))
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


def _tokenizer_folder(source: Source) -> Path:
    """A checkpoint's tokenizer may belong to its run; any other model must have its own."""
    path = Path(os.path.abspath(source.location))
    if path.is_file():
        roots = list(path.parents[: 2 if path.parent.name == "checkpoints" else 1])
    else:
        roots = [path] if source.step is None else [path, path.parent]
    for root in roots:
        for folder in (root, root / "tokenizer"):
            if any((folder / file).is_file() for file in _TOKENIZER_FILES):
                return folder
    raise UserError(f"{source.name} has no tokenizer saved with it. Name one with --tokenizer.")


def _chain(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_chain(error.__context__)]


def _load_error(name: str, what: str, location: str, error: Exception) -> UserError:
    # transformers 4 raises an error of its own while it handles the refusal.
    if any(isinstance(cause, pickle.UnpicklingError) for cause in _chain(error)):
        return UserError(f"{name} {_PICKLE_REFUSED}")
    if "trust_remote_code" in str(error):
        return UserError(f"{name} needs code from its own repository. If you trust it, pass --trust-remote-code.")
    if Path(location).exists():
        return UserError(f"{name}: cannot load the {what}: {first_line(error)}")
    return UserError(f"{name} is no local path, and the Hub gave no such {what}: {first_line(error)}")
