"""Two processes under each way of sharding. These need deepspeed, and run only when this folder is named."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.loops import utilities
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from lightning_softentropy import EntropyRegularizer, StructureMonitor, analyze
from tests import zoo
from tests.callbacks.test_huggingface import build
from tests.callbacks.test_surviving import STILL
from tests.ranks import on_ranks
from tests.reference import assert_values
from tests.sharded.strategies import strategy
from tests.zoo import LM, Recorder, loader, text, tiny, trainer

KINDS = ["fsdp1", "fsdp1 with flat parameters", "fsdp2", "zero2", "zero3"]


class Caching(zoo.Block):
    """Keeps a table for the longest sequence so far, as rotary embeddings do, and counts in a buffer."""

    def __init__(self):
        super().__init__()
        self.length, self.table = 0, None
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if x.shape[1] != self.length:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1])[:, None].cos()
        self.calls += 1
        return super().forward(x + self.table * (1 + self.training * self.calls.clone() / 10))


class Module(LM):
    def __init__(self, family, kind):
        torch.manual_seed(0)
        super().__init__(tiny(**STILL) if family == "transformers" else zoo.NanoGPT(), lr=1e-2)
        self.kind = kind
        if family == "plain":
            self.model.transformer.h[1] = Caching()

    def forward(self, batch):
        return self.model(batch["input_ids"])[0]

    def training_step(self, batch):
        return self(batch).square().mean()

    def validation_step(self, batch):
        self(batch)

    test_step = validation_step

    def configure_model(self):
        if self.kind == "fsdp2" and not hasattr(self.model, "reshard"):
            for part in (*self.model.transformer.h, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


def _fit(rank, family, kind, monitored=True):
    module, log, heads, patched = Module(family, kind), Recorder(), [], []
    module.model.lm_head.register_forward_pre_hook(lambda *_: heads.append(1))
    forward = module.forward
    module.forward = functools.wraps(forward)(lambda *args: patched.append(1) or forward(*args))  # as accelerate does
    blocks = set(map(type, module.model.transformer.h))
    ranks = {"devices": 2, "strategy": strategy(kind, blocks)} if kind else {}
    callbacks = [StructureMonitor(), EntropyRegularizer(0.3, layers=[1, -1])][not monitored :]
    rows = zoo.examples(text(32, padded=False))
    data = DataLoader(rows, 4, sampler=DistributedSampler(rows, shuffle=False)) if kind else DataLoader(rows, 8)
    validation = DataLoader(zoo.examples(text(20, 12, padded=False, seed=1)), 4)  # five batches, and shorter
    trainer(*callbacks, logger=log, **ranks).fit(module, data, validation)
    shards = [getattr(p, "ds_tensor", p) for p in module.parameters()]
    weights = [(p.to_local() if hasattr(p, "to_local") else p).detach().clone() for p in shards]
    return log.rows, weights, len(heads), len(patched) >= 4 and "forward" in vars(module)


def _with_and_without(rank, family, kind):
    return _fit(rank, family, kind), _fit(rank, family, kind, monitored=False)


@pytest.mark.parametrize("family", ["transformers", "plain"])
@pytest.mark.parametrize("kind", KINDS)
def test_values_are_those_of_one_process_and_no_weight_changes(kind, family):
    alone, *_ = _fit(None, family, "")
    results = on_ranks(_with_and_without, family, kind)
    for (_, weights, heads, keeps_forward), (_, unmonitored, fewest_heads, _) in results:
        torch.testing.assert_close(weights, unmonitored, atol=0, rtol=0)
        assert heads == fewest_heads and keeps_forward
    rows = results[0][0][0]
    assert [step for step, _ in rows] == [step for step, _ in alone]
    for (_, got), (_, wanted) in zip(rows, alone, strict=True):
        assert_values(got, wanted, 2e-4)


def _in_inference_mode(rank):
    utilities._distributed_is_initialized = lambda: False  # Lightning avoids inference mode under gloo alone
    module, monitor, modes = Module("transformers", "fsdp2"), StructureMonitor(), set()
    module.model.register_forward_pre_hook(lambda *_: modes.add(torch.is_inference_mode_enabled()))
    run = trainer(monitor, devices=2, strategy=strategy("fsdp2", None))
    run.test(module, loader(), verbose=False)
    run.validate(module, loader(), verbose=False)
    return modes, monitor.last.summary


def test_test_and_then_validate_in_inference_mode():
    modes, summary = on_ranks(_in_inference_mode)[0]
    assert modes == {True}
    assert_values(summary, analyze(Module("transformers", ""), [{"input_ids": text()["input_ids"]}]).summary, 1e-4)


def _out_of_memory_under_zero2(rank):
    def exhaust(block, args):
        if not torch.is_grad_enabled() and rank == 1 and run.global_step == 2 and len(args[0]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    module, monitor = Module("transformers", "zero2"), StructureMonitor()
    module.model.transformer.h[1].register_forward_pre_hook(exhaust)
    run = trainer(monitor, devices=2, strategy=strategy("zero2", None))
    with warnings.catch_warnings(action="ignore"):
        run.fit(module, loader(64), loader())
    return monitor.tracker.history.steps


def test_running_out_of_memory_under_zero2_ends_no_run():
    assert on_ranks(_out_of_memory_under_zero2) == [[0, 1, 4]] * 2


def _wrapped_by_fsdp1(rank):
    model, monitor = tiny(**STILL), StructureMonitor()
    wanted = analyze(model, zoo.loader()).summary
    policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({type(model.transformer.h[0])})
    wrapped = FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )
    analysed = analyze(wrapped, zoo.loader()).summary

    class Wrapping(transformers.Trainer):  # as the Trainer does with fsdp=, which needs a GPU
        def _wrap_model(self, model, *args, **kwargs):
            self.model = self.model_wrapped = wrapped
            return wrapped

    run = build(model, monitor, EntropyRegularizer(), kind=Wrapping, ddp_backend="gloo")
    run.accelerator.prepare_model = lambda model, *args, **kwargs: wrapped
    run.train()
    dist.barrier()
    return wanted, analysed, monitor.first.summary, monitor.tracker.history.steps


def test_analyze_and_the_trainer_of_transformers_take_an_fsdp1_wrapper():
    wanted, analysed, first, steps = on_ranks(_wrapped_by_fsdp1)[0]
    assert_values(analysed, wanted)
    assert_values(first, wanted)
    assert steps == [0, 1, 2, 4, 5]
