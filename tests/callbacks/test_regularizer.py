import copy
import shutil
from unittest import mock

import lightning as L
import peft
import pytest
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision

from lightning_softentropy import EntropyRegularizer, SoftEntropyLoss, StructureMonitor, analyze
from lightning_softentropy import functional as F
from lightning_softentropy.functional.points import Stream, derive_seed
from tests import zoo
from tests.analysis.test_batches import Fields
from tests.callbacks.test_surviving import STILL
from tests.versions import enable_checkpointing
from tests.zoo import LM, Recorder, loader, text, tiny, trainer


class Gradients(L.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append([p.grad.float().clone() for p in module.parameters() if p.grad is not None])


class ByHand(LM):
    """Adds the term itself if given a weight."""

    weight, layer, states = 0, -1, "hidden_states"

    def training_step(self, batch):
        if not self.weight:
            return self.run(batch).loss
        output = self.run(batch, output_hidden_states=True)
        z = getattr(output, self.states)[self.layer][:, -batch["input_ids"].shape[1] :]
        return output.loss + self.weight * SoftEntropyLoss()(z, batch["attention_mask"], step=self.global_step)


class Manual(ByHand):
    automatic_optimization = False

    def run(self, batch, **more):
        output = super().run(batch, **more)
        self.logits = output.logits
        return output

    def training_step(self, batch):
        self.run(batch)  # as for a critic, whose loss does not reach the model
        self.manual_backward((self.logits.detach().mean() * self.model.lm_head.weight).square().mean())
        loss = super().training_step(batch)
        before = loss.item()
        self.manual_backward(loss, retain_graph=True)
        assert loss.item() == before
        self.manual_backward(self.logits.square().mean())
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()


def gradients(module, *callbacks, data=None, **options):
    torch.manual_seed(0)
    trainer(*callbacks, recorder := Gradients(), max_steps=2, limit_val_batches=0, **options).fit(
        module, data or loader()
    )
    assert len(recorder.seen) == 2
    return recorder.seen


def compare(module, layer=-1, options=dict, prepare=lambda module: None, tolerance=1e-5, **more):
    by_hand, plain = copy.deepcopy(module), copy.deepcopy(module)
    by_hand.weight, by_hand.layer = 0.7, layer
    prepare(module)
    got = gradients(module, EntropyRegularizer(0.7, layers=[layer], **more), **options())
    torch.testing.assert_close(got, gradients(by_hand, **options()), atol=tolerance, rtol=1e-4)
    assert max((a - b).abs().max() for a, b in zip(got[0], gradients(plain, **options())[0], strict=True)) > 0.01


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"accumulate_grad_batches": 4},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"precision": "bf16-true"},
        lambda: {
            "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256)),
            "accumulate_grad_batches": 2,
        },
    ],
    ids=["plain", "accumulation", "bf16-mixed", "bf16-true", "scaler"],
)
def test_gradients_equal_those_by_hand(options):
    compare(ByHand(), options=options)


@pytest.mark.parametrize("layer", [-1, 0, 2])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, layer):
    compare(ByHand(), layer, prepare=lambda m: enable_checkpointing(m.model, {"use_reentrant": reentrant}))


@pytest.mark.parametrize("whole", [False, True])
def test_compile(whole):
    def prepare(module):
        torch.compiler.reset()
        for part in [module.model] if whole else module.model.transformer.h:
            part.compile(backend="aot_eager")

    compare(ByHand(), -1 if whole else 1, prepare=prepare)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_inductor():
    def compiled(weight):  # both sides, since Inductor rounds differently from eager code
        torch.compiler.reset()
        torch.manual_seed(0)
        module = ByHand(tiny(n_layer=1, **STILL))
        module.weight = weight
        module.model.compile()
        return module

    got = gradients(compiled(0), EntropyRegularizer(0.7), monitor := StructureMonitor(loader()))
    torch.testing.assert_close(got, gradients(compiled(0.7)), atol=1e-5, rtol=0)
    assert monitor.first.summary != monitor.last.summary


def test_manual_optimisation_uses_the_term_once_for_each_forward_pass_behind_a_loss():
    compare(Manual())


@pytest.mark.parametrize("kind", ["albert", "t5", "t5 decoder", "prompt"])
def test_other_models(kind):
    if kind == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return compare(ByHand(peft.get_peft_model(tiny("llama"), config)))
    if kind == "albert":
        return compare(ByHand(tiny(kind, transformers.AutoModelForMaskedLM)), 1)

    class Seq2Seq(ByHand):
        states = "decoder_hidden_states" if "decoder" in kind else "encoder_hidden_states"

    rows = text()
    rows["labels"] = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    data = torch.utils.data.DataLoader(zoo.examples(rows), 4)
    module = Seq2Seq(tiny("t5", transformers.AutoModelForSeq2SeqLM))
    compare(module, options=lambda: {"data": data}, decoder="decoder" in kind)


@pytest.mark.parametrize("batch_size", [4, 16])
@pytest.mark.parametrize("kind", ["nanoGPT", "batch first", "time first"])
def test_plain_models(kind, batch_size):
    class Plain(ByHand):
        def training_step(self, batch):
            ids, mask = batch.values()
            if kind == "nanoGPT":
                z = self.model.states(ids)[-1]
            else:
                z = self.model(ids, mask == 0).transpose(0, int(kind == "time first"))
            return z[..., 0].mean() + self.weight * SoftEntropyLoss()(z, mask, step=self.global_step)

    model = zoo.NanoGPT() if kind == "nanoGPT" else zoo.Encoder(kind == "batch first", kind == "time first")
    data = loader(32, batch_size)
    compare(Plain(model), options=lambda: {"data": data})


def test_schedule_and_logging():
    class Logging(LM):
        def training_step(self, batch):
            self.log("loss", loss := super().training_step(batch))
            self.own.append(loss.item())
            return loss

    module, log = Logging(), Recorder()
    module.own = []
    regularizer = EntropyRegularizer(lambda step: 2.0 + step, form="plain", warmup_steps=2, stop_step=4)
    trainer(regularizer, logger=log, max_steps=6, val_check_interval=2).fit(module, loader(), loader())
    terms, entropies = dict(log.curve("regularizer/term")), dict(log.curve("regularizer/entropy"))
    assert [terms[s] / (1 - entropies[s]) for s in range(6)] == pytest.approx([0, 1.5, 4, 5, 0, 0], rel=1e-4)
    assert [value for _, value in log.curve("loss")] == module.own


def test_the_sign_of_the_weight_sets_the_direction():
    class Idle(LM):
        def training_step(self, batch):
            return 0 * super().training_step(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-3)

    def cosine(weight):
        torch.manual_seed(0)
        module = Idle()
        torch.nn.init.normal_(module.model.transformer.ln_f.bias, std=0.7)
        trainer(EntropyRegularizer(weight, layers=[1, -1]), max_steps=30).fit(module, loader())
        return analyze(module, loader(), layers=[-1], geometry=True).summary["mean_cosine"]

    assert cosine(1.0) < 0.6 * cosine(0.0) < 0.6 * cosine(-1.0)


def test_never_trains_on_the_monitors_points():
    trained = {0, *(derive_seed(0, Stream.TRAIN, step, 0) >> 30 for step in range(99))}
    assert not trained & {derive_seed(0, Stream.MEASURE, "", str(layer), 0) >> 30 for layer in range(99)}
    points = F.sample_points(32)
    with pytest.raises(ValueError, match="monitor's points"):
        trainer(StructureMonitor(points=points), EntropyRegularizer(points=points)).fit(LM(), loader())


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize("cause", ["frozen", "frozen with input gradients"])
def test_it_never_silently_does_nothing(cause, automatic):
    class Head(LM):
        automatic_optimization = automatic

        def training_step(self, batch):
            z = self.model.transformer(**batch).last_hidden_state
            loss = self.head(z).mean()
            return loss if automatic else self.manual_backward(loss)

    module = Head(tiny().requires_grad_(False))
    if "input" in cause:
        module.model.enable_input_require_grads()
    module.head = torch.nn.Linear(32, 1)
    with pytest.raises(RuntimeError, match="captured no hidden state"):
        trainer(EntropyRegularizer(), max_epochs=1).fit(module, loader())


@pytest.mark.parametrize("options", [{"weight": "high"}, {"weight": float("nan")}, {"warmup_steps": -1}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EntropyRegularizer(**options)


@pytest.mark.parametrize("kind", ["decoder", "time-first ids", "dataclass"])
def test_padding_is_found_in_plain_models(kind):
    (ids, mask), source = text().values(), text(seed=1)["input_ids"]
    model, batch, run, where = {
        "decoder": (zoo.Translator(), (source, ids), lambda m: m(source, ids), "both.decoder"),
        "time-first ids": (zoo.Encoder(False), ids.T, lambda m: m(ids.T).transpose(0, 1), None),
        "dataclass": (zoo.NanoGPT(), Fields(source, mask), lambda m: m.states(source)[-1], None),
    }[kind]
    regularizer = EntropyRegularizer(1.0, submodule=where)
    zoo.listen(regularizer, model, batch, lambda *_: run(model))
    z = run(model)
    torch.testing.assert_close(regularizer.term(0), SoftEntropyLoss()(z, mask))


def test_a_backward_that_bypasses_lightning_raises():
    class Bypass(LM):
        automatic_optimization = False

        def training_step(self, batch):
            self.run(batch).loss.backward()
            self.optimizers().step()

    with pytest.raises(RuntimeError, match="manual_backward"):
        trainer(EntropyRegularizer()).fit(Bypass(), loader())


def test_every_closure_of_lbfgs_has_the_term():
    class Quasi(ByHand):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.01, max_iter=3)

    module = Quasi(tiny(**STILL))
    twin = copy.deepcopy(module)
    twin.weight = 0.7
    trainer(EntropyRegularizer(0.7), max_steps=1).fit(module, loader())
    trainer(max_steps=1).fit(twin, loader())
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), atol=1e-5, rtol=0)


def test_a_loss_whose_backward_needs_its_value():
    class Root(ByHand):
        automatic_optimization = False

        def training_step(self, batch):
            output = self.run(batch, output_hidden_states=True)
            term = SoftEntropyLoss()(output.hidden_states[-1], batch["attention_mask"], step=self.global_step)
            self.manual_backward(output.loss.sqrt() + self.weight * term if self.weight else output.loss.sqrt())
            self.optimizers().step()
            self.optimizers().zero_grad()

    compare(Root())


@pytest.mark.parametrize("kind", ["layer drop", "norm used again", "norm in chunks", "needs gradients"])
def test_steps_that_differ_in_training(kind):
    class Plain(ByHand):
        def training_step(self, batch):
            net, ids = self.model.transformer, batch["input_ids"]
            x = net.wte(ids)
            if kind == "needs gradients":
                x.retain_grad()
            for block in net.h:
                x = x if self.training and kind == "layer drop" and torch.rand(()) < 0.6 else block(x)
            parts = x.chunk(2, 1) if kind == "norm in chunks" else [x]
            z = [net.ln_f(part) for part in parts[:1]]
            loss = self.model.lm_head(z[0]).square().mean()
            z += [net.ln_f(part) for part in parts[1:]]
            if self.training and kind == "norm used again":  # as by a head for later tokens
                loss = (
                    loss
                    + self.model.lm_head(net.ln_f(self.model.later[0](x + net.wte(ids.roll(-1, 1))))).square().mean()
                )
            term = SoftEntropyLoss()(torch.cat(z, 1), batch["attention_mask"], step=self.global_step)
            return loss + self.weight * term

    module = Plain(zoo.NanoGPT())
    module.model.later = torch.nn.ModuleList([zoo.Block()])
    compare(module)


def test_a_model_that_was_compiled_and_run_before_the_fit():
    def prepare(module):
        torch.compiler.reset()
        module.model = torch.compile(module.model, backend="eager")
        module.training_step(next(iter(loader())))

    compare(ByHand(), prepare=prepare)


def test_reentrant_checkpointing_is_named():
    module = LM()
    enable_checkpointing(module.model, {"use_reentrant": True})
    with pytest.raises(RuntimeError, match="reentrant checkpointing"):
        trainer(EntropyRegularizer(layers=["h.*.mlp"])).fit(module, loader())


def test_the_monitor_does_not_advance_a_loss_that_the_module_does_not_hold():
    spread = SoftEntropyLoss()

    class BeforeTheHead(LM):
        def training_step(self, batch):
            z = self.model.states(batch["input_ids"])[-1]
            return spread(z) + self.model.lm_head(z).square().mean()

    trainer(StructureMonitor(num_tokens=64), max_steps=4, limit_val_batches=0).fit(
        BeforeTheHead(zoo.NanoGPT()), loader()
    )
    assert spread.step == 4


def test_resuming_a_run_of_the_first_release_names_its_term():
    state = {"format": 1, "step": 3, "global_step": 3}
    with mock.patch("lightning_softentropy.callbacks.regularizer._log") as log:
        EntropyRegularizer(form="plain").load_state_dict(state)
        assert not log.warning.called
        EntropyRegularizer().load_state_dict(state)
    assert 'form="plain"' in log.warning.call_args.args[0]
