import bz2
import gzip
import hashlib
import json
import lzma
import os
import threading
import tracemalloc
from functools import partial
from pathlib import Path

import datasets
import pandas as pd
import pyarrow
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from lightning_softentropy.cli.console import UserError
from lightning_softentropy.cli.io import corpus as corpus_module
from lightning_softentropy.cli.io import files, formats
from lightning_softentropy.cli.io.batching import make_batches
from lightning_softentropy.cli.io.corpora import read_corpus
from lightning_softentropy.cli.io.corpus import Corpus

TEXTS = ["The cat, sat", "A café"]
JSON_LINES = "".join(json.dumps({"id": index, "text": text}) + "\n" for index, text in enumerate(TEXTS))
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": partial(pyarrow.compress, codec="zstd", asbytes=True),
    ".lz4": partial(pyarrow.compress, codec="lz4", asbytes=True),
}


def write(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "The cat, sat\nA café"),
        ("a.txt", "\ufeffThe\xa0cat, sat \r\n \r\nA cafe\u0301\r\n\r\n"),
        ("a.csv", 'id,text\n1,"The cat, sat"\n2,A café\n'),
        ("a.CSV", "\ufeffMy corpus;\n;\nID; Text \n1; The cat, sat\n\n2;A café\n;\n"),
        ("a.csv", "text\nThe cat, sat\nA café\n"),
        ("a.tsv", "sentence\tlabel\rThe cat, sat\t1\rA café\t0\r"),
        ("a.jsonl", '{"Text": "The cat, sat"}\n\n{"Text": null}\n{"id": 1, "Text": "A caf\\u00e9"}'),
        ("a.jsonl", '{"version": 1}\n{"text": "The cat, sat"}\n{"TEXT": "A café"}'),
        ("a", "\n" + JSON_LINES),
        ("a.00001", "\ufeff" + JSON_LINES),
        ("a", json.dumps([{"text": text} for text in TEXTS])),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
    ],
)
def test_files_as_people_save_them_give_the_same_texts(name, content):
    Path(name).write_bytes(content.encode())
    assert read_corpus(name).texts == TEXTS


def test_quotes_in_a_tab_separated_file_are_text_unless_they_quote():
    texts = ['"It began', '"Hello," he said.', 'and ended."', '"Last']
    Path("bare.tsv").write_text("".join(f"{text}\t1\n" for text in ["sentence", *texts]))
    assert read_corpus("bare.tsv").texts == texts

    texts += ['two\n"lines"', "a\ttab", "plain", 'three\n"\nlines']
    for table in ({"text": texts, "label": 1}, {"label": 1, "text": texts}):
        pd.DataFrame(table).to_csv("quoted.tsv", sep="\t", index=False)
        assert read_corpus("quoted.tsv").texts == texts


def test_a_dataset_saved_to_disk():
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    dataset.save_to_disk("one")
    datasets.DatasetDict(test=dataset).save_to_disk("splits")
    assert read_corpus("one").texts == read_corpus("splits", split="test").texts == TEXTS


def test_parquet_files_and_streamed_datasets(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("wiki").mkdir()
    pd.DataFrame({"id": [1, 2], "body": TEXTS}).to_parquet("wiki/test.parquet")
    assert read_corpus("wiki/test.parquet", column="body").texts == TEXTS
    assert read_corpus("wiki", column="body", split="test").texts == TEXTS
    assert read_corpus("wiki", column="body").texts == TEXTS
    with pytest.raises(UserError, match="no split 'train'; it has 'test'"):
        read_corpus("wiki", column="body", split="train")
    with pytest.raises(UserError, match="nobody/nothing is no file"):
        read_corpus("nobody/nothing")


def test_an_endless_stream_is_read_only_as_far_as_needed(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *args, **kwargs: iter(lambda: {"text": "a b c"}, None))
    assert len(read_corpus("lab/endless").texts) == 10_000
    assert len(read_corpus("lab/endless", num_texts=5).texts) == 5
    assert len(read_corpus("lab/endless", num_tokens=10).texts) == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "holds no text"),
        ("a.txt", "café".encode("utf-16"), "not UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", b"id,type,message\n0,text,hello\n1,text,there", "no column 'text' on line 1.*'message'"),
        ("a.conll", b"EU NNP B-NP B-ORG", "ten fields"),
        ("a.csv", b"id,body\n1,a", "no column 'text'; it has 'id', 'body'.*--text-column"),
        ("a.csv", b"id,text\n1,a\n2,b, c", "line 3: 3 fields"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2: unexpected end"),
        ("a.json", b'[{"text": "a"}, "b"]', "record 2.*not a JSON object"),
        ("a.json", b'\n[\n{"text": "a"}\n{"text": "b"}]', "line 4, column 1 is not valid JSON"),
        ("a.jsonl", b'\n{"text": "a"}\n\n{"text": "b', "line 4, column 10 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": 5}', "a.jsonl, line 3: the text column holds int"),
        ("a", b'{"body": "a"}', "no column 'text'; it has 'body'"),
        ("a.txt", b"one\r\n\r\ncaf\xe9 au lait", "a.txt, line 3 is not UTF-8.*0xe9 after 'caf'"),
        ("a.txt", b"long " * 50_000 + b"\n\xff", "a.txt, line 2 is not UTF-8"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,\xff', "a.csv, line 4 is not UTF-8"),
        ("a.conllu", b"# a\n# \xff", "a.conllu, line 2 is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"one\n\xff"), "a.txt.gz, line 2 is not UTF-8"),
        *((f"a{suffix}", b"not compressed", f"cannot be read as a {suffix} file") for suffix in COMPRESS),
        *((f"a{suffix}", pack(b"one two")[:-5], f"cannot be read as a {suffix}") for suffix, pack in COMPRESS.items()),
        ("a.jsonl", b'{"text": [1, 2]}', "holds list"),
        ("a.parquet", b"text", "cannot be read as Parquet"),
        ("a.conllu", b"# text = a\n1 a a DET _ _ _ _ _ _", "line 2.*ten fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_corpus(name)


def test_long_texts_are_cut_and_every_token_is_kept(make_tokenizer):
    corpus = Corpus(["a", "the cat sat on a mat and ran", "dog log"])
    batches = make_batches(corpus, make_tokenizer(specials=True), max_length=7, batch_tokens=14)
    decode = make_tokenizer().batch_decode
    assert [decode(batch["input_ids"]) for batch in batches] == [
        ["[CLS] the cat sat on a [SEP]", "[CLS] mat and ran [SEP] [PAD] [PAD]"],
        ["[CLS] dog log [SEP]", "[CLS] a [SEP] [PAD]"],
    ]
    assert [batch["attention_mask"].sum(1).tolist() for batch in batches] == [[7, 5], [4, 3]]

    batches = make_batches(corpus, make_tokenizer(), max_length=7, batch_tokens=1, num_tokens=4)
    assert [decode(batch["input_ids"]) for batch in batches] == [["the cat sat"], ["a"]]


def test_tags_follow_subwords_through_contractions_and_missing_spaces():
    rows = [
        ("1", "Cats", "NOUN", "_"),
        ("2-3", "don't", "_", "_"),
        ("2", "do", "AUX", "_"),
        ("3", "n't", "PART", "_"),
        ("3.1", "like", "VERB", "_"),
        ("4-5", "del", "_", "_"),
        ("4", "de", "ADP", "_"),
        ("5", "el", "DET", "_"),
        ("6", "swim", "VERB", "SpaceAfter=No"),
        ("7", ".", "PUNCT", "_"),
    ]
    lines = [f"{number}\t{form}\t_\t{tag}\t_\t_\t_\t_\t_\t{misc}" for number, form, tag, misc in rows]
    Path("a.conllu").write_text("\n".join(["# sent_id = 1", *lines]))
    corpus = read_corpus("a.conllu")
    assert corpus.texts == ["Cats don't del swim."]

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        ["Cat don't del sw"], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    [batch] = make_batches(corpus, tokenizer, max_length=32, batch_tokens=32)
    tokens = tokenizer.convert_ids_to_tokens(batch["input_ids"][0])
    tags = [corpus.tag_names[tag] if tag >= 0 else None for tag in batch["pos"][0]]
    assert tokens == ["Cat", "s", "Ġdon", "'t", "Ġdel", "Ġsw", "i", "m", "."]
    assert tags == ["NOUN", "NOUN", "AUX", "PART", None, "VERB", "VERB", "VERB", "PUNCT"]


@pytest.mark.parametrize("suffix", COMPRESS)
@pytest.mark.parametrize(
    ("name", "content"), [("a", "\n".join(TEXTS)), ("a", JSON_LINES), ("a.CSV", "text\n" + "\n".join(TEXTS))]
)
def test_compressed_files_are_read_to_their_last_frame(suffix, name, content):
    halves = content.encode()[:10], content.encode()[10:]
    write({name + suffix.upper(): b"".join(map(COMPRESS[suffix], halves))})
    assert read_corpus(name + suffix.upper()).texts == TEXTS


def test_text_that_only_looks_like_json_stays_text():
    write({"a.txt": JSON_LINES, "b": "[1] A note\n{x}", "c": "{x} is a set"})
    assert read_corpus("a.txt").texts == JSON_LINES.splitlines()
    assert read_corpus("b").texts + read_corpus("c").texts == ["[1] A note", "{x}", "{x} is a set"]


def test_half_an_emoji_is_replaced_and_its_line_named(capsys):
    write({"a.jsonl": "\n".join(json.dumps({"text": text}) for text in ["\U0001f600", "cut \ud83d", "\ude00"])})
    assert read_corpus("a.jsonl").texts == ["\U0001f600", "cut \ufffd", "\ufffd"]
    [warning] = capsys.readouterr().err.splitlines()
    assert "a.jsonl, line 2" in warning


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once():
    os.mkfifo("pipe")
    threading.Thread(target=write, args=[{"pipe": JSON_LINES}], daemon=True).start()
    assert read_corpus("pipe").texts == TEXTS


def test_a_folder_means_all_its_files_and_names_the_rest(capsys):
    read = {
        "d/a_test.txt": "\ufeffone",
        "d/b/deep/notes": "two",
        "d/b/train.jsonl.gz": gzip.compress(b'{"text": "three"}'),
        "d/c.csv": "id;Sentence\n1;four",
        "d/e.conllu": "1\tfive\t_\tNUM\t_\t_\t_\t_\t_\t_",
    }
    unread = {
        "d/.git": "no",
        "d/README.md": "no",
        "d/logo.png": b"\x89PNG\r\n\x1a\n\0",
        "d/stats.json": json.dumps({"rows": 5}, indent=2),
        "d/labels.csv": "id,label\n1,no",
    }
    write(read | unread | {"d/out/summary.txt": "no"})
    pd.DataFrame({"text": ["six"]}).to_parquet("d/f.parquet")
    datasets.Dataset.from_dict({"text": ["seven"]}).save_to_disk("d/g")
    Path("d/b/loop").symlink_to("..")
    Path("d/broken").symlink_to("nowhere")
    assert read_corpus("d", out=Path("d/out")).texts == ["one", "two", "three", "four", "five", "six", "seven"]
    said = capsys.readouterr().err
    assert [name for name in [*unread, "d/out", "d/b/loop", "d/broken"] if name not in said] == []
    assert [name for name in read if name in said] == []
    with pytest.raises(UserError, match="results would be read as text"):
        read_corpus("d", out=Path("d"))


def test_a_folder_is_read_whole_unless_an_amount_is_given(capsys):
    write({"d/a.txt": "a\n" * 10_000, "d/b.txt": "b", "d/c.txt": "c"})
    assert read_corpus("d").texts[-2:] == ["b", "c"] and not capsys.readouterr().err
    assert len(read_corpus("d", num_texts=5).texts) == 5
    assert "not read: 'd/b.txt', 'd/c.txt'" in capsys.readouterr().err


def test_a_damaged_file_in_a_folder_is_not_passed_over():
    write({"d/a.txt": "one", "d/b.txt": "two".encode("utf-16")})
    with pytest.raises(UserError, match=r"b\.txt, line 1 is not UTF-8"):
        read_corpus("d")


def test_a_split_chooses_files_as_datasets_does(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write({"d/train.txt": "\ufeffone", "d/test.txt": "two"})
    assert read_corpus("d", split="train").texts == ["one"]
    assert "not in the split 'train': 'd/test.txt'" in capsys.readouterr().err


def test_untagged_files_beside_a_treebank_have_no_tags(make_tokenizer):
    write({"d/a.txt": "the dog", "d/b.conllu": "1\tcat\t_\tNOUN\t_\t_\t_\t_\t_\t_"})
    [batch] = make_batches(read_corpus("d"), make_tokenizer(), max_length=8, batch_tokens=8)
    assert batch["pos"].tolist() == [[-100, -100], [0, -100]]


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", "[\n"), ("a.csv", "text\n")])
def test_a_record_past_the_limit_is_refused_before_the_rest_is_read(monkeypatch, name, start):
    for module in (files, formats):
        monkeypatch.setattr(module, "LONGEST_RECORD", 100_000)
    write({name: start.encode() + b"a " * 200_000 + b"\xff"})
    with pytest.raises(UserError, match="longer than 100,000 characters"):
        read_corpus(name)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_text_in_pieces_has_the_tokens_and_digest_of_the_whole(monkeypatch, text, kind):
    whole = text.read_text().replace("\n", '.  "Café"\t')[:-1]
    write({"line.txt": f"  {whole} \nthe end"})
    backend = Tokenizer(models.BPE())
    if kind == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # as in Llama 2, which puts a space before each text
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("_"), normalizers.Replace(" ", "_")])
    backend.train_from_iterator([*whole.split(), "a end", " "], trainers.BpeTrainer(show_progress=False))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    monkeypatch.setattr(corpus_module, "PIECE", 50)
    monkeypatch.setattr(files, "_CHUNK", 37)

    corpus = read_corpus("line.txt")
    assert corpus.texts == [whole, "the end"] and len(list(corpus)) > 20
    assert corpus.digest() == hashlib.sha256((json.dumps(whole) + '"the end"').encode()).hexdigest()
    rows = [batch["input_ids"][0].tolist() for batch in make_batches(corpus, tokenizer, max_length=7, batch_tokens=1)]
    wanted = [ids[start : start + 7] for ids in tokenizer(corpus.texts)["input_ids"] for start in range(0, len(ids), 7)]
    assert rows == sorted(wanted, key=len, reverse=True)


@pytest.mark.parametrize("unit", ["the cat ", "the.cat."])
def test_one_long_line_is_read_and_tokenized_only_in_part(make_tokenizer, unit):
    write({"line.txt": unit.encode() * 3_000_000 + b"\xff"})
    tokenizer = make_tokenizer()
    tracemalloc.start()
    batches = make_batches(
        read_corpus("line.txt", num_tokens=100), tokenizer, max_length=8, batch_tokens=64, num_tokens=100
    )
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(batches.ids) == 100 and peak < 12e6


def test_a_further_token_costs_a_few_bytes(make_tokenizer):
    tokenizer, peaks = make_tokenizer(), []
    write({"a.txt": "the cat sat on a mat and then ran home\n" * 30_000})
    for size in (100_000, 300_000):
        tracemalloc.start()
        corpus = read_corpus("a.txt", num_tokens=size)
        batches = make_batches(corpus, tokenizer, max_length=16, batch_tokens=512, num_tokens=size)
        assert sum(int(batch["attention_mask"].sum()) for batch in batches) == size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 200_000 < 12
