"""Run the snippets of the README and docs/, and the docstrings' examples."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Unpack, get_args, get_origin

import lightning as L
import pytest
import torch

import lightning_softentropy
from tests import zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore:StructureMonitor.*can read the token")  # the tutorial's broken run
@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(page, monkeypatch):
    build = L.Trainer.__init__
    short = {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False}
    monkeypatch.setattr(L.Trainer, "__init__", lambda self, **options: build(self, **options | short))
    names = {
        "module": zoo.LM(),
        "model": zoo.tiny(),
        "batch": zoo.text(),
        "dataset": [{**row, "labels": row["input_ids"]} for row in zoo.examples(zoo.text())],
        "train_loader": zoo.loader(),
        "val_loader": zoo.loader(seed=1),
        "tokenizer": SimpleNamespace(decode=str),
    }
    names["optimizer"] = torch.optim.AdamW(names["model"].parameters())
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


def arguments(thing):
    """The names of a function's or class's arguments, with those behind an ``**options``."""
    names = []
    for name, parameter in inspect.signature(thing).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            names.append(name)
        elif get_origin(parameter.annotation) is Unpack:
            names += get_args(parameter.annotation)[0].__annotations__
    return names


def public_things():
    things = {name: getattr(lightning_softentropy, name) for name in lightning_softentropy.__all__}
    functional = things.pop("functional")
    return things | {name: getattr(functional, name) for name in functional.__all__}


def test_the_reference_has_every_public_name_and_argument():
    quoted = " ".join(re.findall("`(.*?)`", (ROOT / "docs/reference.md").read_text(encoding="utf-8")))
    names = {word for name, thing in public_things().items() if callable(thing) for word in (name, *arguments(thing))}
    assert len(names) > 60 and not names - set(re.findall(r"\w+", quoted))


@pytest.mark.parametrize("name", ["StructureMonitor", "EntropyRegularizer", "SoftEntropyLoss"])
def test_help_lists_every_option(name):
    thing = public_things()[name]
    assert set(re.findall(r"^ +(\w+): ", thing.__doc__, re.MULTILINE)) == set(arguments(thing))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text(encoding="utf-8")):
        text = (page.parent / target if target else page).read_text(encoding="utf-8")
        headings = re.findall("^#+ (.*)", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
