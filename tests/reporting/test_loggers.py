from pathlib import Path

import pandas as pd
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from lightning_softentropy import StructureMonitor
from tests import zoo
from tests.zoo import LM, loader, trainer


def test_two_monitors_and_several_loggers(tmp_path):
    board, table = TensorBoardLogger(tmp_path / "board"), CSVLogger(tmp_path / "table")
    labels = ["token", "next_token", {"$odd_$": lambda batch: batch["input_ids"] % 2}]
    monitors = StructureMonitor(), StructureMonitor(prefix="top", layers=[-1], labels=labels, every_n_train_steps=3)
    trainer(*monitors, logger=[board, table], enable_checkpointing=True).fit(LM(), loader(), loader())

    events = zoo.events(board.log_dir)
    assert [event.step for event in events.Scalars("top/share/token")] == [0, 1, 2, 3, 4]
    pictures = {"structure/layers", "structure/shares", "top/layers", "top/shares", "top/information_plane"}
    pictures |= {"structure/0_overview", "top/0_overview"}
    assert set(events.Tags()["images"]) == pictures
    assert all(events.Images(tag)[-1].step == 4 for tag in pictures)

    described = EventAccumulator(board.log_dir).Reload()
    tags = [tag for tag in described.Tags()["tensors"] if tag.startswith(("structure", "top"))]
    assert len(tags) > 80 and all(described.SummaryMetadata(tag).summary_description for tag in tags)
    (file,) = Path(board.log_dir).glob("events.*")
    written = [value.metadata for event in LegacyEventFileLoader(str(file)).Load() for value in event.summary.value]
    assert all(metadata.data_class for metadata in written if metadata.summary_description)  # the fast loader's need

    rows = pd.read_csv(f"{table.log_dir}/metrics.csv").dropna(subset="structure/entropy")
    assert rows["step"].tolist() == [0, 1, 2, 4]


def test_pictures_reach_wandb_offline(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    import wandb

    trainer(StructureMonitor(), logger=WandbLogger(save_dir=tmp_path, offline=True)).fit(LM(), loader(), loader())
    wandb.finish()
    wandb.teardown()
    assert {path.name.split("_")[0] for path in tmp_path.rglob("media/images/structure/*.png")} == {
        "0",
        "layers",
        "shares",
    }


def test_pictures_reach_mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(save_dir=str(tmp_path / "mlruns"))
    trainer(StructureMonitor(), logger=logger).fit(LM(), loader(), loader())
    assert len(list(tmp_path.rglob("structure/*/step_000000004.png"))) == 3
    assert [m.step for m in logger.experiment.get_metric_history(logger.run_id, "structure/entropy")] == [0, 1, 2, 4]
