"""`ffm_model.load`: an exported model that scores frames in this process."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from ffm_model.config.base import PathLike, format_suggestion
from ffm_model.config.errors import FfmError
from ffm_model.config.features import RESERVED_FEATURE_COUNT
from ffm_model.config.fields import Cross, find_calendar_field
from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import Block
from ffm_model.decoding.decode import DecodeOptions, DecodeResult, decode_block
from ffm_model.decoding.frames import Frame, make_result_frame, read_frame
from ffm_model.decoding.pack import PackedArrays, apply_references
from ffm_model.evaluation.coverage import add_coverage_counts, count_coverage, report_coverage
from ffm_model.export.model import Model
from ffm_model.export.scoring import RowScorer, make_scorer
from ffm_model.forking import check_not_forked
from ffm_model.inference.small_frames import read_small_frame
from ffm_model.inference.values import ValueDecoder, ValueLists, pack_values
from ffm_model.models.weights import Weights
from ffm_model.storage.versions import find_model

REASON = "reason"


def load(path: PathLike) -> "Predictor":
    """Loads a model for scoring and inspection, without importing Beam.

    Args:
        path: A SavedModel, a run or a store.

    Example:
        >>> model = load("run")
        >>> model.predict({"user": ["u1", None], "age": [31, 45]})["probability"]
        >>> model.features("user")
    """
    return Predictor(find_model(path))


class Predictor:
    """A loaded model, which any number of threads can use at once.

    Every interface but the SavedModel's own signatures scores through this class: it decodes raw
    columns, applies the reference values, looks up any joins and aggregates, runs the transform
    graph, and calls the kernel.

    Attributes:
        schema: The schema that it was trained with.
        output: The name of its score, such as `probability`.
        decode_options: The columns that it reads.
        model: The loaded SavedModel.
        stored_weights: The model's exported arrays.
    """

    def __init__(self, directory: str) -> None:
        self.model = Model(directory)
        self.stored_weights = self.model.read_stored_weights()
        self.schema: Schema = self.model.info.data_schema
        self.output = self.model.task.output_name
        self.decode_options = DecodeOptions(self.schema, default_decimal=self.model.info.decimal)
        self._columns = self.schema.text_columns + self.schema.numeric_columns
        self._unsent_indices = [
            index
            for index, column in enumerate(self._columns)
            if column not in self.schema.request_names
        ]
        self._value_decoder = ValueDecoder(self.schema, self._columns, self.decode_options.decimal)
        self._calendar_field = find_calendar_field(self.schema.fields)

    @functools.cached_property
    def score(self) -> RowScorer:
        """The function from encoded rows to logits. It has its own copy of the weights."""
        return make_scorer(self.model.family, self.stored_weights)

    def release_stored_weights(self) -> None:
        """Builds the scorer and frees `stored_weights`, for a caller that will only score."""
        _ = self.score
        del self.stored_weights

    def predict(self, frame: Frame, keep: Sequence[str] = ()) -> Frame:
        """Scores raw columns, which are decoded as a file's are.

        Args:
            frame: A pandas, Polars or Arrow frame, or a mapping of names to columns.
            keep: Columns to copy to the result.

        Returns:
            A frame of the same kind, order and index. It has the kept columns, `probability`, and
            the `reason` of each row that has none.

        Raises:
            FfmError: A column is absent, or there are rows and none can be scored.
        """
        check_not_forked()
        keep = check_kept_columns(keep, self.output)
        columns = self._score_small_frame(frame) or self._score_frame(frame)
        return make_result_frame(frame, keep, columns)

    def _score_small_frame(self, frame: Frame) -> dict[str, pa.Array] | None:
        """Scores a frame as a request. Returns None if it is large, or has an unusable row."""
        columns = self.model.signatures["serving_default"]
        value_lists = read_small_frame(frame, columns, self.decode_options.selection.optional)
        if value_lists is None:
            return None
        row_count = len(value_lists[0])
        try:
            logits, _ = self.score_values(value_lists, row_count)
        except FfmError:
            return None
        scores = pa.array(self.model.task.compute_outputs(logits))
        return {self.output: scores, REASON: pa.nulls(row_count, pa.string())}

    def _score_frame(self, frame: Frame) -> dict[str, pa.Array]:
        score_type = pa.from_numpy_dtype(self.model.task.output_dtype)
        score_chunks = [pa.array([], score_type)]
        reason_chunks = [pa.array([], pa.string())]
        coverage_parts = []
        for raw in read_frame(frame, self.decode_options.selection, self.decode_options.decimal):
            decoded = decode_block(raw, self.decode_options)
            columns = self.score_block(decoded)
            score_chunks.append(columns[self.output])
            reason_chunks.append(columns[REASON])
            coverage_parts.append(decoded.coverage_counts)
        scores = pa.concat_arrays(score_chunks)
        reasons = pa.concat_arrays(reason_chunks)
        if len(scores) and scores.null_count == len(scores):
            raise FfmError(f"None of the {len(scores):,} rows can be scored: {reasons[0]}.")
        coverage_counts = add_coverage_counts(coverage_parts)
        report_coverage(self.model.info, coverage_counts, len(scores) - scores.null_count)
        return {self.output: scores, REASON: reasons}

    def features(self, field: str) -> pd.DataFrame:
        """Returns a row for each of a field's features, indexed by its id in the records.

        Args:
            field: A field of the schema.

        Returns:
            The readable `feature`, its `token` if it has one, and its weights. `latent` holds an
            array [slots, k]: in an FFM, the vector that it uses with each field in schema order.
        """
        features = self.model.features
        field_names = list(self.schema.fields)
        if field not in field_names:
            raise FfmError(
                f"The model has no field {field!r}.{format_suggestion(field, field_names)}"
            )
        field_index = field_names.index(field)
        start, stop = features.offsets[field_index : field_index + 2]
        tokens = [None] * RESERVED_FEATURE_COUNT
        if not isinstance(self.schema.fields[field], Cross):
            tokens += features.fields[field].tokens.to_pylist()
        columns = {
            "feature": [field + suffix for suffix in features.suffixes[start:stop].to_pylist()],
            "token": tokens + [None] * (stop - start - len(tokens)),
        }
        for name, parameter in self.model.family.parameters.items():
            if parameter.per_feature:
                columns[name] = list(self._weights[name][start:stop].copy())
        return pd.DataFrame(columns, pd.RangeIndex(start, stop, name="id"))

    def encode(self, block: Block) -> Rows:
        """Returns the features that some rows are scored by."""
        rows, _ = self._encode_packed(block.pack(), len(block))
        return rows

    def compute_logits(self, decoded: DecodeResult) -> np.ndarray:
        """Returns the logits of the usable rows, and stores their features in `decoded`."""
        if not len(decoded.block):
            return np.zeros(0, np.float32)
        decoded.rows, unknown_counts = self._encode_packed(decoded.block.pack(), len(decoded.block))
        field_counts = count_coverage(decoded.rows, self.model.info.field_sizes)
        decoded.coverage_counts = field_counts + unknown_counts
        return self.score(decoded.rows)

    def score_block(self, decoded: DecodeResult) -> dict[str, pa.Array]:
        """Returns each raw row's score or its reason, by the names of those columns."""
        errors = decoded.errors
        scores = np.zeros(len(errors.usable), self.model.task.output_dtype)
        scores[errors.usable] = self.model.task.compute_outputs(self.compute_logits(decoded))
        return {
            self.output: pa.array(scores, mask=~errors.usable),
            REASON: pa.array(errors.reasons, pa.string()),
        }

    def explain(self, block: Block) -> dict[str, np.ndarray]:
        """Returns the outputs of the `explain` signature for decoded rows."""
        return self.model.call("explain", block.to_signature_inputs(self.schema))

    def score_values(self, value_lists: ValueLists, row_count: int) -> tuple[np.ndarray, list[int]]:
        """Returns the logits of a request's rows, and their coverage counts.

        Args:
            value_lists: For each column of the default signature, `row_count` Python values, or
                one that stands for every row.

        Raises:
            FfmError: A value is unusable.
        """
        value_lists = list(value_lists)
        for index in self._unsent_indices:
            value_lists.insert(index, ["" if index < len(self.schema.text_columns) else None])
        packed = pack_values(self._value_decoder.decode(value_lists), row_count)
        rows, unknown_counts = self._encode_packed(packed, row_count)
        coverage_counts = count_coverage(rows, self.model.info.field_sizes) + unknown_counts
        # An unreadable time is encoded as missing, so only such a batch is parsed again.
        if self._calendar_field is not None and coverage_counts[self._calendar_field]:
            self._value_decoder.check_times(value_lists)
        return self.score(rows), coverage_counts

    def call_signature(self, signature: str, value_lists: ValueLists) -> dict[str, np.ndarray]:
        """Runs a signature, given a list of Python values for each of its columns."""
        decoder = ValueDecoder(
            self.schema, self.model.signatures[signature], self.decode_options.decimal
        )
        return self.model.call(signature, decoder.decode_by_column(value_lists))

    def _encode_packed(self, packed: PackedArrays, row_count: int) -> tuple[Rows, list[int]]:
        """Returns the rows' features, and the number of unknown keys of each join."""
        packed = apply_references(packed, self.schema, self.model.info.references)
        packed, unknown_counts = self.model.fill_tables(packed)
        return self.model.encode_packed(packed, row_count), unknown_counts

    @functools.cached_property
    def _weights(self) -> Weights:
        return self.model.family.restore(self.stored_weights)


def check_kept_columns(keep: Sequence[str], output: str) -> list[str]:
    """Returns the columns to keep once each, or raises if an output column has such a name."""
    keep = list(dict.fromkeys([keep] if isinstance(keep, str) else keep))
    for name in (output, REASON):
        if name in keep:
            raise FfmError(f"The output has its own {name!r} column, so it cannot be kept.")
    return keep
