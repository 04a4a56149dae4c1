"""The monitor and the regulariser in a Fabric loop, on any number of processes. About 20 s on 2 cores.

python examples/fabric_loop.py [STEPS [DEVICES]]
"""

import sys
from itertools import cycle, islice

import corpus
import lightning as L
import recipe
import torch
from lightning.fabric.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_softentropy import EntropyRegularizer, StructureMonitor


def main(steps: int = 300, devices: int = 1) -> None:
    fabric = L.Fabric(devices=devices, loggers=TensorBoardLogger("runs", "fabric"))
    fabric.launch()
    train, validation = corpus.load_text(None)
    tokenizer = corpus.train_tokenizer(train, vocab_size=1024, block_size=64)
    batches = fabric.setup_dataloaders(DataLoader(corpus.to_blocks(train, tokenizer), 8, shuffle=True))
    probe = DataLoader(corpus.to_blocks(validation, tokenizer), 64)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=1024, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 3e-3))

    monitor, regularizer = StructureMonitor(probe, every_n_train_steps=100), EntropyRegularizer()
    monitor.attach(model, optimizer, fabric.loggers)
    regularizer.attach(model, optimizer)
    for batch in islice(cycle(batches), steps):
        loss = model(**batch, labels=batch["input_ids"]).loss
        fabric.backward(loss + regularizer.loss())
        optimizer.step()
        optimizer.zero_grad()
    monitor.close()

    if fabric.is_global_zero:
        print(f"share/token: {monitor.first.summary['share/token']:.3f} -> {monitor.last.summary['share/token']:.3f}")
        recipe.print_findings(monitor)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
