"""Builds a model's ONNX graph from standard operators. It needs the `onnx` extra."""
