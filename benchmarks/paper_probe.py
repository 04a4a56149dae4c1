"""Is disentanglement a probe without parameters? Compare it, layer by layer, with a linear probe for parts of speech.

python benchmarks/paper_probe.py en_ewt-ud-dev.conllu --out runs/paper
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_softentropy import analyze
from lightning_softentropy.cli.io.batching import make_batches
from lightning_softentropy.cli.io.corpora import read_corpus
from lightning_softentropy.cli.io.models import find_models, load_model, load_tokenizer
from lightning_softentropy.reporting.statistics import spearman

KEYS = {
    "disentanglement/pos": "layers",
    "plugin/disentanglement/pos": "layers, plug-in",
    "subspace/disentanglement/pos": "subspaces",
    "subspace/plugin/disentanglement/pos": "subspaces, plug-in",
}


@torch.no_grad()
def probe_accuracies(model: torch.nn.Module, batches: list[dict[str, torch.Tensor]], layers: list[int]) -> list[float]:
    """The accuracy of logistic regression from each of ``layers`` to ``pos``, on every fourth sentence, held out."""
    states, tags, held_out, sentences = [], [], [], 0
    for batch in batches:
        tagged = batch["pos"] >= 0
        output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], output_hidden_states=True)
        states.append(torch.stack([output.hidden_states[layer][tagged] for layer in layers]))
        tags.append(batch["pos"][tagged])
        held_out.append((sentences + tagged.nonzero()[:, 0]) % 4 == 0)
        sentences += len(tagged)
    y, test = torch.cat(tags).numpy(), torch.cat(held_out).numpy()
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.02, tol=1e-3, max_iter=1000))
    return [probe.fit(x[~test], y[~test]).score(x[test], y[test]) for x in torch.cat(states, dim=1).numpy()]


def draw(table: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    probe, *views = figure.subplots(1, 3)
    probe.plot(table.index, table["accuracy"], ".-", color="black")
    probe.set(xlabel="layer", title="accuracy of a linear probe")
    for ax, keys in zip(views, np.reshape(list(KEYS), (2, 2)), strict=True):
        for key, style, label in zip(keys, (".-", ".--"), ("adjusted", "plug-in"), strict=True):
            ax.errorbar(table.index, table[key], table[f"{key} stderr"].fillna(0), fmt=style, capsize=2, label=label)
        ax.set(xlabel="layer", title=f"disentanglement, {KEYS[keys[0]]}")
        ax.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("conllu")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--num-tokens", type=int, default=20_000)
    parser.add_argument("--num-draws", type=int, default=16)
    args = parser.parse_args()

    [source] = find_models(args.model)
    model, tokenizer = load_model(source), load_tokenizer(source)
    batches = make_batches(
        read_corpus(args.conllu), tokenizer, max_length=128, batch_tokens=1024, num_tokens=args.num_tokens
    )
    report = analyze(model, batches, labels=("pos",), subspace_dim=32, num_draws=args.num_draws, progress=True)
    table = pd.DataFrame(report.layers)[list(KEYS)].rename_axis("layer")
    table = table.join(pd.DataFrame(report.layer_stderr).reindex(columns=list(KEYS)).add_suffix(" stderr"))
    table["accuracy"] = probe_accuracies(model, batches, list(table.index))

    args.out.mkdir(parents=True, exist_ok=True)
    draw(table).savefig(args.out / "probe.png", dpi=100)
    table.to_csv(args.out / "probe.csv")
    print(table[["accuracy", *KEYS]].rename(columns=KEYS).to_string(float_format="{:.3f}".format))
    for key, name in KEYS.items():
        _, rho, p = spearman(table["accuracy"], table[key])
        print(f"{name}: rho = {rho:.2f} with accuracy (p = {p:.2g}), highest at layer {table[key].idxmax()}")
    print(f"The probe is best at layer {table['accuracy'].idxmax()}.")


if __name__ == "__main__":
    main()
