import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_softentropy import StructureMonitor
from lightning_softentropy.tracking.findings import _collapse
from lightning_softentropy.tracking.history import History
from lightning_softentropy.tracking.milestones import context_onset, token_peak
from tests import zoo
from tests.callbacks.test_surviving import STILL, At
from tests.reference import zipf
from tests.versions import WEIGHTS_ONLY
from tests.zoo import LM, VOCABULARY, tiny, trainer


def language(rows=400, length=17):
    """Text in which the last token says much about the next, and the one before it says more."""
    ids, follows = zipf((rows, length), VOCABULARY - 3, 0.5), torch.randperm(VOCABULARY - 3)
    for position in range(2, length):
        rule = follows[(ids[:, position - 1] + ids[:, position - 2] % 2) % (VOCABULARY - 3)]
        ids[:, position] = torch.where(torch.rand(rows) < 0.8, rule, ids[:, position])
    return ids + 3


class Module(LM):
    shift, left_out = 1, ()

    def training_step(self, ids):
        logits = self.model(ids[:, :-1])[0]
        return nn.functional.cross_entropy(logits.mT, ids[:, 1:] if self.shift else ids[:, :-1])

    validation_step = training_step

    def configure_optimizers(self):
        left_out = {p for part in self.left_out for p in part.parameters()}
        return torch.optim.AdamW([p for p in self.parameters() if p not in left_out], self.lr)


def findings(module, *callbacks, steps=20, data=None, **options):
    monitor, data = StructureMonitor(every_n_train_steps=50, num_tokens=4096), data or DataLoader(language(), 32)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer(*callbacks, monitor, max_steps=steps, limit_val_batches=1, **options).fit(module, data, data)
    warned = [str(warning.message) for warning in said if "StructureMonitor" in str(warning.message)]
    assert warned == [f"StructureMonitor (structure): {f.message}" for f in monitor.findings if f.is_problem]
    return {finding.kind: finding for finding in monitor.findings}


def test_a_healthy_run_has_both_milestones_and_they_are_in_tensorboard(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    found = findings(Module(tiny(**STILL), lr=3e-3), steps=400, logger=logger)
    assert set(found) == {"token_peak", "context_onset"} and 0 < found["token_peak"].step < 400
    text = zoo.events(logger.log_dir).Tensors("structure/findings/token_peak/text_summary")[-1]
    assert found["token_peak"].message in text.tensor_proto.string_val[0].decode()


class Leaky(zoo.Block):
    def forward(self, x):
        return x + self.mix(self.ln(x)).roll(-1, 1)


def test_a_leak_is_found_at_once_in_its_layer():
    model = zoo.NanoGPT()
    model.transformer.h[1] = Leaky()
    found = findings(Module(model))
    assert list(found) == ["sees_future"] and (found["sees_future"].step, found["sees_future"].layer) == (0, 2)


def test_a_leak_is_found_later_where_nothing_shows_the_targets():
    class Whole(Module):
        def training_step(self, ids):
            return nn.functional.cross_entropy(self.model(ids)[0][:, :-1].mT, ids[:, 1:])

        validation_step = training_step

    model = zoo.NanoGPT()
    model.transformer.h = nn.ModuleList([Leaky(), Leaky()])
    assert findings(Whole(model), steps=150)["sees_future"].step > 0


@pytest.mark.parametrize("masked_in_validation", [True, False])
def test_a_masked_language_model_may_look_ahead(masked_in_validation):
    class Masked(Module):
        def training_step(self, ids):
            return self.run(zoo.mask_randomly({"input_ids": ids, "attention_mask": torch.ones_like(ids)})).loss

        def validation_step(self, ids):
            return self.training_step(ids) if masked_in_validation else self.model(ids)

    assert not [f for f in findings(Masked(zoo.bert(), lr=3e-3), steps=150).values() if f.is_problem]


def test_unshifted_targets():
    module = Module(tiny(**STILL))
    module.shift = 0
    found = findings(module, steps=100)
    assert list(found) == ["copies_input"] and "shifted" in found["copies_input"].message


def test_tied_embeddings_that_start_out_copying_are_no_problem():
    model = zoo.NanoGPT()
    model.lm_head.weight = model.transformer.wte.weight
    assert not [f for f in findings(Module(model, lr=1e-3), steps=100).values() if f.is_problem]


@pytest.mark.parametrize("fault", ["detach", "left out", "frozen", "rate 0"])
def test_a_layer_that_does_not_learn(fault):
    module = Module(tiny(**STILL), lr=0 if fault == "rate 0" else 1e-3)
    blocks = module.model.transformer.h
    if fault == "detach":
        blocks[2].register_forward_pre_hook(lambda _, args: (args[0].detach(), *args[1:]))
    module.left_out = [blocks[1]] if fault == "left out" else []
    blocks[1].requires_grad_(fault != "frozen")
    finding = findings(module).get("not_learning")
    if fault in ("frozen", "rate 0"):
        assert finding is None
    else:
        assert finding.layer == 2 and {"detach": "detach()", "left out": "no optimiser"}[fault] in finding.message


def test_a_layer_whose_rate_is_0_for_a_while_is_not_stuck():
    class Delayed(Module):
        def configure_optimizers(self):
            late = list(self.model.transformer.h[0].parameters())
            others = [p for p in self.parameters() if p not in set(late)]
            optimizer = torch.optim.AdamW([{"params": late}, {"params": others}], 1e-3)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: float(step >= 16), lambda _: 1])
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    assert "not_learning" not in findings(Delayed(tiny(**STILL)), steps=40)


def test_an_optimiser_of_another_model():
    class Stale(Module):
        def configure_optimizers(self):
            return torch.optim.AdamW(tiny().parameters())

    assert "no optimiser" in findings(Stale(tiny(**STILL)))["not_learning"].message


def test_text_that_repeats_its_tokens_is_not_copied():
    data = DataLoader(language(length=3).repeat_interleave(6, 1), 32)
    assert "copies_input" not in findings(Module(tiny(**STILL)), steps=100, data=data)


def test_a_tagger_has_no_targets_to_shift():
    class Tagger(Module):
        def training_step(self, ids):
            return nn.functional.cross_entropy(self.model(ids)[0].mT, ids % 2)

        validation_step = training_step

    model = zoo.NanoGPT()
    model.lm_head = nn.Linear(model.lm_head.in_features, 2)
    assert "copies_input" not in findings(Tagger(model, lr=1e-3), steps=100)


@pytest.mark.parametrize("step", [0, 4])
@pytest.mark.parametrize("kind", ["nan", "collapse"])
def test_advice_fits_the_step(kind, step):
    def spoil(_, module):
        module.model.transformer.h[1].mlp.c_proj.bias.data[0] = math.nan if kind == "nan" else 1e6

    module = Module(tiny(**STILL), lr=1e-4)
    if not step:
        spoil(None, module)
    finding = findings(module, At(step, spoil))[kind]
    assert (finding.step, finding.layer) == (step, 2) and ("learning rate" in finding.message) == bool(step)


def test_a_collapse_that_passes_is_no_problem():
    def set_bias(value):
        return lambda _, module: module.model.transformer.ln_f.bias.data.fill_(value)

    assert "collapse" not in findings(Module(lr=0), At(3, set_bias(1e4)), At(17, set_bias(0)), steps=40)


@pytest.mark.parametrize(("growth", "is_collapse"), [(0.0, True), (0.1, False)])
def test_a_narrow_layer_has_not_collapsed_while_it_gains_structure(growth, is_collapse):
    values = torch.tensor([[0.9, 0.6]] + [[0.005, 0.6 - growth * index] for index in range(5)])[:, None]
    history = History(["0"], ["entropy", "share/residual"], list(range(0, 600, 100)), values)
    assert (_collapse(history, is_last=True) is not None) == is_collapse


def test_findings_survive_a_resume_and_warn_no_more():
    module, data = Module(tiny(**STILL)), DataLoader(language(), 32)
    module.left_out = [module.model.transformer.h[0]]
    first = trainer(monitor := StructureMonitor(data))
    with pytest.warns(UserWarning, match="no optimiser"):
        first.fit(module, data)
    first.save_checkpoint("4.ckpt")
    trainer(resumed := StructureMonitor(data), max_steps=9).fit(module, data, ckpt_path="4.ckpt", **WEIGHTS_ONLY)
    assert [f for f in resumed.findings if f.is_problem] == [f for f in monitor.findings if f.is_problem]


def test_a_small_probe_is_named_once():
    with pytest.warns(UserWarning, match="too small to say anything about trigram") as said:
        trainer(monitor := StructureMonitor()).fit(LM(), zoo.loader(), zoo.loader())
    assert sum("too small" in str(warning.message) for warning in said) == 1
    assert monitor.last.stderr["share/trigram"] > 0.03


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=30), st.floats(0.001, 0.05))
def test_noise_within_the_error_bars_is_no_milestone(noise, error):
    errors = [error] * (len(noise) + 1)
    assert token_peak([0.2, *(0.8 + error * value for value in noise)], errors) is None
    assert context_onset([0, *(error * value for value in noise)], errors) is None


def test_a_pretrained_model_has_passed_its_milestones():
    assert token_peak([0.7, 0.6, 0.5], [0.01] * 3) is context_onset([0.1, 0.15, 0.2], [0.01] * 3) is None
