"""Reading the text to measure on: plain text, CSV, JSON Lines, Parquet, CoNLL-U or a streamed Hub dataset."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from ..console import UserError, first_line, note, warn
from .tables import find_column, missing_column, read_lines, read_rows

NO_LABEL = -100
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

_TEXT_COLUMNS = ("text", "sentence", "content")
_FILE_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".conllu", ".conll"}
_HUB_TEXTS = 10_000


@dataclass
class Corpus:
    """Texts and, from CoNLL-U, each character's part of speech as an index into ``tag_names``."""

    texts: list[str] = field(default_factory=list)
    tags: list[list[int]] = field(default_factory=list)
    tag_names: list[str] = field(default_factory=list)

    def digest(self) -> str:
        """Identifies the content, so that results outlive a renamed file but not an edited one."""
        digest = hashlib.sha256()
        for items in (self.texts, self.tags, self.tag_names):
            for item in items:
                digest.update(json.dumps(item).encode())
        return digest.hexdigest()


def read_corpus(
    data: str,
    *,
    column: str | None = None,
    config: str | None = None,
    split: str = "train",
    num_texts: int | None = None,
    num_tokens: int | None = None,
) -> Corpus:
    """Read ``data`` from its start, and no further than ``num_texts`` or ``num_tokens`` need."""
    path, corpus = Path(data), Corpus()
    suffix = path.suffix.lower()
    wanted = _TEXT_COLUMNS if column is None else (column,)
    is_file = path.exists() and not path.is_dir()
    items: Iterable[tuple[str, list[int]]]
    if is_file and suffix in (".conllu", ".conll"):
        items = _conllu_sentences(path, corpus.tag_names)
    elif is_file:
        items = _cleaned(_file_texts(path, wanted), data)
    elif path.is_dir() or (HUB_NAME.fullmatch(data) and suffix not in _FILE_SUFFIXES):
        items = _cleaned(_dataset_texts(data, config, split, wanted), data)
        if num_texts is None and num_tokens is None:
            num_texts = _HUB_TEXTS
            note(f"Reading up to {num_texts:,} texts of {data}; --num-texts or --num-tokens sets another amount.")
    else:
        raise UserError(f"{data}: no such file. --data takes a file, a dataset folder or a Hub dataset's name.")

    words = 0
    for text, tags in items:
        corpus.texts.append(text)
        if tags:
            corpus.tags.append(tags)
        words += len(text.split())  # a word is at least one token
        if len(corpus.texts) == num_texts or (num_tokens is not None and words >= num_tokens):
            break
    if not corpus.texts:
        raise UserError(f"{data} holds no text.")
    return corpus


def _normalize(text: str) -> str:
    """Text that looks the same gets the same tokens, whichever program saved it."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def _cleaned(values: Iterable[object], source: str) -> Iterator[tuple[str, list[int]]]:
    warned = False
    for number, value in enumerate(values, start=1):
        if isinstance(value, str):
            if text := _normalize(value):
                yield text, []
        elif value is not None:
            raise UserError(
                f"{source}, record {number}: the text column holds {type(value).__name__}, not text. "
                "Name another with --text-column."
            )
        elif not warned:
            warned = True
            warn(f"{source}: records without text are skipped, record {number} being the first.")


def _file_texts(path: Path, wanted: Sequence[str]) -> Iterable[object]:
    match path.suffix.lower():
        case ".csv" | ".tsv":
            _, column, rows = read_rows(path, wanted, "--text-column", free_text=True)
            return (cells[column] for _, cells in rows)
        case ".jsonl" | ".ndjson" | ".json":
            return _field(_json_records(path), wanted, path)
        case ".parquet":
            return _parquet_texts(path, wanted)
        case _:
            return read_lines(path)


def _text_column(names: Sequence[str], wanted: Sequence[str], source: object) -> str:
    if (index := find_column(names, wanted)) is None:
        raise missing_column(source, names, wanted, "--text-column")
    return names[index]


def _field(records: Iterable[Mapping[str, Any]], wanted: Sequence[str], source: object) -> Iterator[object]:
    key = None
    for record in records:
        key = key or _text_column(list(record), wanted, source)
        yield record.get(key)


def _json_records(path: Path) -> Iterator[Mapping[str, Any]]:
    for number, line in enumerate(read_lines(path), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            record = None
        if not isinstance(record, dict):
            raise UserError(
                f"{path}, line {number}: {line.strip()[:40]!r} is not a JSON object. JSON Lines has one on each line, "
                'like {"text": "..."}, with no array, commas or comments around them.'
            )
        yield record


def _parquet_texts(path: Path, wanted: Sequence[str]) -> Iterator[object]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            column = _text_column(file.schema_arrow.names, wanted, path)
            for batch in file.iter_batches(batch_size=1024, columns=[column]):
                yield from batch.column(0).to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from None


def _dataset_texts(name: str, config: str | None, split: str, wanted: Sequence[str]) -> Iterator[object]:
    import datasets

    try:
        if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):  # from save_to_disk
            records = datasets.load_from_disk(name)
            records = records[split] if isinstance(records, dict) else records
        else:
            records = datasets.load_dataset(name, config, split=split, streaming=True)
        yield from _field(records, wanted, name)
    except UserError:
        raise
    except Exception as error:  # datasets, the Hub client and its HTTP library each raise their own
        raise UserError(
            f"{name} is no file, and cannot be streamed as a dataset (check the name, --data-config and --split): "
            f"{first_line(error)}"
        ) from None


def _conllu_sentences(path: Path, tag_names: list[str]) -> Iterator[tuple[str, list[int]]]:
    """Each sentence as it was written, with a tag for every character. New tags are appended to ``tag_names``."""
    import conllu

    numbered = enumerate((line.strip() for line in read_lines(path)), start=1)
    for filled, group in groupby(numbered, key=lambda item: bool(item[1])):
        lines = [(number, line) for number, line in group if not line.startswith("#")]
        if not filled or not lines:
            continue
        for number, line in lines:
            if line.count("\t") != 9:
                raise UserError(f"{path}, line {number}: a CoNLL-U word line has ten fields separated by tabs.")
        try:
            tokens = conllu.parse_token_and_metadata("\n".join(line for _, line in lines))
        except conllu.exceptions.ParseException as error:
            raise UserError(f"{path}, sentence at line {lines[0][0]}: {first_line(error)}") from None
        text, tags = "", []
        for piece, tag in _written_pieces(tokens):
            if tag not in (None, "_", *tag_names):
                tag_names.append(str(tag))
            text += piece
            tags += [tag_names.index(tag) if tag in tag_names else NO_LABEL] * len(piece)
        yield text.rstrip(), tags


def _written_pieces(tokens: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str | None]]:
    """A sentence's surface text in pieces, each with its universal part of speech."""
    words = {token["id"]: token for token in tokens if isinstance(token["id"], int)}
    covered = 0
    for token in tokens:
        if isinstance(token["id"], int):
            if token["id"] <= covered:
                continue
            parts = [token]
        elif token["id"] and token["id"][1] == "-":  # a contraction, followed by its words
            first, _, covered = token["id"]
            parts = [words[index] for index in range(first, covered + 1) if index in words]
        else:  # an elided word
            continue
        if "".join(part["form"] for part in parts) == token["form"]:  # do + n't
            yield from ((_normalize(part["form"]), part["upos"]) for part in parts)
        else:  # del = de + el: no character belongs to one word
            yield _normalize(token["form"]), None
        if (token["misc"] or {}).get("SpaceAfter") != "No":
            yield " ", None
