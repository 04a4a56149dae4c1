import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import DEFAULT, Mock

import pandas as pd
import pytest
import torch
import transformers

from lightning_softentropy import StructureMonitor, analyze
from lightning_softentropy.cli import study
from lightning_softentropy.cli.io.batching import make_batches
from lightning_softentropy.cli.io.corpora import read_corpus
from tests import zoo
from tests.cli.test_models import save_checkpoint
from tests.reference import assert_values, plugin_only

VERSION_1 = Path(__file__).parent / "results_v1"


@pytest.fixture
def measure(run, text, undrawn):
    return lambda *args: run("analyze", "--data", text, "--out", "out", "--accelerator", "cpu", *args)


def summary() -> pd.DataFrame:
    return pd.read_csv("out/summary.csv", index_col="model")


def test_writes_tables_and_figures_for_models_in_the_order_given(run, save_gpt, text):
    save_gpt("wide", width=64, depth=2)
    save_gpt("=narrow $x_$")
    outcome = run("analyze", "./wide", "=narrow $x_$", "--data", text, "--out", "out")

    assert outcome.code == 0
    assert "disentanglement" in outcome.out and "./wide" in outcome.out
    assert list(summary().index) == ["./wide", "'=narrow $x_$"]
    assert {"entropy", "plugin/share/bigram", "subspace/share/residual", "optimality/trigram"} <= set(summary())
    assert pd.read_csv("out/layers.csv")["layer"].tolist() == [0, 1, 2, 0, 1]
    assert (pd.read_csv("out/stderr.csv")["entropy"] > 0).all()
    assert pd.read_csv("out/models.csv")[["depth", "width"]].to_numpy().tolist() == [[2, 64], [1, 32]]
    assert json.loads(Path("out/settings.json").read_text())["format_version"] == 2
    figures = {path.stem for path in Path("out/figures").iterdir() if path.read_bytes().startswith(b"\x89PNG")}
    assert figures >= {"size", "size_plugin", "depth", "width", "layers", "information_plane"}


def test_values_are_those_of_the_python_function(measure, save_gpt, make_tokenizer, text):
    model = save_gpt("gpt")
    measure("gpt", "--labels", "token,bigram", "--batch-tokens", 50, "--scale", "calibrated", "--seed", 3)

    batch = make_tokenizer()(text.read_text().splitlines(), padding=True, return_tensors="pt")
    batch = {key: batch[key] for key in ("input_ids", "attention_mask")}
    report = analyze(model, [batch], labels=("token", "bigram"), subspace_dim=32, scale="calibrated", seed=3)
    for key, value in report.summary.items():
        # Batching by length reorders the positions, and so the shuffles behind the adjusted values.
        assert summary().at["gpt", key] == pytest.approx(value, abs=1e-5 if "plugin/" in key else 0.05), key


def test_an_interrupted_study_is_picked_up(measure, save_gpt, monkeypatch):
    save_gpt("a")
    save_gpt("b", seed=1)
    calls = []

    def interrupt_the_second(*args, **kwargs):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return analyze(*args, **kwargs)

    monkeypatch.setattr(study, "analyze", interrupt_the_second)
    assert measure("a", "b", "--scale", 100).code != 0
    first = summary()
    assert list(first.index) == ["a"]

    assert measure("b", "a", "--batch-tokens", 64, "--scale", "1e2").code == 0
    assert len(calls) == 3
    assert list(summary().index) == ["b", "a"]
    pd.testing.assert_series_equal(summary().loc["a"], first.loc["a"])
    assert "1 earlier result" in measure("a", "--scale", 100).err


def test_other_settings_or_text_neither_reuse_nor_overwrite(measure, save_gpt, text):
    save_gpt("a")
    measure("a")
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}

    assert "--num-points was 50 and is now 20" in measure("a", "--num-points", 20).error
    text.write_text("the cat sat on the mat and ran")
    assert "another text" in measure("a").error
    assert {path: path.read_bytes() for path in Path("out").rglob("*.*")} == before


def test_results_whose_settings_are_gone_are_not_reused(measure, save_gpt):
    save_gpt("a")
    measure("a")
    Path("out/settings.json").unlink()
    assert "no settings.json" in measure("a", "--num-points", 20).error


def test_a_job_with_other_settings_cannot_share_a_new_folder(measure, save_gpt, monkeypatch):
    save_gpt("a")
    save_gpt("b")

    def overtaken(*args, **kwargs):
        monkeypatch.setattr(study, "analyze", analyze)
        assert measure("b").code == 0
        return analyze(*args, **kwargs)

    monkeypatch.setattr(study, "analyze", overtaken)
    assert "--num-points was 50 and is now 10" in measure("a", "--num-points", 10).error
    assert list(summary().index) == ["b"]


def test_an_interrupted_rerun_keeps_the_finished_rows(measure, save_gpt, monkeypatch):
    for name in "abc":
        save_gpt(name)
    measure("c")
    monkeypatch.setattr(study, "analyze", Mock(wraps=analyze, side_effect=[DEFAULT, KeyboardInterrupt]))
    assert measure("a", "b", "c").code != 0
    assert list(summary().index) == ["a", "c"]


@pytest.mark.parametrize("options", [[], ["--tokenizer", "run/tokenizer"]])
def test_a_changed_tokenizer_is_measured_again(measure, make_gpt, make_tokenizer, options):
    save_checkpoint("run/a.ckpt", make_gpt())
    make_tokenizer().save_pretrained("run/tokenizer")
    measure("run", *options)
    assert "already measured" in measure("run", *options).err
    make_tokenizer(specials=True).save_pretrained("run/tokenizer")
    assert "files have changed" in measure("run", *options).err


def test_damaged_and_diverged_checkpoints_are_named_and_the_rest_measured(measure, make_gpt, make_tokenizer):
    save_checkpoint("run/good.ckpt", model := make_gpt(), 1)
    model.transformer.wte.weight.data.fill_(torch.nan)
    save_checkpoint("run/nan.ckpt", model, 2)
    Path("run/cut.ckpt").write_bytes(Path("run/good.ckpt").read_bytes()[:5000])
    make_tokenizer().save_pretrained("run")
    outcome = measure("run")
    assert "run/cut.ckpt is damaged" in outcome.error
    assert "'run/nan.ckpt' are not finite" in outcome.err and "the values are noisy" in outcome.err
    assert summary()["entropy"].isna().to_dict() == {"run/good.ckpt": False, "run/nan.ckpt": True}


def test_robertas_context_is_shorter_than_its_table_of_positions(measure, make_tokenizer):
    zoo.tiny("roberta", transformers.AutoModel, max_position_embeddings=10).save_pretrained("a")
    make_tokenizer().save_pretrained("a")
    assert "context, 9 tokens" in measure("a").err
    assert summary().at["a", "entropy"] > 0


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_the_decoder_reproduces_the_text(measure, make_tokenizer, save_gpt, text, kind):
    model = zoo.tiny(kind, transformers.AutoModelForSeq2SeqLM)
    model.save_pretrained("a")
    make_tokenizer().save_pretrained("a")
    save_gpt("gpt")
    assert "--decoder needs an encoder-decoder" in measure("a", "gpt", "--decoder", "--labels", "token").error

    batch = make_tokenizer()(text.read_text().splitlines(), padding=True, return_tensors="pt")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    wanted = analyze(model, [batch], labels=["token"], decoder=True).summary
    assert_values(summary().loc["a"], plugin_only(wanted))


def test_changed_weights_are_measured_again(measure, save_gpt):
    save_gpt("a")
    measure("a")
    before = summary().at["a", "entropy"]
    save_gpt("a", seed=1)
    assert "files have changed" in measure("a").err
    assert summary().at["a", "entropy"] != before


@pytest.mark.parametrize("bad", ["nobody/nothing", "./missing", "missing.ckpt"])
def test_an_unknown_model_fails_and_the_others_are_kept(measure, save_gpt, bad):
    save_gpt("a")
    assert bad in measure(bad, "a").error
    assert list(summary().index) == ["a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--subspace-dim", 24], "--subspace-dim 24 does not divide"),
        (["--labels", "token,colour"], "--labels has no set 'colour'"),
        (["--labels", "pos"], "CoNLL-U"),
        (["--scale", "warm"], "--scale"),
        (["--data", "missing.txt"], "no such file"),
        (["--accelerator", "abacus"], "abacus"),
    ],
)
def test_a_wrong_option_gets_one_line_and_does_not_claim_the_folder(measure, save_gpt, options, message):
    save_gpt("a")
    assert message in measure("a", *options).error
    assert not list(Path("out").glob("*"))


def test_a_missing_extra_is_named(measure, monkeypatch):
    monkeypatch.delitem(sys.modules, study.__name__)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "`hf` extra" in measure("a").error


def test_parts_of_speech_become_a_label_set(measure, save_gpt, text):
    save_gpt("a")
    sentences = [
        "".join(f"{i}\t{word}\t_\t{word.upper()}\t_\t_\t_\t_\t_\t_\n" for i, word in enumerate(line.split(), start=1))
        for line in text.read_text().splitlines()
    ]
    Path("tagged.conllu").write_text("\n".join(sentences))
    assert measure("a", "--data", "tagged.conllu", "--labels", "token,pos").code == 0
    # Each word here has a tag of its own, so the two sets are the same.
    row = summary().loc["a"]
    assert row["plugin/disentanglement/pos"] == pytest.approx(row["plugin/disentanglement/token"], abs=1e-5)
    labels = pd.read_csv("out/labels.csv", index_col="label")
    assert labels.at["CAT", "count"] == labels.at["cat", "count"] == text.read_text().split().count("cat")


def test_checkpoints_give_a_row_each_and_a_step_figure(measure, make_gpt, make_tokenizer):
    make_tokenizer().save_pretrained("run")
    steps = range(20, 130, 10)
    for step in steps:
        make_gpt(seed=step).save_pretrained(f"run/checkpoint-{step}")
    assert "show 10 of the 11 models" in measure("run", "--subspace-dim", 0, "--labels", "token").err
    assert list(summary().index) == [f"run/checkpoint-{step}" for step in steps]
    assert {path.stem for path in Path("out/figures").iterdir()} == {"step", "step_plugin", "layers"}


def test_a_tokenizer_too_large_for_the_model_is_refused(measure, save_gpt, make_tokenizer, text):
    save_gpt("a")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained("larger")
    text.write_text("the zebra sat on a mat")
    assert "--tokenizer" in measure("a", "--tokenizer", "larger").error


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_processes_give_the_values_of_one(measure, save_gpt, text):
    save_gpt("a")
    options = ["--batch-tokens", "64", "--labels", "token,bigram"]
    measure("a", *options)
    command = [sys.executable, "-m", "lightning_softentropy.cli", "analyze", "a", "./missing", "--data", str(text)]
    command += ["--out", "two", "--accelerator", "cpu", "--devices", "2", *options]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})

    assert (done.returncode, done.stderr.count("Error: ./missing")) == (1, 1), done.stderr
    pd.testing.assert_frame_equal(pd.read_csv("two/summary.csv", index_col="model"), summary(), atol=1e-5)


def test_version_1_results_open(run, undrawn):
    """The folder was written by the first release, and is never regenerated."""
    shutil.copytree(VERSION_1, "out")
    expected = summary()
    Path("out/summary.csv").unlink()

    # No such model exists here, so the command can only succeed by reusing the saved result.
    options = ["--labels", "token,bigram", "--subspace-dim", 0, "--data", "out/text.txt", "--out", "out"]
    outcome = run("analyze", "example/tiny", *options)
    assert outcome.code == 0 and "0.1.0's definition" in outcome.err
    pd.testing.assert_frame_equal(summary(), expected)


def test_version_1_results_are_extended_and_no_column_mixes_the_definitions(run, save_gpt):
    shutil.copytree(VERSION_1, "out")
    before = summary().loc["example/tiny"]
    save_gpt("new")
    options = ["--labels", "token,bigram", "--subspace-dim", 0, "--data", "out/text.txt", "--out", "out"]
    for _ in range(2):
        outcome = run("analyze", "example/tiny", "new", *options)
        assert outcome.code == 0 and "start with 0.1.0/" in outcome.err and "not finite" not in outcome.err
        old, new = summary().loc["example/tiny"].dropna(), summary().loc["new"].dropna()
        assert old.rename(lambda key: key.removeprefix("0.1.0/")).to_dict() == pytest.approx(before.to_dict())
        assert set(old.index) & set(new.index) == {key for key in before.index if key.startswith("plugin/")}
    assert run("analyze", "new", "--tokenizer", "new", *options[:-1], "alone", "--no-figures").code == 0
    assert_values(new, pd.read_csv("alone/summary.csv", index_col="model").iloc[0].dropna().to_dict())


@pytest.mark.parametrize(("content", "message"), [('{"format_version": 3}', "format version 3"), ("{", "damaged")])
def test_unreadable_settings_are_refused(measure, content, message):
    Path("out").mkdir()
    Path("out/settings.json").write_text(content)
    assert message in measure("a").error


def test_the_command_and_the_monitor_agree_on_a_checkpoint(run, make_gpt, make_tokenizer, text):
    tokenizer, module = make_tokenizer(), zoo.LM(make_gpt(depth=2))
    module.save_hyperparameters({"config": module.model.config.to_dict()})
    probe = list(make_batches(read_corpus(str(text)), tokenizer, max_length=16, batch_tokens=4096))
    trainer = zoo.trainer(monitor := StructureMonitor(probe, subspace_dim=32))
    trainer.fit(module, iter(probe * 4))
    trainer.save_checkpoint("run/last.ckpt")
    tokenizer.save_pretrained("run")
    options = ["--labels", "token,bigram,trigram", "--no-figures"]
    assert run("analyze", "run/last.ckpt", "--data", text, "--out", "out", *options).code == 0
    assert_values(pd.read_csv("out/summary.csv").iloc[0], monitor.last.summary)
    assert not Path("out/figures").exists()
