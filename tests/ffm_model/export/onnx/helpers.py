"""Runs the nodes that a function adds to a graph in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

from ffm_model.export.onnx.graph import Graph
from ffm_model.export.onnx.model import save_graph


def compile_graph(directory, build, **dtypes):
    """Returns a function of [batch] lists, given `build` of tensors that have the `dtypes`."""
    graph = Graph()
    inputs = {name: graph.add_input(name, dtype) for name, dtype in dtypes.items()}
    graph.add_output("output", build(**inputs))
    path = str(directory / "model.onnx")
    save_graph(graph, path, {})
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)

    def run_graph(**columns):
        arrays = {name: np.array(columns[name], dtype) for name, dtype in dtypes.items()}
        return session.run(None, arrays)[0]

    return run_graph


def score_onnx(session, schema, rows):
    """Scores dicts by column name, in which None or "" is a missing value."""
    inputs = {}
    for column, name in schema.input_names.items():
        texts = ["" if row[column] is None else str(row[column]) for row in rows]
        if column in schema.numeric_columns:
            inputs[name] = np.array([float(text or "nan") for text in texts])
        else:
            inputs[name] = np.array(texts, object)
    return session.run(None, inputs)[0]
