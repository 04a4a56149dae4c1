"""Reading the sentences of a CoNLL-U file, with their parts of speech."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from ..console import UserError, first_line
from .corpus import NO_LABEL, Piece, normalize
from .files import read_lines


def read_sentences(path: Path, tag_names: list[str]) -> Iterator[Piece]:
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
        for word, tag in _written_words(tokens):
            if tag not in (None, "_", *tag_names):
                tag_names.append(str(tag))
            text += word
            tags += [tag_names.index(tag) if tag in tag_names else NO_LABEL] * len(word)
        yield Piece(text.rstrip(), tags)


def _written_words(tokens: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, str | None]]:
    """A sentence's words and spaces as they were written, each with its universal part of speech."""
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
            yield from ((normalize(part["form"]).strip(), part["upos"]) for part in parts)
        else:  # del = de + el: no character belongs to one word
            yield normalize(token["form"]).strip(), None
        if (token["misc"] or {}).get("SpaceAfter") != "No":
            yield " ", None
