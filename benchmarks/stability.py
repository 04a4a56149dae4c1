"""Whether the plain keys mean the same at any width and on any sample of the text, and whether their errors are right.

python benchmarks/stability.py wikitext.txt
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
import transformers
from torch import nn

from lightning_softentropy import analyze

MODELS = ["EleutherAI/pythia-31m", "google/bert_uncased_L-2_H-128_A-2"]  # neither was used to choose the formulas
LENGTH, ROWS = 128, 128  # of a probe
SETS = ("token", "bigram", "trigram")
SHARES = [f"share/{name}" for name in (*SETS, "residual")]
HEADLINES = ["entropy", *(f"{key}/{name}" for key in ("disentanglement", "variation", "regularity") for name in SETS)]


def cached(name, text):
    """Return the text's rows of tokens, and each layer's states for them."""
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, add_special_tokens=False, verbose=False)["input_ids"]
    rows = torch.tensor(ids).unfold(0, LENGTH, LENGTH)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        states = [torch.stack(model(batch, output_hidden_states=True).hidden_states, 1) for batch in rows.split(64)]
    return rows, torch.cat(states)


def measure(rows, states, seed, transform=lambda z: z, **options):
    batches = list(zip(rows.split(64), states.split(64), strict=True))
    return analyze(
        nn.Identity(), batches, forward_fn=lambda _, b: list(transform(b[1]).unbind(1)), seed=seed, **options
    )


def sample(rows, states, count, seed):
    chosen = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:count]
    return rows[chosen], states[chosen]


def widths(rows, states):
    rows, states = sample(rows, states[:, :3], ROWS, 0)
    table = {}
    for width in sorted({states.shape[-1], 768, 2048, 8192}):
        rotation = torch.linalg.qr(torch.randn(width, states.shape[-1])).Q.T
        table[width] = measure(rows, states, 0, lambda z, rotation=rotation: z @ rotation, num_draws=96).summary
    table = pd.DataFrame(table)
    print(table.loc[["entropy", "share/token", "plugin/entropy", "plugin/share/token"]].round(3))
    plain = table[~table.index.str.startswith("plugin/")]
    print(f"Largest move of a plain key: {(plain.max(axis=1) - plain.min(axis=1)).max():.3f}")


def samples(rows, states, probes):
    reports = [measure(*sample(rows, states, ROWS, seed), seed) for seed in range(probes)]
    values, errors = (pd.DataFrame([getattr(report, field) for report in reports]) for field in ("summary", "stderr"))
    keys = [*HEADLINES, *SHARES[1:]]
    # Two probes share some rows of a finite corpus, which makes them differ a little less than independent ones.
    deviation = values[keys].std() / (1 - ROWS / len(rows)) ** 0.5
    print(pd.DataFrame({"deviation": deviation, "stated over real": errors[keys].mean() / deviation}).round(4))
    large = pd.Series(
        measure(*sample(rows, states, 16 * ROWS, probes), 0, num_draws=16, memory_budget=4 * 10**9).summary
    )
    print("From 16k to 262k positions:", (large[SHARES] - values[SHARES].mean()).round(3).to_dict())


def repetition(rows):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=int(rows.max()) + 1, n_embd=96, n_layer=3, n_head=4)
    model, rows = transformers.GPT2Model(config), rows[torch.randperm(len(rows))[:ROWS]]
    kinds = {
        "none": rows,
        "each row three times": rows[:43].repeat_interleave(3, 0),
        "a second epoch": rows[:64].repeat(2, 1),
        "a shared header": torch.cat([rows[:1, :20].expand(ROWS, -1), rows[:, 20:]], 1),
        "five questions on a passage": torch.cat([rows[:26, :112].repeat_interleave(5, 0)[:ROWS], rows[:, 112:]], 1),
    }
    for kind, ids in kinds.items():
        summary = analyze(model, list(ids.split(32))).summary
        print(f"Untrained GPT, repeats: {kind}: bigram share {summary['share/bigram']:+.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--probes", type=int, default=40)
    args = parser.parse_args()
    for name in args.models:
        print(f"\n{name}")
        rows, states = cached(name, args.text.read_text(encoding="utf-8")[:1_500_000])
        widths(rows, states)
        samples(rows, states, args.probes)
        repetition(rows)
