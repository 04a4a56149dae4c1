"""A check that can fail: an embedding layer sees one token, so it cannot be near optimal for trigrams.

    python benchmarks/paper_optimality.py wikitext-2-test.txt

Prints the embedding layer's trigram optimality from the authors' package (`pip install soft-entropy`), in plug-in form
and adjusted, on real text and on the same tokens in random order, where the truth is 0. Exits with status 1 unless the
adjusted value is within 0.05 of that truth. On real text the truth is not known.
"""

import argparse

import pandas as pd
import torch
from soft_entropy.accumulator import SoftEntropyAccumulator

from lightning_softentropy import analyze
from lightning_softentropy import functional as F
from lightning_softentropy.cli.io.batching import make_batches
from lightning_softentropy.cli.io.corpora import read_corpus
from lightning_softentropy.cli.io.models import find_models, load_model, load_tokenizer

Batches = list[dict[str, torch.Tensor]]
LABELS = ("token", "bigram", "trigram", "next_token", "next_bigram", "next_trigram")


@torch.no_grad()
def authors_optimality(embedding: torch.nn.Embedding, batches: Batches) -> float:
    """With the package's own defaults: 100 points and its calibrated scale."""
    accumulator = SoftEntropyAccumulator(d=embedding.embedding_dim, backend="torch")
    digits = embedding.num_embeddings ** torch.arange(3)
    for batch in batches:
        labels = F.ngram_labels(batch["input_ids"], batch["attention_mask"], names=("trigram", "next_trigram"))
        keep = (torch.cat(list(labels.values()), dim=-1) >= 0).all(-1)
        codes = {name: rows[keep] @ digits for name, rows in labels.items()}
        if keep.any():
            accumulator.update(embedding(batch["input_ids"][keep]), labels=codes)
    information = accumulator.mutual_information()
    return information["next_trigram"] / information["trigram"]


def shuffled(batches: Batches) -> Batches:
    tokens = torch.cat([batch["input_ids"][batch["attention_mask"].bool()] for batch in batches])
    tokens = tokens[torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))]
    parts = tokens.split([int(batch["attention_mask"].sum()) for batch in batches])
    return [
        batch | {"input_ids": batch["input_ids"].masked_scatter(batch["attention_mask"].bool(), part)}
        for batch, part in zip(batches, parts, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16_000, 64_000])
    args = parser.parse_args()
    [source] = find_models(args.model)
    model, tokenizer, corpus = load_model(source), load_tokenizer(source), read_corpus(args.text)

    rows = []
    for size in args.sizes:
        real = make_batches(corpus, tokenizer, max_length=128, batch_tokens=4096, num_tokens=size)
        for text, batches in {"real": real, "shuffled": shuffled(real)}.items():
            summary = analyze(model, batches, labels=LABELS, layers=[0]).summary
            rows.append(
                {
                    "text": text,
                    "tokens": size,
                    "authors": authors_optimality(model.get_input_embeddings(), batches),
                    "plug-in": summary["plugin/optimality/trigram"],
                    "adjusted": summary["optimality/trigram"],
                }
            )
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.3f}".format))
    if not (table.query("text == 'shuffled'")["adjusted"].abs() < 0.05).all():
        raise SystemExit("Failed: the adjusted optimality of shuffled text is not 0.")


if __name__ == "__main__":
    main()
