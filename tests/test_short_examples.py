import importlib
import re
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("name", ["plain_torch", "transformers_trainer", "fabric_loop"])
def test_it_runs_and_prints_a_measure(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    corpus = importlib.import_module("corpus")
    monkeypatch.setattr(corpus, "python_documentation", lambda: list(corpus.topics.values()))  # quicker to gather
    importlib.import_module(name).main(1)
    assert re.search(r"share/\w+:? -?0\.\d{3}", capsys.readouterr().out)
