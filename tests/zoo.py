"""Tiny models, data and LightningModules."""

import lightning as L
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from lightning_softentropy import functional as F
from lightning_softentropy.capture.batches import Batch
from lightning_softentropy.capture.runtime import Runtime, Step
from tests.reference import zipf

VOCABULARY, WIDTH, PAD, MASK = 60, 32, 0, 1
POINTS = F.sample_points(WIDTH, seed=5)
SIZES = {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "decoder_start_token_id"], 2),
    **dict.fromkeys(["hidden_size", "embedding_size", "word_embed_proj_dim", "attention_hidden_size"], WIDTH),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "num_decoder_layers"], 3),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "d_ff", "ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size", "d_inner"], 48),
    **dict.fromkeys(["head_dim", "d_kv", "d_head"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    "num_experts_per_tok": 2,
    "rotary_dim": 8,
}


def tiny(kind="gpt2", auto=transformers.AutoModelForCausalLM, **overrides):
    """Build any transformers architecture at a tiny size."""
    default = transformers.AutoConfig.for_model(kind)
    known = default.to_dict()
    names = {name: default.attribute_map.get(name, name) for name in SIZES}
    sizes = {names[name]: value for name, value in SIZES.items() if names[name] in known}
    if default.is_encoder_decoder:
        sizes["decoder_start_token_id"] = PAD
    return auto.from_config(type(default)(**sizes | overrides))


def bert(**overrides):
    return tiny("bert", transformers.AutoModelForMaskedLM, **overrides)


def text(rows=24, length=16, padded=True, seed=0):
    """Return one right-padded batch."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        mask = torch.arange(length) < torch.randint(6 if padded else length, length + 1, (rows, 1))
        return {"input_ids": (zipf((rows, length), VOCABULARY - 3) + 3) * mask, "attention_mask": mask.long()}


def examples(batch):
    return [{key: value[row] for key, value in batch.items()} for row in range(len(batch["input_ids"]))]


def loader(rows=24, batch_size=4, seed=0, **options):
    return DataLoader(examples(text(rows, seed=seed)), batch_size, **options)


def mask_randomly(batch, rate=0.3):
    ids = batch["input_ids"]
    chosen = (torch.rand(ids.shape) < rate) & (batch["attention_mask"] == 1)
    corrupted = torch.where(torch.rand(ids.shape) < 0.8, MASK, torch.randint(3, VOCABULARY, ids.shape))
    return {**batch, "input_ids": torch.where(chosen, corrupted, ids), "labels": ids.masked_fill(~chosen, -100)}


def collate_masked(rows):
    return mask_randomly(torch.utils.data.default_collate(rows))


class Steps:
    """A language model's steps, for a LightningModule of either package."""

    def __init__(self, model=None, lr=1e-2):
        super().__init__()
        self.model = tiny() if model is None else model
        self.lr = lr

    def run(self, batch, **more):
        labels = batch.get("labels", batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100))
        return self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels, **more)

    def training_step(self, batch):
        return self.run(batch).loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.run(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class LM(Steps, L.LightningModule):
    pass


def trainer(*callbacks, package=L, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    defaults = {"accelerator": "cpu", "max_steps": 4, "num_sanity_val_steps": 0, "log_every_n_steps": 1, **quiet}
    return package.Trainer(callbacks=list(callbacks), **defaults | options)


class Recorder(L.pytorch.loggers.Logger):
    """A logger that keeps what it is given."""

    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        self.params = params

    def curve(self, tag="structure/entropy"):
        return [(step, values[tag]) for step, values in self.rows if tag in values]

    def steps(self, tag="structure/entropy"):
        return [step for step, _ in self.curve(tag)]


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"images": 0, "scalars": 0}).Reload()


def hooks(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def listen(regularizer, model, batch, step):
    """Have a regulariser capture the forward passes that follow, with no trainer."""
    regularizer.start(Runtime(model, next(model.parameters()).device), [])
    regularizer.penalty.observe([Step("step", step)], Batch.as_seen(batch, "training"))
    regularizer.penalty.begin(batch)


def expected(states, ids, mask=None, labels=None):
    """Return each layer's values from the pure functions, on ``POINTS``."""
    labels = F.ngram_labels(ids, mask) if labels is None else labels
    return [F.information_structure(state.detach(), labels, mask, points=POINTS) for state in states]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.mix(self.ln(x)).cumsum(1).tanh()


class NanoGPT(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(Block() for _ in range(3))
        parts = {"wte": nn.Embedding(VOCABULARY, WIDTH), "h": blocks, "ln_f": nn.LayerNorm(WIDTH)}
        self.transformer = nn.ModuleDict(parts)
        nn.init.normal_(self.transformer.ln_f.bias)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY)

    def states(self, idx):
        states = [self.transformer.wte(idx)]
        for block in self.transformer.h:
            states.append(block(states[-1]))
        return [*states[:-1], self.transformer.ln_f(states[-1])]

    def forward(self, idx, targets=None):
        logits = self.lm_head(self.states(idx)[-1])
        return logits, None if targets is None else nn.functional.cross_entropy(logits.mT, targets)


class Encoder(nn.Module):
    """nn.TransformerEncoder in either order, reading ids in either order."""

    def __init__(self, batch_first, transpose=False):
        super().__init__()
        self.transpose = transpose
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=PAD)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 48, dropout=0.0, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)

    def forward(self, src, src_key_padding_mask=None):
        return self.encoder(self.embed(src.T if self.transpose else src), src_key_padding_mask=src_key_padding_mask)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.both = nn.Transformer(WIDTH, 2, 2, 2, 48, dropout=0.0, batch_first=True)

    def forward(self, src, tgt):
        return self.both(self.embed(src), self.embed(tgt), tgt_key_padding_mask=tgt == PAD)
