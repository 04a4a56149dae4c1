"""The texts of one file: plain text, CSV, JSON, Parquet, Arrow or CoNLL-U."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..console import UserError, first_line, warn
from .corpus import Piece, pieces_of
from .files import LONGEST_RECORD, format_suffix, open_bytes, read_chunks, too_long, whole_lines
from .tables import find_column, missing_column, read_rows
from .treebanks import read_sentences

_TABLES, _JSON, _ARROW = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json"), (".parquet", ".arrow")
_TREEBANKS = (".conllu", ".conll")
SUFFIXES = {".txt", *_TABLES, *_JSON, *_ARROW, *_TREEBANKS}

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*("|$)|\s*\[\s*$')
_STARTS_A_DOCUMENT = re.compile(r"\s*(\[|\{\s*$)")  # a list, or an object that is spread over lines
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_ROWS_AT_ONCE = 1024
_RECORDS_SEARCHED = 100

Place = str  # such as "a.csv, line 3"


def read_file(path: Path, columns: Sequence[str], tag_names: list[str]) -> Iterator[Piece]:
    """Read as the extension says. A table's text is in the first of ``columns`` that it has."""
    suffix = format_suffix(path)
    if suffix in _TREEBANKS:
        return read_sentences(path, tag_names)
    if suffix in _TABLES:
        _, column, rows = read_rows(path, columns, "--text-column", free_text=True)
        return _checked((f"{path}, line {number}", cells[column]) for number, cells in rows)
    if suffix in _ARROW:
        return _checked(_arrow_values(path, columns))

    chunks = read_chunks(path)
    number, first = _first_filled(chunks)
    chunks = chain([first], chunks)  # a pipe cannot be opened twice
    if suffix in _JSON or (suffix != ".txt" and _STARTS_AS_JSON.match(first)):
        read = _json_document if _STARTS_A_DOCUMENT.match(first) else _json_lines
        return read_records(read(chain(["\n"] * (number - 1), chunks), path), columns, path)
    return _plain_lines(chunks)


def read_records(
    records: Iterable[tuple[Place, Mapping[str, Any]]], columns: Sequence[str], source: object
) -> Iterator[Piece]:
    """The texts of records. The first record that has one of ``columns`` decides which it is."""
    records, top = iter(records), []
    for place, record in islice(records, _RECORDS_SEARCHED):
        top.append((place, record))
        if find_column(list(record), columns) is not None:
            break
    if not top:
        return
    key = _text_column(list(dict.fromkeys(name for _, record in top for name in record)), columns, source)
    yield from _checked((place, _field(record, key)) for place, record in chain(top, records))


def _field(record: Mapping[str, Any], key: str) -> object:
    if key in record:
        return record[key]
    index = find_column(list(record), [key])  # in another letter case
    return None if index is None else list(record.values())[index]


def _checked(values: Iterable[tuple[Place, object]]) -> Iterator[Piece]:
    """Turn a column's values into pieces. Of the faults that can be passed over, the first of each kind is named."""
    has_skipped = has_mended = False
    for place, value in values:
        if value is None:
            if not has_skipped:
                warn(f"{place} has no text. It is skipped, as are any later ones like it.")
            has_skipped = True
            continue
        if not isinstance(value, str):
            raise UserError(
                f"{place}: the text column holds {type(value).__name__}, not text. Name another with --text-column."
            )
        # JSON can spell half of a surrogate pair, as when a post was cut inside an emoji. No tokenizer takes that.
        text, count = _HALF_A_CHARACTER.subn("\N{REPLACEMENT CHARACTER}", value)
        if count and not has_mended:
            warn(f"{place} has half of a Unicode character. It is read as U+FFFD, as are any later ones.")
            has_mended = True
        yield from pieces_of([text])


def _text_column(names: Sequence[str], columns: Sequence[str], source: object) -> str:
    if (index := find_column(names, columns)) is None:
        raise missing_column(source, names, columns, "--text-column")
    return names[index]


def _first_filled(chunks: Iterator[str]) -> tuple[int, str]:
    """Skip the blank lines. Return the next line's number and its start."""
    number = 1
    for chunk in chunks:
        if chunk.strip():
            return number, chunk
        number += chunk.endswith("\n")
    return number, ""


def _plain_lines(chunks: Iterator[str]) -> Iterator[Piece]:
    def line_from(chunk: str) -> Iterator[str]:
        yield chunk
        while not chunk.endswith("\n") and (chunk := next(chunks, "")):
            yield chunk

    for first in chunks:
        yield from pieces_of(line_from(first))


def _json_lines(chunks: Iterator[str], path: Path) -> Iterator[tuple[Place, Mapping[str, Any]]]:
    for number, line in enumerate(whole_lines(chunks, path), start=1):
        if line.strip():
            yield _record(f"{path}, line {number}", _parse_json(line.rstrip(), path, number))


def _json_document(chunks: Iterator[str], path: Path) -> Iterator[tuple[Place, Mapping[str, Any]]]:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if size > LONGEST_RECORD:
            raise too_long(f"The JSON in {path}")
    document = _parse_json("".join(parts), path, 1)
    for number, value in enumerate(document if isinstance(document, list) else [document], start=1):
        yield _record(f"{path}, record {number}", value)


def _parse_json(text: str, path: Path, first_line_number: int) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line_number + error.lineno - 1}, column {error.colno} is not valid JSON "
            f'({error.msg}). Give one object like {{"text": "..."}} on each line, or one list of them. '
            "A file whose name ends in .txt is read as plain text."
        ) from None


def _record(place: Place, value: object) -> tuple[Place, Mapping[str, Any]]:
    if not isinstance(value, dict):
        raise UserError(f'{place}: {json.dumps(value)[:40]} is not a JSON object like {{"text": "..."}}.')
    return place, value


def _arrow_values(path: Path, columns: Sequence[str]) -> Iterator[tuple[Place, object]]:
    import pyarrow.ipc
    import pyarrow.parquet

    is_parquet = format_suffix(path) == ".parquet"
    number = 1
    try:
        with open_bytes(path) as file:
            if is_parquet:
                # Without these options, a whole row group is read at once.
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                column = _text_column(table.schema_arrow.names, columns, path)
                batches = table.iter_batches(batch_size=_ROWS_AT_ONCE, columns=[column])
            else:
                batches = pyarrow.ipc.open_stream(file)
                column = _text_column(batches.schema.names, columns, path)
            for batch in batches:
                for value in batch.column(column):
                    yield f"{path}, record {number}", value.as_py()
                    number += 1
    except (pyarrow.ArrowException, UnicodeError) as error:
        kind = "Parquet" if is_parquet else "an Arrow stream"
        raise UserError(f"{path}, record {number} cannot be read as {kind}: {first_line(error)}") from None
