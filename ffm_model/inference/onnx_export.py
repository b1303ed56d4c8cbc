"""Writes a model as ONNX, after verifying its scores against `Predictor`. It needs the extra."""

import logging
import os
import shutil
import tempfile

import numpy as np
import onnxruntime
import pyarrow as pa

from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import MODEL_TABLES_DIR
from ffm_model.decoding.decode import decode_block
from ffm_model.decoding.frames import read_frame
from ffm_model.export.onnx.model import EXTERNAL_DATA_SUFFIX, check_exportable, write_onnx
from ffm_model.export.onnx.sample import generate_rows
from ffm_model.inference.predictor import Predictor
from ffm_model.storage import files
from ffm_model.storage.tables import read_table

TOLERANCE = 1e-5
_SAMPLE_ROW_COUNT = 500

_log = logging.getLogger(__name__)


def export_onnx(predictor: Predictor, path: str) -> None:
    """Writes `path` and, for a large model, `path + ".data"`. Raises before either is changed."""
    model = predictor.model
    check_exportable(predictor.schema, model.info.settings)
    tables_directory = files.join(model.local_copy.path, MODEL_TABLES_DIR)
    tables = {table: read_table(tables_directory, table) for table in predictor.schema.tables}
    sample = generate_rows(model.features, tables, _SAMPLE_ROW_COUNT)
    with files.report_errors(f"write {path}"), tempfile.TemporaryDirectory() as directory:
        local_path = os.path.join(directory, os.path.basename(path))
        write_onnx(model, predictor.stored_weights, tables, local_path)
        difference = _verify_scores(predictor, local_path, sample)
        _publish(local_path, path)
    _log.info(
        "Verified the ONNX model on %d rows. Its scores differ from predict's by at most %.1g.",
        len(sample),
        difference,
    )


def _verify_scores(predictor: Predictor, path: str, rows: pa.Table) -> float:
    """Returns the largest difference in the scores of `rows`, or raises if it is too large."""
    expected = _compute_expected_scores(predictor, rows)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {
        name: rows[column].to_numpy() for column, name in predictor.schema.input_names.items()
    }
    [actual] = session.run([predictor.output], inputs)
    tolerance = TOLERANCE * predictor.model.task.get_error_scale(expected)
    # The relative tolerance allows for the rounding of the output itself.
    rounding = 2 * np.finfo(actual.dtype).eps
    is_close = np.isclose(actual, expected, rounding, tolerance, equal_nan=True)
    if not is_close.all():
        index = int(np.argmin(is_close))
        raise FfmError(
            f"The ONNX model failed verification, and was not written. On {(~is_close).sum()} of "
            f"{len(rows)} sample rows it differs from predict, for example with {actual[index]} "
            f"instead of {expected[index]} for {rows.slice(index, 1).to_pylist()[0]!r:.1000}."
        )
    return float(np.nanmax(np.abs(actual - expected)))


def _compute_expected_scores(predictor: Predictor, rows: pa.Table) -> np.ndarray:
    """As `predict`, with NaN for a rejected row, and without its warnings about unseen tokens."""
    options = predictor.decode_options
    chunks = [
        predictor.score_block(decode_block(raw, options))[predictor.output]
        for raw in read_frame(rows, options.selection, options.decimal)
    ]
    return pa.concat_arrays(chunks).to_numpy(zero_copy_only=False)


def _publish(local_path: str, path: str) -> None:
    """Moves the files so that `path` never refers to another export's external data."""
    files.make_directory(os.path.dirname(path))
    data_path = path + EXTERNAL_DATA_SUFFIX
    if os.path.exists(local_path + EXTERNAL_DATA_SUFFIX):
        with files.stage_file(data_path) as staging_path:
            shutil.move(local_path + EXTERNAL_DATA_SUFFIX, staging_path)
            files.remove(path)
    with files.stage_file(path) as staging_path:
        shutil.move(local_path, staging_path)
