"""The one measuring path: from a model and batches to a Report."""
