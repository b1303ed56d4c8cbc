"""Benchmarks of ffm against peer libraries. See docs/performance.md."""
