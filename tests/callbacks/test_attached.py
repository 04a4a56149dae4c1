import copy
import os
import signal

import accelerate
import lightning as L
import pandas as pd
import pytest
import torch
from lightning.fabric.loggers import CSVLogger, TensorBoardLogger
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.tensorboard import SummaryWriter

from lightning_softentropy import EntropyRegularizer, SoftEntropyLoss, StructureMonitor, analyze
from lightning_softentropy.callbacks import own_loop
from tests import ranks, zoo
from tests.callbacks.test_surviving import STILL
from tests.ranks import on_ranks
from tests.reference import assert_values
from tests.zoo import LM, loader, text, tiny, trainer

BATCHES = [text(4, seed=seed) for seed in range(24)]


def set_up(kind, model):
    """Return the model and optimiser as a loop has them, how it calls backward, and its context."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    if kind.startswith("fabric"):
        fabric = L.Fabric(accelerator="cpu", precision="bf16-mixed" if "bf16" in kind else "32-true")
        return *fabric.setup(model, optimizer), fabric.backward
    if kind == "accelerate":
        accelerator = accelerate.Accelerator(cpu=True)
        return *accelerator.prepare(model, optimizer), accelerator.backward
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager") if kind == "compiled" else model, optimizer, torch.Tensor.backward


def loop(kind, model, *callbacks, where=None, steps=range(6), accumulate=1, term=lambda *_: 0, state=None):
    called, optimizer, backward = set_up(kind, model)
    for callback in callbacks:
        callback.attach(called, optimizer, *[where][: isinstance(callback, StructureMonitor)])
    called = torch.compile(called, backend="aot_eager") if kind == "compiled later" else called
    if state is not None:
        state(optimizer)
    for step in steps:
        torch.manual_seed(step)
        for batch in BATCHES[step * accumulate : (step + 1) * accumulate]:
            with torch.autocast("cpu", enabled=kind == "autocast"):
                output = called(batch["input_ids"], attention_mask=batch["attention_mask"], output_hidden_states=True)
                terms = [c.loss() for c in callbacks if isinstance(c, EntropyRegularizer)]
            backward(output.logits.float().square().mean() + sum(terms) + term(output, batch, step))
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


KINDS = ["plain", "autocast", "fabric", "fabric bf16", "accelerate", "compiled", "compiled later"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_monitor_is_right_and_harmless(kind):
    model, monitor = tiny(), StructureMonitor(num_tokens=60, every_n_train_steps=3)
    twin = copy.deepcopy(model)
    with torch.autocast("cpu", enabled=kind in ("autocast", "fabric bf16")):
        first = analyze(model, BATCHES, num_tokens=60).summary
    loop(kind, model, monitor, accumulate=2, steps=range(7))
    monitor.close()
    loop(kind, twin, accumulate=2, steps=range(7))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert_values(monitor.first.summary, first)
    assert monitor.history()["step"].unique().tolist() == [0, 1, 2, 3, 6, 7]
    assert zoo.hooks(model) == zoo.hooks(twin)


@pytest.mark.parametrize("kind", KINDS)
def test_the_regulariser_equals_the_loss_by_hand(kind):
    def by_hand(output, batch, step):
        return 0.5 * SoftEntropyLoss()(output.hidden_states[-1], batch["attention_mask"], step=step)

    model = tiny(**STILL)
    twin = copy.deepcopy(model)
    loop(kind, model, EntropyRegularizer(0.5), accumulate=2, steps=range(2))
    loop(kind, twin, term=by_hand, accumulate=2, steps=range(2))
    rough = kind == "fabric bf16"  # which hands the loop float32 copies of the states
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0.05 if rough else 1e-3, rtol=0)


def test_the_regulariser_hears_the_mask_of_the_very_first_call_and_says_when_it_is_misused():
    model, regularizer, batch = tiny(**STILL).transformer, EntropyRegularizer(1.0), text()
    with pytest.raises(RuntimeError, match="needs attach"):
        regularizer.loss()
    regularizer.attach(model, torch.optim.SGD(model.parameters(), 0.1))
    z = model(batch["input_ids"].clamp(min=1), None, attention_mask=batch["attention_mask"]).last_hidden_state
    with torch.no_grad():
        model(**batch)
        assert regularizer.loss() == 0
    torch.testing.assert_close(regularizer.loss(), SoftEntropyLoss()(z, batch["attention_mask"], step=0))
    with pytest.raises(RuntimeError, match="no forward pass"):
        regularizer.loss()
    regularizer.close()
    assert not zoo.hooks(model)


@pytest.mark.parametrize("where", ["folder", "writer", "loggers"])
def test_dashboards_and_the_history_file(where, tmp_path):
    loggers = [TensorBoardLogger(tmp_path, "", "run"), CSVLogger(tmp_path, "", "table")]
    place = {"folder": lambda: "run", "writer": lambda: SummaryWriter("run"), "loggers": lambda: loggers}[where]()
    monitor = StructureMonitor(loader())
    loop("plain", tiny(), monitor, where=place)
    monitor.close()
    events = zoo.events("run")
    assert [event.step for event in events.Scalars("structure/entropy")] == [0, 1, 2, 4, 6]
    assert events.Images("structure/0_overview")[-1].step == 6
    pd.testing.assert_frame_equal(pd.read_csv("run/structure_history.csv"), monitor.history())
    assert set(monitor.history()) == {"step", "layer", *monitor.last.summary}
    assert len(monitor.last.label_variation("token", min_count=2)) > 3


def _killed(folder):
    os.chdir(folder)
    torch.set_num_threads(1)
    model, monitor = tiny(**STILL), StructureMonitor(num_tokens=60, every_n_train_steps=2)
    regularizer = EntropyRegularizer(1.0)

    def checkpoint_and_die(optimizer):
        def after(*_):
            step = monitor.state_dict()["step"]
            if step == 4:
                torch.save([part.state_dict() for part in (model, optimizer, monitor)], "4.pt")
            if step == 7:
                os.kill(os.getpid(), signal.SIGKILL)

        optimizer.register_step_post_hook(after)

    torch.manual_seed(0)
    model.load_state_dict(tiny(**STILL).state_dict())
    loop("plain", model, monitor, regularizer, where="run", steps=range(9), accumulate=2, state=checkpoint_and_die)


@pytest.mark.parametrize("order", ["load first", "attach first", "no state"])
def test_a_killed_run_keeps_its_history_and_resumes(order, tmp_path):
    process = ranks._context.Process(target=_killed, args=(tmp_path,))
    process.start()
    process.join(100)
    assert pd.read_csv("run/structure_history.csv")["step"].unique().tolist() == [0, 1, 2, 4, 6]

    whole, resumed = (StructureMonitor(num_tokens=60, every_n_train_steps=2) for _ in range(2))
    torch.manual_seed(0)
    loop("plain", tiny(**STILL), whole, EntropyRegularizer(1.0), steps=range(9), accumulate=2)
    weights, moments, state = torch.load("4.pt", weights_only=True)
    (model := tiny(**STILL)).load_state_dict(weights)

    def load(optimizer):
        optimizer.load_state_dict(moments)
        if order == "attach first":
            resumed.load_state_dict(state)

    if order == "load first":
        resumed.load_state_dict(state)
    loop("plain", model, resumed, EntropyRegularizer(1.0), where="run", steps=range(4, 9), accumulate=2, state=load)
    for monitor in (whole, resumed):
        monitor.close()
    pd.testing.assert_frame_equal(resumed.history(), whole.history())
    pd.testing.assert_frame_equal(pd.read_csv("run/structure_history.csv"), whole.history())
    again = StructureMonitor(num_tokens=60, every_n_train_steps=2)
    loop("plain", tiny(), again, where="run")
    again.close()
    pd.testing.assert_frame_equal(pd.read_csv("run/structure_history.csv.1"), whole.history())  # a new run loses none


def test_it_agrees_with_the_callback():
    module, callback, attached = LM(tiny(**STILL)), StructureMonitor(loader()), StructureMonitor(loader())
    twin = copy.deepcopy(module)
    trainer(callback).fit(module, loader())
    attached.attach(twin.model, optimizer := twin.configure_optimizers())
    for batch in list(loader())[:4]:
        twin.training_step(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    attached.close()
    pd.testing.assert_frame_equal(attached.history(), callback.history())


def test_a_step_with_a_closure():
    model, monitor = tiny(), StructureMonitor(num_tokens=60)
    monitor.attach(model, optimizer := torch.optim.AdamW(model.parameters()))
    for batch in BATCHES[:4]:
        optimizer.step(lambda batch=batch: model(**batch).logits.mean().backward())
    monitor.close()
    assert monitor.history()["step"].unique().tolist() == [2, 4]


def test_the_step_is_read_from_any_optimiser_that_counts():
    model = tiny()
    counting, silent = loop("plain", model), torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(**BATCHES[0]).logits.mean().backward()
    silent.step()
    assert own_loop.Steps([counting, silent], lambda: None, lambda: None).count == 6
    own_loop.Steps(silent, lambda: None, lambda: None)
    with pytest.warns(UserWarning, match="counts from 0"):
        silent.step()


def test_mistakes_are_named():
    model, monitor = zoo.NanoGPT(), StructureMonitor()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(TypeError, match="where must be"):
        monitor.attach(model, optimizer, 3)
    with pytest.raises(TypeError, match="optimizer must be"):
        monitor.attach(model, "runs/a")
    monitor.attach(model, optimizer)
    model.states(text()["input_ids"])[-1].sum().backward()
    with pytest.raises(ValueError, match=r"without calling NanoGPT.*probe="):
        optimizer.step()


def _on_a_rank(rank, kind):
    own_loop._PATIENCE = 0.5

    def run(monitored):
        torch.manual_seed(0)
        model, monitor, regularizer = tiny(**STILL), StructureMonitor(num_tokens=65), EntropyRegularizer()
        wanted = analyze(model, BATCHES[:: 2 if "only" in kind else 1], num_tokens=65).summary
        if kind == "fsdp2":
            for part in (*model.transformer.h, model):
                fully_shard(part, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (2,)))
        elif kind == "fsdp1":
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        else:
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if monitored and (rank == 0 or "only" not in kind):
            monitor.attach(model, optimizer, "run")
        regularizer.attach(model, optimizer)
        for batch in BATCHES[rank:10:2]:
            (model(**batch).logits.square().mean() + regularizer.loss()).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = [(p.to_local() if hasattr(p, "to_local") else p).detach().clone() for p in model.parameters()]
        monitor.close()
        return weights, monitor.first and monitor.first.summary, wanted, monitor.tracker.history.steps

    return run(True), run(False)[0]


@pytest.mark.parametrize("kind", ["ddp", "ddp, on rank 0 only", "fsdp1", "fsdp2"])
def test_two_processes(kind):
    results = on_ranks(_on_a_rank, kind)
    for (weights, *_), unmonitored in results:
        torch.testing.assert_close(weights, unmonitored, atol=0, rtol=0)
    (_, first, wanted, steps), _ = results[0]
    assert steps[-3:] == [2, 4, 5] and pd.read_csv("run/structure_history.csv")["step"].unique().tolist() == steps
    if "only" not in kind:
        assert_values(first, wanted, 1e-4)
