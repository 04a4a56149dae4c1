"""Both callbacks on a model written in plain torch, with (x, y) batches and no layer hints. About 20 s on 2 cores.

python examples/plain_torch.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_softentropy import EntropyRegularizer, StructureMonitor

WIDTH, LENGTH = 64, 64


class ByteModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return self.head(self.blocks(self.tokens(x) + self.places.weight[: x.shape[1]], causal))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        return nn.functional.cross_entropy(self(x).mT, y)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main(steps: int = 300) -> None:
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    rows = text.unfold(0, LENGTH + 1, LENGTH)
    batches = DataLoader(TensorDataset(rows[:, :-1], rows[:, 1:]), 16, shuffle=True)

    monitor = StructureMonitor(batches, every_n_train_steps=100)
    trainer = L.Trainer(max_steps=steps, devices=1, callbacks=[monitor, EntropyRegularizer()], default_root_dir="runs")
    trainer.fit(ByteModel(), batches)
    print(f"share/bigram: {monitor.first.summary['share/bigram']:.3f} -> {monitor.last.summary['share/bigram']:.3f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
