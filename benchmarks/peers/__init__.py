"""The peer libraries that the benchmarks compare ffm with."""
