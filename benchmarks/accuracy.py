"""How far disentanglement at 16,384 positions lies from the truth, on synthetic Zipf text.

python benchmarks/accuracy.py
"""

import torch

from lightning_softentropy import functional as F

# Vocabulary, Zipf exponent, width, and the weights of the token, the one before, the one before that, and noise.
# None of these was used to choose the adjustment's formulas or constants.
SOURCES = [
    (3000, 1.05, 80, (1.0, 0.0, 0.0, 0.6)),
    (1200, 1.15, 40, (1.0, 0.6, 0.0, 0.4)),
    (6000, 1.1, 160, (1.0, 0.4, 0.4, 0.6)),
    (700, 1.2, 56, (0.9, 0.9, 0.4, 0.4)),
    (22000, 1.05, 112, (0.7, 0.3, 0.2, 0.9)),
    (14000, 1.1, 20, (1.0, 0.5, 0.2, 0.3)),
]


def entropy(p):
    return torch.special.entr(p).sum(-1)


def true_disentanglement(p, conditional, adjusted):
    """``conditional`` is (labels, samples, points). The adjusted form leaves out the softness of single assignments."""
    halves = entropy(conditional.unflatten(1, (2, -1)).mean(2)).mean()
    given_label = 2 * entropy(conditional.mean(1)).mean() - halves  # extrapolated to endless samples
    left = given_label - entropy(conditional).mean() + entropy(p).mean()  # with the softness of the whole text
    return (entropy(p.mean(0)) - left) / (entropy(p.mean(0)) - adjusted * entropy(p).mean())


def source_errors(vocabulary, exponent, width, weights, num_labels, num_samples):
    """Return (adjusted, plug-in) minus the truth, and the adjusted value on shuffled vectors, for each n-gram set."""
    frequencies = torch.arange(1, vocabulary + 1.0) ** -exponent
    tables, points = torch.randn(3, vocabulary, width), F.sample_points(width)

    def tokens(*shape):
        return torch.multinomial(frequencies, torch.Size(shape).numel(), replacement=True).reshape(shape)

    def vectors(trigrams):
        signal = sum(weights[k] * tables[k][trigrams[..., k]] for k in range(3))
        return signal + weights[3] * torch.randn_like(signal)

    labels = {name: rows[2:] for name, rows in F.ngram_labels(tokens(16386)).items()}
    z, anywhere = vectors(labels["trigram"]), vectors(tokens(100_000, 3))
    values, shuffled = F.information_structure(z, labels), F.information_structure(z[torch.randperm(len(z))], labels)
    rows = []
    for order, name in enumerate(labels, 1):
        # The truth: draw labels by their frequency, and for each many fresh vectors.
        trigrams = tokens(num_labels, num_samples, 3)
        trigrams[..., :order] = trigrams[:, :1, :order]
        fresh, row = vectors(trigrams), []
        for form, scale in (("", "calibrated"), ("plugin/", 100.0)):
            p, conditional = (F.soft_assign(v, points, scale)[..., 0, :] for v in (anywhere, fresh))
            row.append(values[f"{form}disentanglement/{name}"] - true_disentanglement(p, conditional, not form))
        rows.append(torch.stack([*row, shuffled[f"disentanglement/{name}"]]))
    return torch.stack(rows, 1)


def errors(num_labels=4000, num_samples=128, seeds=3, sources=SOURCES):
    torch.manual_seed(0)
    return torch.cat([source_errors(*source, num_labels, num_samples) for source in sources * seeds], 1)


if __name__ == "__main__":
    for form, error in zip(["adjusted", "plug-in", "adjusted, with no structure"], errors(), strict=True):
        print(f"{form}: mean size {error.abs().mean():.4f}, from {error.min():+.3f} to {error.max():+.3f}")
