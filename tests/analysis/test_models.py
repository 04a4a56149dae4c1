import copy
import io

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from lightning_softentropy import analyze
from tests import zoo
from tests.reference import assert_values
from tests.zoo import POINTS, expected, text, tiny

ENCODERS = [
    "bert",
    "roberta",
    "distilbert",
    "albert",
    "modernbert",
    "electra",
    "deberta-v2",
    "mpnet",
    "fnet",
    "xlm",
    "convbert",
]
DECODERS = ["gpt2", "gpt_neox", "llama", "opt", "bloom", "falcon", "gemma2", "phi", "mixtral", "qwen2_moe", "olmoe"]


def assert_layers(report, wanted):
    assert len(report.layers) == len(wanted)
    for got, values in zip(report.layers, wanted, strict=True):
        assert_values(got, values, 2e-5)


def own_states(model, **batch):
    return copy.deepcopy(model).eval()(**batch, output_hidden_states=True)


@pytest.mark.parametrize("kind", ENCODERS + DECODERS)
def test_layers_are_the_models_own_hidden_states(kind):
    model = tiny(kind, AutoModelForMaskedLM if kind in ENCODERS else AutoModelForCausalLM)
    batch = text()
    if kind == "fnet":  # it takes no mask
        batch = {"input_ids": text(padded=False)["input_ids"]}
    states = list(own_states(model, **batch).hidden_states)
    if kind == "modernbert":  # transformers 4 lists its last state before the final norm
        states[-1] = own_states(model.base_model, **batch).last_hidden_state
    wanted = expected(states, batch["input_ids"], batch.get("attention_mask"))
    report = analyze(model, [batch], points=POINTS)
    assert_layers(report, wanted)
    assert report.summary["entropy"] == pytest.approx(
        sum(layer["entropy"].item() for layer in wanted[1:]) / 3, abs=1e-5
    )
    assert not zoo.hooks(model) and model.training
    torch.save(model, io.BytesIO())


@pytest.mark.parametrize("kind", ["mamba", "rwkv"])
def test_models_without_attention(kind):
    model, ids = tiny(kind), text(padded=False)["input_ids"]
    states = own_states(model, input_ids=ids, use_cache=False).hidden_states
    # These list every block's output and then the final norm's; layer 0 is the embeddings here too.
    wanted = expected([model.get_input_embeddings()(ids), *states[:2], states[-1]], ids)
    assert_layers(analyze(model, [ids], points=POINTS), wanted)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_encoder_by_default_and_decoder_on_request(kind):
    model, batch, target = tiny(kind, AutoModelForSeq2SeqLM), text(), text(length=12, seed=1)
    batch["labels"] = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
    output = own_states(model, **batch)
    wanted = expected(output.encoder_hidden_states, batch["input_ids"], batch["attention_mask"])
    assert_layers(analyze(model, [batch], points=POINTS), wanted)
    ids = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    wanted = expected(output.decoder_hidden_states, ids, target["attention_mask"])
    assert_layers(analyze(model, [batch], points=POINTS, decoder=True), wanted)


@pytest.mark.parametrize("method", ["lora", "lora on a bare backbone", "prompt", "prefix"])
def test_peft(method):
    lora = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", **lora),
        "lora on a bare backbone": peft.LoraConfig(**lora),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[method]
    model = peft.get_peft_model(tiny("llama", AutoModel if "bare" in method else AutoModelForCausalLM), config)
    batch = text()
    states = [state[:, -16:] for state in own_states(model, **batch).hidden_states]
    assert_layers(analyze(model, [batch], points=POINTS), expected(states, *batch.values()))


def test_nanogpt_with_pairs():
    model, ids = zoo.NanoGPT(), text(padded=False)["input_ids"]
    x, y = ids[:, :-1], ids[:, 1:]
    assert_layers(analyze(zoo.LM(model), [(x, y)], points=POINTS), expected(model.states(x), x))


@pytest.mark.parametrize("rows", [24, 16])
@pytest.mark.parametrize("order", ["batch first", "time first", "transposed inside"])
def test_torch_encoder_in_either_order(order, rows):
    batch = text(rows)
    twin = zoo.Encoder(batch_first=True)
    model = zoo.Encoder(order == "batch first", transpose=order == "transposed inside")
    model.load_state_dict(twin.state_dict())
    ids = batch["input_ids"]
    report = analyze(model, [ids.T if order == "time first" else ids], points=POINTS, num_tokens=10**6)
    assert_values(report.layers[-1], expected([twin(ids, ids == 0)], *batch.values())[0], 2e-5)


def test_vit_with_class_labels():
    config = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48, image_size=8, patch_size=4
    )
    model, classes = transformers.ViTForImageClassification(config), torch.arange(60) % 3
    images = torch.randn(3, 3, 8, 8)[classes] + torch.randn(60, 3, 8, 8)
    states = [*own_states(model, pixel_values=images).hidden_states[:-1], model.eval().vit(images).last_hidden_state]
    wanted = expected(states, None, labels={"class": classes[:, None].expand(60, 5)})
    for batch, source in [({"pixel_values": images, "labels": classes}, "labels"), ((images, classes), 1)]:
        report = analyze(model, [batch], labels={"class": source}, points=POINTS)
        assert_layers(report, [{k: v for k, v in layer.items() if "plugin" in k} for layer in wanted])
        assert report.summary["disentanglement/class"] > 0.03
    with pytest.raises(ValueError, match="need token ids"):
        analyze(model, [(images, classes)])


@pytest.mark.parametrize("build", [tiny, zoo.NanoGPT])
def test_several_models_are_listed(build):
    pair, ids = nn.ModuleDict({"teacher": build(), "student": build()}), text(padded=False)["input_ids"]
    with pytest.raises(ValueError, match=r"\['teacher', 'student'\]\. Pick one, as in submodule="):
        analyze(pair, [ids])
    assert analyze(pair, [ids], submodule="student").summary == analyze(pair["student"], [ids]).summary


def test_layers_by_index_name_and_pattern():
    model, batch = tiny(), text()
    full = analyze(model, [batch])
    calls = []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: calls.append(name))
    some = analyze(model, [batch] * 3, layers=[1, -4], num_tokens=full.num_positions * 3)
    assert some.layer_names == ["0", "1"] and calls.count("transformer.h.1") == 1 and "lm_head" not in calls
    assert_layers(analyze(model, [batch], layers=[-1, 1]), [full.layers[1], full.layers[3]])
    named = analyze(model, [batch], layers=["h.*", "ln_f"], points=POINTS)
    assert named.layer_names == [f"transformer.{name}" for name in ("h.0", "h.1", "h.2", "ln_f")]
    assert_layers(analyze(model, [batch], points=POINTS, layers=[1, 2, 3]), [named.layers[i] for i in (0, 1, 3)])


def test_forward_fn_runs_the_model_or_returns_its_states():
    model, batch = tiny(), text()
    wanted = analyze(model, [batch]).layers
    for forward_fn in (lambda m, b: m(**b).logits, lambda m, b: m(**b, output_hidden_states=True).hidden_states):
        assert analyze(model, [batch], forward_fn=forward_fn).layers == wanted
    assert not zoo.hooks(model)
    net = nn.Sequential(nn.Embedding(60, 32), nn.Tanh())
    report = analyze(net, [batch], forward_fn=lambda m, b: m(b["input_ids"]), points=POINTS)
    assert_layers(report, expected([net(batch["input_ids"])], *batch.values()))


def test_a_long_probe_leaves_dynamic_rope_as_it_was():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    model = tiny("llama", max_position_embeddings=8, rope_parameters=rope)
    before = model.model.rotary_emb.inv_freq.clone()
    analyze(model, [text()])
    assert torch.equal(model.model.rotary_emb.inv_freq, before) and model.model.rotary_emb.max_seq_len_cached == 8


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: nn.Linear(2, 2), {}, "No model found in Linear.*layers=.*forward_fn="),
        (tiny, {"layers": [4]}, r"no layer 4: the model's states are 0 \(the embeddings\) to 3"),
        (tiny, {"layers": ["blocks.*"]}, r"No layer found for 'blocks\.\*'.*transformer\.h\.0"),
        (tiny, {"layers": []}, "layers is empty"),
        (tiny, {"layers": ["wpe"]}, "one vector a position"),
        (tiny, {"submodule": "net"}, "children are"),
        (tiny, {"decoder": True}, "encoder-decoder"),
        (tiny, {"subspace_dim": 5}, "does not divide the width 32"),
        (tiny, {"labels": ["trigrams"]}, "Unknown label set 'trigrams'"),
        (tiny, {"labels": {"x": lambda b: b["input_ids"] / 2}}, "integers"),
        (tiny, {"labels": {"x": lambda b: b["input_ids"][:, 1:]}}, "one for each sequence"),
        (tiny, {"labels": ["40gram"]}, "labels no position"),
        (tiny, {"memory_budget": 100}, "Raise it to"),
        (lambda: tiny(n_positions=4), {}, "Could not run GPT2LMHeadModel"),
    ],
)
def test_mistakes_are_named(model, options, message):
    model = model()
    with pytest.raises((ValueError, TypeError), match=message):
        analyze(model, [text()], **options)
    assert not zoo.hooks(model) and model.training


@pytest.mark.parametrize("style", ["mixed blocks", "residual outside", "lists of parts"])
def test_less_usual_plain_models(style):
    class Other(zoo.Block):
        pass

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = nn.Embedding(60, 32), nn.LayerNorm(32)
            self.head = nn.Sequential(nn.Linear(32, 60))
            parts = [nn.ModuleList([zoo.Block(), Other()]) for _ in range(2)]
            self.layers = nn.ModuleList(parts if style == "lists of parts" else parts[0])

        def states(self, ids):
            states = [self.embed(ids)]
            for layer in self.layers:
                x = states[-1]
                for part in layer if style == "lists of parts" else [layer]:
                    x = part(x) if style == "mixed blocks" else x + part(x)
                states.append(x)
            return [*states[:-1], self.norm(states[-1])]

        def forward(self, ids):
            return self.head(self.states(ids)[-1])

    model, ids = Model(), text(padded=False)["input_ids"]
    assert_layers(analyze(model, [ids], points=POINTS), expected(model.states(ids), ids))


def test_a_plain_decoder_never_gets_the_sources_labels():
    model, source, target = zoo.Translator(), text()["input_ids"], text(seed=1)["input_ids"]
    wanted = expected([model(source, target)], target, target != 0)[0]
    batch = {"input_ids": source, "target": target}
    for data, options in [
        ((source, target), {"submodule": "both.decoder"}),
        (batch, {"submodule": "both.decoder", "forward_fn": lambda m, b: m(b.input_ids, b.target)}),
        (batch, {"forward_fn": lambda m, b: [m(b.input_ids, b.target)], "pad_token_id": 0}),
    ]:
        assert_values(analyze(model, [data], points=POINTS, **options).layers[-1], wanted, 2e-5)


def test_what_a_forward_pass_collects_is_put_back():
    model = zoo.NanoGPT()
    model.losses = [1.0]
    model.transformer.h[0].register_forward_hook(lambda *_: model.losses.append(2.0))
    analyze(model, [text()])
    assert model.losses == [1.0]
    model.late = nn.LazyLinear(3)
    with pytest.raises(ValueError, match="lazy parameters"):
        analyze(model, [text()])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # people's models still use it
@pytest.mark.parametrize("style", ["gate", "adapter", "value head", "norm of the last position", "speakers", "one-hot"])
def test_what_lies_around_the_blocks(style):
    class Model(zoo.NanoGPT):
        def __init__(self):
            super().__init__()
            self.side, self.speakers = nn.Linear(32, 32 if style == "adapter" else 1), nn.Embedding(500, 32)
            self.scripted = torch.jit.script(nn.GELU())

        def forward(self, ids, speakers, states=None):
            net, states = self.transformer, [] if states is None else states
            x = nn.functional.one_hot(ids, 60).float() @ net.wte.weight if style == "one-hot" else net.wte(ids)
            x = self.scripted(x + self.speakers(speakers) if style == "speakers" else x)
            for turn in range(2 if style in ("gate", "adapter") else 1):
                x = x + self.side(x) if turn else x
                for block in net.h:
                    states.append(x)
                    x = block(x)
            value = self.side(x) if style == "value head" else 0
            z = net.ln_f(x[:, -1:] if style.startswith("norm") else x)
            logits = self.lm_head(z)
            states.append(net.ln_f(x))
            return logits, value

    model, ids = Model(), text(padded=False)["input_ids"]
    model(ids, speakers := torch.randint(500, ids.shape), states := [])
    assert_layers(analyze(model, [(ids, speakers)], points=POINTS), expected(states, ids))


@pytest.mark.parametrize("form", ["additive", "inverted", "key_padding_mask", "x_mask", "lengths", "loss_mask"])
def test_a_plain_models_own_masks(form):
    ids, mask = text().values()
    name, value = {
        "additive": ("attention_mask", mask.float().log()),
        "inverted": ("attention_mask", mask == 0),
        "key_padding_mask": (form, mask == 1),
        "x_mask": (form, mask[:, None].float()),
        "lengths": (form, mask.sum(1)),
        "loss_mask": (form, torch.arange(16).expand(24, 16) > 7),
    }[form]

    class Model(zoo.NanoGPT):
        def forward(self, ids, **masks):
            return super().forward(ids)

    report = analyze(Model(), [ids], forward_fn=lambda model, batch: model(batch, **{name: value[: len(batch)]}))
    assert report.num_positions == (ids.numel() if form == "loss_mask" else mask.sum())


def test_xlnet_embeds_its_ids_time_first():
    model, batch = tiny("xlnet", AutoModel), text()
    assert_layers(
        analyze(model, [batch], points=POINTS), expected(own_states(model, **batch).hidden_states, *batch.values())
    )
