"""The monitor, the regulariser and ``analyze``, beside a training step and the bare backbone."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from timing import clock, duration, in_turn, megabytes, peak_bytes, table
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, BertConfig, GPT2Config, LlamaConfig

from lightning_softentropy import EntropyRegularizer, StructureMonitor, analyze
from lightning_softentropy.reporting.dashboard import DRAWING_SHARE

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import bert
import gpt

STEPS, STEP_TOKENS, PROBE_TOKENS = 10_000, 4096, 16384
MODELS = ("gpt-example", "bert-example", "distilgpt2", "bert-base", "1b")


def build(name, ids, device):
    """Return a model with random weights, its loss, and real text cut into its sequences."""
    if name.endswith("example"):
        example = gpt if name.startswith("gpt") else bert
        options = example.parser.parse_args([])
        module = example.make_module(options, options.vocab_size).to(device)
        model, loss, length = module.model, module, options.block_size
    else:
        if name == "1b":
            sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
            model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, pad_token_id=None))
        elif name == "distilgpt2":
            model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=6))
        else:
            model = AutoModelForMaskedLM.from_config(BertConfig(pad_token_id=None))
        model, loss, length = model.to(device), lambda batch: model(**batch).loss, 128
    ids = ids[:PROBE_TOKENS].unique(return_inverse=True)[1] % model.config.vocab_size
    return model, loss, list(ids.reshape(-1, STEP_TOKENS // length, length).to(device))


def train_step(loss, optimizer, ids):
    labels = ids.masked_fill(torch.rand(ids.shape, device=ids.device) > 0.15, -100)
    loss({"input_ids": ids, "labels": labels}).backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def backbone(model, batches):
    model.eval()
    for ids in batches:
        model.base_model(input_ids=ids, use_cache=False)
    model.train()


def added_by_regularizer(model, ids, layers, device):
    """Time all that the callback does in a step, forward and backward: the difference of two steps is lost in noise."""
    regularizer = EntropyRegularizer(layers=layers)
    regularizer.attach(model, torch.optim.SGD(model.parameters(), 0))
    model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids))
    penalty = regularizer.penalty
    captured = [entry._replace(state=entry.state.detach().requires_grad_()) for entry in penalty.waiting()]
    steps = iter(range(10**9))

    def work():
        penalty._captured = list(captured)
        for gradient in torch.autograd.grad(regularizer.term(next(steps)), [entry.state for entry in captured]):
            gradient.add_(gradient)  # autograd adds it to the gradient that comes from the model's own loss

    seconds = in_turn({"work": work}, device, seconds=1.0)["work"]
    regularizer.close()
    return seconds


def start_monitor(monitor, model, where):
    """Attach a monitor, and have it set up and measure step 0."""
    monitor.attach(model, torch.optim.SGD(model.parameters(), 0), where)
    monitor._attached._take_calls()


def between_measurements(monitor, device):
    """Time all that an attached monitor does in a step that is not due: the two hooks on the optimiser."""
    steps = monitor._attached.steps

    def work():
        for _ in range(100):
            steps.count = 1000
            steps._on_before()
            steps._on_after()

    return in_turn({"work": work}, device, seconds=0.2)["work"] / 100


def measure_model(name, args, folder):
    device = args.device
    model, loss, batches = build(name, args.ids, device)
    step = partial(train_step, loss, torch.optim.AdamW(model.parameters(), 1e-5), batches[0])
    step()
    monitor = StructureMonitor(batches)
    tracker = monitor.tracker
    start = clock(device)
    start_monitor(monitor, model, f"{folder}/{name}")
    first = clock(device) - start
    steps = iter(range(1, 10**9))

    rivals = {
        "step": step,
        "backbone": partial(backbone, model, batches),
        "measurement": lambda: tracker.measure(next(steps)),
        "pictures": tracker.draw,
        "analyze": partial(analyze, model, batches),
        "subspaces": partial(analyze, model, batches, subspace_dim=32),
    }
    times = in_turn(rivals, device, seconds=float("inf"), most=args.repeats + 1 if "example" not in name else 8)
    later = sum(map(tracker.due, range(1, STEPS + 1)))
    drawing = min(later * times["pictures"], DRAWING_SHARE * STEPS * times["step"] + times["pictures"])
    times["monitor"] = first + later * times["measurement"] + drawing
    times["between"] = between_measurements(monitor, device)
    depth = len(tracker.last.layers) - 1
    times["one layer"] = added_by_regularizer(model, batches[0], [-1], device)
    times["all layers"] = added_by_regularizer(model, batches[0], list(range(1, depth + 1)), device)
    memory = [peak_bytes(rivals[work], device) for work in ("measurement", "step")]
    return times, memory


def training(args):
    with tempfile.TemporaryDirectory() as folder:
        results = {name: measure_model(name, args, folder) for name in args.models}
    row = table("", *results)

    def line(title, cell):
        row(title, *(cell(times, memory) for times, memory in results.values()))

    line(f"Training step, {STEP_TOKENS:,} tokens", lambda t, _: duration(t["step"]))
    line(f"Backbone forward, {PROBE_TOKENS:,} tokens", lambda t, _: duration(t["backbone"]))
    for title, key in [
        ("A measurement with its findings", "measurement"),
        ("`analyze`", "analyze"),
        ("`analyze`, both views", "subspaces"),
    ]:
        line(f"{title}, over the backbone", lambda t, _, key=key: f"{t[key] / t['backbone']:.2f}x")
    line("Drawing and writing the pictures", lambda t, _: duration(t["pictures"]))
    line(f"Monitor, share of {STEPS:,} steps", lambda t, _: f"{t['monitor'] / t['step'] / STEPS:.2%}")
    line("An attached monitor between measurements", lambda t, _: f"{1e6 * t['between']:.1f} µs a step")
    for key in ("one layer", "all layers"):
        line(f"Regulariser on {key}, share of a step", lambda t, _, key=key: f"{t[key] / t['step']:.2%}")
    line("Peak memory of a measurement", lambda _, memory: megabytes(memory[0]))
    line("Peak memory of a training step", lambda _, memory: megabytes(memory[1]))
