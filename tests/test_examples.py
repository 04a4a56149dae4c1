"""The examples, run as a user runs them but for a few steps."""

import importlib
import math
import random
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TINY = "--steps 7 --layers 1 --width 32 --heads 2 --vocab-size 300 --block-size 16 --batch-size 32 --monitor-every 4"


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for variable in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # so that seed_everything's changes are undone
        monkeypatch.setenv(variable, "0")


@pytest.fixture
def corpus():
    return importlib.import_module("corpus")


@pytest.fixture
def text_file(tmp_path):
    words = ["the", "a", "cat", "dog", "sees", "chases", "quickly", "and", "bird", "sleeps"]
    rng = random.Random(0)
    path = tmp_path / "text.txt"
    path.write_text("\n".join(" ".join(rng.choices(words, k=40)) for _ in range(200)))
    return path


@pytest.mark.parametrize("name", ["gpt", "bert"])
def test_example_logs_curves_and_leaves_checkpoints_that_load_alone(name, text_file, tmp_path, capsys):
    out = tmp_path / "runs"
    importlib.import_module(name).main(
        [*TINY.split(), "--data", str(text_file), "--out", str(out), "--regularize", "1"]
    )

    printed = capsys.readouterr().out
    assert "disentanglement/token" in printed
    assert "unigram entropy" in printed and "Findings:" in printed
    assert f"tensorboard --logdir {out}" in printed

    run = out / "version_0"
    events = EventAccumulator(str(run)).Reload()
    assert [event.step for event in events.Scalars("structure/entropy")] == [0, 1, 2, 4, 7]
    assert all(math.isfinite(event.value) for event in events.Scalars("loss/validation"))

    paths = sorted((run / "checkpoints").iterdir())
    checkpoints = [torch.load(path, weights_only=True) for path in paths]
    assert [checkpoint["global_step"] for checkpoint in checkpoints] == [2, 4, 6, 7]
    config = checkpoints[-1]["hyper_parameters"]["config"]
    architecture = getattr(transformers, config["architectures"][0])
    model = architecture(architecture.config_class.from_dict(config))
    model.load_state_dict({key.removeprefix("model."): value for key, value in checkpoints[-1]["state_dict"].items()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "tokenizer")
    assert model(**tokenizer("the cat sleeps", return_tensors="pt")).logits.shape[-1] == len(tokenizer)


def test_default_text_is_plentiful_and_its_splits_share_nothing(corpus):
    train, validation = (set(split["text"]) for split in corpus.load_text(None))
    assert sum(map(len, train)) > 1_000_000
    assert validation and not train & validation


def test_dataset_column_is_chosen_by_name(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "dataset"  # laid out as a dataset's repository on the Hub is
    datasets.Dataset.from_dict({"body": [f"line {i}" for i in range(40)], "id": range(40)}).to_parquet(
        folder / "train.parquet"
    )
    train, validation = corpus.load_text(str(folder), "body")
    assert len(train) == 38
    assert validation[:] == {"text": ["line 38", "line 39"]}
    with pytest.raises(SystemExit, match=r"--text-column.*body"):
        corpus.load_text(str(folder))


def test_a_local_file_is_read_without_a_request(corpus, text_file, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.load, "get_session", session := Mock())
    assert len(corpus.load_text(str(text_file))[0]) == 190
    session.assert_not_called()


def test_a_table_gives_its_column_and_not_its_lines(corpus, tmp_path):
    (path := tmp_path / "chat.CSV").write_text("id,message\n0,\n" + "1,hello\n" * 40)
    assert set(corpus.load_text(str(path), "message")[0]["text"]) == {"hello"}
    path.write_bytes("text\ncafé\n".encode("cp1252"))
    with pytest.raises(SystemExit, match="UTF-8"):
        corpus.load_text(str(path))


@pytest.mark.parametrize("flag", ["--steps=0", "--heads=3", "--mask-rate=15"])
def test_impossible_flags_are_named(flag, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module("bert").main([flag])
    assert f"error: {flag.partition('=')[0]}" in capsys.readouterr().err


def test_missing_or_short_text_is_named(corpus, tmp_path):
    path = tmp_path / "short.txt"
    with pytest.raises(SystemExit, match="no file"):
        corpus.load_text(str(path))
    path.write_text("one line")
    with pytest.raises(SystemExit, match="at least 20"):
        corpus.load_text(str(path))


def test_bert_masks_at_the_rate_asked_and_hides_every_validation_target(text_file):
    bert = importlib.import_module("bert")
    torch.manual_seed(0)
    tokenizer, train, validation = bert.make_data(bert.parser.parse_args([*TINY.split(), "--data", str(text_file)]))
    inputs, labels = (torch.cat(parts) for parts in zip(*((b["input_ids"], b["labels"]) for b in train), strict=True))
    chosen = labels != -100
    assert (inputs[:, 0] == tokenizer.cls_token_id).all() and (inputs[:, -1] == tokenizer.sep_token_id).all()
    assert chosen[:, 1:-1].float().mean() == pytest.approx(0.25, abs=0.02)
    assert (inputs[chosen] == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.03)
    assert (inputs[chosen] == labels[chosen]).float().mean() == pytest.approx(0.1, abs=0.03)

    first, again = next(iter(validation)), next(iter(validation))
    assert torch.equal(first["labels"], again["labels"])
    assert torch.equal(first["input_ids"] == tokenizer.mask_token_id, first["labels"] != -100)
