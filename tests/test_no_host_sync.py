"""Tensors on the meta device hold no values, so any read by the host raises, as does mixing them with the CPU's."""

import pytest
import torch

from lightning_softentropy import (
    EntropyRegularizer,
    FixedTextStructure,
    InformationStructure,
    SoftEntropy,
    SoftEntropyLoss,
)
from lightning_softentropy import functional as F
from tests.zoo import NanoGPT, listen, text

META = torch.device("meta")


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
    SoftEntropyLoss()(z, mask).backward()
    assert entropy.total.is_meta and structure.cosines[0].is_meta and z.grad.shape == z.shape


@pytest.mark.parametrize("with_mask", [False, True])
def test_a_regulariser_step(batch, with_mask):
    model, regularizer = NanoGPT(), EntropyRegularizer(layers=[1, -1], pad_token_id=0)
    listen(regularizer, model, text(), lambda content, *_: model(content["input_ids"]))
    model.to(META)
    regularizer.penalty.begin(dict(zip(text(), batch, strict=True)) if with_mask else batch[0])
    model(batch[0])
    regularizer.term(0).backward()
    assert next(model.parameters()).grad.is_meta


def test_a_layers_tables():
    labels = {name: rows.flatten(0, 1) for name, rows in F.ngram_labels(*text().values()).items()}
    metric = FixedTextStructure(32, labels, geometry=True).to(META)
    metric.update(torch.empty(384, 32, device=META))
    assert metric.labels.is_meta and len(metric.totals) + len(metric.labels) == metric.plan.num_rows
