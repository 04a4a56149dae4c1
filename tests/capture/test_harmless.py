import copy
import itertools
import os
import pickle
import queue
import random
import threading
import warnings
from collections import OrderedDict, deque
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_softentropy import EntropyRegularizer, StructureMonitor, analyze
from lightning_softentropy import functional as F
from lightning_softentropy.analysis import loaders, worker
from lightning_softentropy.capture import isolation
from tests import zoo
from tests.reference import assert_values
from tests.versions import needs_fp32_precision, needs_weight_averaging
from tests.zoo import LM, POINTS, Recorder, loader, text, trainer

SHARED = np.random.default_rng(0)


@dataclass(slots=True)
class Slotted:
    count: int = 0


class Hoarder(zoo.Block):
    """Changes every kind of state in each forward pass."""

    dice = random.Random(0)

    def __init__(self):
        super().__init__()
        self.register_buffer("large", torch.zeros(2**17))
        self.register_buffer("small", torch.zeros(3))
        self.frozen = nn.Parameter(torch.zeros(2**15), requires_grad=False)
        self.plain, self.array, self.grown = torch.zeros(2**15), np.zeros(3), torch.zeros(2)
        self._cache = SimpleNamespace(rows=deque(), seen=set(), table=OrderedDict(a=[torch.zeros(2)]), slot=Slotted())
        self.generators = (torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0))
        self.counter = itertools.count()
        self.statistics = nn.BatchNorm1d(32)

    def forward(self, x):
        self.large[5:].add_(1)
        self.small.numpy()[0] += 1
        self.frozen.data += 1
        self.mix.bias.data = self.mix.bias.data + 1
        torch.add(self.plain, 1, out=self.plain)
        self.array += 1
        self.grown.resize_(len(self.grown) + 1)
        self._cache.rows.append(1)
        self._cache.seen.add(len(self._cache.seen))
        self._cache.table["a"][0].add_(1)
        self._cache.table[len(self._cache.table)] = None
        self._cache.slot.count += 1
        torch.rand(1, generator=self.generators[0])
        for generator in (*self.generators[1:], self.dice, SHARED):
            generator.random()
        next(self.counter)
        self.statistics.train()(x.flatten(0, 1))
        self.ln.requires_grad_(False).zero_grad()
        self.late = nn.Linear(2, 2)
        self.ln.forward = lambda x: x
        return super().forward(x)

    def everything(self):
        held = copy.deepcopy((self.state_dict(), self.plain, self.array, self.grown, vars(self._cache)))
        generators = [
            self.generators[0].get_state().tolist(),
            *map(pickle.dumps, (*self.generators[1:], self.dice, SHARED)),
        ]
        flags = [(p.requires_grad, p.grad is None, p.data_ptr()) for p in self.parameters()]
        return repr((held, generators, self.counter, flags, list(vars(self.ln)), self.statistics.training))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_kind_of_state_is_put_back(mode):
    model = zoo.NanoGPT()
    model.transformer.h[1] = block = Hoarder().eval()
    model.transformer.wte.max_norm = 1.0
    block.ln.weight.grad = torch.ones(32)
    before, table = block.everything(), model.transformer.wte.weight.clone()
    with mode():
        analyze(model, [text()] * 2)
    assert block.everything() == before and torch.equal(model.transformer.wte.weight, table)


def test_a_generator_of_the_models_is_never_advanced():
    model = zoo.NanoGPT()
    model.stream = (number for number in range(5))
    model.transformer.h[0].register_forward_hook(lambda *_: next(model.stream) and None)
    with pytest.raises(ValueError, match="would use up items of a generator"):
        analyze(model, [text()])
    assert next(model.stream) == 0


def test_what_another_thread_does_meanwhile_stands():
    model = zoo.NanoGPT()
    model.inbox = inbox = queue.Queue()
    model.transformer.h[0].register_forward_hook(lambda *_: inbox.put(1))
    analyze(model, [text()])
    assert inbox.qsize() > 0


def test_flags_that_a_forward_pass_sets_are_put_back():
    def meddle(*_):
        torch.backends.cuda.enable_flash_sdp(False)
        torch.set_float32_matmul_precision("high")
        torch.set_default_dtype(torch.float64)

    model = zoo.NanoGPT()
    model.transformer.h[0].register_forward_hook(meddle)
    analyze(model, [text()])
    assert torch.backends.cuda.flash_sdp_enabled() and torch.get_float32_matmul_precision() == "highest"
    assert torch.get_default_dtype() == torch.float32 and torch.backends.mha.get_fastpath_enabled()


@needs_fp32_precision
def test_an_inherited_precision_can_still_be_turned_off():
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.backends.fp32_precision = "tf32"
    try:
        analyze(zoo.NanoGPT(), [text()])
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.mkldnn.matmul.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "none"


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_never_builds_all_its_scores(monkeypatch):
    sizes = []

    class Attending(zoo.Block):
        def forward(self, x):
            heads = self.ln(x).unflatten(-1, (2, 16)).transpose(1, 2)
            causal = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, x.shape[1], x.shape[1], "cpu")
            if not self.training:
                y = flex.flex_attention(heads, heads, heads, lambda s, b, h, q, k: s + (k - q) / 8, causal)
            else:
                bias = (torch.arange(64) - torch.arange(64)[:, None]) / 8
                y = nn.functional.scaled_dot_product_attention(
                    heads, heads, heads, bias.masked_fill(bias > 0, -torch.inf)
                )
            return x + y.transpose(1, 2).flatten(2)

    operator = flex.flex_attention_hop
    monkeypatch.setattr(flex, "flex_attention_hop", lambda *args: sizes.append(args[0].shape[2]) or operator(*args))
    monkeypatch.setattr(isolation, "_MOST_SCORES", 2 * 64 * 24)
    model, ids = zoo.NanoGPT(), text(1, 64, padded=False)["input_ids"]
    model.transformer.h[1] = Attending()
    assert_values(analyze(model, [ids], points=POINTS).layers[-1], zoo.expected(model.states(ids), ids)[-1], 1e-4)
    assert max(sizes) == 24


def test_no_head_loss_metric_or_log_runs():
    ran = []

    class Busy(LM):
        automatic_optimization = False

        def training_step(self, batch):
            self.optimizers().step()
            self.log("before", 1.0)
            self.logger.log_metrics({"direct": 1.0})
            self.manual_backward(self.run(batch).loss)

        def validation_step(self, batch):
            self.log("validating", 1.0)
            self.run(batch)
            ran.append("metric")

    def fit(*callbacks, validation):
        torch.manual_seed(0)
        module, log = Busy(), Recorder()
        module.model.lm_head.register_forward_pre_hook(lambda *_: ran.append("head"))
        ran.clear()
        trainer(*callbacks, logger=log, max_steps=3).fit(module, loader(), loader() if validation else None)
        return list(ran), [(step, list(row)) for step, row in log.rows if not any("/" in key for key in row)], module

    for validation in (True, False):
        *got, module = fit(StructureMonitor(num_tokens=20), EntropyRegularizer(0.0), validation=validation)
        *wanted, twin = fit(validation=validation)
        assert got[0] == wanted[0] and [row for row in got[1] if row[1] != ["epoch"]] != []
        assert sum("direct" in row for _, row in got[1]) == 3 and not any("validating" in row for _, row in got[1])
        torch.testing.assert_close(module.state_dict(), twin.state_dict(), atol=0, rtol=0)


class Lines(Dataset):
    """Reads its rows from a file that it opens on first use."""

    file = None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.file = self.file or open("rows", "rb")  # noqa: SIM115
        self.file.seek(16 * index)
        ids = torch.tensor(list(self.file.read(16))).roll(int(SHARED.integers(16)))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class Sequential(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        while row := self.file.read(16):
            yield {"input_ids": torch.tensor(list(row)), "attention_mask": torch.ones(16, dtype=torch.long)}


@pytest.fixture
def rows():
    content = bytes(text(padded=False)["input_ids"].flatten().tolist())
    with open("rows", "wb") as file:
        file.write(content)
    return content


@pytest.mark.parametrize("forks", [True, False])
def test_reading_opens_no_file_and_moves_no_generator(rows, forks, monkeypatch):
    monkeypatch.setattr(loaders, "can_fork", lambda: forks)
    dataset, state = Lines(), pickle.dumps(SHARED)
    data = DataLoader(dataset, 4, shuffle=True, generator=torch.Generator())
    with loaders.reading(data, given=False) as batches:
        assert len(list(batches)) == 6
    assert dataset.file is None and pickle.dumps(SHARED) == state
    assert torch.equal(data.generator.get_state(), torch.Generator().get_state())


@pytest.mark.parametrize("forks", [True, False])
def test_the_training_loader_as_the_probe_loses_no_batch(rows, forks, monkeypatch):
    monkeypatch.setattr(loaders, "can_fork", lambda: forks)

    def weights(monitored):
        torch.manual_seed(0)
        with open("rows", "rb", buffering=0) as file:
            data, module = DataLoader(Sequential(file), 4), LM()
            trainer(*[StructureMonitor(data)][:monitored], max_steps=6).fit(module, data)
        return module.state_dict()

    torch.testing.assert_close(weights(True), weights(False), atol=0, rtol=0)


@pytest.mark.parametrize("source", ["pipe", "thread"])
def test_a_stream_that_cannot_be_read_safely_is_left_alone(rows, source, monkeypatch):
    monkeypatch.setattr(worker, "PATIENCE", 0.5)
    reader, writer = os.pipe()
    os.write(writer, rows)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        stream = pipe if source == "pipe" else SimpleNamespace(read=lambda _: threading.Event().wait())
        monitor = StructureMonitor(num_tokens=20)
        trainer(monitor).fit(LM(), loader(), DataLoader(Sequential(stream), 4))
        assert pipe.read() == rows and monitor.tracker.history.steps == [0, 1, 2, 4]


def open_in_worker(_):
    torch.utils.data.get_worker_info().dataset.dataset = zoo.examples(text(seed=1))


def test_a_set_that_only_a_worker_can_read_is_measured_from_step_0():
    data = DataLoader(torch.utils.data.Subset(None, range(24)), 4, num_workers=1, worker_init_fn=open_in_worker)
    module, monitor = LM(), StructureMonitor()
    wanted = analyze(module, loader(seed=1)).summary
    trainer(monitor).fit(module, loader(), data)
    assert_values(monitor.first.summary, wanted)


def test_hooks_and_steps_get_each_loaders_index():
    class Two(LM):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch if self.trainer.training else batch[f"part{dataloader_idx}"]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.run({key: value[:, : 16 - 12 * dataloader_idx] for key, value in batch.items()})

    data = [DataLoader([{f"part{index}": row} for row in zoo.examples(text())], 4) for index in range(2)]
    trainer(monitor := StructureMonitor()).fit(Two(), loader(), data)
    assert monitor.last.num_positions == text()["attention_mask"].sum() + 24 * 4


@pytest.mark.parametrize("kind", ["combined", "dataloader_iter"])
def test_steps_that_get_no_plain_batch(kind):
    class Mixed(LM):
        def training_step(self, batch):
            return sum(self.run(part).loss for part in batch.values())

    class Pulling(LM):
        def training_step(self, dataloader_iter):
            return self.run(next(dataloader_iter)[0]).loss

    module = Mixed() if kind == "combined" else Pulling()
    data = CombinedLoader({"web": loader(), "code": loader(seed=1)}, "min_size") if kind == "combined" else loader()
    monitors = StructureMonitor(), StructureMonitor(data, prefix="given")
    trainer(*monitors, EntropyRegularizer(), max_steps=6, limit_val_batches=0).fit(module, data)
    for monitor in monitors:
        assert_values(monitor.last.summary, analyze(module, loader()).summary)


def test_a_model_that_carries_a_state_of_the_batchs_size():
    class Carrying(LM):
        carried = None

        def training_step(self, batch):
            if self.carried is not None:
                self.carried + batch["input_ids"]
                assert len(batch["input_ids"]) == len(self.carried)
            self.carried = batch["input_ids"]
            return self.run(batch).loss

        validation_step = training_step

    trainer(monitor := StructureMonitor(num_tokens=20)).fit(Carrying(), loader(), loader())
    assert monitor.tracker.history.steps == [0, 1, 2, 4]


def test_a_warm_up_of_the_sequence_length_is_followed():
    class Growing(LM):
        def validation_step(self, batch):
            self.run({key: value[:, : 16 if self.global_step > 1 else 8] for key, value in batch.items()})

    module, monitor = Growing(), StructureMonitor()
    with pytest.warns(UserWarning, match="has changed"):
        trainer(monitor).fit(module, loader(), loader())
    assert_values(monitor.last.summary, analyze(module, loader()).summary)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("averaged", marks=needs_weight_averaging),
        pytest.param("averaged, listed last", marks=needs_weight_averaging),
        "timed",
    ],
)
def test_a_checkpoints_score_is_of_its_own_weights(kind, tmp_path):
    timing = {"train_time_interval": timedelta(microseconds=1)} if kind == "timed" else {}
    saver = ModelCheckpoint(tmp_path, monitor="structure/entropy", save_top_k=-1, **timing)
    averaging = [] if kind == "timed" else [L.pytorch.callbacks.EMAWeightAveraging(decay=0.8)]
    callbacks = [*averaging, monitor := StructureMonitor()]
    callbacks = callbacks[::-1] if "last" in kind else callbacks
    module = LM(lr=0.3)
    trainer(*callbacks, saver, max_steps=12, enable_checkpointing=True).fit(module, loader(), loader(seed=1))
    assert len(saver.best_k_models) > 1 and monitor.tracker.history.steps[-1] == 12
    for path, score in saver.best_k_models.items():
        module.load_state_dict(torch.load(path, weights_only=False)["state_dict"])
        assert score.item() == pytest.approx(analyze(module, loader(seed=1)).summary["entropy"], abs=1e-5)


def test_copies_made_in_the_middle_of_a_run_are_inert():
    copies = []

    def snapshot(trainer, module, *_):
        copies.append(copy.deepcopy(module))
        pickle.dumps(trainer.callbacks[1:3])

    early = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=snapshot)
    trainer(early, StructureMonitor([text()]), regularizer := EntropyRegularizer()).fit(LM(), loader())
    assert regularizer.penalty is None
    output = copies[0].model.eval()(**text()).logits
    assert torch.equal(pickle.loads(pickle.dumps(copies[0].model))(**text()).logits, output)
    assert F.soft_entropy(output) > 0


LOSSES = []


@pytest.mark.parametrize("kind", ["rate", "scheduler", "class", "losses", "slots", "eval"])
def test_what_a_step_does_before_its_model_is_undone(kind):
    class Slots:
        __slots__ = ("ids",)

    def collate(rows):
        batch = Slots()
        batch.ids = torch.stack([row["input_ids"] for row in rows])
        return batch

    def weights(*callbacks):
        class Meddling(LM):
            calls = 0

            def training_step(self, batch):
                if kind == "rate":
                    self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
                elif kind == "scheduler":
                    self.scheduler.step()
                Meddling.calls += kind == "class"
                batch.ids += kind == "slots"
                LOSSES.append(self.model.lm_head.weight.mean())
                loss = self.model(batch.ids % 60)[0].square().mean() * (1 + self.calls) + sum(LOSSES) / len(LOSSES)
                LOSSES.clear()
                return loss

            validation_step = training_step

            def train(self, mode=True):  # as a LoRA layer merges its weights
                self.model.lm_head.bias.data += (kind == "eval") * (mode - self.training)
                return super().train(mode)

            def configure_optimizers(self):
                self.scheduler = torch.optim.lr_scheduler.ExponentialLR(super().configure_optimizers(), 0.5)
                return self.scheduler.optimizer

        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            trainer(*callbacks).fit(module := Meddling(zoo.NanoGPT()), loader(collate_fn=collate))
        return module.state_dict()

    ours = StructureMonitor(num_tokens=20), EntropyRegularizer(0.0)
    torch.testing.assert_close(weights(*ours), weights(), atol=0, rtol=0)
    assert ours[0].tracker.history.steps == [0, 1, 2, 4]
