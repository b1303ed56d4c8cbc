"""Prediction tasks. Each is one class here, and one entry in `TASKS` in the registry."""
