import copy
import random
from functools import partial
from types import SimpleNamespace

import datasets
import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, IterableDataset

from lightning_softentropy import EntropyRegularizer, StructureMonitor, analyze
from tests import zoo
from tests.reference import assert_values
from tests.versions import enable_checkpointing
from tests.zoo import LM, Recorder, loader, text, trainer


class Stream(IterableDataset):
    """Can be read once."""

    def __init__(self, rows=48):
        self.rows = (row for row in zoo.examples(text(rows)))

    def __iter__(self):
        return self.rows


class SeededCollator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        return zoo.collate_masked([rows[i] for i in torch.randperm(len(rows), generator=self.generator)])


def run(monitor, *data, module=None, **options):
    log = Recorder()
    trainer(monitor, logger=log, **options).fit(module or LM(), *(data or (loader(), loader(seed=1))))
    return log


@pytest.mark.parametrize("accumulate", [1, 3])
def test_schedule_has_one_point_a_step(accumulate):
    log = run(StructureMonitor(every_n_train_steps=6), max_steps=14, accumulate_grad_batches=accumulate)
    assert log.steps() == [0, 1, 2, 4, 6, 12, 14]


def test_agrees_with_analyze_and_moves_only_with_the_model():
    module, monitor = LM(), StructureMonitor(subspace_dim=16)
    log = run(monitor, module=module)
    summary = analyze(module, loader(seed=1), subspace_dim=16).summary
    assert monitor.last.summary == summary != monitor.first.summary
    for tag, key in [("structure", ""), ("structure_plugin", "plugin/"), ("structure_subspace", "subspace/")]:
        assert log.curve(f"{tag}/share/bigram")[-1] == (4, summary[f"{key}share/bigram"])
    masked = loader(collate_fn=zoo.collate_masked, shuffle=True)
    still = run(StructureMonitor(), masked, masked, module=LM(zoo.bert(), lr=0))
    assert len({value for _, value in still.curve()}) == 1


@pytest.mark.parametrize("source", ["validation", "given", "training", "stream", "shared generators"])
def test_weights_are_bit_identical(source):
    def weights(monitored):
        L.seed_everything(1, verbose=False)
        options = {"collate_fn": zoo.collate_masked, "shuffle": True}
        if source == "shared generators":
            options |= {"collate_fn": SeededCollator(), "generator": torch.Generator().manual_seed(0)}
        data = [loader(**options), loader(seed=1, **options)]
        if source == "stream":
            stream = Stream(96)
            data = [DataLoader(stream, 4, collate_fn=zoo.collate_masked)] * 2
        monitor = StructureMonitor(data[0] if source == "given" else None, num_tokens=100, every_n_train_steps=2)
        module = LM(zoo.bert())
        module.model.bert.embeddings.eval()
        fit = trainer(*[monitor][:monitored], max_steps=9, val_check_interval=3, limit_val_batches=2)
        fit.fit(module, *data[: 1 if source == "training" else 2])
        assert not monitored or monitor.tracker.history.steps[-1] == 9
        modes = [m.training for m in module.modules()]
        return module.state_dict(), modes, torch.rand(1), random.random(), np.random.rand()

    torch.testing.assert_close(weights(True), weights(False), atol=0, rtol=0)


def test_without_validation_data_the_probe_is_the_first_training_batches():
    module, monitor = LM(), StructureMonitor(num_tokens=150)
    log = run(monitor, DataLoader(Stream(), 4), module=module, max_steps=9)
    assert log.steps() == [4, 8, 9]
    assert monitor.last.summary == analyze(module, loader(48), num_tokens=150).summary
    assert run(StructureMonitor(num_tokens=20), loader()).steps() == [0, 1, 2, 4]
    assert run(StructureMonitor(), loader()).steps() == [4]  # a run too short to fill the probe


def test_a_one_shot_probe_serves_several_runs():
    monitor = StructureMonitor(text(seed=seed) for seed in range(2))
    assert run(monitor).steps() == run(monitor).steps() == [0, 1, 2, 4]
    trainer(monitor).validate(LM(), loader(), verbose=False)
    assert monitor.last.num_positions == monitor.first.num_positions


def test_validation_data_of_every_kind():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader([{"words": row} for row in zoo.examples(text())], 4)

        def val_dataloader(self):
            rows = [{"words": row} for row in zoo.examples(text(seed=1))]
            streamed = datasets.Dataset.from_list(rows).to_iterable_dataset().with_format("torch")
            return {"a": DataLoader(rows, 4), "b": DataLoader(streamed, 4)}

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch["words"]

    monitor = StructureMonitor()
    assert run(monitor, Data(), check_val_every_n_epoch=5).steps() == [0, 1, 2, 4]
    assert monitor.last.num_positions == 2 * text(seed=1)["attention_mask"].sum()


@pytest.mark.parametrize("data", [loader, lambda: DataLoader(Stream(24), 4)])
def test_validate(data):
    module, monitor, log = LM(), StructureMonitor(), Recorder()
    fit = trainer(monitor, logger=log)
    fit.validate(module, data(), verbose=False)
    assert log.curve() == [(0, analyze(module, loader()).summary["entropy"])]
    assert fit.callback_metrics["structure/entropy"].item() == pytest.approx(log.curve()[0][1])
    log.rows.clear()
    fit.fit(module, loader(), loader())
    fit.validate(module, data(), verbose=False)
    assert log.steps() == [0, 1, 2, 4]


def test_checkpoints_and_early_stopping_see_values_of_their_own_step(tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor="structure/entropy", save_top_k=-1, every_n_train_steps=3)
    stopping = EarlyStopping("structure_plugin/share/token", min_delta=1, patience=1)
    fit = trainer(StructureMonitor(), checkpoint, stopping, max_steps=50, enable_checkpointing=True)
    fit.fit(LM(), loader(), loader(seed=1))
    assert fit.global_step == 12 and len(checkpoint.best_k_models) == 4
    for path, score in checkpoint.best_k_models.items():
        assert score.item() == pytest.approx(analyze(LM.load_from_checkpoint(path), loader(seed=1)).summary["entropy"])


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])
def test_precisions(precision):
    module, monitor = LM(), StructureMonitor(geometry=True)
    wanted = analyze(module, loader(seed=1)).summary
    run(monitor, module=module, precision=precision, max_steps=1)
    assert_values(monitor.first.summary, wanted, 1e-5 if precision == "64-true" else 0.01)


def test_two_optimisers_keep_the_loss_curves_axis():
    class Two(LM):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(self.run(batch).loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            parameters = list(self.parameters())
            return torch.optim.SGD(parameters[:3], 0.1), torch.optim.SGD(parameters[3:], 0.1)

    assert run(StructureMonitor(every_n_train_steps=3), module=Two(), max_steps=14).steps() == [0, 1, 2, 3, 6, 7]


def test_compiled_training_graph_is_never_recompiled():
    def graphs(*callbacks):
        torch.compiler.reset()
        compiled = []
        module = LM()
        module.model = torch.compile(module.model, backend=lambda graph, _: compiled.append(graph) or graph)
        trainer(*callbacks, limit_val_batches=0).fit(module, loader())
        return len(compiled)

    monitor = StructureMonitor(loader(batch_size=3), every_n_train_steps=1)
    assert graphs(monitor, EntropyRegularizer()) == graphs(monitor) == graphs() > 0
    assert monitor.tracker.history.steps == [0, 1, 2, 3, 4]


def test_gradient_checkpointing():
    module = LM()
    twin = copy.deepcopy(module)
    enable_checkpointing(module.model)
    torch.manual_seed(0)
    curve = run(StructureMonitor(), module=module).curve()
    torch.manual_seed(0)
    assert curve == run(StructureMonitor(), module=twin).curve()


def test_learning_rate_finder_and_fast_dev_run():
    module, log = LM(), Recorder()
    fit = trainer(StructureMonitor(), EntropyRegularizer(), logger=log)
    Tuner(fit).lr_find(module, loader(), loader(), num_training=3, update_attr=False)
    assert not log.rows and not zoo.hooks(module)
    fit.fit(module, loader(), loader())
    assert log.steps() == [0, 1, 2, 4]
    quick = trainer(StructureMonitor(), EntropyRegularizer(), fast_dev_run=True)
    quick.fit(LM(), loader(), loader())
    assert 0 < quick.callback_metrics["structure/entropy"] < 1


def test_pytorch_lightning(tmp_path):
    class Old(zoo.Steps, pl.LightningModule):
        pass

    logger = pl.loggers.TensorBoardLogger(tmp_path)
    fit = trainer(StructureMonitor(), EntropyRegularizer(), package=pl, logger=logger, enable_checkpointing=True)
    fit.fit(Old(), loader(), loader())
    tags = zoo.events(logger.log_dir).Tags()
    assert {"structure/entropy", "regularizer/term"} <= set(tags["scalars"]) and "structure/layers" in tags["images"]


def test_lightning_cli_builds_both_from_yaml(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    (tmp_path / "run.yaml").write_text("""
trainer:
  max_steps: 2
  accelerator: cpu
  callbacks:
    - class_path: lightning_softentropy.StructureMonitor
      init_args: {labels: [token, next_token], layers: [1, "h.1"], subspace_dim: 16, scale: calibrated}
    - class_path: lightning_softentropy.EntropyRegularizer
      init_args: {weight: -0.5, warmup_steps: 1, num_points: 20}
""")
    monkeypatch.setattr("sys.argv", ["train.py"])
    cli = LightningCLI(LM, args=["--config", "run.yaml"], run=False, seed_everything_default=0)
    cli.trainer.fit(cli.model, loader(), loader())
    assert "structure_subspace/optimality/token" in cli.trainer.callback_metrics
    assert cli.trainer.callback_metrics["regularizer/term"] < 0


@pytest.mark.parametrize("validation", [True, False])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["pos"]}, "Unknown label set 'pos'"),
        ({"subspace_dim": 5}, "does not divide"),
        ({"layers": ["nowhere"]}, "No layer found"),
        ({"probe": []}, "probe is empty"),
    ],
)
def test_mistakes_fail_before_the_first_step(options, message, validation):
    fit = trainer(StructureMonitor(**options))
    with pytest.raises(ValueError, match=message):
        fit.fit(LM(), loader(), loader() if validation else None)
    assert fit.global_step == 0


@pytest.mark.parametrize("holder", ["partial", "closure", "method"])
def test_generators_behind_a_collator_do_not_move(holder):
    generator, seeded = np.random.default_rng(0), SeededCollator()

    def collate(rows, rng=None):
        (rng or generator).random()
        return seeded(rows)

    class Data:
        def __init__(self):
            self.inner = SimpleNamespace(generator=None)  # made on first use

        def collate(self, rows):
            self.inner.generator = self.inner.generator or random.Random(0)
            return collate(rows)

    data, other = Data(), random.Random(0)
    collate_fn = {"partial": partial(collate, rng=other), "closure": collate, "method": data.collate}[holder]
    run(StructureMonitor(loader(collate_fn=collate_fn)), loader(), max_steps=1)
    assert data.inner.generator is None and other.getstate() == random.Random(0).getstate()
    assert generator.random() == np.random.default_rng(0).random()
    assert torch.equal(seeded.generator.get_state(), SeededCollator().generator.get_state())


def test_validation_data_sorted_by_a_label_and_training_augmentation():
    class Augmenting(LM):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "side": batch["side"] * 0} if self.trainer.training else batch

    rows = [{**row, "side": torch.tensor(index // 100)} for index, row in enumerate(zoo.examples(text(200)))]
    monitor = StructureMonitor(labels=["side"], num_tokens=300)
    run(monitor, DataLoader(rows, 4), DataLoader(rows, 4), module=Augmenting(), max_steps=1)
    assert torch.cat([batch.content["side"] for batch in monitor.tracker.batches]).unique().tolist() == [0, 1]
    with pytest.warns(UserWarning, match="'side' has one value"):
        analyze(LM(), DataLoader(rows, 4), labels=["side"], num_tokens=300)
