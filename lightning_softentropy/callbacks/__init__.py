"""The monitor and the regulariser, for Lightning and for the Trainer of transformers."""
