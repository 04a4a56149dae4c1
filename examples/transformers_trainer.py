"""Both callbacks in the Trainer of transformers. About 20 s on 2 cores.

python examples/transformers_trainer.py [STEPS]
"""

import sys

import corpus
import recipe
from transformers import DataCollatorForLanguageModeling, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from lightning_softentropy import EntropyRegularizer, StructureMonitor
from lightning_softentropy.callbacks.huggingface import attach


def main(steps: int = 300) -> None:
    train, validation = corpus.load_text(None)
    tokenizer = corpus.train_tokenizer(train, vocab_size=1024, block_size=64)
    config = GPT2Config(vocab_size=1024, n_embd=64, n_layer=2, n_head=4, bos_token_id=None, eos_token_id=None)
    trainer = Trainer(
        GPT2LMHeadModel(config),
        TrainingArguments(
            "runs/trainer", max_steps=steps, learning_rate=3e-3, logging_steps=50, report_to="tensorboard"
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=corpus.to_blocks(train, tokenizer),
        eval_dataset=corpus.to_blocks(validation, tokenizer),
    )

    monitor = StructureMonitor(every_n_train_steps=100)
    attach(trainer, monitor, EntropyRegularizer())
    trainer.train()
    print(f"share/token: {monitor.first.summary['share/token']:.3f} -> {monitor.last.summary['share/token']:.3f}")
    recipe.print_findings(monitor)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
