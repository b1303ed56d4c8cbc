"""Checks that an exported model scores raw rows as the trainer scores their records."""

import math

import numpy as np

from ffm_model.config.errors import FfmError, MachineError
from ffm_model.config.manifest import GATE, MODEL_ONNX_FILE, RECORDS_DIR
from ffm_model.decoding.block import Block
from ffm_model.inference.predictor import Predictor
from ffm_model.models.score import RowMajorBatch
from ffm_model.storage import files
from ffm_model.storage.records import read_manifest
from ffm_model.training.data_loader import RecordSet
from pipelines.retraining.builder import Candidate
from pipelines.retraining.scores import ScoredSample
from pipelines.scoring.export import write_verified_onnx

_MAX_FIELD_PAIRS = 500_000
_MIN_ROWS = 10
_SIGNATURE_ROWS = 100
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 1e-2


def find_export_mismatch(
    candidate: Candidate, predictor: Predictor, gate_scores: ScoredSample
) -> str | None:
    """Describes how the `gate_scores` of a candidate's export differ from the trainer's, if so."""
    family = predictor.model.family
    task = predictor.model.task
    manifest = read_manifest(candidate.directory)
    field_count = len(manifest.field_sizes)
    records_directory = files.join(candidate.directory, RECORDS_DIR)
    first_shard = manifest.splits[GATE].shards[:1]
    rows = next(RecordSet(records_directory, first_shard, field_count, threads=1).scan())
    row_count = min(rows.num_rows, max(_MIN_ROWS, _MAX_FIELD_PAIRS // field_count**2))
    rows = rows.take(np.arange(row_count))

    # Gathering first keeps the whole table from being copied into TensorFlow.
    weights = dict(candidate.result.weights)
    for name, parameter in family.parameters.items():
        if parameter.per_feature:
            weights[name] = weights[name][rows.ids]
    logits = np.asarray(family.score(weights, RowMajorBatch.from_rows(rows)), np.float64)
    expected = np.asarray(task.link(logits + math.log(manifest.data_schema.negative_rate)))

    actual = gate_scores.predictions[:row_count]
    difference = _find_excess_difference(predictor, actual, expected)
    if difference is None:
        return None
    return f"the exported model's scores differ from the trainer's by {difference:.2g}"


def find_signature_mismatch(predictor: Predictor, block: Block) -> str | None:
    """Describes how the default signature's scores of some rows differ from `predict`'s, if so."""
    block = block.take(np.arange(min(len(block), _SIGNATURE_ROWS)))
    model = predictor.model
    expected = model.task.compute_outputs(predictor.score(predictor.encode(block)))
    outputs = model.call("serving_default", block.to_signature_inputs(predictor.schema))
    difference = _find_excess_difference(predictor, outputs[predictor.output], expected)
    if difference is None:
        return None
    return f"the exported signature's scores differ from the kernel's by {difference:.2g}"


def _find_excess_difference(
    predictor: Predictor, actual: np.ndarray, expected: np.ndarray
) -> float | None:
    """Returns the largest difference between scores, unless all are within the tolerance."""
    model = predictor.model
    differences = np.abs(actual - expected)
    tolerance = _HALF_PRECISION_TOLERANCE if model.family.settings.half else _TOLERANCE
    if np.all(differences <= tolerance * model.task.get_error_scale(expected)):
        return None
    return float(differences.max())


def add_onnx_export(predictor: Predictor) -> str | None:
    """Writes a model's ONNX form into its directory, or describes why that cannot be done."""
    try:
        write_verified_onnx(predictor, files.join(predictor.model.directory, MODEL_ONNX_FILE))
    except MachineError:
        raise
    except FfmError as error:
        return f"`onnx` is set, and that export failed. {str(error).removesuffix('.')}"
    return None
