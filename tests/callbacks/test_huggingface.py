import copy
from types import SimpleNamespace

import pytest
import torch
import transformers

from lightning_softentropy import EntropyRegularizer, SoftEntropyLoss, StructureMonitor, analyze
from lightning_softentropy.callbacks.huggingface import attach
from tests import zoo
from tests.ranks import on_ranks
from tests.reference import assert_values
from tests.zoo import text, tiny


def build(model, *callbacks, kind=transformers.Trainer, evaluation=True, **options):
    rows = [{**r, "labels": r["input_ids"].masked_fill(r["attention_mask"] == 0, -100)} for r in zoo.examples(text())]
    defaults = {
        "max_steps": 5,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.05,
        "optim": "sgd",
        "use_cpu": True,
    }
    quiet = {"disable_tqdm": True, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    arguments = transformers.TrainingArguments("out", **defaults | quiet | options)
    trainer = kind(model, arguments, train_dataset=rows, eval_dataset=rows if evaluation else None)
    attach(trainer, *callbacks)
    return trainer


def steps(trainer):
    return [row["step"] for row in trainer.state.log_history if "structure/entropy" in row]


@pytest.mark.parametrize("evaluation", [True, False])
def test_monitor_is_harmless_and_logs(evaluation, tmp_path):
    model, monitor = tiny(), StructureMonitor(num_tokens=16384 if evaluation else 20)
    twin = copy.deepcopy(model)
    trainer = build(model, monitor, evaluation=evaluation, report_to="tensorboard")
    trainer.train()
    build(twin, evaluation=evaluation).train()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    (file,) = tmp_path.rglob("events.*")
    written = zoo.events(file.parent)
    assert steps(trainer) == [e.step for e in written.Scalars("structure/entropy")] == [0, 1, 2, 4, 5]
    assert written.Images("structure/layers")[-1].step == 5 and len(written.Scalars("train/loss")) == 5
    if evaluation:
        assert monitor.last.summary == analyze(model, zoo.loader(batch_size=8)).summary


def test_regulariser_equals_the_loss_by_hand_under_uneven_accumulation():
    class ByHand(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, output = super().compute_loss(model, {**inputs, "output_hidden_states": True}, True, **options)
            term = SoftEntropyLoss()(output.hidden_states[-1], inputs["attention_mask"], step=self.state.global_step)
            return loss + 2 * term / self.current_gradient_accumulation_steps

    model = tiny()
    twin = copy.deepcopy(model)
    trainer = build(model, EntropyRegularizer(2.0), gradient_accumulation_steps=4)
    trainer.train()
    build(twin, kind=ByHand, gradient_accumulation_steps=4).train()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-6, rtol=0)
    assert sum("regularizer/term" in row for row in trainer.state.log_history) == 5
    assert not zoo.hooks(model)


def test_resume_after_a_crash():
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                raise ZeroDivisionError

    model = tiny()
    trainer = build(model, StructureMonitor(), EntropyRegularizer(), save_strategy="steps", save_steps=2)
    trainer.add_callback(Crash())
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not zoo.hooks(model)
    resumed = build(tiny(), monitor := StructureMonitor(), evaluation=False)
    resumed.train("out/checkpoint-2")
    assert steps(resumed) == monitor.tracker.history.steps == [0, 1, 2, 4, 5]
    assert build(tiny()).train("out/checkpoint-2").global_step == 5


def test_the_best_checkpoint_has_the_monitors_state(tmp_path):
    options = {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    build(tiny(), StructureMonitor(), **options).train()
    build(tiny(), monitor := StructureMonitor(), max_steps=6).train("out/checkpoint-2")
    assert monitor.tracker.history.steps == [0, 1, 2, 4, 6]


def test_context_parallelism_is_refused():
    trainer = build(tiny(), StructureMonitor())
    trainer.accelerator = SimpleNamespace(parallelism_config=SimpleNamespace(cp_size=2))
    with pytest.raises(ValueError, match="context or sequence parallelism"):
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)


def _on_a_rank(rank):
    model, monitor = tiny(), StructureMonitor()
    trainer = build(model, monitor, EntropyRegularizer(), ddp_backend="gloo")
    trainer.train()
    return trainer.args.world_size, monitor.last.summary, analyze(model, zoo.loader()).summary


def test_two_processes():
    first, second = on_ranks(_on_a_rank)
    assert first == second and first[0] == 2
    assert_values(*first[1:])


def test_passing_a_callback_directly_names_the_remedy():
    with pytest.raises(TypeError, match="attach"):
        transformers.Trainer(
            tiny(), transformers.TrainingArguments("out", use_cpu=True), callbacks=[StructureMonitor()]
        )
