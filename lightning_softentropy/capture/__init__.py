"""Observe the user's own call of a model, and leave no trace. The monitor and the regulariser share this."""
