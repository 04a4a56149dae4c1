"""Text, a tokenizer and blocks of tokens for the pretraining examples.

Files and Hub datasets stay in memory-mapped Arrow tables throughout, so they may be larger than memory.
"""

import ast
import random
import sysconfig
import warnings
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset, load_dataset
from datasets.exceptions import DatasetGenerationError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
# Unlike load_dataset, these send no request to count a download.
READERS = {
    ".txt": Dataset.from_text,
    ".csv": Dataset.from_csv,
    ".jsonl": Dataset.from_json,
    ".parquet": Dataset.from_parquet,
}
MAX_VALIDATION_TEXTS = 2_000
MAX_TOKENIZER_TEXTS = 200_000


def python_documentation() -> list[str]:
    """About 2 MB of English that every Python has: the language reference and the standard library's docstrings."""
    stdlib = Path(sysconfig.get_path("stdlib"))
    texts = list(topics.values())
    for path in chain(stdlib.glob("*.py"), stdlib.glob("*/*.py")):
        if path.parent.name in ("test", "site-packages", "encodings", "pydoc_data"):
            continue
        with warnings.catch_warnings(action="ignore"):
            nodes = [ast.parse(path.read_bytes())]
        for node in nodes:  # grows as definitions are found
            texts.append(ast.get_docstring(node) or "")
            nodes += [child for child in node.body if isinstance(child, ast.ClassDef | ast.FunctionDef)]
    # Many paragraphs are repeated word for word, and would otherwise be in both splits.
    paragraphs = sorted({" ".join(paragraph.split()) for text in texts for paragraph in text.split("\n\n")} - {""})
    random.Random(0).shuffle(paragraphs)
    return paragraphs


def load_text(data: str | None, column: str = "text") -> tuple[Dataset, Dataset]:
    """Training and validation text from a file, a Hub dataset (`name` or `name:config`) or Python's documentation."""
    if data is None:
        texts = Dataset.from_dict({"text": python_documentation()})
    else:
        path, (name, _, config) = Path(data), data.partition(":")
        try:
            if path.is_file() or path.suffix.lower() in READERS:
                texts = READERS.get(path.suffix.lower(), Dataset.from_text)(data)
            else:
                texts = load_dataset(name, config or None, split="train")
        except (OSError, ValueError, DatasetGenerationError) as error:
            raise SystemExit(
                f"--data: {data} is no file of UTF-8 text, nor a dataset: {error.__cause__ or error}"
            ) from None
        if column not in texts.column_names:
            raise SystemExit(f"{data} has no column {column!r}: set --text-column to one of {texts.column_names}")
        texts = texts.select_columns(column)
        if column != "text":
            texts = texts.rename_column(column, "text")
        if texts.data["text"].null_count:  # empty cells
            texts = texts.filter(lambda row: row["text"] is not None)
    if len(texts) < 20:
        raise SystemExit(f"{data} has {len(texts)} lines: at least 20 are needed, as one in 20 is held out")
    cut = len(texts) - min(len(texts) // 20, MAX_VALIDATION_TEXTS)
    return texts.select(range(cut)), texts.select(range(cut, len(texts)))


def train_tokenizer(texts: Dataset, vocab_size: int, block_size: int, template: str = "$A") -> PreTrainedTokenizerFast:
    """A byte-level BPE tokenizer. `template` places special tokens around a text `$A`, as in `[CLS] $A [SEP]`."""
    specials = list(SPECIAL_TOKENS.values())
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    bpe.post_processor = processors.TemplateProcessing(
        template, special_tokens=[(s, i) for i, s in enumerate(specials)]
    )
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    sample = texts.select(range(min(len(texts), MAX_TOKENIZER_TEXTS)))
    bpe.train_from_iterator((batch["text"] for batch in sample.iter(1_000)), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, model_max_length=block_size, **SPECIAL_TOKENS)


def to_blocks(texts: Dataset, tokenizer: PreTrainedTokenizerFast) -> Dataset:
    """Join the texts and cut them into rows of `input_ids` that fill the model's context, so that nothing is padded."""
    frame = tokenizer("")["input_ids"]  # nothing, or [CLS] and [SEP]
    size = tokenizer.model_max_length - len(frame)

    def cut(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        ids = list(chain.from_iterable(tokenizer(batch["text"], add_special_tokens=False, verbose=False)["input_ids"]))
        return {"input_ids": [frame[:1] + ids[i : i + size] + frame[1:] for i in range(0, len(ids) - size + 1, size)]}

    blocks = texts.map(cut, batched=True, remove_columns=texts.column_names, desc="Tokenizing")
    if len(blocks) == 0:
        raise SystemExit(f"Too little text for one block of {size} tokens: give more, or lower --block-size")
    return blocks.with_format("torch")


def unigram_entropy(tokens: torch.Tensor) -> float:
    """The lowest loss, in nats, that a model can reach on these tokens without using their context."""
    return torch.special.entr(tokens.flatten().bincount() / tokens.numel()).sum().item()
