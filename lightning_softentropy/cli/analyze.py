"""The options of ``softentropy analyze``."""

import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .console import UserError

_NGRAMS = "token,bigram,trigram,next_token,next_bigram,next_trigram"


class Context(StrEnum):
    left = "left"
    right = "right"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def analyze(
    models: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="Hub name (NAME or NAME@REVISION), model folder, .ckpt file or run folder."),
    ],
    data: Annotated[str, Option(help="A text, CSV, JSON, Parquet or CoNLL-U file, a folder, or a Hub dataset.")],
    out: Annotated[Path, Option(help="Folder for results. A rerun picks up where the last one stopped.")],
    text_column: Annotated[str | None, Option(help="Default: text, sentence or content.")] = None,
    data_config: Annotated[str | None, Option(help="A dataset's configuration, such as 20231101.en.")] = None,
    split: Annotated[str | None, Option(help="A dataset's split. Default: train, or all of a folder.")] = None,
    num_texts: Annotated[int | None, Option(min=1, help="Default: all, or 10,000 from the Hub.")] = None,
    num_tokens: Annotated[int | None, Option(min=1, help="Stop after this many of each model's tokens.")] = None,
    max_length: Annotated[int, Option(min=1, help="Longer texts are cut into several sequences.")] = 128,
    labels: Annotated[str | None, Option(help=f"Label sets. Default: {_NGRAMS}, and pos for CoNLL-U.")] = None,
    context: Annotated[Context, Option(help="The side to which n-grams extend.")] = Context.left,
    num_points: Annotated[int, Option(min=2, help="Points on the sphere.")] = 50,
    scale: Annotated[
        str | None, Option(help="A number, 'calibrated' or 'inf'. Default: calibrated, and 100 for plugin/ keys.")
    ] = None,
    subspace_dim: Annotated[int, Option(min=0, help="Width of the subspace view's slices; 0 leaves it out.")] = 32,
    num_draws: Annotated[int, Option(min=1, help="Sets of points to average.")] = 4,
    min_count: Annotated[int, Option(min=1, help="Leave rarer labels out of variation and regularity.")] = 1,
    geometry: Annotated[bool, Option("--geometry", help="Add mean cosine and effective rank.")] = False,
    decoder: Annotated[bool, Option("--decoder", help="Measure the decoder of an encoder-decoder model.")] = False,
    seed: Annotated[int, Option(min=0, help="Seeds the points and the shuffles.")] = 0,
    tokenizer: Annotated[str | None, Option(help="Hub name or folder. Default: each model's own.")] = None,
    dtype: Annotated[Dtype, Option(help="Of the model. Measures are never below float32.")] = Dtype.float32,
    accelerator: Annotated[str, Option(help="auto, cpu, cuda or mps.")] = "auto",
    devices: Annotated[int, Option(min=1, help="Processes that share each model's text, one a device.")] = 1,
    batch_tokens: Annotated[int, Option(min=1, help="Positions in a batch.")] = 4096,
    memory_budget: Annotated[int, Option(min=1, help="Megabytes for the label tables and their temporaries.")] = 1000,
    figures: Annotated[bool, Option(help="Draw the figures, which takes a few seconds.")] = True,
    allow_pickle: Annotated[bool, Option("--allow-pickle", help="Unpickle any object in a checkpoint.")] = False,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run a model's own code.")] = False,
) -> None:
    """Measure models on one text, and compare them in tables and figures."""
    scale = None if scale is None else _checked_scale(scale)

    from ..functional.labels import ngram_order
    from .io.corpora import read_corpus
    from .study import Study, StudyOptions

    corpus = read_corpus(
        data, column=text_column, config=data_config, split=split, num_texts=num_texts, num_tokens=num_tokens, out=out
    )
    if labels is None:
        labels = _NGRAMS + (",pos" if corpus.tag_names else "")
    names = list(dict.fromkeys(labels.replace(",", " ").split()))
    if unknown := [name for name in names if name != "pos" and not ngram_order(name)]:
        raise UserError(
            f"--labels has no set {unknown[0]!r}. Use token, bigram, trigram, 4gram, next_token, ... or pos."
        )
    if "pos" in names and not corpus.tag_names:
        raise UserError(f"The label set pos needs a CoNLL-U file with part-of-speech tags, and {data} has none.")
    settings = StudyOptions(
        text_sha256=corpus.digest(),
        num_tokens=num_tokens,
        max_length=max_length,
        tokenizer=tokenizer,
        dtype=dtype.value,
        labels=",".join(names),
        context=context.value,
        num_points=num_points,
        scale=scale,
        subspace_dim=subspace_dim,
        num_draws=num_draws,
        min_count=min_count,
        geometry=geometry,
        decoder=decoder,
        memory_budget=memory_budget,
        seed=seed,
    )
    study = Study(corpus, settings, batch_tokens, allow_pickle, trust_remote_code)
    study.run(models, data=data, out=out, accelerator=accelerator, devices=devices, figures=figures)


def _checked_scale(text: str) -> str:
    """One spelling for each scale, so that 100 and 100.0 are the same setting."""
    if text == "calibrated":
        return text
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not value > 0:
        raise UserError(f"--scale takes a positive number, 'inf' or 'calibrated', not {text!r}.")
    return str(value)
