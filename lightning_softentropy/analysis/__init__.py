"""One measurement of a model on a probe, and its Report."""
