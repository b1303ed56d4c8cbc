"""A generated click log, and `ffm demo`, which trains on it."""
