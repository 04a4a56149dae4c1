"""Pretrain a BERT from scratch, and watch the structure of its representations form.

    python examples/bert.py  # 0.9M parameters, offline, about 3 minutes on 2 CPU cores
    python examples/bert.py --regularize 0.1 --out runs/bert-spread  # the same, with the entropy regulariser
    python examples/bert.py --data Salesforce/wikitext:wikitext-103-raw-v1 --steps 50000 --lr 2e-4 \\
        --layers 12 --width 768 --heads 12 --vocab-size 32768 --block-size 128 --dropout 0.1 --mask-rate 0.15 \\
        --devices 8 --precision bf16-mixed --workers 2 --monitor-every 500  # base size

A new BERT ignores context for thousands of steps, until it finds out which positions are neighbours. Short sequences,
a high mask rate, sinusoids as the first position embeddings and a larger initial scale cut that to a few hundred.
"""

import argparse
from functools import partial
from pathlib import Path

import corpus
import lightning as L
import recipe
import torch
from torch.utils.data import DataLoader, default_collate
from transformers import BertConfig, BertForMaskedLM, PreTrainedTokenizerFast

from lightning_softentropy import EntropyRegularizer, StructureMonitor

parser = recipe.make_parser(__doc__, out="runs/bert", steps=2500, block_size=16, batch_size=64)
parser.add_argument("--mask-rate", type=float, default=0.25, help="share of tokens to predict in training (0.25)")


class BERT(L.LightningModule):
    """An ordinary LightningModule: it knows nothing of the monitor or the regulariser."""

    def __init__(self, config: dict, lr: float, steps: int) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # with the config, a checkpoint is enough to rebuild the model
        self.model = BertForMaskedLM(BertConfig.from_dict(config))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        hidden = self.model.bert(input_ids=batch["input_ids"]).last_hidden_state  # (batch, time, width)
        chosen = batch["labels"] != -100
        logits = self.model.cls(hidden[chosen])  # (chosen, vocabulary): the head skips the other positions
        return torch.nn.functional.cross_entropy(logits, batch["labels"][chosen], reduction="sum") / max(len(logits), 1)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self(batch)
        self.log("loss/train", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("loss/validation", self(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> dict:
        return recipe.adamw(self.model, self.hparams.lr, self.hparams.steps)


def make_module(args: argparse.Namespace, vocab_size: int) -> BERT:
    scale = (2 * args.width) ** -0.5  # close to BERT's own 0.02 at base size
    config = BertConfig(
        architectures=["BertForMaskedLM"],
        vocab_size=vocab_size,
        max_position_embeddings=args.block_size,
        num_hidden_layers=args.layers,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_attention_heads=args.heads,
        hidden_dropout_prob=args.dropout,
        attention_probs_dropout_prob=args.dropout,
        initializer_range=scale,
    )
    module = BERT(config.to_dict(), args.lr, args.steps)
    angles = torch.arange(args.block_size)[:, None] * args.block_size ** -torch.linspace(0, 1, args.width // 2)
    sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)  # (time, width)
    with torch.no_grad():
        module.model.bert.embeddings.position_embeddings.weight.copy_(sinusoids * 2**0.5 * scale)
    return module


def mask(rows: list[dict], tokenizer: PreTrainedTokenizerFast, rate: float, training: bool) -> dict[str, torch.Tensor]:
    """Choose the tokens to predict. In training 80% of them become [MASK], 10% a random token and 10% stay.

    Validation hides them all, and the same ones every time: only context can bring its loss below the unigram entropy.
    """
    ids = default_collate(rows)["input_ids"]
    generator = None if training else torch.Generator().manual_seed(int(ids.sum()))
    draw = torch.rand(ids.shape, generator=generator) / rate
    draw[:, [0, -1]] = 1  # never [CLS] or [SEP]
    chosen = draw < 1
    inputs = ids.masked_fill(chosen, tokenizer.mask_token_id)
    if training:
        inputs = torch.where(draw > 0.8, torch.randint_like(ids, len(corpus.SPECIAL_TOKENS), len(tokenizer)), inputs)
        inputs = torch.where(draw > 0.9, ids, inputs)
    return {"input_ids": inputs, "labels": ids.masked_fill(~chosen, -100)}


def make_data(args: argparse.Namespace) -> tuple:
    train_text, validation_text = corpus.load_text(args.data, args.text_column)
    tokenizer = corpus.train_tokenizer(train_text, args.vocab_size, args.block_size, template="[CLS] $A [SEP]")
    train = DataLoader(
        corpus.to_blocks(train_text, tokenizer),
        args.batch_size,
        shuffle=True,
        num_workers=args.workers,
        collate_fn=partial(mask, tokenizer=tokenizer, rate=args.mask_rate, training=True),
    )
    validation = DataLoader(
        corpus.to_blocks(validation_text, tokenizer),
        args.batch_size,
        collate_fn=partial(mask, tokenizer=tokenizer, rate=0.15, training=False),
    )
    return tokenizer, train, validation


def main(argv: list[str] | None = None) -> None:
    args = recipe.parse(parser, argv)
    L.seed_everything(args.seed, workers=True)
    tokenizer, train, validation = make_data(args)
    module = make_module(args, len(tokenizer))

    monitor = StructureMonitor(every_n_train_steps=args.monitor_every)  # it measures the text unmasked
    regularizers = [EntropyRegularizer(args.regularize)] if args.regularize else []
    trainer = recipe.make_trainer(args, callbacks=[monitor, *regularizers])
    if trainer.is_global_zero:
        tokenizer.save_pretrained(Path(trainer.logger.log_dir, "tokenizer"))
    trainer.fit(module, train, validation)
    trainer.save_checkpoint(Path(trainer.checkpoint_callback.dirpath, f"step={trainer.global_step:06d}.ckpt"))

    loss = trainer.validate(module, validation, verbose=False)[0]["loss/validation"]
    if trainer.is_global_zero:
        unigram = corpus.unigram_entropy(validation.dataset[:]["input_ids"][:, 1:-1])
        recipe.print_results(monitor, loss, unigram, args.out)


if __name__ == "__main__":
    main()
