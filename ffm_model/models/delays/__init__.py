"""Delayed labels: when the rows were observed, how late conversions arrive, and the correction."""
