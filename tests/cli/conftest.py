from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from lightning_softentropy.cli import main

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "log", "and", "then", "home"]


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def error(self) -> str:
        """The message of a command that failed as it should: in one line, with status 1."""
        [line] = [line for line in self.err.splitlines() if line.startswith("Error: ")]
        assert self.code == 1
        assert "Traceback" not in self.err
        return line


@pytest.fixture
def run(capsys):
    def run(*args) -> Outcome:
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def offline_in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    # transformers 4 keeps copies of both.
    monkeypatch.setattr("transformers.utils.hub._is_offline_mode", True, raising=False)
    monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", str(tmp_path / "hub"), raising=False)


@pytest.fixture
def undrawn(monkeypatch):
    """Rendering takes most of a command's time on tiny inputs, so most tests leave it out."""
    monkeypatch.setattr(Figure, "savefig", lambda self, file, **kwargs: file.write(b"undrawn"))


@pytest.fixture
def make_tokenizer():
    def make(specials: bool = False) -> PreTrainedTokenizerFast:
        vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
        backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        if specials:
            special_tokens = [("[CLS]", 2), ("[SEP]", 3)]
            backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=special_tokens)
        return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", pad_token="[PAD]")

    return make


@pytest.fixture
def make_gpt():
    def make(seed: int = 0, width: int = 32, depth: int = 1) -> GPT2LMHeadModel:
        torch.manual_seed(seed)
        size = {"n_embd": width, "n_layer": depth, "n_head": 2, "n_positions": 16, "vocab_size": 4 + len(WORDS)}
        return GPT2LMHeadModel(GPT2Config(**size, bos_token_id=None, eos_token_id=None)).eval()

    return make


@pytest.fixture
def save_gpt(make_gpt, make_tokenizer):
    def save(folder: str | Path, **options) -> GPT2LMHeadModel:
        model = make_gpt(**options)
        model.save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return model

    return save


@pytest.fixture
def text(tmp_path) -> Path:
    rng = np.random.default_rng(0)
    path = tmp_path / "text.txt"
    path.write_text("\n".join(" ".join(rng.choice(WORDS, rng.integers(6, 15))) for _ in range(40)))
    return path
