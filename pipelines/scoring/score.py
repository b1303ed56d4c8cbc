"""`Score`: a Beam transform that scores the rows of a batch or streaming pipeline."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.typehints import row_type
from apache_beam.typehints.decorators import no_annotations
from apache_beam.utils.shared import Shared
from apache_beam.utils.windowed_value import WindowedValue

from ffm_model.config.base import PathLike
from ffm_model.decoding.decode import decode_block
from ffm_model.inference.predictor import REASON, Predictor
from ffm_model.models.tasks.base import create_task
from ffm_model.storage.versions import find_model, read_model_info
from pipelines.readers.rows import BATCH_ROWS, increment_row_counters, read_batch, to_mapping


class ScoreOutputs(NamedTuple):
    """The outputs of `Score`."""

    scored: beam.PCollection
    rejected: beam.PCollection


@beam.typehints.with_input_types(Any)
class Score(beam.PTransform):
    """Scores a PCollection of dicts, Beam Rows or Arrow RecordBatches, which need no label.

    Rows are decoded as a file's are, and keep their windows and timestamps. They are scored a
    bundle at a time, so no row waits for a later bundle. The counters `rows_read`, `rows_used` and
    `rows_rejected` are in the namespace `ffm`.

    Args:
        model: A SavedModel, a run or a store. A store's version is chosen when the transform is
            constructed.

    Returns:
        Two PCollections of the input's element type. `scored` has each usable row with its
        `probability`, and `rejected` has each other row with its `reason`.

    Example:
        >>> result = rows | Score("run")
        >>> result.scored | beam.Map(print)
    """

    def __init__(self, model: PathLike) -> None:
        super().__init__()
        self._model_path = find_model(model)

    @no_annotations  # Beam infers type hints only for one PCollection, and otherwise warns.
    def expand(self, rows: beam.PCollection) -> ScoreOutputs:
        score_name = create_task(read_model_info(self._model_path).data_schema).output_name
        score_rows = beam.ParDo(_ScoreRowsFn(self._model_path))
        tagged = rows | score_rows.with_outputs(REASON, main="scored")
        outputs = ScoreOutputs(tagged.scored, tagged[REASON])
        outputs.scored.element_type = _add_column_type(rows.element_type, score_name, float)
        outputs.rejected.element_type = _add_column_type(rows.element_type, REASON, str)
        return outputs


def _add_column_type(element_type: Any, name: str, column_type: type) -> Any:
    """Returns the type hint of an element of `element_type` with the column `name` added."""
    is_named_tuple = isinstance(element_type, type) and hasattr(element_type, "_fields")
    if is_named_tuple or isinstance(element_type, row_type.RowTypeConstraint):
        fields = dict(beam.typehints.schemas.named_fields_from_element_type(element_type))
        fields[name] = column_type
        return row_type.RowTypeConstraint.from_fields(list(fields.items()))
    if element_type is dict or isinstance(element_type, beam.typehints.Dict.DictConstraint):
        return beam.typehints.Dict[str, beam.typehints.Any]
    return element_type if element_type in (pa.RecordBatch, beam.Row) else beam.typehints.Any


class PredictorDoFn(beam.DoFn):
    """A DoFn whose `predictors` are loaded once in each process, and shared by its threads."""

    def __init__(self, *model_paths: str) -> None:
        self._shared_handles = [(path, Shared()) for path in model_paths]

    def setup(self) -> None:
        self.predictors: list[Predictor] = [
            handle.acquire(functools.partial(Predictor, path))
            for path, handle in self._shared_handles
        ]


class _ScoreRowsFn(PredictorDoFn):
    """Scores a RecordBatch immediately, and buffers single rows into batches."""

    def start_bundle(self) -> None:
        [self._predictor] = self.predictors
        self._decode_options = self._predictor.decode_options
        self._buffer: list[WindowedValue] = []

    def process(self, element: Any, windowed: Any = beam.DoFn.WindowedValueParam) -> Iterator[Any]:
        if isinstance(element, pa.RecordBatch):
            yield from self._score_record_batch(element)
            return
        self._buffer.append(windowed)
        if len(self._buffer) >= BATCH_ROWS:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[Any]:
        buffered = self._buffer
        self._buffer = []
        if not buffered:
            return
        score_name = self._predictor.output
        results = self._score_rows([windowed.value for windowed in buffered])
        scores = results[score_name].to_pylist()
        reasons = results[REASON].to_pylist()
        for windowed, score, reason in zip(buffered, scores, reasons, strict=True):
            added_column = {REASON: reason} if reason else {score_name: score}
            columns = {**to_mapping(windowed.value), **added_column}
            row = columns if isinstance(windowed.value, dict) else beam.Row(**columns)
            output = windowed.with_value(row)
            yield beam.pvalue.TaggedOutput(REASON, output) if reason else output

    def _score_record_batch(self, batch: pa.RecordBatch) -> Iterator[Any]:
        if not len(batch):
            return
        results = self._score_rows(batch)
        input_columns = dict(zip(batch.column_names, batch.columns, strict=True))
        # Each row has either a score or a reason, so the two filters partition the batch.
        for name in results.column_names:
            rows = pa.record_batch(input_columns | {name: results[name].combine_chunks()})
            rows = rows.filter(pc.is_valid(rows[name]))
            if len(rows):
                yield beam.pvalue.TaggedOutput(REASON, rows) if name == REASON else rows

    def _score_rows(self, rows: Any) -> pa.Table:
        """Returns the score and the reason of each row, and increments the row counters."""
        options = self._decode_options
        results = pa.concat_tables(
            pa.table(self._predictor.score_block(decode_block(raw, options)))
            for raw in read_batch(rows, options)
        )
        increment_row_counters(len(results), results[self._predictor.output].null_count)
        return results
