"""Models and scores for the method of the paper's section 5.4: small GPTs that differ only in their seed.

    python benchmarks/paper_seeds.py wikitext-2-valid.txt wikitext-2-test.txt en_ewt-ud-dev.conllu --out runs/seeds

Trains each seed with examples/gpt.py, unless it is there, and writes OUT/scores.csv for `softentropy correlate`.
The Wikipedia score uses the end of the held-out file, which leaves its start for measuring structure.
"""

import argparse
import sys
from pathlib import Path

import pandas as pd
import torch
from paper_probe import probe_accuracies

from lightning_softentropy.cli.io.batching import make_batches
from lightning_softentropy.cli.io.corpora import Corpus, read_corpus
from lightning_softentropy.cli.io.models import find_models, load_tokenizer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import gpt

SCORED_TEXTS = 400
SCORED_TOKENS = 32_000


@torch.no_grad()
def log_likelihood(model: torch.nn.Module, batches: list[dict[str, torch.Tensor]]) -> float:
    """Nats a token. Higher is better, as with accuracy."""
    total = count = 0.0
    for batch in batches:
        ids, predicted = batch["input_ids"], batch["attention_mask"][:, 1:].bool()
        logits = model(input_ids=ids, attention_mask=batch["attention_mask"]).logits[:, :-1]
        total -= float(torch.nn.functional.cross_entropy(logits[predicted], ids[:, 1:][predicted], reduction="sum"))
        count += int(predicted.sum())
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("held_out")
    parser.add_argument("conllu")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=800)
    args = parser.parse_args()
    corpora = Corpus(read_corpus(args.held_out).texts[-SCORED_TEXTS:]), read_corpus(args.conllu)

    rows = []
    for seed in range(args.seeds):
        folder, pattern = args.out / f"seed{seed}", f"*/checkpoints/*{args.steps:06d}.ckpt"
        if not any(folder.glob(pattern)):
            options = {
                "data": args.train,
                "out": folder,
                "seed": seed,
                "steps": args.steps,
                "monitor-every": args.steps,
            }
            options |= {"layers": 2, "width": 64, "vocab-size": 1024, "lr": 5e-3}
            gpt.main([f"--{name}={value}" for name, value in options.items()])
        [source] = find_models(str(next(folder.glob(pattern))))
        model = gpt.GPT.load_from_checkpoint(source.location, map_location="cpu").model.eval()
        sizes = {"max_length": model.config.n_positions, "batch_tokens": 2048, "num_tokens": SCORED_TOKENS}
        wikipedia, web = (make_batches(corpus, load_tokenizer(source), **sizes) for corpus in corpora)
        rows.append(
            {
                "model": source.name,
                "Wikipedia log-likelihood": log_likelihood(model, wikipedia),
                "web text log-likelihood": log_likelihood(model, web),
                "part-of-speech accuracy": probe_accuracies(model.base_model, web, [-1])[0],
            }
        )
        pd.DataFrame(rows).to_csv(args.out / "scores.csv", index=False)
    print(pd.DataFrame(rows).describe().to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
