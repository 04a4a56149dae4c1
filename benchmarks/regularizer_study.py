"""What the entropy regulariser does to the example GPT and BERT, beside KoLeo and VICReg.

    python benchmarks/regularizer_study.py run wikitext.txt   # appends one row a run, and skips the runs it has
    python benchmarks/regularizer_study.py cost               # each term's time per step
    python benchmarks/regularizer_study.py report             # the tables and the picture of docs/regularizer-study.md

Every term is added by hand on the last hidden state, in one training loop, so that they differ in nothing else.
"""

import argparse
import csv
import statistics
import sys
import time
from collections.abc import Callable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
import torch
from torch import Tensor

from lightning_softentropy import SoftEntropyLoss
from lightning_softentropy import functional as F

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "examples"))

import bert  # noqa: E402
import gpt  # noqa: E402

PROBE_POSITIONS = 8192


def koleo(z: Tensor) -> Tensor:
    """Minus the mean log distance from each unit vector to its nearest neighbour, as in DINOv2."""
    z = torch.nn.functional.normalize(z.flatten(0, -2), dim=-1)
    with torch.no_grad():
        nearest = (z @ z.T).fill_diagonal_(-1).argmax(dim=1)
    return -(torch.nn.functional.pairwise_distance(z, z[nearest], eps=1e-8) + 1e-8).log().mean()


def vicreg(z: Tensor) -> Tensor:
    """VICReg's variance and covariance terms, in its own ratio of 25 to 1."""
    covariance = z.flatten(0, -2).T.cov()
    variance = covariance.diagonal()
    off_diagonal = covariance.square().sum() - variance.square().sum()
    return (1 - (variance + 1e-4).sqrt()).relu().mean() + off_diagonal / len(variance) / 25


TERMS: dict[str, Callable[[int], Callable[[Tensor], Tensor] | None]] = {
    "none": lambda seed: None,
    "entropy": lambda seed: SoftEntropyLoss(seed=seed),
    "entropy, fixed points": lambda seed: SoftEntropyLoss(resample=False, seed=seed),
    "entropy, calibrated": lambda seed: SoftEntropyLoss(scale="calibrated", seed=seed),
    "entropy, 500 points": lambda seed: SoftEntropyLoss(num_points=500, seed=seed),
    "entropy, target 0.6": lambda seed: SoftEntropyLoss(target=0.6, seed=seed),
    "KoLeo": lambda seed: koleo,
    "VICReg": lambda seed: vicreg,
}


class Setting(NamedTuple):
    example: object
    flags: str
    arms: dict[str, tuple[float, ...]]  # the weights of each term
    stock_weights: bool = False  # transformers' own initialisation, in place of the example's
    seeds: int = 3


ARMS = {
    "none": (0,),
    "entropy": (-1, -0.1, 0.1, 0.3, 1),
    "entropy, fixed points": (1,),
    "entropy, calibrated": (1,),
    "entropy, 500 points": (0.3, 1),
    "entropy, target 0.6": (10,),
    "KoLeo": (0.1, 0.5),
    "VICReg": (0.1, 1),
}
RESCUES = {"none": (0,), "entropy": (1, 10), "entropy, calibrated": (1,), "KoLeo": (0.1,), "VICReg": (1,)}
SETTINGS = {
    "GPT": Setting(gpt, "--steps 500 --batch-size 8", ARMS),
    "BERT": Setting(bert, "--steps 500 --batch-size 32", ARMS),
    "BERT at 4x the rate": Setting(bert, "--steps 500 --batch-size 32 --lr 4e-3", RESCUES),
    "stock BERT at 3x the rate": Setting(
        bert,
        "--steps 300 --batch-size 8 --block-size 64 --mask-rate 0.15 --lr 3e-3",
        {"none": (0,), "entropy": (1,)},
        stock_weights=True,
    ),
    "GPT at full length": Setting(
        gpt, "", {"none": (0,), "entropy, 500 points": (1,), "entropy": (0.1, 1), "KoLeo": (0.1,)}, seeds=1
    ),
}


def train(module: torch.nn.Module, loader: torch.utils.data.DataLoader, term: Callable | None, weight: float) -> None:
    optimization = module.configure_optimizers()
    optimizer, schedule = optimization["optimizer"], optimization["lr_scheduler"]["scheduler"]
    states = []
    with module.model.base_model.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state)):
        for batch in islice(chain.from_iterable(repeat(loader)), module.hparams.steps):
            loss, z = module(batch), states.pop()
            (loss if term is None else loss + weight * term(z)).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


@torch.no_grad()
def evaluate(module: torch.nn.Module, loader: torch.utils.data.DataLoader, seed: int) -> dict[str, float]:
    """Validation loss, and the geometry of the last layer on unmasked validation text."""
    module.eval()
    losses = [module(batch).item() for batch in loader]
    ids = loader.dataset[:]["input_ids"]
    z = module.model.base_model(input_ids=ids[: PROBE_POSITIONS // ids.shape[1]]).last_hidden_state.flatten(0, 1)
    unit = torch.nn.functional.normalize(z.double(), dim=-1)
    spectrum = torch.linalg.svdvals(z.double())
    return {
        "loss": statistics.fmean(losses),
        "entropy": statistics.fmean(F.soft_entropy(z, seed=10_000 + draw).item() for draw in range(16)),
        "own_entropy": 1 - SoftEntropyLoss(resample=False, seed=seed)(z).item(),
        "cosine": ((unit.sum(0).square().sum() - len(z)) / (len(z) * (len(z) - 1))).item(),
        "rank": torch.special.entr(spectrum / spectrum.sum()).sum().exp().item(),
    }


def run(data: str, results: Path, seeds: int | None, names: list[str]) -> None:
    rows = csv.DictReader(results.read_text().splitlines()) if results.exists() else []
    done = {(row["setting"], row["term"], float(row["weight"]), int(row["seed"])) for row in rows}
    results.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        example, flags, arms, stock_weights, own_seeds = SETTINGS[name]
        args = example.parser.parse_args(["--data", data, *flags.split()])
        tokenizer, train_loader, validation_loader = example.make_data(args)
        runs = [(term, weight, seed) for seed in range(seeds or own_seeds) for term in arms for weight in arms[term]]
        for term, weight, seed in runs:
            if (name, term, weight, seed) in done:
                continue
            torch.manual_seed(seed)  # within a seed, every arm has the same first weights, batches and masks
            module = example.make_module(args, len(tokenizer))
            if stock_weights:
                module = type(module)({**module.hparams.config, "initializer_range": 0.02}, args.lr, args.steps)
            start = time.process_time()
            train(module, train_loader, TERMS[term](seed), weight)
            step_ms = 1000 * (time.process_time() - start) / args.steps
            measures = {**evaluate(module, validation_loader, seed), "step_ms": step_ms}
            row = {"setting": name, "term": term, "weight": weight, "seed": seed}
            row |= {key: round(value, 4) for key, value in measures.items()}
            with results.open("a") as file:
                writer = csv.DictWriter(file, row, lineterminator="\n")
                if file.tell() == 0:
                    writer.writeheader()
                writer.writerow(row)
            print(row, flush=True)


def cost() -> None:
    """Print each term's median CPU time, forward and backward, at the study's size and at a BERT-base batch's."""
    shapes = [(512, 128), (4096, 768)]
    print("| Term |", " | ".join(f"{n:,} x {width}" for n, width in shapes), "|\n|---|" + "---|" * len(shapes))
    for name in ("entropy", "entropy, 500 points", "KoLeo", "VICReg"):
        term, cells = TERMS[name](0), []
        for shape in shapes:
            z, times = torch.randn(shape, requires_grad=True), []
            for _ in range(15):
                start = time.process_time()
                torch.autograd.grad(term(z), z)
                times.append(time.process_time() - start)
            cells.append(f"{1000 * statistics.median(times):.1f} ms")
        print(f"| {name} |", " | ".join(cells), "|")


def read(results: Path) -> pd.DataFrame:
    """The runs, each with its loss less that of the same seed without a regulariser."""
    runs = pd.read_csv(results)
    plain = runs[runs.term == "none"].set_index(["setting", "seed"]).loss.rename("plain")
    runs = runs.join(plain, on=["setting", "seed"])
    return runs.assign(change=runs.loss - runs.plain, term=pd.Categorical(runs.term, list(TERMS)))


def mean_and_spread(values: pd.Series, spec: str) -> str:
    return format(values.mean(), spec) + (f" ± {values.std():{spec.lstrip('+')}}" if len(values) > 1 else "")


def print_tables(runs: pd.DataFrame) -> None:
    columns = {
        "loss": ("Validation loss", ".3f"),
        "change": ("Change in loss", "+.3f"),
        "entropy": ("Entropy", ".2f"),
        "cosine": ("Mean cosine", ".3f"),
        "rank": ("Effective rank", ".1f"),
    }
    for name in SETTINGS:
        print(f"\n{name}\n\n| Term | Weight |", " | ".join(title for title, _ in columns.values()), "|")
        print("|---" * (2 + len(columns)) + "|")
        for (term, weight), arm in runs[runs.setting == name].groupby(["term", "weight"], observed=True):
            cells = {key: mean_and_spread(arm[key], spec) for key, (_, spec) in columns.items()}
            if term == "none":
                cells["change"] = ""
            print(f"| {term} | {weight:g} |", " | ".join(cells.values()), "|")


def draw(runs: pd.DataFrame, picture: Path) -> None:
    """The price in validation loss of each term's isotropy."""
    figure, axes = plt.subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    for axis, name in zip(axes, ("GPT", "BERT"), strict=True):
        shown = runs[(runs.setting == name) & (runs.weight >= 0) & ~runs.term.str.contains("target")]
        for term, rows in shown.groupby("term", observed=True):
            arms = rows.groupby("weight")[["cosine", "change"]]
            mean, spread = arms.mean(), arms.std()
            color = "black" if term == "none" else f"C{list(TERMS).index(term) - 1}"
            marker = "o" if term.startswith("entropy") else "s"
            style = {"color": color, "marker": marker, "label": term, "elinewidth": 0.6}
            axis.errorbar(mean.cosine, mean.change, spread.change, spread.cosine, **style)
            for weight, point in mean[mean.index > 0].iterrows():
                axis.annotate(f"{weight:g}", point, (4, 4), textcoords="offset points", color=color, fontsize=8)
        axis.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        axis.axvline(shown[shown.term == "none"].cosine.mean() / 2, color="0.7", linestyle="--", zorder=0)
        axis.set(title=name, xlabel="mean cosine (dashed: half of the unregularised model's)", xlim=(0, None))
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("change in validation loss (nats)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/regularizer_study.csv")
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run")
    running.add_argument("data", help="a text file; the docs' figures are for WikiText-2's validation and test text")
    running.add_argument("--seeds", type=int, help="default: 3, and 1 for the full-length runs")
    running.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    commands.add_parser("cost")
    commands.add_parser("report").add_argument(
        "--picture", type=Path, default=ROOT / "docs/images/regularizer-study.png"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)  # CPU time is then the time of the work, without that of idle threads
    if args.command == "run":
        run(args.data, args.results, args.seeds, args.settings)
    elif args.command == "cost":
        cost()
    else:
        runs = read(args.results)
        print_tables(runs)
        draw(runs, args.picture)


if __name__ == "__main__":
    main()
