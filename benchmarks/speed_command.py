"""The command line beside the authors' LLMInferrer, and the time to import the package."""

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from soft_entropy.accumulator import SoftEntropyAccumulator
from soft_entropy.llm import LLMInferrer
from timing import duration, in_turn, table

from lightning_softentropy.cli import main, study
from lightning_softentropy.cli.io.batching import make_batches
from lightning_softentropy.cli.io.corpora import read_corpus

MODEL, SENTENCES = "EleutherAI/pythia-70m", 512


def command(args):
    peer = LLMInferrer(MODEL, "", label_types=["unigram", "bigram", "trigram"], n_bins=50)
    peer.model.float().to(args.device)  # its default, float16, is far slower on a CPU and loses counts
    (source,) = study.find_models(MODEL)
    model, tokenizer = study.load_model(source).to(args.device), study.load_tokenizer(source)
    sentences = [s.strip() + " ." for line in args.text.splitlines() for s in line.split(" . ") if len(s.split()) > 5]

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "train.txt")
        data.write_text("\n".join(sentences[:SENTENCES]), encoding="utf-8")
        peer.dataset_id, peer.text_column = folder, "text"
        batches = make_batches(read_corpus(str(data)), tokenizer, max_length=128, batch_tokens=4096)

        def ours(*options):
            with (
                tempfile.TemporaryDirectory() as out,
                mock.patch.multiple(
                    study, load_model=lambda *_, **__: model, load_tokenizer=lambda *_, **__: tokenizer
                ),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                try:
                    main(
                        [
                            "analyze",
                            MODEL,
                            "--data",
                            str(data),
                            "--out",
                            out,
                            "--accelerator",
                            args.device.type,
                            *options,
                        ]
                    )
                except SystemExit as end:
                    if end.code:
                        raise

        def theirs():
            peer.accs = [SoftEntropyAccumulator(model.config.hidden_size, 50, backend="torch") for _ in peer.accs]
            peer.run(SENTENCES)

        @torch.no_grad()
        def floor():
            for batch in batches:
                model(**{key: value.to(args.device) for key, value in batch.items()}, use_cache=False)

        rivals = {
            "`softentropy analyze`, at the peer's 50 points": lambda: ours("--num-draws", "1", "--subspace-dim", "0"),
            "The same with `--no-figures`": lambda: ours("--num-draws", "1", "--subspace-dim", "0", "--no-figures"),
            "`softentropy analyze`, defaults (4 draws, both views)": ours,
            "The peer's `LLMInferrer`": theirs,
            "The backbone, on length-sorted batches": floor,
        }
        times = in_turn(rivals, args.device, seconds=20, most=3)
    *_, peer_time, floor_time = times.values()
    row = table(f"pythia-70m, {SENTENCES} sentences, six label sets", "Time", "Speed-up", "Over the floor")
    for name, seconds in times.items():
        row(name, duration(seconds), f"{peer_time / seconds:.1f}x", f"{seconds / floor_time:.2f}x")


def imports(args):
    code = "import time, lightning; t = time.time(); from lightning_softentropy import *; print(time.time() - t)"
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"\nImporting every public name, after lightning: {duration(statistics.median(runs))}")
