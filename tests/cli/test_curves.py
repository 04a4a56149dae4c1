import math
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch
import typer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter

from lightning_softentropy import StructureMonitor
from lightning_softentropy.cli import app
from lightning_softentropy.cli.io.events import read_runs
from tests import zoo
from tests.versions import WEIGHTS_ONLY

TOKEN = {0: 0.3, 1: 0.5, 10: 0.7, 100: 0.6, 200: 0.55}


def log(folder, token=TOKEN, offset=0.0, prefix="structure", entropy=False):
    with SummaryWriter(folder) as writer:
        for step, value in token.items():
            if entropy:
                writer.add_scalar(f"{prefix}/entropy", value, step)
            writer.add_scalar(f"{prefix}/disentanglement/token", value + offset, step)
            writer.add_scalar(f"{prefix}/share/bigram", step / 1000, step)
            writer.add_scalar(f"{prefix}_plugin/share/bigram", 1 - step / 1000, step)
            writer.add_scalar(f"{prefix}_stderr/share/bigram", 0.01, step)


@pytest.fixture
def pictureless(monkeypatch):
    monkeypatch.setattr("lightning_softentropy.reporting.dashboard.Dashboard.draw", lambda *args, **kwargs: None)


def test_mean_band_trend_and_peak(run):
    for seed, offset in enumerate([-0.01, 0, 0.01]):
        log(f"logs/version_{seed}", offset=offset)
    outcome = run("curves", "logs", "logs/version_1")

    assert "disentanglement/token peaks at step 10 (each run: 10, 10, 10)" in outcome.out
    peak = pd.read_csv("curves/curves.csv", index_col=["key", "step"]).loc["disentanglement/token", 10]
    margin = 4.3027 * 0.01 / math.sqrt(3)  # Student's t at two degrees of freedom
    assert peak.to_dict() == pytest.approx(
        {"mean": 0.7, "low": 0.7 - margin, "high": 0.7 + margin, "runs": 3}, abs=1e-5
    )
    rho = pd.read_csv("curves/trends.csv", index_col="key")["rho"].to_dict()
    assert rho == pytest.approx({"disentanglement/token": 0.6, "share/bigram": 1, "plugin/share/bigram": -1})
    assert Path("curves/curves.png").read_bytes().startswith(b"\x89PNG")


def test_steps_that_a_run_lacks_are_left_out_and_named(run, undrawn):
    log("long")
    log("short", {0: 0.1, 1: 0.2, 10: 0.3, 100: math.nan})
    outcome = run("curves", "long", "short")
    assert "short has NaN or missing values from step 100" in outcome.err
    assert "2 step(s) that some run lacks are left out of the means, the first being 100" in outcome.err
    curves = pd.read_csv("curves/curves.csv")
    assert curves[curves["key"] == "disentanglement/token"]["step"].tolist() == [0, 1, 10]


@pytest.mark.usefixtures("pictureless")
@pytest.mark.parametrize("version", [None, "shared"])
def test_resumed_jobs_join_their_own_runs_and_fresh_ones_stay_apart(run, undrawn, version):
    def job(seed, steps, validation=True, **options):
        torch.manual_seed(seed)
        monitor, log = StructureMonitor(every_n_train_steps=4, num_tokens=100), zoo.Recorder()
        saver = ModelCheckpoint(f"seed{seed}", "{step}", every_n_train_steps=3, save_top_k=-1)
        loggers = [TensorBoardLogger("logs", name="", version=version), log]
        trainer = zoo.trainer(monitor, saver, logger=loggers, max_steps=steps, enable_checkpointing=True)
        trainer.fit(module := zoo.LM(), zoo.loader(), zoo.loader() if validation else None, **options)
        trainer.validate(module, zoo.loader(seed=1), verbose=False)
        return dict(log.curve()[:-1])

    first, second, late = job(0, 8), job(1, 8), job(2, 12, validation=False)
    rest = job(0, 12, ckpt_path="seed0/step=6.ckpt", **WEIGHTS_ONLY)
    assert min(late) > 0 and first[8] != rest[8]
    curves = [table["entropy"].to_dict() for table in read_runs([Path("logs")], "structure").values()]
    assert curves == [pytest.approx(curve) for curve in (first | rest, second, late)]
    said = run("curves", "logs").err
    assert "from step 6, in place of 1 later" in said and said.count("single measurement") == 4


@pytest.mark.usefixtures("pictureless")
def test_a_run_goes_on_from_before_a_rollback_that_was_abandoned(run, undrawn):
    for job, (start, stop) in enumerate([(None, 12), (4, 8), (12, 20)]):
        saver = ModelCheckpoint(f"job{job}", "{step}", every_n_train_steps=4, save_top_k=-1)
        options = {"logger": TensorBoardLogger("logs"), "max_steps": stop, "enable_checkpointing": True}
        trainer = zoo.trainer(StructureMonitor(every_n_train_steps=4), saver, **options)
        trainer.fit(zoo.LM(), zoo.loader(), zoo.loader(), ckpt_path=start and f"job0/step={start}.ckpt")
    (table,) = read_runs([Path("logs")], "structure").values()
    assert table.index.tolist() == [0, 1, 2, 4, 8, 12, 16, 20]
    assert "version_1 is left out" in run("curves", "logs").err


def test_jobs_of_the_first_release_are_joined_by_their_sentence(run, undrawn):
    for folder, steps in [("logs/a", [0, 1, 2]), ("logs/b", [4, 8])]:
        with SummaryWriter(folder) as writer:
            if steps[0]:
                writer.add_text(
                    "structure/resumed", "From step 2 this continues the run with entropy 0.6000000 at step 1"
                )
            for step in steps:
                writer.add_scalar("structure/entropy", 0.5 + step / 10, step)
    assert read_runs([Path("logs")], "structure")["logs/a"].index.tolist() == [0, 1, 2, 4, 8]
    assert "0.1.0's definition" in run("curves", "logs").err


def test_a_plateau_has_no_peak(run, undrawn):
    log("logs", {0: 0.3, 1: 0.7, 10: 0.705, 100: 0.7})
    assert "has no peak beyond its error bars" in run("curves", "logs").out


def test_no_point_of_a_long_run_is_dropped():
    with SummaryWriter("logs", max_queue=20_000) as writer:
        for step in range(10_050):
            writer.add_scalar("structure/entropy", 0.5, step)
    assert len(read_runs([Path("logs")], "structure")["logs"]) == 10_050


def test_the_manuals_offline_commands_run(run, undrawn):
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    log("runs/gpt/version_0")
    Path("scores.csv").write_text(re.search(r"```csv\n(.*?)```", manual, re.DOTALL)[1])
    Path("results").mkdir()
    rows = [f"runs/seed{seed},0.{seed},0.{9 - seed}" for seed in range(3)]
    Path("results/summary.csv").write_text("\n".join(["model,entropy,disentanglement/bigram", *rows]))
    commands = re.findall(r"^softentropy ((?:curves|correlate) .*)", manual, re.MULTILINE)
    assert [run(*shlex.split(command)).code for command in commands] == [0, 0, 0]


def test_unusable_logs_get_one_line(run, undrawn):
    Path("empty").mkdir()
    log("teacher", prefix="teacher")
    log("once", {0: 0.5})
    assert "not a folder" in run("curves", "missing").error
    assert "no TensorBoard event file" in run("curves", "empty").error
    assert "at least two steps" in run("curves", "once").error
    assert "--prefix" in run("curves", "teacher").error
    assert run("curves", "teacher", "--prefix", "teacher").code == 0


def test_the_manual_lists_every_option_under_its_command():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")
    for name, command in typer.main.get_command(app).commands.items():
        section = manual.split(f"\n## {name}\n")[1].split("\n## ")[0]
        options = {option for parameter in command.params for option in parameter.opts if option.startswith("--")}
        assert set(re.findall(r"^\| `(--[\w-]+)`", section, re.MULTILINE)) == options
