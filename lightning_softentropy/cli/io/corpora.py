"""From ``--data`` to a corpus: a file, a folder or a dataset, read no further than is needed."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ..console import UserError, first_line, note, quoted
from .corpus import Corpus, Piece
from .files import format_suffix, is_compressed
from .folders import files_of_split, list_files, read_files
from .formats import SUFFIXES, read_file, read_records

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_TEXT_COLUMNS = ("text", "sentence", "content")
_HUB_TEXTS = 10_000
# Counting words does not bound text that has no spaces, or one endless line, so characters are counted too.
_CHARACTERS_A_TOKEN = 16
_CHARACTERS_ALWAYS_ALLOWED = 2**24


def read_corpus(
    data: str,
    *,
    column: str | None = None,
    config: str | None = None,
    split: str | None = None,
    num_texts: int | None = None,
    num_tokens: int | None = None,
    out: Path | None = None,
) -> Corpus:
    """Read ``data`` from its start, and no further than ``num_texts`` or ``num_tokens`` need.

    The folder ``out`` is no part of the corpus, even where it lies inside ``data``.
    """
    path, corpus = Path(data), Corpus()
    columns = _TEXT_COLUMNS if column is None else (column,)
    if _is_saved_dataset(path):
        _fill(corpus, read_records(_dataset_records(data, config, split), columns, data), num_texts, num_tokens)
    elif path.is_dir():
        if out is not None and out.resolve() == path.resolve():
            raise UserError(
                f"--out {out} is the folder of --data, so results would be read as text. Use another --out."
            )
        files = list(list_files(path, out=out))
        if split or config:
            files = files_of_split(path, files, config, split or "train")
        with closing(read_files(files, columns, corpus.tag_names)) as pieces:
            _fill(corpus, pieces, num_texts, num_tokens)
    elif path.exists():
        _fill(corpus, read_file(path, columns, corpus.tag_names), num_texts, num_tokens)
    elif HUB_NAME.fullmatch(data) and format_suffix(path) not in SUFFIXES and not is_compressed(path):
        if num_texts is None and num_tokens is None:
            num_texts = _HUB_TEXTS
            note(f"Reading up to {num_texts:,} texts of {data}; --num-texts or --num-tokens sets another amount.")
        _fill(corpus, read_records(_dataset_records(data, config, split), columns, data), num_texts, num_tokens)
    else:
        raise UserError(f"{data}: no such file. --data takes a file, a folder or a Hub dataset's name.")
    if next(iter(corpus), None) is None:
        raise UserError(f"{data} holds no text.")
    return corpus


def _fill(corpus: Corpus, pieces: Iterable[Piece], num_texts: int | None, num_tokens: int | None) -> None:
    """Add pieces until there is enough text for any model's tokenizer."""
    most_words = num_tokens or math.inf  # a word is at least one token
    most_characters = max(_CHARACTERS_A_TOKEN * most_words, _CHARACTERS_ALWAYS_ALLOWED)
    texts = words = characters = 0
    for piece in pieces:
        texts += piece.is_last
        words += len(piece.text.split())
        characters += len(piece.text)
        if characters >= most_characters:
            corpus.add(piece._replace(is_last=True))
            return
        corpus.add(piece)
        if piece.is_last and (texts == num_texts or words >= most_words):
            return


def _is_saved_dataset(path: Path) -> bool:
    """Whether ``save_to_disk`` wrote this folder."""
    has_one_split = (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    return has_one_split or (path / "dataset_dict.json").is_file()


def _dataset_records(name: str, config: str | None, split: str | None) -> Iterator[tuple[str, Mapping[str, Any]]]:
    import datasets

    split = split or "train"
    try:
        if Path(name).is_dir():
            records = _chosen_split(datasets.load_from_disk(name), split, name)
        else:
            records = datasets.load_dataset(name, config, split=split, streaming=True)
        for number, record in enumerate(records, start=1):
            yield f"{name}, record {number}", record
    except UserError:
        raise
    except Exception as error:  # datasets, the Hub client and its HTTP library each raise their own
        raise UserError(
            f"{name} is no file, and cannot be streamed as a dataset (check the name, --data-config and --split): "
            f"{first_line(error)}"
        ) from None


def _chosen_split(dataset: Any, split: str, name: str) -> Sequence[Mapping[str, Any]]:
    if not isinstance(dataset, dict):
        return dataset
    if split not in dataset:
        raise UserError(f"{name} has no split {split!r}; it has {quoted(dataset)}. Name one with --split.")
    if others := [other for other in dataset if other != split]:
        note(f"Reading the split {split!r} of {name}, and not {quoted(others)}.")
    return dataset[split]
