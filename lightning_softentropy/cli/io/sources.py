"""Where a model and its tokenizer are, and whether their files have changed."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..console import UserError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "tokenizer.model")
_MODEL_SUFFIXES = {".safetensors", ".bin", ".json", ".txt", ".model"}
_TOKENIZER_PART = re.compile(r"token|vocab|merges|\.model$")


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
                folder = Path(tokenizer) if tokenizer else tokenizer_folder(self)
                files += [file for file in folder.glob("*") if _TOKENIZER_PART.search(file.name)]
        stats = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())
        return hashlib.sha256(json.dumps(stats).encode()).hexdigest()[:16]


def tokenizer_folder(source: Source) -> Path:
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
