"""What GPT and BERT pretraining have in common: the flags, the optimiser, the Trainer's settings and the last words."""

import argparse
import math
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_softentropy import StructureMonitor

HEADLINES = (
    "entropy",
    "disentanglement/token",
    "regularity/token",
    "share/bigram",
    "share/trigram",
    "share/residual",
)


def make_parser(description: str, **defaults: object) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    def flag(name: str, kind: type, default: object, text: str) -> None:
        default = defaults.get(name.replace("-", "_"), default)
        parser.add_argument(f"--{name}", type=kind, default=default, help=text + " (%(default)s)" * bool(default))

    flag("data", str, None, "a text, CSV, JSONL or Parquet file, or a Hub dataset as NAME[:CONFIG] (Python's docs)")
    flag("text-column", str, "text", "the column of a table or dataset that holds its text")
    flag("out", Path, "runs", "the folder for TensorBoard logs, checkpoints and the tokenizer")
    flag("steps", int, 2000, "optimiser steps")
    flag("seed", int, 0, "seeds the weights and the order of the batches")
    flag("layers", int, 3, "transformer blocks")
    flag("width", int, 128, "hidden size")
    flag("heads", int, 4, "attention heads")
    flag("vocab-size", int, 2048, "tokens that the BPE tokenizer learns")
    flag("block-size", int, 64, "tokens in a sequence")
    flag("batch-size", int, 16, "sequences in a batch, on each device")
    flag("lr", float, 1e-3, "peak learning rate")
    flag("dropout", float, 0.0, "dropout probability (none)")
    flag("workers", int, 0, "data loading processes for each device (none)")
    flag("devices", int, 1, "GPUs, or CPU processes when there is no GPU")
    flag("precision", str, "32-true", "Lightning's precision, such as bf16-mixed")
    flag("monitor-every", int, 200, "steps between measurements of the structure")
    flag("regularize", float, 0.0, "weight of the entropy regulariser: above 0 spreads, below 0 compresses (off)")
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    args = parser.parse_args(argv)
    for name in ("steps", "layers", "width", "heads", "block_size", "batch_size", "devices", "monitor_every"):
        if getattr(args, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if args.width % args.heads:
        parser.error(f"--heads {args.heads} does not divide --width {args.width}")
    for name in ("dropout", "mask_rate"):
        if not 0 <= getattr(args, name, 0) < 1:
            parser.error(f"--{name.replace('_', '-')} is a share between 0 and 1, such as 0.15")
    return args


def adamw(model: torch.nn.Module, lr: float, steps: int) -> dict:
    """AdamW. The rate rises over the first 5% of the steps, holds, and falls to 0 over the last 30%."""
    matrices = [p for p in model.parameters() if p.ndim > 1]
    vectors = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), foreach=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.3 * steps))
    )
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def make_trainer(args: argparse.Namespace, callbacks: list[L.Callback]) -> L.Trainer:
    """A Trainer that writes to OUT/version_N, validates ten times and keeps four checkpoints."""
    checkpoints = ModelCheckpoint(filename="{step:06d}", every_n_train_steps=math.ceil(args.steps / 4), save_top_k=-1)
    return L.Trainer(
        callbacks=[*callbacks, checkpoints, TQDMProgressBar(refresh_rate=10)],
        logger=TensorBoardLogger(args.out, name="", default_hp_metric=False),
        max_steps=args.steps,
        devices=args.devices,
        precision=args.precision,
        gradient_clip_val=1.0,
        val_check_interval=math.ceil(args.steps / 10),
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        log_every_n_steps=10,
    )


def print_results(monitor: StructureMonitor, loss: float, unigram: float, out: Path) -> None:
    first, last = monitor.first.summary, monitor.last.summary
    print(f"\n{'':24}{'first':>8}{'last':>8}")
    for key in HEADLINES:
        print(f"{key:24}{first[key]:8.3f}{last[key]:8.3f}")
    print(f"\nValidation loss {loss:.2f}, against a unigram entropy of {unigram:.2f}")
    print(f"See the overview:  tensorboard --logdir {out}")
    print("Then open          http://localhost:6006/#images")
    print_findings(monitor)


def print_findings(monitor: StructureMonitor) -> None:
    print("\nFindings:" if monitor.findings else "\nFindings: no problem, and no milestone yet.")
    for finding in monitor.findings:
        print(f"- {finding.kind}: {finding.message}")
