"""File systems, locks, run directories, records, checkpoints and model versions."""
