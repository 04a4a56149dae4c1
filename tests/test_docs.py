"""Run the snippets of the README and docs/, and the docstrings' examples."""

import doctest
import importlib
import pkgutil
import re
import shlex
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import typer

import lightning_softentropy
from lightning_softentropy.cli import app
from tests import zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(page, monkeypatch):
    short = partialmethod(L.Trainer.__init__, max_steps=2, accelerator="cpu", enable_progress_bar=False)
    monkeypatch.setattr(L.Trainer, "__init__", short)
    names = {
        "module": zoo.LM(),
        "model": zoo.tiny(),
        "batch": zoo.text(),
        "dataset": [{**row, "labels": row["input_ids"]} for row in zoo.examples(zoo.text())],
        "train_loader": zoo.loader(),
        "val_loader": zoo.loader(seed=1),
        "tokenizer": SimpleNamespace(decode=str),
    }
    given = set(names)
    for code in snippets(page, "python"):
        exec(compile(code, page.name, "exec"), names)
    assert (set(names) - given) & {"F", *lightning_softentropy.__all__}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    scripts = [ROOT / path for path in re.findall(r"python ((?:benchmarks|examples)/\S+\.py)", text)]
    assert [path for path in links + scripts if not path.exists()] == []


def test_docstring_examples():
    modules = pkgutil.walk_packages(lightning_softentropy.__path__, "lightning_softentropy.")
    results = [doctest.testmod(importlib.import_module(m.name)) for m in modules if not m.name.endswith("__main__")]
    assert sum(result.attempted for result in results) > 10 and not any(result.failed for result in results)


def test_commands_that_need_downloads_at_least_parse():
    blocks = "".join(block for page in PAGES for block in snippets(page, "sh")).replace("\\\n", " ")
    lines = [shlex.split(line, comments=True) for line in blocks.splitlines() if line.startswith("softentropy ")]
    commands = typer.main.get_command(app).commands
    assert len(lines) > 5
    for _, name, *arguments in lines:
        assert commands[name].make_context(name, arguments).params
