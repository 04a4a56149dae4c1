"""These need a CUDA device, and are skipped without one."""

from contextlib import contextmanager

import pytest
import torch

from lightning_softentropy import EntropyRegularizer, InformationStructure, SoftEntropy, StructureMonitor, analyze
from lightning_softentropy import functional as F
from tests.reference import assert_values, contextual, zipf
from tests.zoo import LM, listen, loader, text, tiny, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("subspace", [None, 32])
def test_values_match_the_cpu_under_tf32_and_autocast(subspace):
    ids = zipf((16, 512))
    z, labels = contextual(ids, 768), F.ngram_labels(ids)
    wanted = F.information_structure(z, labels, subspace_dim=subspace)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            assert_values(F.information_structure(z.cuda(), labels, subspace_dim=subspace), wanted, 1e-4)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_analyze_matches_the_cpu():
    model = tiny()
    wanted = analyze(model, loader(), subspace_dim=16).summary
    assert_values(analyze(model.cuda(), loader(), subspace_dim=16).summary, wanted, 1e-4)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_updates_and_a_regulariser_step_make_no_host_sync():
    model, batch = tiny().cuda(), {key: value.cuda() for key, value in text().items()}
    entropy, structure, regularizer = SoftEntropy(32).cuda(), InformationStructure(32).cuda(), EntropyRegularizer()
    listen(regularizer, model, batch, lambda content, *_: model(**content))
    z = model.transformer(**batch).last_hidden_state
    with no_host_sync():
        entropy.update(z, batch["attention_mask"])
        structure.update(z, F.ngram_labels(*batch.values()), batch["attention_mask"])
        (gradient,) = torch.autograd.grad(regularizer.term(0), z)
    assert gradient.abs().sum() > 0 and entropy.compute().item() == pytest.approx(structure.compute()["entropy"].item())


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_the_monitor_leaves_the_devices_random_state(precision):
    def state(*callbacks):
        torch.manual_seed(0)
        fit = trainer(*callbacks, EntropyRegularizer(), accelerator="cuda", devices=1, precision=precision)
        fit.fit(LM(), loader(), loader())
        return torch.cuda.get_rng_state()

    assert torch.equal(state(StructureMonitor()), state())
