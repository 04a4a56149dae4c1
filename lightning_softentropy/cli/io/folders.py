"""The texts of a folder: those of all its files, with each file that is left out named."""

import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from ..console import UserError, first_line, note, quoted, warn
from .corpus import Piece
from .files import format_suffix, open_bytes
from .formats import SUFFIXES, read_file
from .tables import NoSuchTable

_MOST_NAMED = 5


def list_files(folder: Path, *, out: Path | None = None, seen: set[Path] | None = None) -> Iterator[Path]:
    """Every file at any depth, in the order of their names. ``out`` is where the command writes."""
    seen = {folder.resolve()} if seen is None else seen
    for path in sorted(folder.iterdir()):
        if reason := _reason_to_leave_out(path, out, seen):
            note(f"{path} is left out, since {reason}.")
        elif path.is_dir():
            seen.add(path.resolve())
            yield from list_files(path, out=out, seen=seen)
        else:
            yield path


def _reason_to_leave_out(path: Path, out: Path | None, seen: set[Path]) -> str | None:
    if path.name.startswith("."):
        return "it is hidden"
    if path.name == "README.md":
        return "it describes the folder"
    if not (path.is_file() or path.is_dir()):
        return "it is a broken link, or no regular file"
    if out is not None and path.resolve() == out.resolve():
        return "the results go there"
    if path.resolve() in seen:
        return "it is the same folder as an earlier one"
    return None


def files_of_split(folder: Path, files: Sequence[Path], config: str | None, split: str) -> list[Path]:
    """Those of ``files`` that the datasets library counts as the split, by their names or by the dataset card."""
    import datasets

    try:
        splits = datasets.load_dataset_builder(os.path.abspath(folder), config).config.data_files
    except Exception as error:  # datasets has many of its own
        raise UserError(
            f"{folder} cannot be read as a dataset, which --split and --data-config ask for: {first_line(error)}"
        ) from None
    if split not in splits:
        raise UserError(f"{folder} has no split {split!r}; it has {quoted(splits)}. Name one with --split.")
    chosen = {Path(file).resolve() for file in splits[split]}
    if others := [file for file in files if file.resolve() not in chosen]:
        note(f"Left out, since they are not in the split {split!r}: {quoted(others)}.")
    return [file for file in files if file.resolve() in chosen]


def read_files(files: Sequence[Path], columns: Sequence[str], tag_names: list[str]) -> Generator[Piece, None, None]:
    """Read one file after the other. A damaged file stops the command, and one that is no corpus is left out."""
    for index, path in enumerate(files):
        if format_suffix(path) not in SUFFIXES and _is_binary(path):
            warn(f"{path} is left out, since it is not UTF-8 text.")
            continue
        try:
            yield from read_file(path, columns, tag_names)
        except NoSuchTable as error:
            warn(f"left out, since {error}")
        except GeneratorExit:  # the reader has all that it needs
            if rest := files[index + 1 :]:
                more = f" and the {len(rest) - _MOST_NAMED:,} after them" if len(rest) > _MOST_NAMED else ""
                note(
                    f"There is enough text before these files, which are not read: {quoted(rest[:_MOST_NAMED])}{more}."
                )
            raise


def _is_binary(path: Path) -> bool:
    """Whether there is a zero byte near the start, which is git's test too."""
    with open_bytes(path) as file:
        return b"\0" in file.read(8000)
