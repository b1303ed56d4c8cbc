"""The CPU kernel: the model's twin in Numba, which scores and trains one row at a time."""
