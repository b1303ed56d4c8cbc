"""Runs Beam jobs: runner options, packaging for workers, scratch files and monitoring."""
