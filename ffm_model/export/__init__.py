"""Builds and loads the SavedModel."""
