"""What the regulariser does to the example GPT and BERT, beside KoLeo, VICReg and SIGReg.

    python benchmarks/regularizer_study.py tune wikitext.txt en_ewt-ud-dev.conllu  # several weights of each term
    python benchmarks/regularizer_study.py run wikitext.txt en_ewt-ud-dev.conllu   # the best of them, on other seeds
    python benchmarks/regularizer_study.py cost                                    # each term's time per step
    python benchmarks/regularizer_study.py report                                  # the tables and the picture

Each run appends a row to the results, and runs that are there already are skipped. Every term is added by hand on the
last hidden state, in one training loop, so that they differ in nothing else.
"""

import argparse
import csv
import statistics
import sys
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

import conllu
import pandas as pd
import torch
from regularizer_report import draw, print_tables
from regularizer_terms import TERMS
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import scale
from timing import duration, in_turn, table

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "examples"))

import bert  # noqa: E402
import gpt  # noqa: E402

PROBE_POSITIONS, TAGGED_WORDS = 8192, 8000
TUNING_SEED = 100
OURS, DEFAULT_WEIGHT = "soft entropy", 0.1
RIVALS = ("KoLeo", "VICReg", "SIGReg")
GRID = {OURS: (0.03, 0.1, 0.3), "KoLeo": (0.03, 0.1, 0.3), "VICReg": (0.3, 1, 3), "SIGReg": (0.3, 1, 3)}
RESCUE_GRID = {OURS: (0.3, 1, 3), "KoLeo": (0.1, 0.5, 2), "VICReg": (0.3, 1, 3), "SIGReg": (1, 3, 10)}
WIDE = "--width 512 --heads 8 --layers 2"


class Setting(NamedTuple):
    example: object
    flags: str
    tuned_on: str | None  # the setting whose best weights the other terms get; None leaves them out
    more_arms: tuple[tuple[str, float], ...] = ()


SETTINGS = {
    "GPT 128, short": Setting(
        gpt, "--steps 500 --batch-size 8", "GPT 128, short", (("plain soft entropy", 0.1), (OURS, -0.01), (OURS, -0.1))
    ),
    "BERT 128, short": Setting(bert, "--steps 500 --batch-size 32", "GPT 128, short"),
    "GPT 512, short": Setting(gpt, f"{WIDE} --steps 400 --batch-size 8 --lr 1e-3", "GPT 512, short"),
    "BERT 512, short": Setting(bert, f"{WIDE} --steps 400 --batch-size 32 --lr 5e-4", "GPT 512, short"),
    "GPT 128, full": Setting(gpt, "", None),
    "BERT 128, full": Setting(bert, "", None),
    "GPT 512, full": Setting(gpt, f"{WIDE} --steps 2000 --batch-size 8 --lr 1e-3", None),
    "collapsing BERT": Setting(bert, "--steps 500 --batch-size 32 --lr 4e-3", "collapsing BERT"),
}
GRIDS = {"GPT 128, short": GRID, "GPT 512, short": GRID, "collapsing BERT": RESCUE_GRID}


def train(module, loader, term, weight):
    optimization = module.configure_optimizers()
    optimizer, schedule = optimization["optimizer"], optimization["lr_scheduler"]["scheduler"]
    for group in optimizer.param_groups:
        group.update(foreach=False, fused=True)
    states = []
    with module.model.base_model.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state)):
        for batch in islice(chain.from_iterable(repeat(loader)), module.hparams.steps):
            with torch.autocast("cpu", torch.bfloat16):
                loss = module(batch)
            z = states.pop().float()
            (loss if term is None else loss + weight * term(z)).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def tagged_text(path, tokenizer):
    """Return blocks of tokens, and for each word the place of its last token, its form and its part of speech."""
    sentences = conllu.parse(path.read_text(encoding="utf-8"))
    words = [word for sentence in sentences for word in sentence if isinstance(word["id"], int)][:TAGGED_WORDS]
    pieces = tokenizer([word["form"] for word in words], add_special_tokens=False)["input_ids"]
    frame = tokenizer("")["input_ids"]  # nothing, or [CLS] and [SEP]
    size, stream = tokenizer.model_max_length - len(frame), list(chain.from_iterable(pieces))
    stream += stream[: -len(stream) % size]
    blocks = [frame[:1] + stream[start : start + size] + frame[1:] for start in range(0, len(stream), size)]
    ends = torch.tensor([len(piece) for piece in pieces]).cumsum(0) - 1
    places = (ends // size, ends % size + len(frame[:1]))
    forms, tags = (pd.Series([word[key].lower() for word in words]).factorize()[0] for key in ("form", "upos"))
    return torch.tensor(blocks), places, torch.from_numpy(forms), torch.from_numpy(tags)


def usefulness(backbone, blocks, places, forms, tags):
    """How well a word's part of speech is told by a linear probe, and by the nearest vector of another word."""
    z = backbone(input_ids=blocks).last_hidden_state[places].float()
    x, cut = scale(z.double().numpy()), 3 * len(z) // 4
    unit = torch.nn.functional.normalize(z, dim=-1)
    nearest = (unit[cut:] @ unit.T).masked_fill_(forms[cut:, None] == forms, -2).argmax(1)
    return {
        "probe": RidgeClassifier(100).fit(x[:cut], tags[:cut]).score(x[cut:], tags[cut:]),
        "neighbour": (tags[nearest] == tags[cut:]).float().mean().item(),
    }


@torch.no_grad()
def evaluate(module, loader, tagged):
    """Validation loss, the geometry of the last layer on unmasked validation text, and its usefulness."""
    module.eval()
    ids, backbone = loader.dataset[:]["input_ids"], module.model.base_model
    with torch.autocast("cpu", torch.bfloat16):
        loss = statistics.fmean(module(batch).item() for batch in loader)
    z = backbone(input_ids=ids[: PROBE_POSITIONS // ids.shape[1]]).last_hidden_state.flatten(0, 1).double()
    unit = torch.nn.functional.normalize(z, dim=-1)
    spectrum = torch.linalg.eigvalsh(z.T @ z).clamp_min(0).sqrt()
    return {
        "loss": loss,
        "cosine": ((unit.sum(0).square().sum() - len(z)) / (len(z) * (len(z) - 1))).item(),
        "rank": torch.special.entr(spectrum / spectrum.sum()).sum().exp().item(),
        **usefulness(backbone, *tagged),
    }


def run_arms(args, name, arms, seed):
    rows = csv.DictReader(args.results.read_text().splitlines()) if args.results.exists() else []
    done = {(row["term"], float(row["weight"])) for row in rows if (row["setting"], int(row["seed"])) == (name, seed)}
    arms = [arm for arm in dict.fromkeys(arms) if arm not in done and arm[0] in args.terms]
    if not arms:
        return
    example = SETTINGS[name].example
    options = example.parser.parse_args(["--data", args.data, *SETTINGS[name].flags.split()])
    tokenizer, train_loader, validation_loader = example.make_data(options)
    tagged = tagged_text(args.conllu, tokenizer)
    for term, weight in arms:
        torch.manual_seed(seed)  # within a seed, every arm has the same first weights, batches and masks
        module = example.make_module(options, len(tokenizer))
        train(module, train_loader, TERMS[term](seed), weight)
        row = {"setting": name, "term": term, "weight": weight, "seed": seed}
        row |= {key: round(value, 4) for key, value in evaluate(module, validation_loader, tagged).items()}
        with args.results.open("a") as file:
            writer = csv.DictWriter(file, row, lineterminator="\n")
            if file.tell() == 0:
                writer.writeheader()
            writer.writerow(row)
        print(row, flush=True)


def tune(args):
    """Try three weights of each term, and a fourth if the largest was best."""
    for name in (name for name in args.settings if name in GRIDS):
        arms = [(term, weight) for term, weights in GRIDS[name].items() for weight in weights]
        run_arms(args, name, [("none", 0), *arms], TUNING_SEED)
        best = best_weights(args.results, name)
        at_the_top = [term for term, weights in GRIDS[name].items() if best.get(term) == weights[-1]]
        run_arms(args, name, [(term, round(3 * best[term], 1)) for term in at_the_top], TUNING_SEED)


def best_weights(results, name):
    """Return each term's weight with the lowest loss on the tuning seed."""
    runs = pd.read_csv(results).query("setting == @name and seed == @TUNING_SEED")
    return dict(runs.sort_values("loss").drop_duplicates("term")[["term", "weight"]].itertuples(index=False))


def run(args):
    for seed in args.seeds:
        for name in args.settings:
            setting = SETTINGS[name]
            arms = [("none", 0), (OURS, DEFAULT_WEIGHT), *setting.more_arms]
            if setting.tuned_on is not None:
                tuned = [*RIVALS, OURS] if name == "collapsing BERT" else RIVALS
                arms += [arm for arm in best_weights(args.results, setting.tuned_on).items() if arm[0] in tuned]
            run_arms(args, name, arms, seed)


def cost(args):
    """Print each term's time, forward and backward, at the study's size and at a BERT-base batch's."""
    shapes = [(512, 128), (4096, 768), (8192, 2048)]
    terms = {name: make(0) for name, make in TERMS.items() if name != "none"}

    def step(term, z):
        torch.autograd.grad(term(z), z)

    times = []
    for shape in shapes:
        z = torch.randn(shape, requires_grad=True)
        times.append(in_turn({name: partial(step, term, z) for name, term in terms.items()}, z.device, seconds=2))
    row = table("Term", *(f"{positions:,} x {width:,}" for positions, width in shapes))
    for name in terms:
        row(name, *(duration(one[name]) for one in times))


def report(args):
    runs = pd.read_csv(args.results)
    plain = runs[runs.term == "none"].set_index(["setting", "seed"]).loss.rename("plain")
    runs = runs.join(plain, on=["setting", "seed"])
    runs = runs.assign(
        change=runs.loss - runs.plain,
        term=pd.Categorical(runs.term, list(TERMS)),
        setting=pd.Categorical(runs.setting, list(SETTINGS)),
    )
    print_tables(runs[runs.seed != TUNING_SEED])
    draw(runs[runs.seed == TUNING_SEED], args.picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks/results/regularizer_study.csv")
    subparsers = parser.add_subparsers(required=True)
    commands = {work: subparsers.add_parser(work.__name__) for work in (tune, run, cost, report)}
    for work, command in commands.items():
        command.set_defaults(work=work)
    for command in (commands[tune], commands[run]):
        command.add_argument("data", help="a text file; the docs use WikiText-2's validation and test text")
        command.add_argument("conllu", type=Path, help="English with part-of-speech tags")
        command.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
        command.add_argument("--terms", nargs="+", choices=TERMS, default=list(TERMS))
    commands[run].add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    commands[report].add_argument("--picture", type=Path, default=ROOT / "docs/images/regularizer-study.png")
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.work(args)


if __name__ == "__main__":
    main()
