"""Use the installed package from an empty folder: train with the monitor, then run each command on the results."""

import subprocess
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import lightning_softentropy

WORDS = [f"w{number}" for number in range(16)]
RUNS = ["a/0", "a/1", "b/0", "b/1"]  # recipe/seed


class LanguageModel(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        config = GPT2Config(vocab_size=len(WORDS), n_positions=32, n_embd=32, n_layer=1, n_head=2)
        self.model = GPT2LMHeadModel(config)

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, labels=ids).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(run: str, text: torch.Tensor) -> None:
    """Write the monitor's logs to runs/<run>, and the model to models/<run>."""
    module, loader = LanguageModel(), DataLoader(text, batch_size=16)
    monitor = lightning_softentropy.StructureMonitor(probe=loader)
    logger = TensorBoardLogger("runs", run)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_steps=8, logger=logger, callbacks=[monitor], **quiet)
    trainer.fit(module, loader)
    assert 0 < trainer.callback_metrics["structure/entropy"] < 1

    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(f"models/{run}")
    module.model.save_pretrained(f"models/{run}")


def softentropy(arguments: str, writes: str) -> None:
    subprocess.run(["softentropy", *arguments.split()], check=True, timeout=300)
    assert len(Path(writes).read_text().splitlines()) > 1


def main() -> None:
    assert Path(lightning_softentropy.__file__).is_relative_to(sys.prefix)
    torch.manual_seed(0)
    text = torch.randint(len(WORDS), (64, 32))
    for run in RUNS:
        train(run, text)
    folders = [f"models/{run}" for run in RUNS]
    Path("text.txt").write_text("\n".join(" ".join(WORDS[token] for token in row) for row in text))
    Path("scores.csv").write_text("model,task\n" + "".join(f"{name},{score}\n" for score, name in enumerate(folders)))

    softentropy(f"analyze {' '.join(folders)} --data text.txt --out results", writes="results/summary.csv")
    softentropy("curves runs/a --out curves", writes="curves/curves.csv")
    softentropy("compare runs/a runs/b --out comparison", writes="comparison/differences.csv")
    softentropy("correlate results scores.csv --out correlations", writes="correlations/correlations.csv")


if __name__ == "__main__":
    main()
