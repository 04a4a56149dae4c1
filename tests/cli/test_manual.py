"""Run every ``softentropy`` command of the docs, with tiny stand-ins under the names of its models, texts and runs."""

import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import typer

from lightning_softentropy.cli import app
from tests.cli.test_compare import trained  # noqa: F401
from tests.test_docs import PAGES, snippets

BLOCKS = "".join(block for page in PAGES for block in snippets(page, "sh")).replace("\\\n", " ")
COMMANDS = [line.removeprefix("softentropy ") for line in BLOCKS.splitlines() if line.startswith("softentropy ")]


def expanded(line):
    """Split a line into words as a shell does, with its braces. A pattern that matches nothing is a name."""
    return subprocess.run(["bash", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True).stdout.splitlines()


def stand_in_text(given, text):
    data = Path(given["data"])
    if not data.suffix:
        data.mkdir(parents=True)
        if given["data_config"]:
            card = f"---\nconfigs:\n- config_name: {given['data_config']}\n  data_files: train.txt\n---\n"
            (data / "README.md").write_text(card)
        data = data / "train.txt"
    shutil.copy(text, data)


def test_the_docs_have_commands_of_every_kind():
    assert {line.split()[0] for line in COMMANDS} == {"analyze", "curves", "compare", "correlate"}


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[:40])
def test_a_command_of_the_docs_runs(line, run, undrawn, save_gpt, text, trained):  # noqa: F811
    name, *words = expanded(line)
    given = typer.main.get_command(app).commands[name].make_context(name, list(words)).params
    paths = words[: next((place for place, word in enumerate(words) if word.startswith("--")), None)]
    if name == "analyze":
        for seed, model in enumerate(paths):
            save_gpt(model, seed=seed)
        stand_in_text(given, text)
    elif name == "correlate":
        models = [f"seed{seed}" for seed in range(4)]
        for seed, model in enumerate(models):
            save_gpt(model, seed=seed)
        run("analyze", *models, "--data", text, "--out", paths[0].removesuffix("/summary.csv"))
        pd.DataFrame({"model": models, "task": [0.1, 0.4, 0.3, 0.2]}).to_csv(paths[1], index=False)
    else:
        for recipe, folder in zip(["slow", "fast"], paths, strict=False):
            shutil.copytree(trained / recipe, folder)
    before = set(Path().rglob("*.csv"))
    outcome = run(name, *words)
    assert outcome.code == 0, outcome.err
    assert set(Path().rglob("*.csv")) > before
