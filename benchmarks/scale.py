"""How the time and memory of ``softentropy analyze`` grow with the text, and what its memory budget costs.

python benchmarks/scale.py --data corpus.txt   # at least 2.6M tokens; Linux
"""

import argparse
import os
import subprocess
import sys
import tempfile

import pandas as pd
from timing import table


def run(args, tokens, megabytes):
    """Return a new process's CPU seconds, peak resident GiB, summary and per-layer values."""
    with tempfile.TemporaryDirectory() as out:
        options = ["--data", args.data, "--out", out, "--num-tokens", str(tokens), "--memory-budget", str(megabytes)]
        process = subprocess.Popen(
            [sys.executable, "-m", "lightning_softentropy.cli", "analyze", args.model, *options], stdout=sys.stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status or pd.read_csv(f"{out}/models.csv")["positions"][0] < tokens:
            raise SystemExit(f"The analysis failed, or {args.data} has fewer than {tokens:,} tokens.")
        values = [pd.read_csv(f"{out}/{name}.csv").filter(regex="/|entropy") for name in ("summary", "layers")]
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20, *values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--tokens", type=int, nargs="+", default=[260_000, 2_600_000])
    parser.add_argument("--budgets", type=int, nargs="*", default=[150], help="MB, to compare with no budget")
    args = parser.parse_args()

    runs = {(tokens, 1000): run(args, tokens, 1000) for tokens in args.tokens}
    row = table("Tokens", "CPU time", "Peak resident memory")
    for (tokens, _), (seconds, memory, *_) in runs.items():
        row(f"{tokens:,}", f"{seconds:.0f} s", f"{memory:.2f} GiB")
    if args.budgets:
        tokens = args.tokens[0]
        *_, summary, layers = run(args, tokens, 10**6)
        row = table("Budget", "Mean error", "Worst error", "Worst but for optimality", "The same in a single layer")
        for budget in args.budgets:
            *_, own_summary, own_layers = runs.get((tokens, budget)) or run(args, tokens, budget)
            errors, by_layer = (own_summary - summary).abs().max(), (own_layers - layers).abs().max()
            plain = ~errors.index.str.contains("optimality")
            worst = [f"{e.max():.4f} (`{e.idxmax()}`)" for e in (errors, errors[plain])]
            row(f"{budget:,} MB", f"{errors.mean():.4f}", *worst, f"{by_layer[plain].max():.4f}")
