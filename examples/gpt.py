"""Pretrain a GPT-2 from scratch, and watch the structure of its representations form.

    python examples/gpt.py  # 0.9M parameters, offline, about 3 minutes on 2 CPU cores
    python examples/gpt.py --regularize 0.1 --out runs/gpt-spread  # the same, with the entropy regulariser
    python examples/gpt.py --data Salesforce/wikitext:wikitext-103-raw-v1 --steps 20000 --lr 6e-4 \\
        --layers 12 --width 768 --heads 12 --vocab-size 32768 --block-size 1024 --dropout 0.1 \\
        --devices 8 --precision bf16-mixed --workers 2 --monitor-every 500  # base size
"""

import argparse
from pathlib import Path

import corpus
import lightning as L
import recipe
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_softentropy import EntropyRegularizer, StructureMonitor

parser = recipe.make_parser(__doc__, out="runs/gpt", lr=2e-3)


class GPT(L.LightningModule):
    """An ordinary LightningModule: it knows nothing of the monitor or the regulariser."""

    def __init__(self, config: dict, lr: float, steps: int) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # with the config, a checkpoint is enough to rebuild the model
        self.model = GPT2LMHeadModel(GPT2Config.from_dict(config))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        ids = batch["input_ids"]  # (batch, time)
        logits = self.model(input_ids=ids).logits  # (batch, time, vocabulary)
        targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)  # the last position has no next token
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self(batch)
        self.log("loss/train", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("loss/validation", self(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> dict:
        return recipe.adamw(self.model, self.hparams.lr, self.hparams.steps)


def make_module(args: argparse.Namespace, vocab_size: int) -> GPT:
    config = GPT2Config(
        architectures=["GPT2LMHeadModel"],
        vocab_size=vocab_size,
        n_positions=args.block_size,
        n_layer=args.layers,
        n_embd=args.width,
        n_head=args.heads,
        embd_pdrop=args.dropout,
        attn_pdrop=args.dropout,
        resid_pdrop=args.dropout,
        activation_function="gelu",
        bos_token_id=None,
        eos_token_id=None,
        use_cache=False,
    )
    return GPT(config.to_dict(), args.lr, args.steps)


def make_data(args: argparse.Namespace) -> tuple:
    train_text, validation_text = corpus.load_text(args.data, args.text_column)
    tokenizer = corpus.train_tokenizer(train_text, args.vocab_size, args.block_size)
    train = DataLoader(corpus.to_blocks(train_text, tokenizer), args.batch_size, shuffle=True, num_workers=args.workers)
    validation = DataLoader(corpus.to_blocks(validation_text, tokenizer), args.batch_size)
    return tokenizer, train, validation


def main(argv: list[str] | None = None) -> None:
    args = recipe.parse(parser, argv)
    L.seed_everything(args.seed, workers=True)
    tokenizer, train, validation = make_data(args)
    module = make_module(args, len(tokenizer))

    monitor = StructureMonitor(every_n_train_steps=args.monitor_every)
    regularizers = [EntropyRegularizer(args.regularize)] if args.regularize else []
    trainer = recipe.make_trainer(args, callbacks=[monitor, *regularizers])
    if trainer.is_global_zero:
        tokenizer.save_pretrained(Path(trainer.logger.log_dir, "tokenizer"))
    trainer.fit(module, train, validation)
    trainer.save_checkpoint(Path(trainer.checkpoint_callback.dirpath, f"step={trainer.global_step:06d}.ckpt"))

    loss = trainer.validate(module, validation, verbose=False)[0]["loss/validation"]
    if trainer.is_global_zero:
        unigram = corpus.unigram_entropy(validation.dataset[:]["input_ids"])
        recipe.print_results(monitor, loss, unigram, args.out)


if __name__ == "__main__":
    main()
