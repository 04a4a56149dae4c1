"""The one way in which the commands write and delete files: they touch only what they wrote themselves."""

import csv
import hashlib
import io
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..console import UserError
from .tables import escape
from .unrecorded import earlier_outputs

RECORD = ".softentropy.sha256"


class OutputFolder:
    """A folder with a record of the checksum and name of each file that a command has written there.

    A file is ours while its content is one that the record lists, so a table that someone has edited is theirs.
    The record is only appended to, and before the file is written. So neither an interruption nor a second job in
    the same folder can leave a file of ours unlisted.
    """

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UserError(f"--out {path} is a file. Give a folder.")
        self.path = path

    def check(self, names: Iterable[str]) -> None:
        """Refuse now, before any work or writing, if one of these files could not be written later."""
        record = self._record()
        for name in names:
            if os.path.lexists(self.path / name) and not self._is_ours(name, record):
                raise UserError(
                    f"{self.path / name} would be overwritten, and softentropy did not write it, or it was changed "
                    "since. Move it away, or use another --out."
                )

    def write(self, name: str, content: bytes) -> None:
        """Replace a file in one step, so that an interrupted command leaves the old one or the new one."""
        self.check([name])
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._add_to_record(_entry(name, content))
        partial = path.with_name(f".{path.name}.{os.urandom(6).hex()}.partial")
        partial.write_bytes(content)
        partial.replace(path)

    def create(self, name: str, content: bytes) -> None:
        """Write a file that must not exist, or raise ``FileExistsError``."""
        self._add_to_record(_entry(name, content))
        with (self.path / name).open("xb") as file:
            file.write(content)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        """Write a table without its index. Text that a spreadsheet would run as a formula gets an apostrophe."""
        safe = table.rename(columns=escape)
        for column in safe.select_dtypes(exclude="number"):
            safe[column] = safe[column].map(escape)
        text = safe.to_csv(index=False, lineterminator="\n")
        if re.search("[;\t\r]", text):  # pandas leaves these bare, and a spreadsheet may start a cell after one
            text = safe.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        self.write(name, text.encode(errors="backslashreplace"))

    def write_figure(self, name: str, figure: Figure) -> None:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=100)
        self.write(name, buffer.getvalue())

    def remove(self, pattern: str) -> None:
        """Delete our own files whose names match, so that no figure of an earlier run passes for one of this run."""
        record = self._record()
        for name in {entry.partition("  ")[2] for entry in record}:
            if fnmatchcase(name, pattern) and self._is_ours(name, record):
                (self.path / name).unlink()

    def _is_ours(self, name: str, record: set[str]) -> bool:
        path = self.path / name
        return path.is_file() and not path.is_symlink() and _entry(name, path.read_bytes()) in record

    def _record(self) -> set[str]:
        if (self.path / RECORD).exists():
            return set((self.path / RECORD).read_text(encoding="utf-8").splitlines())
        return {_entry(name, (self.path / name).read_bytes()) for name in earlier_outputs(self.path)}

    def _add_to_record(self, entry: str) -> None:
        record = self._record()
        new = {entry} - record if (self.path / RECORD).exists() else {entry} | record
        with (self.path / RECORD).open("a", encoding="utf-8") as file:
            file.write("".join(f"{line}\n" for line in sorted(new)))


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}"
