"""How far disentanglement at 16,384 positions lies from the truth, on synthetic Zipf text.

python benchmarks/accuracy.py
"""

import torch

from lightning_softentropy import functional as F

# Vocabulary, Zipf exponent, and the weights of the token, the one before, the one before that, and noise.
SOURCES = [
    (2000, 1.1, (1.0, 0.0, 0.0, 0.7)),
    (2000, 1.1, (1.0, 0.5, 0.0, 0.5)),
    (5000, 1.1, (1.0, 0.5, 0.3, 0.5)),
    (1000, 1.3, (1.0, 1.0, 0.5, 0.3)),
    (10000, 1.0, (0.5, 0.3, 0.3, 1.0)),
]
WIDTH = 64


def entropy(p):
    return torch.special.entr(p).sum(-1) / torch.tensor(p.shape[-1]).log()


def source_errors(vocabulary, exponent, weights, num_labels, num_samples):
    """Return (adjusted, plug-in) minus the truth, for token, bigram and trigram."""
    frequencies = torch.arange(1, vocabulary + 1.0) ** -exponent
    tables, points = torch.randn(3, vocabulary, WIDTH), F.sample_points(WIDTH)

    def tokens(*shape):
        return torch.multinomial(frequencies, torch.Size(shape).numel(), replacement=True).reshape(shape)

    def vectors(trigrams):
        signal = sum(weights[k] * tables[k][trigrams[..., k]] for k in range(3))
        return signal + weights[3] * torch.randn_like(signal)

    labels = {name: rows[2:] for name, rows in F.ngram_labels(tokens(16386)).items()}
    values = F.information_structure(vectors(labels["trigram"]), labels)
    whole = entropy(F.soft_assign(vectors(tokens(num_labels * num_samples, 3)), points).mean(0))
    rows = []
    for order, name in enumerate(labels, 1):
        # The truth: draw labels by their frequency, and for each many fresh vectors.
        trigrams = tokens(num_labels, num_samples, 3)
        trigrams[..., :order] = trigrams[:, :1, :order]
        truth = 1 - entropy(F.soft_assign(vectors(trigrams), points).mean(1)).mean() / whole
        rows.append(torch.stack([values[f"{form}disentanglement/{name}"] for form in ("", "plugin/")]) - truth)
    return torch.stack(rows, 1)


def errors(num_labels=1000, num_samples=1000):
    torch.manual_seed(0)
    return torch.cat([source_errors(*source, num_labels, num_samples) for source in SOURCES], 1)


if __name__ == "__main__":
    for form, error in zip(["adjusted", "plug-in"], errors(), strict=True):
        print(f"{form}: mean size {error.abs().mean():.3f}, from {error.min():+.3f} to {error.max():+.3f}")
