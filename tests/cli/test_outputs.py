"""No command overwrites or deletes a file that it did not write."""

import shutil
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from lightning_softentropy.cli.io.outputs import RECORD, OutputFolder
from tests.cli.test_curves import log

FILES = {
    "analyze": ["summary.csv", "labels.csv", "models.csv", "figures/size.png", "figures/layers.png"],
    "curves": ["curves.csv", "trends.csv", "curves.png", "curves_plugin.png"],
    "compare": ["differences.csv", "comparison.png"],
    "correlate": ["correlations.csv", "scatter-1-QNLI.png"],
}


@pytest.fixture
def command(run, save_gpt, text):
    save_gpt("gpt")
    for folder in "ab":
        log(folder, entropy=True)
    Path("summary.csv").write_text("model,entropy\na,0.1\nb,0.2\nc,0.3")
    Path("scores.csv").write_text("model,QNLI\na,1\nb,2\nc,3")
    arguments = {
        "analyze": ["gpt", "--data", text, "--labels", "token", "--subspace-dim", 0],
        "curves": ["a", "b"],
        "compare": ["a", "b"],
        "correlate": ["summary.csv", "scores.csv"],
    }
    return lambda name, *options: run(name, *arguments[name], "--out", "out", *options)


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", FILES)
def test_other_files_and_edited_ones_are_kept_and_its_own_replaced(command, undrawn, name):
    Path("out/figures").mkdir(parents=True)
    for _ in ("in a folder of the user's", "in its own folder"):
        for file in (Path("out", file) for file in FILES[name]):
            own = file.read_bytes() if file.exists() else b""
            file.write_bytes(own + b"mine")
            before = contents()
            assert f"{file} would be overwritten" in command(name).error
            assert contents() == before
            file.write_bytes(own) if own else file.unlink()
        assert command(name).code == 0


def test_all_commands_share_a_folder_that_can_be_moved(command, undrawn):
    assert [command(name).code for name in FILES] == [0] * 4
    before = contents()
    shutil.copytree("out", "moved")
    shutil.rmtree("out")
    Path("moved").rename("out")
    assert [command(name).code for name in FILES] == [0] * 4
    assert contents() == before


def test_only_its_own_stale_files_are_deleted():
    folder = OutputFolder(Path("out"))
    for name in ("a.png", "edited.png", "a.csv"):
        folder.write(name, b"ours")
    for name in ("edited.png", "mine.png"):
        Path("out", name).write_text("mine")
    folder.remove("*.png")
    assert {path.name for path in contents()} == {RECORD, "edited.png", "mine.png", "a.csv"}


def test_a_users_figure_is_not_adopted_by_a_run_without_figures(command):
    Path("out/figures").mkdir(parents=True)
    Figure().savefig("out/figures/size.png")
    assert command("analyze", "--no-figures").code == 0
    assert "size.png would be overwritten" in command("analyze").error


@pytest.mark.parametrize("name", ["analyze", "curves", "correlate"])
def test_a_folder_without_a_record_is_recognised_file_by_file(command, name):
    """0.1.0 wrote the same files, and no record."""
    command(name)
    Path("out", RECORD).unlink()
    for file in (Path("out", FILES[name][0]), Path("out", FILES[name][-1])):
        own = file.read_bytes()
        file.write_bytes(own.replace(b"\n", b",my notes\n", 1))
        assert "would be overwritten" in command(name).error
        file.write_bytes(own)
    assert [command(name).code, command(name).code] == [0, 0]
