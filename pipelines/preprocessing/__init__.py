"""Turns raw rows into a run's records."""
