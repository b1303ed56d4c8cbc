"""Finds vocabularies and bins, and builds the transform graph that applies them."""
