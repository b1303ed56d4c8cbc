"""The suites for scheduled retraining: a simulation of daily runs, and the time of one."""
