"""The monitor in a plain torch loop, with no hint about the model or its batches. About 20 s on 2 cores.

python examples/plain_torch.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import recipe
import torch
from torch import nn

from lightning_softentropy import StructureMonitor

WIDTH, LENGTH = 64, 64


class ByteModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LENGTH, WIDTH)
        block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return self.head(self.blocks(self.tokens(x) + self.places.weight[: x.shape[1]], causal))


def main(steps: int = 300) -> None:
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    rows = text.unfold(0, LENGTH + 1, LENGTH)
    model = ByteModel()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    monitor = StructureMonitor(every_n_train_steps=50, num_tokens=8192)  # its probe is made of the first batches
    monitor.attach(model, optimizer, "runs/plain")
    for _ in range(steps):
        batch = rows[torch.randint(len(rows), (32,))]
        nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    monitor.close()

    print(f"share/bigram: {monitor.first.summary['share/bigram']:.3f} -> {monitor.last.summary['share/bigram']:.3f}")
    recipe.print_findings(monitor)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
