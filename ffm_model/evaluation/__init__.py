"""Feature effects, field importance and the training report."""
