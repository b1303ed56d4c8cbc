"""Model families, tasks and metrics."""
