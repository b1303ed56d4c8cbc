"""Decodes a block of raw rows into a Block."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ffm_model.config.limits import MAX_CELL_VALUES
from ffm_model.config.packing import WEIGHTED_TOKEN_PATTERN
from ffm_model.config.rows import Rows
from ffm_model.config.schema import Schema
from ffm_model.config.sections import Label
from ffm_model.config.time_format import EPOCH_UNITS
from ffm_model.decoding.block import IMPRESSIONS, TIMES, Block
from ffm_model.decoding.cells import as_display_text, as_numbers, as_text
from ffm_model.decoding.event_times import add_event_times
from ffm_model.decoding.labels import Outcomes, read_weights
from ffm_model.decoding.raw import ColumnSelection, RawBlock
from ffm_model.decoding.row_errors import RowErrors
from ffm_model.decoding.times import read_times
from ffm_model.decoding.tokens import split_cells


@dataclasses.dataclass(frozen=True)
class DecodeOptions:
    """What a job decodes: the model's columns, and perhaps labels and a Block's optional parts.

    Attributes:
        read_labels: The task's label reader, or None to read no labels.
        reads_time: Whether to read the time column even if no field uses it.
        keep: Required columns whose text is copied through.
        keep_if_present: Optional columns whose text is copied through.
        keep_numeric: Those of `keep` that hold numbers, and so may show the decimal mark.
        for_training: Whether to read the `training_only` columns, and the inputs of aggregates.
        excluded_columns: The model's columns that are not read, and count as missing.
        other_schemas: The schemas of other models that will decode the same raw blocks.
        default_decimal: The decimal mark to use if neither the schema nor the file gives one.
    """

    schema: Schema
    read_labels: Callable[[RawBlock, Label, RowErrors], Outcomes] | None = None
    reads_time: bool = False
    keep: tuple[str, ...] = ()
    keep_if_present: tuple[str, ...] = ()
    for_training: bool = False
    excluded_columns: frozenset[str] = frozenset()
    other_schemas: tuple[Schema, ...] = ()
    default_decimal: str | None = None
    keep_numeric: tuple[str, ...] = ()

    @property
    def skipped_columns(self) -> frozenset[str]:
        """The model's columns that count as missing."""
        schema = self.schema
        if self.for_training:
            aggregates = schema.table_columns.keys() - schema.joined_columns
            return self.excluded_columns.union(aggregates)
        return self.excluded_columns.union(schema.training_only_columns, schema.internal_columns)

    @property
    def decimal(self) -> str | None:
        """The decimal mark of text that does not come from a delimited file, which has its own."""
        return self.schema.input.decimal or self.default_decimal

    @property
    def delay_columns(self) -> list[str]:
        """The columns that a delayed label is corrected by. Only training requires them."""
        schema = self.schema
        if self.read_labels and schema.time and schema.label.event_time:
            return [schema.label.event_time, schema.time.column]
        return []

    @functools.cached_property
    def selection(self) -> ColumnSelection:
        """The columns to read."""
        schema = self.schema
        model_columns = [name for name in schema.column_names if name not in self.skipped_columns]
        columns = list(model_columns)
        numeric_columns = [
            name for name in schema.numeric_columns if name not in self.skipped_columns
        ]
        if self.read_labels:
            columns = schema.label_columns + columns
            numeric_columns += [name for name in (schema.label.impressions, schema.weight) if name]
        if self.reads_time and schema.time:
            columns.append(schema.time.column)
        columns += self.delay_columns

        optional = schema.optional_columns | set(self.keep_if_present).difference(columns)
        optional |= set(schema.joined_columns).intersection(model_columns)
        if not self.for_training:
            optional |= set(self.delay_columns).difference(model_columns)
        required = set(self.keep)
        for other_schema in self.other_schemas:
            other = DecodeOptions(other_schema).selection
            optional |= other.optional.difference(columns)
            required |= set(other.columns) - other.optional
            columns += other.columns
            numeric_columns += other.numeric
        return ColumnSelection(
            list(dict.fromkeys([*columns, *self.keep, *self.keep_if_present])),
            [*numeric_columns, *self.keep_numeric],
            schema.label_columns,
            optional=optional - required,
            fields=frozenset(model_columns).difference(self.keep, schema.joined_columns),
        )


@dataclasses.dataclass
class DecodeResult:
    """The usable rows of a raw block, and the error of each other row.

    Attributes:
        block: The usable rows.
        errors: The error, if any, of each raw row.
        kept: The text of the columns to keep, for each raw row.
        negatives: Which of 0 and -1 stood for a negative label.
        rows: Once the usable rows are scored, their features.
        coverage_counts: Likewise, how often each field was missing and unseen.
    """

    block: Block
    errors: RowErrors
    kept: dict[str, pa.DictionaryArray]
    negatives: frozenset[int]
    rows: Rows | None = None
    coverage_counts: list[int] = dataclasses.field(default_factory=list)

    def merge_errors(self, other: RowErrors) -> None:
        """Rejects the rows that another decoding of the same raw block has rejected."""
        is_newly_rejected = self.errors.usable & ~other.usable
        if is_newly_rejected.any():
            self.block = self.block.take(np.flatnonzero(other.usable[self.errors.usable]))
            self.errors.reasons[is_newly_rejected] = other.reasons[is_newly_rejected]
            self.errors.values[is_newly_rejected] = other.values[is_newly_rejected]
            self.errors.usable &= other.usable


def decode_block(raw: RawBlock, request: DecodeOptions) -> DecodeResult:
    """Decodes the requested columns. No token is changed: that is the transform graph's job."""
    schema = request.schema
    row_errors = RowErrors(len(raw.lines))
    for reason, is_malformed in raw.malformed.items():
        row_errors.reject_rows(is_malformed, reason)
    has_event_times = bool(request.delay_columns) and schema.label.event_time in raw.columns
    nulls = pa.nulls(len(raw.lines))
    input_columns = dict.fromkeys(request.selection.optional, nulls) | raw.columns
    raw = dataclasses.replace(
        raw,
        columns=input_columns | dict.fromkeys(request.skipped_columns, nulls),
        decimal=raw.decimal or request.decimal,
    )

    outcomes = _read_outcomes(raw, request, row_errors)
    texts = [
        read_cells(raw.columns[name], name, schema, row_errors) for name in schema.text_columns
    ]
    numbers = [
        read_numbers(raw.columns[name], name, schema, row_errors, raw.decimal)
        for name in schema.numeric_columns
    ]
    block = Block.from_columns(texts, numbers, outcomes.labels, outcomes.weights)
    if outcomes.impressions is not None:
        block.extras[IMPRESSIONS] = outcomes.impressions
    if schema.time and (request.reads_time or schema.calendar_column or has_event_times):
        block.extras[TIMES] = read_time(raw.columns[schema.time.column], schema, row_errors)
    if has_event_times:
        add_event_times(block, raw, schema, row_errors)

    # A column that is only copied through never rejects a row.
    kept_columns = (*request.keep, *request.keep_if_present)
    kept = {name: as_display_text(input_columns[name], name) for name in kept_columns}
    block.kept = kept
    if not row_errors.usable.all():
        block = block.take(np.flatnonzero(row_errors.usable))
    return DecodeResult(block, row_errors, kept, outcomes.negatives)


def _read_outcomes(raw: RawBlock, request: DecodeOptions, row_errors: RowErrors) -> Outcomes:
    """Returns the labels and weights, which are 0 and 1 if the request reads no labels."""
    if not request.read_labels:
        return Outcomes(np.zeros(len(raw.lines)), np.ones(len(raw.lines)))
    outcomes = request.read_labels(raw, request.schema.label, row_errors)
    if not request.schema.weight:
        return outcomes
    row_weights = read_weights(raw, request.schema.weight, row_errors)
    return outcomes._replace(weights=outcomes.weights * row_weights)


def read_time(column: pa.Array, schema: Schema, row_errors: RowErrors) -> np.ndarray:
    """Reads the time column as epoch seconds, NaN where missing."""
    assert schema.time
    name = schema.time.column
    cells = as_text(column, name, row_errors)
    seconds, is_invalid = read_times(cells.dictionary, schema.time.format)
    reason = f"{name!r} is not a time; give its form, as in `format: '%d/%m/%Y %H:%M'`"
    row_errors.reject_cells(is_invalid, reason, cells)
    return seconds[cells.indices.to_numpy()]


def read_numbers(
    column: pa.Array, name: str, schema: Schema, row_errors: RowErrors, decimal: str | None
) -> np.ndarray:
    """Reads a numeric column. In the time column, a timestamp takes the unit of its `format`."""
    time_format = schema.time.format if schema.time and schema.time.column == name else None
    return as_numbers(column, name, row_errors, decimal, EPOCH_UNITS.get(time_format or "", 1))


def read_cells(
    column: pa.Array, name: str, schema: Schema, row_errors: RowErrors
) -> pa.DictionaryArray:
    """Reads a text column, and checks the values of one that holds several."""
    field = schema.multi_valued_columns.get(name)
    if not field or not field.separator:
        return as_text(column, name, row_errors)
    cells = as_text(column, name, row_errors, field.separator)
    if field.brackets:
        _, cell_indices = split_cells(cells.dictionary, field.separator, brackets=True)
        value_counts = np.bincount(cell_indices, minlength=len(cells.dictionary))
    else:
        value_counts = pc.count_substring(cells.dictionary, field.separator).to_numpy() + 1
    is_rejected = value_counts > MAX_CELL_VALUES
    reason = f"{name!r} holds more than the limit of {MAX_CELL_VALUES:,} values"
    row_errors.reject_cells(is_rejected, reason, cells)
    if field.weighted:
        pairs, cell_indices = split_cells(cells.dictionary, field.separator, field.brackets)
        has_weight = np.asarray(pc.match_substring_regex(pairs, WEIGHTED_TOKEN_PATTERN))
        lacks_weight = np.isin(np.arange(len(cells.dictionary)), cell_indices[~has_weight])
        row_errors.reject_cells(
            lacks_weight, f"{name!r} has a value that is not token:weight", cells
        )
        is_rejected |= lacks_weight
    if is_rejected.any():  # A rejected row's distinct cell would still pass through the graph.
        emptied = pc.if_else(is_rejected, "", cells.dictionary)
        return pa.DictionaryArray.from_arrays(cells.indices, emptied)
    return cells
