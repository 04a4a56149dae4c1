"""The ``softentropy`` command. Subcommands import their libraries when they run, so that only one needs an extra."""

from collections.abc import Sequence

import typer

from . import analyze, compare, correlate, curves
from .console import UserError, report_error

__all__ = ["main"]

_HF_EXTRA = {"conllu", "datasets", "huggingface_hub", "pyarrow", "tokenizers", "transformers"}

app = typer.Typer(
    help="Measure the information structure of models, and study it across checkpoints, sizes and tasks.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (analyze.analyze, curves.curves, compare.compare, correlate.correlate):
    app.command(no_args_is_help=True)(command)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line and exit. A mistake of the user's ends in one line and status 1, not in a traceback."""
    try:
        app(args, prog_name="softentropy")
    except UserError as error:
        report_error(str(error))
    except OSError as error:
        report_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _HF_EXTRA:
            raise
        report_error(f"This needs {package}, which the `hf` extra installs: run `pip install '.[hf]'` in the checkout.")
    raise SystemExit(1)
