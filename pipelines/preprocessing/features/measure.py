"""Counts and samples one block's columns, and fits a field's bins to its sample."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from ffm_model.config.features import Features, FieldFeatures, pack_cross_tokens
from ffm_model.config.fields import Categorical, Cross, Field, Numeric, is_training_only
from ffm_model.config.schema import Schema
from ffm_model.decoding.block import IMPRESSIONS, ORDINALS, Block
from ffm_model.decoding.pack import packed_specs
from ffm_model.decoding.tokens import extract_tokens, extract_weights, normalize_cells, split_cells
from ffm_model.models import bins
from ffm_model.models.tasks.base import create_task
from pipelines.preprocessing.features.derived import derive_block, to_packed_tensors
from pipelines.preprocessing.features.graph import Encoder
from pipelines.preprocessing.features.vocabulary import TokenCounts
from pipelines.runtime.hashing import HashSalt, hash_uniform

# Marks the rows of a block that count for vocabularies, but whose labels must not choose bins.
IS_HELD_OUT = "is_held_out"

_MAX_SAMPLE_ROWS = 200_000
_MAX_SAMPLE_VALUES = 10_000_000
# Caps a row's impressions, so that float64 totals stay exact.
_MAX_IMPRESSIONS = 1e9


def count_tokens(block: Block, schema: Schema, name: str) -> TokenCounts:
    """Counts one field's tokens in a block, working on its distinct cells."""
    field = schema.fields[name]
    if not isinstance(field, Categorical):
        numbers = block.numbers[schema.numeric_columns.index(schema.get_column(name))]
        rows = np.flatnonzero(~np.isnan(numbers))
        values, codes = np.unique(numbers[rows] + 0.0, return_inverse=True)
        return _count_codes(pa.array(values), codes, block, rows)
    column = schema.text_columns.index(schema.get_column(name))
    cells, counts = _count_codes(block.cells[column], block.codes[column], block)
    if field.separator:
        tokens, segment_ids = split_cells(cells, field.separator, field.brackets)
        token_counts = TokenCounts(
            extract_tokens(tokens) if field.weighted else tokens, counts[segment_ids]
        )
    else:
        token_counts = TokenCounts(normalize_cells(cells), counts)
    return token_counts.filter(np.asarray(pc.not_equal(token_counts.tokens, "")))


class CrossCounter:
    """Counts the combinations of one cross, with the transform graph's Encoder."""

    def __init__(self, features: Features, name: str) -> None:
        self._schema = features.schema.after_derive
        field = features.schema.fields[name]
        assert isinstance(field, Cross)
        # A graph of only its parts is quick to build and to run.
        fields = {part: self._schema.fields[part] for part in (*field.cross, name)}
        self._cross_schema = self._schema.replace(
            fields={part: _without_training_only(field) for part, field in fields.items()}
        )
        encoder = Encoder(Features(self._cross_schema, features.fields))
        self._find_combinations = tf.function(
            lambda packed: encoder.find_combinations(packed, name),
            input_signature=[packed_specs(self._cross_schema)],
            autograph=False,
        ).get_concrete_function()
        self._table = encoder.table

    def count(self, block: Block) -> TokenCounts:
        """Counts a block that has the derived columns."""
        cross_block = block.select_columns(self._schema, self._cross_schema)
        combinations = self._find_combinations(to_packed_tensors(cross_block, self._cross_schema))
        tokens = pack_cross_tokens(combinations.part_indices)
        rows = slice(None) if combinations.rows is None else combinations.rows.numpy()
        return _count_codes(tokens, np.arange(len(tokens)), block, rows)


def sample_columns(
    block: Block, schema: Schema, names: list[str], row_count: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each named field's [number, label, weight, impressions] for a repeatable sample.

    Trailing rows are omitted if they are all 1 or unused. A weighted cell's number is its L2 norm.
    """
    rate = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // max(1, len(names))) / row_count
    is_sampled = hash_uniform(block.extras[ORDINALS], HashSalt.SAMPLE) < rate
    block = block.take(np.flatnonzero(is_sampled & ~block.extras[IS_HELD_OUT]))
    block = derive_block(block, schema)
    schema = schema.after_derive
    for name in names:
        field = schema.fields[name]
        if isinstance(field, Categorical) and field.separator:
            column = schema.text_columns.index(schema.get_column(name))
            used_codes, codes = np.unique(block.codes[column], return_inverse=True)
            pairs, segment_ids = split_cells(
                block.cells[column].take(used_codes), field.separator, field.brackets
            )
            squared_weights = np.clip(extract_weights(pairs), -1e100, 1e100) ** 2
            numbers = np.sqrt(np.bincount(segment_ids, squared_weights, len(used_codes)))[codes]
        else:
            numbers = block.numbers[schema.numeric_columns.index(schema.get_column(name))]
        outcomes = [block.labels, block.weights, block.impressions]
        if not schema.label.impressions:  # A runner may hold the samples until its job ends.
            outcomes = outcomes[: 2 if schema.weight else 1] if isinstance(field, Numeric) else []
        yield name, np.stack([numbers, *outcomes])


def fit_field(
    grouped: tuple[str, Iterable[np.ndarray]], schema: Schema
) -> tuple[str, FieldFeatures]:
    """Chooses a field's bins or scale from its whole sample."""
    name, samples = grouped
    sample = np.concatenate(list(samples), axis=1)
    sample = sample[:, np.isfinite(sample[0])]
    sample = np.pad(sample, [(0, 4 - len(sample)), (0, 0)], constant_values=1)
    numbers, labels, weights = _disaggregate(sample) if schema.label.impressions else sample[:3]
    field = schema.fields[name]
    if not isinstance(field, Numeric):
        return name, FieldFeatures(scale=bins.compute_robust_scale(numbers))
    center = float(np.quantile(numbers, 0.5, method="lower")) if len(numbers) else 0.0
    if field.encoding == "value":
        with np.errstate(over="ignore"):
            return name, FieldFeatures(
                center=center, scale=bins.compute_robust_scale(numbers - center)
            )
    if field.edges:
        edges = np.array(field.edges)
    elif field.binning == "quantile" or not schema.label.column:
        edges = bins.compute_quantile_edges(numbers, field.num_bins)
    else:
        edges = bins.compute_supervised_edges(
            numbers, create_task(schema).compute_binning_targets(labels), weights, field.num_bins
        )
    return name, FieldFeatures(edges=tuple((edges + 0.0).tolist()), center=center)


def _without_training_only(field: Field) -> Field:
    return field.model_copy(update={"training_only": False}) if is_training_only(field) else field


def _count_codes(
    cells: pa.Array, codes: np.ndarray, block: Block, rows: np.ndarray | slice = slice(None)
) -> TokenCounts:
    """Counts the `codes` of a block's `rows`. An aggregated row counts once for each impression."""
    if IMPRESSIONS in block.extras:
        row_weights = np.ceil(block.impressions[rows].clip(0, _MAX_IMPRESSIONS) - 1e-6)
        counts = np.bincount(codes, row_weights, len(cells)).astype(np.int64)
    else:
        counts = np.bincount(codes, minlength=len(cells))
    return TokenCounts(cells, counts).filter(counts > 0)


def _disaggregate(sample: np.ndarray) -> np.ndarray:
    """Returns [number, label, weight] for a systematic sample of aggregated rows' impressions."""
    numbers, labels, weights, impressions = sample[:, np.lexsort(sample[::-1])]
    total = impressions.sum()
    count = int(min(np.ceil(total), _MAX_SAMPLE_ROWS))
    rows = np.searchsorted(np.cumsum(impressions), (np.arange(count) + 0.5) / max(count, 1) * total)
    return np.stack([numbers[rows], labels[rows], weights[rows] / impressions[rows]])
