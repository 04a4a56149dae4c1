"""What the commands print: results on standard output, everything else on standard error, from the first process."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    import pandas as pd


class UserError(Exception):
    """A fault in the input. Its message names the cause and the remedy, and is all that the user sees.

    ``code`` is for a model that the command cannot load: the lines of Python that measure it.
    """

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def is_first_process() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def note(message: str) -> None:
    if is_first_process():
        typer.echo(message, err=True)


def warn(message: str) -> None:
    note(f"Warning: {message}")


def report_error(message: str) -> None:
    typer.echo("Error: " + " ".join(message.splitlines()), err=True)


def show_code(code: str) -> None:
    note("To measure it in Python:\n\n" + textwrap.indent(code, "    ") + "\n")


def show(text: str) -> None:
    typer.echo(text)


def show_table(table: pd.DataFrame, *, index: bool = True) -> None:
    show(table.to_string(index=index, float_format="{:.3f}".format, na_rep="-"))


def quoted(names: Iterable[object]) -> str:
    return ", ".join(repr(str(name)) for name in names)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose message may run to a page."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
