"""`analyze` and the loss in a loop of one's own, on any number of processes. About 20 s on 2 cores.

python examples/fabric_loop.py [STEPS [DEVICES]]
"""

import sys
from itertools import cycle

import corpus
import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from lightning_softentropy import SoftEntropyLoss, analyze


def main(steps: int = 300, devices: int = 1) -> None:
    fabric = L.Fabric(devices=devices)
    fabric.launch()
    train, validation = corpus.load_text(None)
    tokenizer = corpus.train_tokenizer(train, vocab_size=1024, block_size=64)
    batches = fabric.setup_dataloaders(DataLoader(corpus.to_blocks(train, tokenizer), 8, shuffle=True))
    probe = DataLoader(corpus.to_blocks(validation, tokenizer), 64)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=1024, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0))
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 3e-3))
    spread = SoftEntropyLoss()  # of all processes' batches together

    for step, batch in zip(range(1, steps + 1), cycle(batches)):
        output = model(**batch, labels=batch["input_ids"], output_hidden_states=True)
        fabric.backward(output.loss + 0.1 * spread(output.hidden_states[-1], step=step))
        optimizer.step()
        optimizer.zero_grad()
        if step % 100 == 0 or step == steps:
            summary = analyze(model, probe, num_tokens=16384, fabric=fabric).summary
            fabric.print(f"step {step}: loss {output.loss:.2f}, share/token {summary['share/token']:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
