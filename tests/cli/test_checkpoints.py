"""Checkpoints that the command cannot load get the reason, and lines of Python that really measure them."""

import argparse
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import lightning as L
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from lightning_softentropy import analyze
from tests import zoo
from tests.cli.test_models import save_checkpoint
from tests.reference import assert_values

BATCHES = [torch.randint(1, 16, (16, 12), generator=torch.Generator().manual_seed(0))]


class Plain(L.LightningModule):
    def __init__(self, args=None):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(16, 8)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))

    def forward(self, ids):
        return self.blocks(self.embedding(ids))

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(model, path):
    trainer = zoo.trainer(max_steps=1)
    trainer.fit(model, iter(BATCHES))
    trainer.save_checkpoint(path)


def with_pickled_options(model, path):
    model.hparams["args"] = argparse.Namespace(lr=1)
    with_lightning(model, path)


def weights_only(model, path):
    torch.save(model.state_dict(), path)


def under_a_key(model, path):
    torch.save({"step": 3, "optimizer": {"state": {}}, "net": model.state_dict()}, path)


@pytest.fixture
def measure(run, text):
    return lambda *args: run("analyze", *args, "--data", text, "--out", "out")


def follow(outcome, build_model=Plain):
    """Run the lines that the command printed, and return their summary."""
    [code] = re.findall(r"To measure it in Python:\n\n((?:    .*\n)+)", outcome.err)
    names = {"build_model": build_model, "batches": BATCHES}
    exec(textwrap.dedent(code), names)
    return names["report"].summary


@pytest.mark.parametrize(
    ("save", "path", "arguments", "reason"),
    [
        (with_lightning, "run/it's.ckpt", ["run"], "no transformers config"),
        (with_pickled_options, "run/a.ckpt", ["run/a.ckpt"], "pickled objects such as argparse.Namespace"),
        (with_pickled_options, "run/a.ckpt", ["run/a.ckpt", "--allow-pickle"], "no transformers config"),
        (weights_only, "run/a.pt", ["run/a.pt"], "no Lightning checkpoint"),
        (under_a_key, "run/a.pt", ["run/a.pt"], "no Lightning checkpoint"),
        (torch.save, "run/a.pt", ["run/a.pt", "--allow-pickle"], "no Lightning checkpoint"),
        (save_model, "run/a.safetensors", ["run/a.safetensors"], "only weights"),
        (save_model, "run/checkpoint-5/model.safetensors", ["run"], "no transformers config"),
        (weights_only, "run/checkpoint-5/pytorch_model.bin", ["run"], "no transformers config"),
    ],
)
def test_a_plain_model_gets_the_reason_and_code_that_measures_it(measure, monkeypatch, save, path, arguments, reason):
    monkeypatch.setitem(sys.modules, "plain", module := ModuleType("plain"))  # for pickle to find the class in
    monkeypatch.setattr(Plain, "__module__", "plain")
    module.Plain = Plain
    Path(path).parent.mkdir(parents=True)
    save(model := Plain(), path)
    outcome = measure(*arguments)
    assert reason in outcome.error and "hyperparameter" not in outcome.err
    assert_values(follow(outcome), analyze(model, BATCHES).summary)


def test_the_code_is_shown_once_for_a_run(measure):
    for name in "ab":
        with_lightning(Plain(), f"run/{name}.ckpt")
    said = measure("run").err
    assert (said.count("Error: "), said.count("To measure it")) == (2, 1)


def test_a_transformers_model_under_another_attribute(measure, make_gpt):
    module = nn.ModuleDict({"net": make_gpt(seed=1)})
    config = module["net"].config.to_dict()
    torch.save({"state_dict": module.state_dict(), "hyper_parameters": {"config": config}}, "a.ckpt")
    outcome = measure("a.ckpt")
    assert "attribute `model`" in outcome.error
    assert_values(follow(outcome, lambda: nn.ModuleDict({"net": make_gpt()})), analyze(module, BATCHES).summary)


def test_an_adapter_is_not_measured_as_its_base_model(measure, save_gpt):
    peft = pytest.importorskip("peft")
    base = save_gpt("base")
    base.name_or_path = "base"
    options = {"target_modules": ["c_fc"], "fan_in_fan_out": True, "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    model.save_pretrained("run/checkpoint-5")
    outcome = measure("run")
    assert "PEFT adapter" in outcome.error
    assert_values(follow(outcome), analyze(model, BATCHES).summary)


def test_code_that_cannot_be_imported_is_not_called_damage(measure, make_gpt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "their_code", module := ModuleType("their_code"))
        module.Options = type("Options", (), {"__module__": "their_code"})
        save_checkpoint("a.ckpt", make_gpt(), options=module.Options())
    assert "No module named 'their_code'" in measure("a.ckpt", "--allow-pickle").error


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("run/a.ckpt/__0_0.distcp", "sharded"),
        ("run/a.ckpt/checkpoint/mp_rank_00_model_states.pt", "DeepSpeed"),
        ("run/checkpoint-5/optimizer.pt", "no config.json"),
    ],
)
def test_a_folder_that_is_no_whole_model_is_named(measure, file, reason):
    Path(file).parent.mkdir(parents=True)
    Path(file).touch()
    assert reason in measure("run").error
