"""`ffm explain`: why a row got its score, or what the model has learned."""

import logging
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from ffm_model.config.errors import FfmError
from ffm_model.config.estimator import ModelLike, convert_input
from ffm_model.inference.predictor import Predictor
from ffm_model.storage.versions import find_model, read_model_info
from pipelines.readers.listing import Patterns, match_files
from pipelines.readers.read import ReadBlock
from pipelines.readers.sources.catalog import open_sources
from pipelines.readers.spill import InputData, spill_if_frame
from pipelines.scoring.sampling import read_blocks

_DEFAULT_ROW_COUNT = 20

_log = logging.getLogger(__name__)


def explain(
    model: ModelLike, input: InputData | None = None, rows: int | None = None
) -> dict[str, Any]:
    """Splits the logits of the first rows of `input` into bias, fields and pairs.

    Returns them under `rows`, each with its `terms` from the largest down, or with the `reason`
    that it cannot be scored. Without `input`, returns the strongest `field_pairs` and
    `feature_pairs` on a sample of the training rows.

    Args:
        model: A SavedModel, a run, a store or a fitted estimator.
        input: One or more paths, patterns or directories; or a frame.
        rows: The number of rows to explain (default: 20).

    Example:
        >>> explain("run", "new.csv", rows=1)["rows"][0]["terms"]
    """
    model_path = find_model(model)
    if input is None:
        if rows is not None:
            raise FfmError("--rows counts the rows of --input. Give that too, or leave it out.")
        return dict(read_model_info(model_path).metrics["strongest"])
    row_count = _DEFAULT_ROW_COUNT if rows is None else rows
    if row_count < 1:
        raise FfmError(f"--rows is {rows}. Make it 1 or more.")
    with spill_if_frame(convert_input(model, input), tempfile.gettempdir()) as patterns:
        return {"rows": _explain_files(model_path, patterns, row_count)}


def _explain_files(model_path: str, patterns: Patterns, row_count: int) -> list[dict[str, Any]]:
    predictor = Predictor(model_path)
    options = predictor.decode_options
    sources = open_sources(
        match_files(patterns), options.schema.input, options.selection, predictor.model.info.decimal
    )
    explanations: list[dict[str, Any]] = []
    for read in read_blocks(sources, options):
        for explanation in _explain_block(predictor, read):
            if len(explanations) == row_count:
                _log.info("These are the first %s rows; --rows gives more.", f"{row_count:,}")
                return explanations
            explanations.append(explanation)
    return explanations


def _explain_block(predictor: Predictor, read: ReadBlock) -> Iterator[dict[str, Any]]:
    errors = read.decoded.errors
    usable_indices = np.cumsum(errors.usable) - 1
    lines = read.raw.lines.tolist()
    for line, reason, index in zip(lines, errors.reasons, usable_indices, strict=True):
        location = {"file": read.path, "line": line}
        if reason:
            yield location | {"reason": reason}
            continue
        outputs = predictor.explain(read.decoded.block.take(np.array([index])))
        terms = outputs["terms"][0]
        names = outputs["names"][0]
        yield location | {
            predictor.output: float(outputs[predictor.output][0]),
            "logit": float(outputs["logit"][0]),
            "terms": [
                {"name": names[term].decode(), "effect": float(terms[term])}
                for term in np.argsort(-np.abs(terms), kind="stable")
            ],
        }
