from pathlib import Path

import datasets
import pandas as pd
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from lightning_softentropy.cli.console import UserError
from lightning_softentropy.cli.io.batching import make_batches
from lightning_softentropy.cli.io.corpora import Corpus, read_corpus

TEXTS = ["The cat, sat", "A café"]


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
    with pytest.raises(UserError, match="--split"):
        read_corpus("wiki", column="body")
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
        ("a.json", b'[{"text": "a"}]', "line 1.*not a JSON object"),
        ("a.jsonl", b'{"text": [1, 2]}', "holds list"),
        ("a.parquet", b"text", "cannot be read as Parquet"),
        ("a.conllu", b"# text = a\n1 a a DET _ _ _ _ _ _", "line 2.*ten fields"),
    ],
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
