"""The paper's appendices A.1 and A.2: entropy estimators on Gaussians whose entropy is known.

    python benchmarks/paper_estimators.py --out runs/paper

Each Gaussian has a randomly rotated covariance whose eigenvalues follow a random power law and average 1, so the
Gaussians differ in shape and not in size. The truth is the closed-form differential entropy, in nats a dimension.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import stats
from sklearn.cluster import KMeans

from lightning_softentropy import functional as F
from lightning_softentropy.reporting.statistics import spearman

BINS = 50
Estimator = Callable[[torch.Tensor], float]  # (samples, dim) -> entropy in nats


def gaussian(dim: int, samples: int, seed: int) -> tuple[torch.Tensor, float]:
    rng = np.random.default_rng(seed)
    variances = np.arange(1, dim + 1) ** -rng.uniform(0, 3)
    variances /= variances.mean()
    z = rng.standard_normal((samples, dim)) * np.sqrt(variances) @ stats.ortho_group.rvs(dim, random_state=rng)
    return torch.from_numpy(z).float(), np.log(2 * math.pi * math.e * variances).mean() / 2


def soft(z: torch.Tensor, num_points: int = BINS, **options) -> float:
    return float(F.soft_entropy(z, num_points=num_points, **options)) * math.log(num_points)


def euclidean(z: torch.Tensor) -> float:
    """Distances in place of cosines, to points as far from the origin as the samples are on average."""
    radius = math.sqrt(z.shape[1])
    points = F.sample_points(z.shape[1], BINS)[0].T * radius
    return stats.entropy((-100 * torch.cdist(z, points) / radius).softmax(-1).sum(0).numpy())


def kmeans(z: torch.Tensor) -> float:
    return stats.entropy(np.bincount(KMeans(BINS, n_init=1, random_state=0).fit_predict(z.numpy())))


def bin_indices(z: torch.Tensor) -> np.ndarray:
    low, high = z.aminmax(dim=0)
    return ((z - low) / (high - low) * BINS).clamp(max=BINS - 1).to(torch.uint8).numpy()


def bins_per_dimension(z: torch.Tensor) -> float:
    return np.mean([stats.entropy(np.bincount(column)) for column in bin_indices(z).T])


def joint_bins(z: torch.Tensor) -> float:
    """Every cell of the full grid is an event. Divided by the width, as the truth is."""
    cells = pd.Series([row.tobytes() for row in bin_indices(z)])
    return stats.entropy(cells.value_counts()) / z.shape[1]


def evaluate(estimator: Estimator, sources: list[tuple[torch.Tensor, float]], samples: int) -> dict[str, float]:
    estimates, errors, seconds = [], [], []
    for z, truth in sources:
        z = z[:samples]
        start = time.perf_counter()
        estimates.append(round(float(estimator(z)), 9))
        seconds.append(time.perf_counter() - start)
        # The paper's conversion to differential entropy, as for a histogram: add the log of the bin width.
        errors.append(estimates[-1] + float(((z.amax(0) - z.amin(0)) / BINS).log().mean()) - truth)
    return {
        "nats": np.mean(estimates),
        "rho": spearman(estimates, [truth for _, truth in sources]).rho,
        "error": np.mean(errors),
        "ms": 1000 * np.median(seconds),
    }


def draw(by_size: pd.DataFrame, truths: list[float], estimates: dict[str, list[float]]) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    scatter, rank, error = figure.subplots(1, 3)
    for index, (name, rows) in enumerate(by_size.groupby("estimator", sort=False)):
        if name in estimates:
            scatter.plot(truths, estimates[name], ".", color=f"C{index}")
        rank.semilogx(rows["samples"], rows["rho"], ".-", color=f"C{index}")
        error.semilogx(rows["samples"], rows["error"], ".-", color=f"C{index}", label=name)
    scatter.set(xlabel="true entropy, nats a dimension", ylabel="estimate / log 50")
    rank.set(xlabel="samples", ylabel="Spearman's rho with the truth")
    error.set(xlabel="samples", ylabel="mean error after conversion, nats")
    error.axhline(0, color="gray", linewidth=0.5)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--dim", type=int, default=128)
    parser.add_argument("--gaussians", type=int, default=50)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 300, 1000, 3000, 10_000])
    args = parser.parse_args()
    most = max(args.sizes)
    sources = [gaussian(args.dim, most, seed) for seed in range(args.gaussians)]

    estimators: dict[str, Estimator] = {
        "soft": soft,
        "hard": partial(soft, scale=math.inf),
        "Euclidean": euclidean,
        "k-means": kmeans,
        "bins per dimension": bins_per_dimension,
        "joint bins": joint_bins,
    }
    by_size = pd.DataFrame(
        {"estimator": name, "samples": size, **evaluate(estimator, sources, size)}
        for name, estimator in estimators.items()
        for size in args.sizes
    )
    variants: dict[str, Estimator] = {
        "default": soft,
        **{f"num_points={count}": partial(soft, num_points=count) for count in (10, 200, 1000)},
        **{f"subspace_dim={dim}": partial(soft, subspace_dim=dim) for dim in (64, 32, 8) if args.dim % dim == 0},
        **{f"scale={scale}": partial(soft, scale=scale) for scale in (1.0, 10.0, "calibrated", 1000.0, math.inf)},
        "samples times 10": lambda z: soft(10 * z),
        "samples plus 1": lambda z: soft(z + 1),
    }
    by_option = pd.DataFrame({"variant": name, **evaluate(f, sources, most)} for name, f in variants.items())

    shown = ("soft", "Euclidean", "bins per dimension")
    estimates = {name: [estimators[name](z) / math.log(BINS) for z, _ in sources] for name in shown}
    args.out.mkdir(parents=True, exist_ok=True)
    draw(by_size, [truth for _, truth in sources], estimates).savefig(args.out / "estimators.png", dpi=100)
    for name, table in {"estimators": by_size, "estimator_options": by_option.drop(columns="error")}.items():
        table.to_csv(args.out / f"{name}.csv", index=False)
        print(table.to_string(index=False, float_format="{:.3f}".format), end="\n\n")


if __name__ == "__main__":
    main()
