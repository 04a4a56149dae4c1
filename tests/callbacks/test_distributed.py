import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_softentropy import EntropyRegularizer, StructureMonitor, analyze
from tests import zoo
from tests.callbacks.test_monitor import Stream
from tests.callbacks.test_surviving import STILL, limited
from tests.ranks import on_ranks
from tests.reference import assert_values
from tests.zoo import LM, Recorder, loader, text, tiny, trainer


class Joined(LM):
    """Its own loss is a plain mean over sequences, so two half batches make one whole."""

    shard = None

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(tiny(**STILL), lr=1e-3)

    def forward(self, batch):
        return self.model(**batch).logits

    def training_step(self, batch):
        return self(batch).square().mean()

    def validation_step(self, batch):
        self(batch)

    def configure_model(self):
        if self.shard:
            for part in (*self.model.transformer.h, self if self.shard == "module" else self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


def _fit(rank, strategy, monitored=True):
    module, log = Joined(), Recorder()
    ranks = {} if rank is None else {"devices": 2, "strategy": strategy}
    if strategy.startswith("fsdp"):
        module.shard = strategy.split()[1]
        ranks["strategy"] = ModelParallelStrategy(2, 1, process_group_backend="gloo")
    size = 8 if rank is None else 4
    # Five batches do not divide among two ranks.
    callbacks = [StructureMonitor(), EntropyRegularizer(0.3, layers=[1, -1])][not monitored :]
    fit = trainer(*callbacks, logger=log, **ranks)
    data = zoo.examples(text())
    sampler = None if rank is None else torch.utils.data.DistributedSampler(data, shuffle=False)
    fit.fit(module, DataLoader(data, size, sampler=sampler), loader(20, seed=1))
    weights = [p.to_local() if hasattr(p, "to_local") else p for p in module.parameters()]
    return log, {k: v.item() for k, v in fit.callback_metrics.items()}, [w.detach() for w in weights]


def _with_and_without(rank, strategy):
    return _fit(rank, strategy), _fit(rank, strategy, monitored=False)[2]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp model", "fsdp module"])
def test_two_ranks_train_and_log_as_one(strategy):
    alone, *_ = _fit(None, "")
    results = on_ranks(_with_and_without, strategy)
    (log, metrics, _), (_, other_metrics, _) = (result[0] for result in results)
    assert metrics == other_metrics and "structure/entropy" in metrics
    assert [step for step, _ in log.rows] == [step for step, _ in alone.rows]
    for (_, got), (_, wanted) in zip(log.rows, alone.rows, strict=True):
        assert_values(got, wanted)
    for (_, _, monitored), unmonitored in results:
        torch.testing.assert_close(monitored, unmonitored, atol=0, rtol=0)


def _awkward(rank):
    two = {"devices": 2, "strategy": "ddp"}
    # The probe is made of both ranks' training batches, and a checkpoint monitors it.
    monitor = StructureMonitor(num_tokens=60)
    checkpoint = ModelCheckpoint("best", monitor="structure/entropy", every_n_train_steps=2)
    fit = trainer(monitor, checkpoint, enable_checkpointing=True, **two)
    fit.fit(Joined(), loader())
    fit.save_checkpoint("two.ckpt")
    # One rank has no share of the probe, and then no valid position to regularise.
    batch = text(1, padded=False)
    hidden = {**batch, "attention_mask": batch["attention_mask"] * rank}
    lonely = StructureMonitor([batch])
    trainer(lonely, EntropyRegularizer(), **two).fit(Joined(), iter([hidden] * 4))
    # Memory runs out on one rank only.
    skipping = StructureMonitor(loader())
    fit = trainer(skipping, **two)
    with warnings.catch_warnings(action="ignore"):
        fit.fit(limited(Joined(), lambda: 0 if rank == 1 and fit.global_step == 2 else 2), loader())
    # The ranks validate on streams of different lengths.
    uneven = StructureMonitor()
    trainer(uneven, **two).validate(Joined(), DataLoader(Stream(4 + 8 * rank), 4), verbose=False)
    # A mistake that only rank 0 can see.
    with pytest.raises((ValueError, RuntimeError), match="No input found"):
        trainer(StructureMonitor([["words"]] if rank == 0 else [batch]), **two).fit(Joined(), loader())
    return monitor.tracker.history.steps, monitor.last, lonely.last, skipping.tracker.history.steps, uneven.last


def test_no_rank_hangs_and_a_run_resumes_at_another_world_size():
    first, second = on_ranks(_awkward)
    assert first == second
    steps, last, lonely, skipping, uneven = first
    assert steps == [0, 1, 2, 3, 4] and skipping == [0, 1, 4]
    assert 0 < lonely.summary["entropy"] < 1
    assert uneven.num_positions == text(4)["attention_mask"].sum() + text(12)["attention_mask"].sum()
    monitor = StructureMonitor(num_tokens=60)
    trainer(monitor, max_steps=5).fit(Joined(), loader(seed=3), ckpt_path="two.ckpt")
    assert_values(monitor.first.summary, last.summary)
    assert monitor.tracker.history.steps == [*steps, 5]


def _collectives_and_empty_ranks(rank):
    two, module, monitor = {"devices": 2, "strategy": "ddp"}, Joined(), StructureMonitor()
    module.model.transformer.h[1].register_forward_hook(lambda *_: torch.distributed.all_reduce(torch.ones(2)))
    trainer(monitor, **two).fit(module, loader(), loader(12, seed=1))  # three batches, for two ranks
    module, lonely = Joined(), StructureMonitor()
    module.allow_zero_length_dataloader_with_multiple_devices = True
    data = DataLoader(zoo.examples(text())[: 0 if rank else 24], 4)
    trainer(lonely, use_distributed_sampler=False, **two).validate(module, data, verbose=False)
    # The probe is the same at any world size, and whatever the loader's own order.
    spread = StructureMonitor(num_tokens=100)
    trainer(spread, max_steps=1, **two).fit(Joined(), loader(), loader(200, shuffle=True))
    return monitor.tracker.history.steps, lonely.last and lonely.last.summary, spread.tracker.fingerprint


def test_a_collective_in_the_model_or_an_empty_rank_hangs_nothing():
    (steps, summary, probe), (other_steps, nothing, _) = on_ranks(_collectives_and_empty_ranks)
    assert steps == other_steps == [0, 1, 2, 4] and nothing is None
    assert_values(summary, analyze(Joined(), loader()).summary)
    trainer(alone := StructureMonitor(num_tokens=100), max_steps=1).fit(Joined(), loader(), loader(200, 3))
    rows = torch.cat([batch.content["input_ids"] for batch in alone.tracker.batches])
    places = (rows[:, None] == text(200)["input_ids"]).all(-1).nonzero()[:, 1]
    assert alone.tracker.fingerprint == probe and places.min() < 50 < 150 < places.max()


def test_ddp_spawn(tmp_path):
    module = Joined()
    fit = trainer(StructureMonitor(), EntropyRegularizer(), devices=2, strategy="ddp_spawn", logger=CSVLogger(tmp_path))
    fit.fit(module, loader(), loader(seed=1))
    wanted = analyze(module, loader(seed=1)).summary["share/bigram"]
    assert fit.callback_metrics["structure/share/bigram"].item() == pytest.approx(wanted, abs=1e-5)


def _tensor_parallel(rank):
    class Split(Joined):
        def configure_model(self):
            for block in self.model.model.layers if rank is not None else ():
                plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
                parallelize_module(block.mlp, self.device_mesh["tensor_parallel"], plan)

    module, log = Split(), Recorder()
    module.model = tiny("llama")
    ranks = (
        {} if rank is None else {"devices": 2, "strategy": ModelParallelStrategy(1, 2, process_group_backend="gloo")}
    )
    fit = trainer(StructureMonitor(), EntropyRegularizer(0.3), logger=log, use_distributed_sampler=False, **ranks)
    fit.fit(module, loader(), loader(seed=1))
    return log.rows


def test_tensor_parallel_ranks_train_and_log_as_one():
    for (_, got), (_, wanted) in zip(on_ranks(_tensor_parallel)[0], _tensor_parallel(None), strict=True):
        assert_values(got, wanted, 1e-4)
