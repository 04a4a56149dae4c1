import copy
import gc
import io
import math
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

from lightning_softentropy import EntropyRegularizer, StructureMonitor, analyze
from lightning_softentropy.tracking.stored import unpack
from tests import zoo
from tests.reference import assert_values
from tests.versions import WEIGHTS_ONLY
from tests.zoo import LM, Recorder, loader, text, tiny, trainer

STILL = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


class At(L.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            self.action(trainer, module)


def crash(trainer, module):
    raise ZeroDivisionError


def test_a_resumed_run_continues_its_curves_probe_and_points():
    def fit(*more, validation_seed=1, **options):
        torch.manual_seed(0)
        monitor, log = StructureMonitor(every_n_train_steps=4), Recorder()
        data = loader(), loader(seed=validation_seed)
        trainer(monitor, EntropyRegularizer(1.0), *more, logger=log, max_steps=13).fit(
            LM(tiny(**STILL)), *data, **options
        )
        return monitor.tracker.history, log

    history, whole = fit()
    with pytest.raises(ZeroDivisionError):
        fit(
            L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda t, _: t.save_checkpoint("6.ckpt")),
            At(7, crash),
        )
    continued, rest = fit(validation_seed=2, ckpt_path="6.ckpt", **WEIGHTS_ONLY)
    assert rest.curve() == whole.curve()[4:] and rest.steps() == [8, 12, 13]
    assert [v for _, v in rest.curve("regularizer/term")] == [v for _, v in whole.curve("regularizer/term")][6:]
    assert continued.table().equals(history.table())


def test_checkpoints_load_with_and_without_our_callbacks():
    for before, after in [
        ((StructureMonitor(), EntropyRegularizer()), ()),
        ((), (StructureMonitor(), EntropyRegularizer())),
    ]:
        first, log = trainer(*before), Recorder()
        first.fit(LM(), loader(), loader())
        first.save_checkpoint("4.ckpt")
        second = trainer(*after, logger=log, max_steps=8)
        second.fit(LM(), loader(), loader(), ckpt_path="4.ckpt", **WEIGHTS_ONLY)
        assert second.global_step == 8 and log.steps() == ([4, 8] if after else [])


@pytest.mark.parametrize("options", [{"seed": 1}, {"layers": [-1]}])
def test_other_options_start_afresh_with_a_warning(options):
    first = trainer(StructureMonitor())
    first.fit(LM(), loader(), loader())
    first.save_checkpoint("4.ckpt")
    monitor = StructureMonitor(**options)
    with pytest.warns(UserWarning, match="options differ"):
        trainer(monitor, max_steps=5).fit(LM(), loader(), loader(), ckpt_path="4.ckpt")
    assert monitor.tracker.history.steps == [4, 5]


def test_state_of_format_1_opens_whole():
    state = torch.load(Path(__file__).parent / "state_v1.pt", weights_only=True)
    first = trainer()
    first.fit(LM(), loader())
    first.save_checkpoint("4.ckpt")
    torch.save({**torch.load("4.ckpt", weights_only=True), "callbacks": state}, "4.ckpt")
    monitor = StructureMonitor()
    trainer(monitor, EntropyRegularizer(), max_steps=5).fit(LM(), loader(), ckpt_path="4.ckpt", **WEIGHTS_ONLY)
    saved = state[monitor.state_key]["tracker"]
    assert monitor.tracker.history.steps == [0, 1, 2, 4, 5]
    table = monitor.history()
    assert table.groupby("step")["definition"].first().tolist() == [1, 1, 1, 1, 2]
    kept = torch.tensor(table[table["step"] < 5][saved["history"]["keys"]].to_numpy(), dtype=torch.float32)
    assert torch.equal(kept, saved["history"]["values"].flatten(0, 1))
    assert not any(isinstance(v, torch.Tensor) and v.dtype == torch.uint8 for v in held_values(monitor.state_dict()))
    torch.testing.assert_close([batch.content for batch in monitor.tracker.batches], unpack(saved["probe"]))
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        monitor.load_state_dict({"format": 3})


def held_values(state):
    if isinstance(state, dict | list | tuple):
        return [leaf for value in (state.values() if isinstance(state, dict) else state) for leaf in held_values(value)]
    return [state]


@pytest.mark.parametrize("source", ["given", "validation", "training"])
def test_a_checkpoint_holds_no_data_and_the_probe_comes_from_its_file_or_is_read_again(source, tmp_path):
    def fit(steps, seed=0, **options):
        rows = [{**row, "email": "someone@example.invalid"} for row in zoo.examples(text(seed=seed))]
        data = DataLoader(rows, 4, collate_fn=lambda rows: transformers.BatchEncoding(default_collate(rows)))
        run = trainer(monitor := StructureMonitor(data if source == "given" else None, num_tokens=30), max_steps=steps)
        run.fit(LM(), data if source == "training" else loader(), data if source == "validation" else None, **options)
        run.save_checkpoint(f"{steps}.ckpt")
        return monitor.tracker

    first = fit(1)
    held = held_values(torch.load("1.ckpt", weights_only=True)["callbacks"])
    assert [value.dtype for value in held if isinstance(value, torch.Tensor)] == [torch.float32] * 2  # the history
    assert b"someone" not in Path("1.ckpt").read_bytes()
    resumed = fit(2, seed=1, ckpt_path="1.ckpt")
    assert resumed.fingerprint == first.fingerprint and resumed.history.steps == [0, 1, 2]
    assert resumed.job.run == first.job.run != fit(3).job.run and resumed.job.parent == first.job.id

    def without_file(**options):
        for path in tmp_path.rglob("_softentropy-probe-*"):
            path.unlink()
        return fit(2, ckpt_path="1.ckpt", **options)

    if source != "training":
        assert without_file().fingerprint == first.fingerprint
    with pytest.warns(UserWarning, match="carries on with a new probe"):
        assert without_file(seed=1).history.steps == [0, 1, 2]


def test_a_model_that_turns_nan_logs_nan(tmp_path):
    log = Recorder()
    spoil = At(3, lambda _, module: module.model.transformer.h[1].mlp.c_fc.bias.data.fill_(math.nan))
    loggers = [log, L.pytorch.loggers.TensorBoardLogger(tmp_path)]
    with pytest.warns(UserWarning, match="not finite at step 4"):
        trainer(spoil, StructureMonitor(geometry=True, subspace_dim=8), logger=loggers).fit(LM(), loader(), loader())
    values = next(values for step, values in log.rows if step == 4 and "structure/entropy" in values)
    assert all(math.isnan(value) for tag, value in values.items() if "coverage" not in tag and "stderr/m" not in tag)


def limited(module, rows):
    def hook(block, args):
        if not torch.is_grad_enabled() and len(args[0]) > rows():
            raise torch.OutOfMemoryError("CUDA out of memory")

    module.model.transformer.h[1].register_forward_pre_hook(hook)
    return module


def test_out_of_memory_is_retried_in_smaller_pieces():
    module, monitor = LM(), StructureMonitor([text()])
    wanted = analyze(module, [text()]).summary
    trainer(monitor).fit(limited(module, lambda: 1), loader())
    assert_values(monitor.first.summary, wanted)


@pytest.mark.parametrize(("failing", "steps"), [((2, 3), [0, 1, 4]), ((0, 1), [2, 3, 4])])
def test_a_measurement_that_still_fails_is_skipped_with_one_warning(failing, steps):
    log = Recorder()
    fit = trainer(StructureMonitor([text()], every_n_train_steps=1), logger=log)
    with pytest.warns(UserWarning, match=f"step {failing[0]} was skipped.*out of memory") as caught:
        fit.fit(limited(LM(), lambda: 0 if fit.global_step in failing else 99), loader())
    assert log.steps() == steps and sum("skipped" in str(w.message) for w in caught) == 1


def test_a_failing_logger_ends_no_run():
    class Broken(Recorder):
        def log_metrics(self, metrics, step=None):
            if "structure/entropy" in metrics:
                raise ConnectionError("offline")

    fit = trainer(StructureMonitor(), logger=Broken())
    with pytest.warns(UserWarning, match="Logging was skipped"):
        fit.fit(LM(), loader(), loader())
    assert fit.global_step == 4


@pytest.mark.parametrize("crashing", [False, True])
def test_nothing_is_left_on_the_model(crashing):
    module, callbacks = LM(), (StructureMonitor(), EntropyRegularizer(layers=[1, -1]))
    module.model.transformer.drop.eval()
    config, modes = module.model.config.to_dict(), [m.training for m in module.modules()]
    with pytest.raises(ZeroDivisionError) if crashing else warnings.catch_warnings():
        trainer(*callbacks, At(2 if crashing else 9, crash)).fit(module, loader(), loader())
    assert not zoo.hooks(module)
    assert (module.model.config.to_dict(), [m.training for m in module.modules()]) == (config, modes)
    torch.save((copy.deepcopy(module), callbacks), io.BytesIO())


def test_only_the_history_grows_over_many_measurements():
    monitor = StructureMonitor([text(4, padded=False)], labels=["token"], layers=[0], num_draws=1)
    sizes = []

    def measure(trainer, module):
        for step in range(2, 302):
            monitor.tracker.measure(step)
            if step in (100, 301):
                gc.collect()
                objects, history = gc.get_objects(), monitor.tracker.history
                held = sum(o.nbytes for o in objects if type(o) is torch.Tensor)
                sizes.append((len(objects), held - history.values.nbytes - history.errors.nbytes))
                del objects

    trainer(monitor, At(1, measure), max_steps=1).fit(LM(zoo.tiny(n_layer=1)), loader())
    assert sizes[1][0] - sizes[0][0] < 100 and sizes[1][1] <= sizes[0][1]


def test_collapse_is_reported_once():
    def collapse(_, module):
        module.model.transformer.ln_f.bias.data.fill_(1e4)

    with pytest.warns(UserWarning, match="Layer 3 has collapsed at step 2") as caught:
        trainer(At(2, collapse), StructureMonitor()).fit(LM(lr=0), loader(), loader())
    assert sum("collapsed" in str(w.message) for w in caught) == 1


def test_a_low_scale_is_no_collapse():
    monitor = StructureMonitor(scale=0.5)
    trainer(monitor, max_steps=1).fit(LM(), loader(), loader())  # a warning would fail the test
    assert min(layer["entropy"] for layer in monitor.last.layers) > 0.3


@pytest.mark.filterwarnings("ignore:StructureMonitor")
def test_skipped_measurements_do_not_stop_a_run_early():
    stopping = L.pytorch.callbacks.EarlyStopping("structure/entropy", patience=1)
    fit = trainer(StructureMonitor([text()]), stopping, max_steps=30, limit_val_batches=0)
    fit.fit(limited(LM(), lambda: 0 if fit.global_step > 6 else 99), loader())
    assert fit.global_step == 30
