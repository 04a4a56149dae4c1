"""Models, steps and loaders that are put together from features, with their hidden states taken by hand."""

import copy
from dataclasses import dataclass

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_softentropy import EntropyRegularizer, SoftEntropyLoss, StructureMonitor
from tests import zoo
from tests.reference import assert_values
from tests.zoo import MASK, PAD, POINTS, VOCABULARY, WIDTH, trainer

FEATURES = {
    "container": ["list", "dict", "sequential", "attributes", "parts", "two lists"],
    "flow": ["plain", "pair", "extra", "skipped", "twice", "flat"],
    "end": ["norm", "none", "functional", "sliced"],
    "head": ["linear", "tied", "deep"],
    "embedding": ["module", "functional", "with positions"],
    "order": ["batch first", "time first", "time first inside"],
    "padding": ["none", "attention_mask", "mask", "pad_mask", "token"],
    "batch": ["dict", "tuple", "object", "one longer", "one longer at the start", "uint16"],
    "masking": ["none", "collator", "step"],
    "state": ["none", "buffer", "data", "list", "generator", "counter"],
    "rows": [4, 15, 1],  # 15 is square
    "source": ["validation", "given", "training"],
}
LENGTH = 15


class Block(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("memory", torch.zeros(70_000))
        self.bias, self.notes, self.generator, self.count = torch.zeros(WIDTH), [], torch.Generator(), 0

    def branch(self, x):
        """Each kind of state moves in any forward pass, and changes what training sees."""
        kind = self.features["state"]
        if kind == "buffer":
            self.memory += 0.01
        elif kind == "data":
            self.bias.data += 0.01
        elif kind == "list":
            self.notes.append(0.01)
        elif kind == "counter":
            self.count += 0.01
        noise = torch.rand((), generator=self.generator) if kind == "generator" else 0
        moved = self.memory[0].clone() + self.bias.clone() + sum(self.notes) + self.count + noise
        time = int(self.features["order"] == "batch first")
        return self.mix(self.norm(x) + moved * self.training).cumsum(time).tanh()

    def forward(self, x, other=None):
        if self.features["flow"] == "pair":
            residual = x if other is None else x + other
            return self.branch(residual), residual
        if self.features["flow"] == "extra":  # a second tensor is handed on, but is no part of the state
            other = x.flip(-1) if other is None else other
            return x + self.branch(x * other.sigmoid()), other
        return x + self.branch(x)


class Net(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=PAD if features["padding"] == "token" else None)
        self.places, self.segments = nn.Embedding(200, WIDTH), nn.Embedding(2, WIDTH)
        blocks, container = [Block(features) for _ in range(3)], features["container"]
        if container == "attributes":
            self.block1, self.block2, self.block3 = blocks
        elif container == "two lists":
            self.down, self.up = nn.ModuleList(blocks[:2]), nn.ModuleList(blocks[2:])
        else:
            self.stack = {
                "list": lambda: nn.ModuleList(blocks),
                "dict": lambda: nn.ModuleDict({str(index): block for index, block in enumerate(blocks)}),
                "sequential": lambda: nn.Sequential(*blocks),
                "parts": lambda: nn.ModuleList(nn.ModuleList([None, block]) for block in blocks),
            }[container]()
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.norm.bias)
        deep = [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)] if features["head"] == "deep" else []
        self.head = nn.Sequential(*deep, nn.Linear(WIDTH, VOCABULARY))

    def forward(self, ids, attention_mask=None, mask=None, pad_mask=None, states=None):
        """The ids are time-first if the batch is. ``states`` is filled with the hidden states, batch first."""
        features, states = self.features, [] if states is None else states
        time_first = features["order"] != "batch first"
        ids = ids.T if features["order"] == "time first inside" else ids
        if features["embedding"] == "with positions":
            places = (
                torch.arange(LENGTH).expand(ids.shape[::-1]).T if time_first else torch.arange(LENGTH).expand_as(ids)
            )
            x = self.places(places) + self.segments((places > 5).long()) + self.embed(ids)
        else:
            x = (
                self.embed(ids)
                if features["embedding"] == "module"
                else nn.functional.embedding(ids, self.embed.weight)
            )
        blocks, other = [module for module in self.modules() if isinstance(module, Block)], None
        for block in {"skipped": blocks[:2], "twice": blocks * 2}.get(features["flow"], blocks):
            states.append(x + other if features["flow"] == "pair" and other is not None else x)
            x, other = block(x, other) if features["flow"] in ("pair", "extra") else (block(x), None)
        x = x + other if features["flow"] == "pair" else x
        shape = x.shape
        x = x.flatten(0, 1) if features["flow"] == "flat" else x
        if features["end"] == "functional":
            x = nn.functional.layer_norm(x, [WIDTH], self.norm.weight, self.norm.bias)
        elif features["end"] != "none":
            x = self.norm(x)
        states.append(x.view(shape))
        states[:] = [state.transpose(0, 1) if time_first else state for state in states]
        x = x[:1] if features["end"] == "sliced" else x
        return x @ self.embed.weight.T if features["head"] == "tied" else self.head(x)


@dataclass
class Fields:
    tokens: torch.Tensor
    keep: torch.Tensor
    wanted: torch.Tensor


class Module(L.LightningModule):
    """With a weight, it adds the regulariser's term by hand."""

    def __init__(self, features, weight=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.features, self.weight, self.net = features, weight, Net(features)

    def inputs(self, batch):
        """Return the ids that the step embeds before it masks any, batch first, with their mask."""
        form = self.features["batch"]
        parts = vars(batch).values() if form == "object" else batch.values() if form == "dict" else batch
        ids, keep, _ = (part.T if self.features["order"] == "time first" else part for part in parts)
        cut = {"one longer": slice(-1), "one longer at the start": slice(1, None)}.get(form, slice(None))
        return ids[:, cut].long(), keep[:, cut]

    def run(self, ids, keep, states):
        kind, turn = self.features["padding"], self.features["order"] == "time first"
        masks = {"attention_mask": keep.long(), "mask": keep.T if turn else keep, "pad_mask": ~keep[:, None, None]}
        return self.net(ids.T if turn else ids, **{name: m for name, m in masks.items() if name == kind}, states=states)

    def training_step(self, batch):
        ids, keep = self.inputs(batch)
        if self.features["masking"] == "step":
            ids = ids.masked_fill((torch.rand(ids.shape) < 0.3) & keep, MASK)
        loss = self.run(ids, keep, states := []).square().mean()
        terms = [SoftEntropyLoss(points=POINTS, resample=False)(states[layer], keep) for layer in (1, -1)]
        self.log("loss", loss, batch_size=1)
        return loss + self.weight * sum(terms) / 2

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def data(features):
    """Return a loader, and the original tokens of its batches with their mask."""
    form = features["batch"]
    longer = form.startswith("one longer")
    ids, keep = zoo.text(30, LENGTH + longer, padded=features["padding"] != "none").values()

    def collate(rows):
        tokens, mask = ids[rows], keep[rows].bool()
        wanted = tokens.roll(-1, 1)
        if features["masking"] == "collator":
            chosen = (torch.rand(tokens.shape) < 0.3) & mask
            tokens, wanted = tokens.masked_fill(chosen, MASK), tokens.masked_fill(~chosen, -100)
        parts = [tokens.to(torch.uint16) if form == "uint16" else tokens, mask, wanted]
        parts = [part.T.contiguous() if features["order"] == "time first" else part for part in parts]
        return {"dict": dict(zip("abc", parts, strict=True)), "object": Fields(*parts)}.get(form, parts)

    cut = {"one longer": slice(-1), "one longer at the start": slice(1, None)}.get(form, slice(None))
    return DataLoader(range(30), features["rows"], collate_fn=collate), ids[:, cut], keep[:, cut].bool()


def check(features):
    """The monitor's values are those of the states by hand, no weight changes, and the regulariser's term is right."""
    loader, ids, keep = data(features)
    source = features["source"]

    def fit(*callbacks, weight=0.0, **options):
        module = Module(features, weight)
        steps = len(loader) if source == "training" else 3
        trainer(*callbacks, max_steps=steps, **options).fit(module, loader, loader if source == "validation" else None)
        return module

    size = int(keep.sum()) if source == "training" else 16384
    monitor = StructureMonitor(loader if source == "given" else None, points=POINTS, num_tokens=size)
    monitored, plain = fit(monitor), fit()
    torch.testing.assert_close(monitored.state_dict(), plain.state_dict(), atol=0, rtol=0)
    copy.deepcopy(plain).eval().run(ids, keep, states := [])
    assert len(monitor.last.layers) == len(states)
    for got, wanted in zip(monitor.last.layers, zoo.expected(states, ids, keep), strict=True):
        assert_values(got, wanted, 1e-4)

    exact = {"precision": "64-true"}  # at scale 100, a few steps can multiply float32's rounding by thousands
    regularised = fit(EntropyRegularizer(0.5, layers=[1, -1], points=POINTS, resample=False), **exact)
    if source != "training":  # over many steps, rounding grows
        torch.testing.assert_close(regularised.state_dict(), fit(weight=0.5, **exact).state_dict(), atol=1e-4, rtol=0)
