"""Train broken and healthy models under the monitor, and see which it names and how soon.

python benchmarks/findings.py wikitext.txt --out runs/findings
"""

import argparse
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
import transformers
from torch import nn

from lightning_softentropy import StructureMonitor
from lightning_softentropy.reporting.overview import overview

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import corpus

LENGTH, ROWS, VOCABULARY = 32, 16, 2048


@dataclass
class Run:
    name: str
    model: str  # gpt, nanogpt, bert, or a pretrained model's name
    expected: str = ""  # the problem, if it is broken
    width: int = 64
    lr: float = 2e-3
    warmup: int = 30
    steps: int = 400
    change: str = ""
    fault_at: int = 0


RUNS = [
    Run("GPT", "gpt", steps=1500),
    Run("GPT, width 128", "gpt", width=128, steps=600),
    Run("GPT, width 256, low rate", "gpt", width=256, lr=1e-4, steps=300),
    Run("GPT, high rate, no warm-up", "gpt", lr=1e-2, warmup=1),
    Run("GPT, slow warm-up", "gpt", warmup=2000),
    Run("GPT, first block frozen", "gpt", change="freeze"),
    Run("Plain GPT, tied, unit embeddings", "nanogpt", change="tie"),
    Run("Plain GPT, width 96", "nanogpt", width=96),
    Run("BERT", "bert", lr=1e-3, steps=1000),
    Run("BERT, width 128", "bert", width=128, lr=1e-3),
    Run("BERT, no warm-up", "bert", lr=1e-3, warmup=1, steps=600),
    Run("BERT, embeddings frozen", "bert", lr=1e-3, change="freeze embeddings"),
    Run("pythia-14m, fine-tuned", "EleutherAI/pythia-14m", lr=1e-4, steps=100),
    Run("pythia-70m, LoRA", "EleutherAI/pythia-70m", lr=1e-3, steps=40, change="lora"),
    Run("BERT-tiny, fine-tuned", "google/bert_uncased_L-2_H-128_A-2", lr=3e-4, steps=100),
    Run("Plain GPT, no causal mask", "nanogpt", "sees_future", steps=1500, change="no mask"),
    Run("Plain GPT, mask off by one", "nanogpt", "sees_future", width=96, steps=100, change="mask off by one"),
    Run(
        "Plain GPT, no mask, shift inside the loss", "nanogpt", "sees_future", steps=1500, change="no mask, whole rows"
    ),
    Run("BERT trained on the next token", "bert", "sees_future", lr=1e-3, steps=100, change="next token"),
    Run("GPT, unshifted targets", "gpt", "copies_input", change="unshifted"),
    Run("Plain GPT, unshifted targets", "nanogpt", "copies_input", width=128, lr=5e-4, change="unshifted"),
    Run(
        "pythia-14m, unshifted targets", "EleutherAI/pythia-14m", "copies_input", lr=1e-3, steps=200, change="unshifted"
    ),
    Run("GPT, stray detach", "gpt", "not_learning", steps=100, change="detach"),
    Run("BERT, detach from step 100", "bert", "not_learning", lr=1e-3, steps=300, change="detach", fault_at=100),
    Run("BERT, block not in the optimiser", "bert", "not_learning", lr=1e-3, steps=100, change="left out"),
    Run("BERT, rate 0.03", "bert", "collapse", width=128, lr=3e-2, warmup=1),
    Run("BERT, stuck at the unigram loss", "bert", "collapse", warmup=1, steps=600, change="usual start"),
    Run("BERT, rate 0.1", "bert", "collapse", lr=1e-1),
    Run("GPT, rate 1", "gpt", "collapse", lr=1.0, warmup=1),
    Run("GPT, NaN weight at step 50", "gpt", "nan", steps=100, change="nan", fault_at=50),
    Run("Plain GPT, SGD at rate 1000", "nanogpt", "nan", lr=1e3, steps=100, change="sgd"),
]


class PlainGPT(nn.Module):
    def __init__(self, width, change):
        super().__init__()
        self.change = change
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(LENGTH + 1, width)
        block = lambda: nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)  # noqa: E731
        self.blocks, self.norm = nn.ModuleList(block() for _ in range(3)), nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if change == "tie":
            self.head.weight = self.tokens.weight
        else:
            for table in (self.tokens, self.places):
                nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids, targets=None):
        length = ids.shape[1]
        hidden = torch.ones(length, length, dtype=torch.bool).triu(2 if self.change == "mask off by one" else 1)
        x = self.tokens(ids) + self.places.weight[:length]
        for block in self.blocks:
            x = block(x, None if self.change.startswith("no mask") else hidden)
        return self.head(self.norm(x))


def build(run):
    """Return the model with its blocks."""
    if run.model == "nanogpt":
        model = PlainGPT(run.width, run.change)
        return model, model.blocks
    if run.model == "gpt":
        still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": None, "eos_token_id": None}
        config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=run.width, n_layer=3, n_head=4, **still)
        model = transformers.GPT2LMHeadModel(config)
        return model, model.transformer.h
    if run.model == "bert":
        sizes = {"hidden_size": run.width, "intermediate_size": 4 * run.width, "num_hidden_layers": 3}
        scale = 0.02 if run.change == "usual start" else (2 * run.width) ** -0.5  # see examples/bert.py
        sizes |= {"initializer_range": scale, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = transformers.BertForMaskedLM(
            transformers.BertConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes)
        )
        if run.change != "usual start":
            angles = torch.arange(512)[:, None] * LENGTH ** -torch.linspace(0, 1, run.width // 2)
            model.bert.embeddings.position_embeddings.weight.data = (
                torch.cat([angles.sin(), angles.cos()], 1) * scale * 2**0.5
            )
        return model, model.bert.encoder.layer
    auto = transformers.AutoModelForMaskedLM if "bert" in run.model else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(run.model, dtype=torch.float32).train()
    if run.change == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", layers_to_transform=[3, 4, 5]))
    return model, []


def loss_of(run, model, rows, mask_id):
    if "bert" in run.model and run.change != "next token":
        chosen = torch.rand(rows.shape) < 0.2
        return model(input_ids=rows.masked_fill(chosen, mask_id), labels=rows.masked_fill(~chosen, -100)).loss
    ids, targets = rows[:, :-1], rows[:, :-1] if run.change == "unshifted" else rows[:, 1:]
    if run.change == "no mask, whole rows":
        logits = model(rows)[:, :-1]
    elif run.model == "nanogpt":
        logits = model(ids, targets)
    else:
        logits = model(input_ids=ids, **{"labels": targets.contiguous()} if "bert" in run.model else {}).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(run, rows, mask_id, seed, folder):
    torch.manual_seed(seed)
    model, blocks = build(run)
    if run.change.startswith("freeze"):
        (model.get_input_embeddings() if "embeddings" in run.change else blocks[0]).requires_grad_(False)
    left_out = set(blocks[1].parameters()) if run.change == "left out" else set()
    weights = [p for p in model.parameters() if p.requires_grad and p not in left_out]
    optimizer = (torch.optim.SGD if run.change == "sgd" else torch.optim.AdamW)(weights, run.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / run.warmup, 1))
    monitor, reported = StructureMonitor(every_n_train_steps=100, num_tokens=8192), {}
    monitor.attach(model, optimizer, folder)
    # The probe is made of the first calls, so the first step is given enough of them.
    for step in range(run.steps):
        if step == run.fault_at and run.change == "detach":
            blocks[2].register_forward_pre_hook(lambda _, args: (args[0].detach(), *args[1:]))
        if step == run.fault_at and run.change == "nan":
            next(blocks[1].parameters()).data.fill_(torch.nan)
        for _ in range(1 if step else 16):
            loss = loss_of(run, model, rows[torch.randint(len(rows), (ROWS,))], mask_id)
            (loss / (1 if step else 16)).backward()
        monitor.tracker.note_loss(loss)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        reported = {finding.kind: step + 1 for finding in monitor.findings} | reported
    monitor.close()
    overview(monitor.tracker.history, monitor.findings).savefig(folder / "overview.png")
    problems = [finding for finding in monitor.findings if finding.is_problem]
    return {
        "run": run.name,
        "expected": run.expected,
        "found": " ".join(f"{finding.kind}:{finding.layer}" for finding in problems),
        "fault_at": run.fault_at,
        "reported_at": reported.get(run.expected, run.steps) if run.expected in [f.kind for f in problems] else None,
        "steps": run.steps,
        "milestones": " ".join(f"{f.kind}@{f.step}" for f in monitor.findings if not f.is_problem),
        "loss": round(monitor.tracker.history.losses[-1], 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--out", type=Path, default=Path("runs/findings"))
    parser.add_argument("--seed", type=int, default=0, help="that of the first run; each later run has the next")
    parser.add_argument("--only", nargs="+", type=int, help="the runs' numbers")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "StructureMonitor")
    texts, _ = corpus.load_text(args.text)
    own = corpus.train_tokenizer(texts, VOCABULARY, LENGTH + 1)
    results = []
    for number, run in enumerate(RUNS):
        if args.only is None or number in args.only:
            tokenizer = transformers.AutoTokenizer.from_pretrained(run.model) if "/" in run.model else own
            tokenizer.model_max_length = LENGTH + 1
            rows = corpus.to_blocks(texts, tokenizer)[:]["input_ids"]
            results.append(train(run, rows, tokenizer.mask_token_id, args.seed + number, args.out / str(number)))
            print(number, results[-1], flush=True)
    pd.DataFrame(results).to_csv(args.out / "findings.csv", index=False)


if __name__ == "__main__":
    main()
