"""Tensors on the meta device hold no values, so any read by the host raises, as does mixing them with the CPU's."""

import pytest
import torch

from lightning_softentropy import EntropyRegularizer, InformationStructure, SoftEntropy, SoftEntropyLoss
from lightning_softentropy import functional as F
from lightning_softentropy.functional.plan import Plan
from lightning_softentropy.probing.options import Settings
from lightning_softentropy.probing.state import LayerState, View
from tests.zoo import NanoGPT, text

META = torch.device("meta")


@pytest.fixture(autouse=True)
def autocast_is_off(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # torch has no such setting for meta


@pytest.fixture
def batch():
    return [tensor.to(META) for tensor in text().values()]


@pytest.mark.parametrize("options", [{}, {"subspace_dim": 8, "scale": "calibrated"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_updates_and_the_loss(batch, dtype, options):
    ids, mask = batch
    z = torch.empty(*ids.shape, 32, dtype=dtype, device=META, requires_grad=True)
    entropy, structure = SoftEntropy(32, **options).to(META), InformationStructure(32, max_positions=500, **options)
    structure.to(META)
    for _ in range(3):
        entropy.update(z, mask)
        structure.update(z, F.ngram_labels(ids, mask), mask)
    SoftEntropyLoss(target=0.5, **options)(z, mask).backward()
    assert entropy.total.is_meta and structure.assignments[0].is_meta and z.grad.shape == z.shape


@pytest.mark.parametrize("with_mask", [False, True])
def test_a_regulariser_step(batch, with_mask):
    model, regularizer = NanoGPT().to(META), EntropyRegularizer(layers=[1, -1], pad_token_id=0)
    regularizer.attach(model, 1, [])
    regularizer.penalty.begin(batch if with_mask else batch[0])
    model(batch[0])
    regularizer.term(0).backward()
    assert next(model.parameters()).grad.is_meta


def test_a_layers_tables():
    labels = {name: rows.flatten(0, 1) for name, rows in F.ngram_labels(*text().values()).items()}
    plan = Plan(labels, 384)
    state = LayerState(plan, [View("", F.sample_points(32), 1)], Settings(geometry=True), META)
    state.update(torch.empty(384, 32, device=META), plan.route(slice(0, 384), META))
    assert state.compute()[0].gap.shape == (plan.num_rows, 1)
