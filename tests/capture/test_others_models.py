"""Other people's models, in their own batch layouts, with no argument but the points."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.demos import LightningLSTM, LightningTransformer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_softentropy import EntropyRegularizer, SoftEntropyLoss, StructureMonitor
from tests import zoo
from tests.reference import assert_values
from tests.zoo import POINTS, VOCABULARY, WIDTH, text, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*can read the token")
TOKENS = text(12, 17, padded=False)["input_ids"]


class Wrapped(L.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.model, batch)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(self.model, batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def next_token(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())


def litgpt(name="pythia-14m", **more):
    package = pytest.importorskip("litgpt")
    sizes = {"n_layer": 3, "n_embd": WIDTH, "n_head": 2, "block_size": 16, "padded_vocab_size": 64} | more
    module = Wrapped(
        package.GPT(package.Config.from_name(name, **sizes)),
        lambda model, batch: next_token(model(batch[:, :16].contiguous().long()), batch[:, 1:]),
    )
    return module, TOKENS.int(), TOKENS[:, :-1], lambda m: (m.model.transformer.h, m.model.transformer.ln_f)


def litgpt_moe():
    return litgpt("Mixtral-8x7B-v0.1", n_query_groups=2, head_size=16, intermediate_size=48, n_expert=4)


def x_transformers(**options):
    package = pytest.importorskip("x_transformers")
    layers = package.Decoder(dim=WIDTH, depth=2, heads=2, attn_dim_head=16, **options)
    net = package.TransformerWrapper(num_tokens=VOCABULARY, max_seq_len=64, attn_layers=layers)
    module = Wrapped(package.AutoregressiveWrapper(net), lambda model, batch: model(batch))

    def parts(module):
        stack = module.model.net.attn_layers
        return [layer[0][0] or layer[1] for layer in stack.layers], stack

    return module, TOKENS, TOKENS, parts  # it reads the last token too, and drops its logits


def nanogpt():
    module = Wrapped(zoo.NanoGPT(), lambda model, batch: model(*batch)[1])
    data = TensorDataset(TOKENS[:, :-1], TOKENS[:, 1:])
    return module, data, TOKENS[:, :-1], lambda m: (m.model.transformer.h, m.model.transformer.ln_f)


class TitanBlock(zoo.Block):
    def forward(self, x, frequencies, attention_masks=None):
        return x + self.mix(self.ln(x) * frequencies[: x.shape[1]]).cumsum(1).tanh()


class Titan(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.register_buffer("frequencies", torch.rand(64, WIDTH), persistent=False)
        self.layers = nn.ModuleDict({str(index): TitanBlock() for index in range(3)})
        self.norm, self.output = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.norm.weight)

    def forward(self, tokens, attention_masks=None):
        h = self.tok_embeddings(tokens)
        for layer in self.layers.values():
            h = layer(h, self.frequencies, attention_masks)
        return self.output(self.norm(h))


def torchtitan():
    module = Wrapped(Titan(), lambda model, batch: next_token(model(batch[0]["input"]), batch[1]))
    data = [({"input": row[:-1]}, row[1:]) for row in TOKENS]
    return module, data, TOKENS[:, :-1], lambda m: (m.model.layers.values(), m.model.norm)


def demo_transformer(side):
    module = LightningTransformer(VOCABULARY)
    module.model = type(module.model)(VOCABULARY, WIDTH, nhid=48)
    ids = TOKENS[:, :-1] if side == "encoder" else TOKENS[:, 1:]

    def parts(module):
        stack = getattr(module.model.transformer, side)
        return stack.layers, stack.norm

    return module, TensorDataset(TOKENS[:, :-1], TOKENS[:, 1:]), ids, parts, {"submodule": f"model.transformer.{side}"}


def demo_lstm():
    module = LightningLSTM(VOCABULARY)
    module.model = type(module.model)(VOCABULARY, WIDTH, WIDTH, 2, dropout=0.0)
    return module, TensorDataset(TOKENS[:, :-1], TOKENS[:, 1:]), TOKENS[:, :-1], lambda m: ([m.model.rnn], m.model.rnn)


BUILDS = {
    "litgpt": litgpt,
    "litgpt with experts": litgpt_moe,
    "x-transformers": x_transformers,
    "x-transformers, rotary and post-norm": lambda: x_transformers(
        rotary_pos_emb=True, rotary_emb_dim=8, pre_norm=False
    ),
    "nanoGPT": nanogpt,
    "torchtitan": torchtitan,
    "Lightning's encoder": lambda: demo_transformer("encoder"),
    "Lightning's decoder": lambda: demo_transformer("decoder"),
    "Lightning's LSTM": demo_lstm,
}


def hook_by_hand(blocks, last):
    states = []
    for block in blocks:
        block.register_forward_pre_hook(lambda _, args: states.append(args[0]))
    last.register_forward_hook(
        lambda _, args, output: states.append(output[0] if isinstance(output, tuple) else output)
    )
    return states


class AddsTheTerm(L.Callback):
    def __init__(self, states):
        self.states = states

    def on_before_backward(self, trainer, module, loss):
        loss += 0.1 * SoftEntropyLoss()(self.states[-1], step=trainer.global_step)


@pytest.mark.parametrize("name", BUILDS)
def test_values_weights_and_gradients(name, monkeypatch):
    for demo in (LightningLSTM, LightningTransformer):
        monkeypatch.setattr(demo, "prepare_data", lambda _: None)
    module, data, ids, parts, *options = BUILDS[name]()
    options = options[0] if options else {}
    loader = DataLoader(data, 4)

    def fit(*callbacks, by_hand=False):
        twin = copy.deepcopy(module)
        callbacks = [AddsTheTerm(hook_by_hand(*parts(twin)))] if by_hand else callbacks
        torch.manual_seed(0)
        trainer(*callbacks, max_steps=2).fit(twin, loader, loader if isinstance(twin, Wrapped) else None)
        return twin.state_dict()

    monitor = StructureMonitor(None if isinstance(module, Wrapped) else loader, points=POINTS, **options)
    torch.testing.assert_close(fit(monitor), fit(), atol=0, rtol=0)
    both = fit(StructureMonitor(**options), EntropyRegularizer(**options))
    torch.testing.assert_close(both, fit(by_hand=True), atol=1e-5, rtol=1e-5)

    twin = copy.deepcopy(module).eval()
    twin.log = lambda *args, **kwargs: None
    states = hook_by_hand(*parts(twin))
    for batch in loader:
        twin.hidden = None  # a recurrent model reads each batch from the state that training left it in
        twin.training_step(batch, 0)
    depth = len(states) // len(loader)
    wanted = zoo.expected([torch.cat(states[layer::depth]) for layer in range(depth)], ids)
    for got, values in zip(monitor.first.layers, wanted, strict=True):
        assert_values(got, values, 2e-5)
