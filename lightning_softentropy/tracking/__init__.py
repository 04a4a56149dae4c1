"""A run over time, free of any trainer."""
