"""The paper's formulas in float64 NumPy, a label at a time. It shares no code with the package."""

from collections import defaultdict

import numpy as np
import torch


def assignments(z, points, scale=100.0):
    z, points = z.detach().double().numpy(), points.double().numpy()
    z = z.reshape(-1, *points.shape[:2])
    z = z / np.linalg.norm(z, axis=-1, keepdims=True)
    logits = scale * np.einsum("nsw,swb->nsb", z, points / np.linalg.norm(points, axis=1, keepdims=True))
    p = np.exp(logits - logits.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True)


def entropy(p):
    return -(p * np.log(np.maximum(p, 1e-300))).sum(-1) / np.log(p.shape[-1])


def _groups(rows):
    groups = defaultdict(list)
    for position, row in enumerate(rows):
        groups[tuple(row)].append(position)
    return list(groups.values())


def plugin(p, labels, min_count=1):
    """Return the plug-in values of (positions, slices, points) assignments."""
    out = {"entropy": entropy(p.mean(0))}
    for name, rows in labels.items():
        rows = rows.reshape(len(p), -1).numpy()
        labelled = (rows != -100).all(1)
        q, rows = p[labelled], rows[labelled]
        whole = entropy(q.mean(0))

        def information(rows, q=q, whole=whole):
            return whole - sum(len(g) / len(q) * entropy(q[g].mean(0)) for g in _groups(rows))

        variation = np.mean([entropy(q[g].mean(0)) for g in _groups(rows) if len(g) >= min_count], 0)
        out[f"variation/{name}"] = variation
        out[f"regularity/{name}"] = whole - variation
        out[f"information/{name}"] = information(rows)
        out[f"disentanglement/{name}"] = information(rows) / whole
        out[f"share/{name}"] = (information(rows) - information(rows[:, :-1])) / whole
        out[f"coverage/{name}"] = sum(len(g) for g in _groups(rows) if len(g) > 1) / len(q)
    for name in ("token", "bigram", "trigram"):
        if name in labels:
            out["share/residual"] = 1 - out[f"disentanglement/{name}"]
            if f"next_{name}" in labels:
                out[f"optimality/{name}"] = out[f"information/next_{name}"] / out[f"information/{name}"]
    return {f"plugin/{key}": float(np.mean(value)) for key, value in out.items()}


def adjusted(p, rows, rng):
    """Return the adjusted disentanglement of one set, a label at a time, with shuffles of its own."""
    p, rows = p[:, 0], rows.numpy()

    def gap(positions):
        return (entropy(p[positions].mean(0)) - entropy(p[positions]).mean()) * np.log(p.shape[-1])

    def f(value):
        return 1 - np.exp(-value / 2)

    total = spread = gap(np.arange(len(p)))
    for depth in range(1, rows.shape[1] + 1):
        labels = []  # count, the parent's count, gap, and gap after a shuffle
        for parent in map(np.array, _groups(rows[:, : depth - 1])):
            shuffled = rng.permutation(parent)
            labels += [(len(g), len(parent), gap(parent[g]), gap(shuffled[g])) for g in _groups(rows[parent, :depth])]
        n, m, g, g0 = np.array([label for label in labels if label[0] > 1]).T
        a = (m - n) / (m - 1)
        u = (len(labels) - len(n)) / a.sum()
        w = np.average(g, weights=n + u * a)
        w0 = w + ((n + u) * (g0 - g)).sum() / (n + u * a).sum()
        repeats = ((n - 1) * a).sum()
        spread = -2 * np.log(1 - f(spread) * (f(w) / f(w0)) ** (repeats**2 / (repeats**2 + 100)))
    return 1 - spread / total


def zipf(shape, vocabulary=2000, exponent=1.1):
    weights = torch.arange(1, vocabulary + 1, dtype=torch.float64) ** -exponent
    return torch.multinomial(weights, int(np.prod(shape)), replacement=True).reshape(shape)


def contextual(ids, dim, context=0.5, noise=0.5):
    """Vectors made of a token's embedding, the previous token's, and noise."""
    first, second = torch.randn(2, int(ids.max()) + 1, dim)
    return first[ids] + context * second[ids.roll(1, -1)] + noise * torch.randn(*ids.shape, dim)


def assert_values(got, wanted, tolerance=1e-5):
    assert wanted
    for key, value in wanted.items():
        assert abs(float(got[key]) - float(value)) <= tolerance, (key, float(got[key]), float(value))


def plugin_only(values):
    return {key: value for key, value in values.items() if "plugin/" in key}
