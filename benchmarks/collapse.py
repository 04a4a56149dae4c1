"""The lowest spread of any layer in healthy and collapsed models, from which the collapse threshold is set.

python benchmarks/collapse.py --data wikitext.txt
"""

import argparse
import sys
from itertools import islice
from pathlib import Path

import torch
from timing import table
from transformers import AutoModel, AutoTokenizer

from lightning_softentropy import analyze

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import bert
import gpt

PRETRAINED = [
    "EleutherAI/pythia-14m",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
]


def lowest(model, batches):
    report = analyze(model, batches, labels=[], num_tokens=1024)
    return min(zip(report.spreads, (layer["entropy"] for layer in report.layers), strict=True))


def through_training(example, flags, steps):
    """Follow the first steps of an example, where its entropy dips."""
    args = example.parser.parse_args(flags)
    torch.manual_seed(args.seed)
    tokenizer, train, validation = example.make_data(args)
    module = example.make_module(args, len(tokenizer))
    schedule = module.configure_optimizers()["lr_scheduler"]["scheduler"]
    for step, batch in enumerate(islice(train, steps), 1):
        module(batch).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        schedule.optimizer.step()
        schedule.optimizer.zero_grad()
        schedule.step()
        if step % 4 == 0:
            yield lowest(module, validation)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    data = parser.parse_args().data
    row = table("Model", "Lowest spread", "That layer's entropy")
    runs = {
        "GPT example": (gpt, [], 64),
        "BERT example": (bert, [], 128),
        "BERT example at 30 times the rate": (bert, ["--lr", str(30 * bert.parser.get_default("lr"))], 128),
    }
    for name, (example, flags, steps) in runs.items():
        row(name, *(f"{value:.5f}" for value in min(through_training(example, ["--data", data, *flags], steps))))
    text = Path(data).read_text(encoding="utf-8")[:10_000]
    for name in PRETRAINED:
        ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"][:1024]).reshape(8, 128)
        row(name, *(f"{value:.5f}" for value in lowest(AutoModel.from_pretrained(name, dtype="float32"), ids)))
