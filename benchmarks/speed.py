"""Time every interface beside the authors' package and its floor, and print Markdown tables.

pip install --no-deps soft-entropy==0.1.5
python benchmarks/speed.py --data wikitext.txt
python benchmarks/speed.py --data wikitext.txt --device cuda --models bert-base 1b
"""

import argparse
import random
from pathlib import Path

import torch
from speed_command import MODEL, command, imports
from speed_device import operations
from speed_estimator import entropy, structure
from speed_memory import memory
from speed_training import MODELS, training
from transformers import AutoTokenizer

PARTS = {part.__name__: part for part in (entropy, structure, training, operations, memory, command, imports)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a text file, for the labels")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS[:-1])
    parser.add_argument("--repeats", type=int, default=1, help="timed runs of the larger models, after a warm-up")
    parser.add_argument("--seed", type=int, default=random.randrange(1000), help="of the shapes; new at each run")
    args = parser.parse_args()
    args.text = args.data.read_text(encoding="utf-8")
    args.ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(args.text)["input_ids"])
    torch.manual_seed(0)
    print(f"torch {torch.__version__} on {args.device}, {torch.get_num_threads()} threads, seed {args.seed}")
    for name in args.parts:
        PARTS[name](args)
